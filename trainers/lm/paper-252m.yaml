# The paper's BLLIP model, with the settings of the original implementation.
num_hidden_layers: 16
hidden_size: 1024
num_attention_heads: 8
intermediate_size: 4096
vocab_size: 32768
segment_length: 256
# The original's batch of 64 padded segments holds about 64 trees. Divide this by the number of processes.
per_device_train_batch_size: 64
max_steps: 100000
learning_rate: 1.5e-4
warmup_steps: 8000
lr_scheduler_type: cosine # The original decays to 2.7e-6, and this schedule to 0.
adam_beta2: 0.999
weight_decay: 0
max_grad_norm: 0 # The original computes clipped gradients, but never applies them.
save_steps: 500
