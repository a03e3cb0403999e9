# bert-base-cased on UD English EWT, with retention. Pass --train, --eval, and --replay with text
# similar to BERT's pretraining data. The reference run replays WikiText-2's validation split.
per_device_train_batch_size: 32
num_train_epochs: 4
learning_rate: 1.2e-4
warmup_steps: 0.06
replay_batch_size: 8
replay_ratio: 1
save_steps: 784 # two epochs
load_best_model_at_end: true
