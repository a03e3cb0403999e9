# The reference span parser, for `hf-syntax train-parser`: one epoch, feasible on two CPU cores.
num_train_epochs: 1
save_strategy: no
