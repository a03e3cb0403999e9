# The defaults of train-lm: 4.5M parameters, for a treebank of about 200,000 words.
num_hidden_layers: 4
hidden_size: 256
num_attention_heads: 4
intermediate_size: 1024
vocab_size: 4096
dropout: 0.1
batch_tokens: 2048
num_train_epochs: 16
learning_rate: 2.5e-3
warmup_steps: 0.05
min_warmup_steps: 250
weight_decay: 0.1
