"""`hf-syntax train-encoder` for `accelerate launch`."""

import sys

from hf_syntax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train-encoder", *sys.argv[1:]]))
