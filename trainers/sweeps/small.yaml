# The comparison of Iwamoto et al. (2023), reduced for two CPU cores: a two-layer BERT, one label set, 200 steps.
variables:
  model: google/bert_uncased_L-2_H-128_A-2
  treebank: universal-dependencies/universal_dependencies:en_ewt
  glue: nyu-mll/glue

settings:
  model: $model
  train: $treebank
  eval: $treebank
  paper_filter: true
  max_steps: 200
  save_steps: 50

grid:
  task: [phrase] # Add deprel, main_sub and coord for all table rows.
  method:
    AdamW: {retention: none, learning_rate: 1e-3}
    SGD: {retention: none, optim: sgd}
    PCGrad: {retention: pcgrad, learning_rate: 1e-3}
    EWC: {retention: ewc, learning_rate: 1e-3}

evaluations:
  mrpc: glue --task mrpc --data $glue --epochs 1 --learning_rate 2e-4
  sst2: glue --task sst2 --data $glue --epochs 1 --learning_rate 2e-4 --limit 2000
