# The full grid of Iwamoto et al. (2023): 144 runs, whose 1,056 checkpoints are each scored on nine tasks.
# It needs a cluster. The last five evaluations, for Table 10, take nearly all of the compute.
variables:
  treebank: universal-dependencies/universal_dependencies:en_ewt # The paper used r2.10.
  replay: Salesforce/wikitext:wikitext-2-raw-v1
  glue: nyu-mll/glue
  abstracts: kp20k-small/devdata.train.jsonl
  gold_phrases: kp20k-small

recipe: ../paper-pcgrad.yaml
settings:
  train: $treebank
  eval: $treebank
  replay: $replay
  mlm_eval: $replay
  save_steps: 3210 # ten epochs
checkpoints: all, then delete

grid:
  task: [deprel, phrase, main_sub, coord]
  method:
    AdamW: {retention: none}
    SGD: {retention: none, optim: sgd}
    GS: {retention: pcgrad}
    EWC: {retention: ewc, fisher_samples: 100, fisher_refresh_steps: 1}
  learning_rate: # The paper uses one learning rate for the encoder and the heads.
    1e-4: {learning_rate: 1e-4, head_learning_rate: 1e-4}
    1e-5: {learning_rate: 1e-5, head_learning_rate: 1e-5}
    1e-6: {learning_rate: 1e-6, head_learning_rate: 1e-6}
  num_train_epochs: [50, 70, 100]
  seed: [42]

evaluations:
  cola: glue --task cola --data $glue --epochs 5
  rte: glue --task rte --data $glue --epochs 5
  mrpc: glue --task mrpc --data $glue --epochs 5
  keyphrases: keyphrases --data $gold_phrases --train $abstracts
  sst2: glue --task sst2 --data $glue --epochs 5
  qqp: glue --task qqp --data $glue --epochs 5
  stsb: glue --task stsb --data $glue --epochs 5
  mnli: glue --task mnli --data $glue --epochs 5
  qnli: glue --task qnli --data $glue --epochs 5
