"""The models, and the code that loads, saves and uploads them."""

# This triggers the import of `hf_syntax.auto`, which would fail if a submodule were partially initialized.
import transformers  # noqa: F401
