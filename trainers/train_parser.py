"""Run `hf-syntax train-parser` as a script, which `accelerate launch` can start."""

import sys

from hf_syntax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-parser", *sys.argv[1:]]))
