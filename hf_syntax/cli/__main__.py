"""The entry point of `python -m hf_syntax.cli`."""

from . import run_program

run_program()
