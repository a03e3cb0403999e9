# The packaged model. docs/packaged-model.md says how to prepare --train, --eval, --text and --parser.
from_pretrained: HuggingFaceTB/SmolLM2-135M
freeze_backbone: true
language: en
num_train_epochs: 1
dropout: 0.0  # One epoch does not overfit.
feature_dropout: 0.1
save_steps: 250
eval_strategy: "no"
