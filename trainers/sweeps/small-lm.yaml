# The three architectures with two seeds, small enough for two CPU cores.
command: train-lm
variables:
  trees: hf_syntax/corpora/sample_trees

settings:
  train: $trees
  eval: $trees
  hidden_size: 64
  num_hidden_layers: 2
  batch_tokens: 256
  max_steps: 200
  save_steps: 50

grid:
  architecture: [set, txl-trees, txl-words]
  seed: [0, 1]

evaluations:
  perplexity: perplexity --data $trees --split dev --limit 50
