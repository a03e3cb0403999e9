"""Identify a frozen backbone, and load it with the checks and the CPU kernels that the remote code lacks."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.utils import CONFIG_NAME, cached_file

from ..errors import InputError
from ..utils.cpu_kernels import enable_fast_linear
from ..utils.windows import get_window_size
from .pretrained import require_safetensors
from .set.frozen import FrozenBackbone, compute_directory_digest

_PROBE_LENGTH = 128


class SafeFrozenBackbone(FrozenBackbone):
    """A `FrozenBackbone` that never loads a pickle, and raises `InputError` if it cannot be loaded."""

    def load_model(self, dtype: torch.dtype) -> Any:
        """See `FrozenBackbone`."""
        try:
            with require_safetensors(self.name, revision=self.hub_revision, **self.hub_options):
                model = super().load_model(dtype)
        except (OSError, ValueError) as error:
            raise InputError(
                f"the frozen backbone {self.name} does not load: {str(error).splitlines()[0]}"
            ) from error
        enable_fast_linear(model)
        return model


def describe_backbone(
    name: str, revision: str | None, tokenizer: Any
) -> tuple[FrozenBackbone, dict[str, Any], Tensor]:
    """Pin a causal language model to its current weights, and measure its sizes.

    Args:
        name: A Hub id or a directory.
        revision: A branch, tag or commit on the Hub.
        tokenizer: The `TreeActionTokenizer` that extends the model's tokenizer.

    Returns:
        The loaded backbone, the value of `SETConfig.frozen_backbone`, and `(token_count, feature_size)`
        states of arbitrary tokens.
    """
    if Path(name).is_dir():
        name, revision = str(Path(name).resolve()), compute_directory_digest(Path(name))
    else:  # The directory of a snapshot is named after its commit.
        revision = Path(cached_file(name, CONFIG_NAME, revision=revision)).parent.name
    backbone, device = SafeFrozenBackbone(name, revision, tokenizer.pad_token_id), torch.device("cpu")
    model = backbone.get_model(device, torch.float32)
    embedding_count, embedding_size = model.get_input_embeddings().weight.shape
    max_length = get_window_size(model.config)
    probe_ids = torch.linspace(
        0, min(backbone.vocab_size, embedding_count) - 1, min(_PROBE_LENGTH, max_length) - 1
    )
    ((_, states),) = backbone.iter_states(
        [[tokenizer.bos_token_id, *probe_ids.long().tolist()]], device, torch.float32
    )
    settings = {
        "name": name,
        "revision": revision,
        "vocab_size": backbone.vocab_size,
        "embedding_size": embedding_size,
        "feature_size": states.hidden_states.shape[1],
        "max_length": max_length,
    }
    return backbone, settings, states.hidden_states[1:]
