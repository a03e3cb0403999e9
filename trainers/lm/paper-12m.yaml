# The paper's Penn Treebank model. The paper gives only the depth, parameter count and vocabulary type,
# so the width and the schedule are our guesses.
num_hidden_layers: 16
hidden_size: 192
num_attention_heads: 4
intermediate_size: 768
closed_vocabulary: true
vocab_size: 24000
batch_tokens: 4096
num_train_epochs: 40
learning_rate: 5e-4
lr_scheduler_type: cosine
