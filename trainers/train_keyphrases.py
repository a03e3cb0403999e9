"""`hf-syntax train-keyphrases` for `accelerate launch`."""

import sys

from hf_syntax.cli import main

sys.exit(main(["train-keyphrases", *sys.argv[1:]]))
