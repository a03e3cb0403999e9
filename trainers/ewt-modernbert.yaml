# Our most accurate parser and tagger of UD English EWT, with retention. Pass --train, --eval, and
# --replay with English text of several genres. The reference run replays AMALGUM.
model: answerdotai/ModernBERT-base
per_device_train_batch_size: 32
num_train_epochs: 7
learning_rate: 8e-5
warmup_steps: 0.04
dropout: 0.1
replay_batch_size: 6
replay_ratio: 1
save_steps: 392 # one epoch
load_best_model_at_end: true
