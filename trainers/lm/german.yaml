# A small SET from a dependency treebank: pass UD German GSD as --train and --eval.
language: de
action_order: left-corner
num_train_epochs: 3
