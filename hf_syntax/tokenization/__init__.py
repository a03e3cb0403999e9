"""From words and trees to the ids that models read."""

# This import sets off `hf_syntax.auto`, which must not find one of our modules half loaded.
import transformers  # noqa: F401
