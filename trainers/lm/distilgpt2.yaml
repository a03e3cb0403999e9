# The reference run from a pretrained model. Pass --train, --eval, and --text with --parser.
from_pretrained: distilbert/distilgpt2
retention: none  # The default, replay, preserves the backbone's perplexity on plain text.
save_strategy: epoch
