"""Run `hf-syntax train-lm` as a script, which `accelerate launch` can start."""

import sys

from hf_syntax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-lm", *sys.argv[1:]]))
