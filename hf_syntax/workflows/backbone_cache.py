"""Run a frozen backbone once over the training text, and cache its states on disk."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import PartialState
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm

from ..errors import InputError
from ..models.set.conditioning import TOP_TOKEN_COUNT
from ..models.set.frozen import BackboneStates, FrozenBackbone
from ..utils.fingerprints import atomic_output_file, compute_fingerprint

# A block ends after a sentence whose hash is a multiple of this. Adding or removing text thus changes only
# the blocks that contain it.
MEAN_BLOCK_SENTENCES = 512
_MAX_BLOCK_SENTENCES = 2048
_TAIL_COUNT = 64
_MAX_MAPPED_FILES = 16_384  # Linux allows a process 65,530 mappings.
_MAX_STATISTICS_TOKENS = 20_000
_DTYPE = torch.float32
_CACHE_VERSION = 1  # Increment it when the same text and backbone would give other files.


@dataclass
class CachedStates:
    """The memory-mapped states of each sentence.

    Attributes:
        files: The file of each block.
        block_starts: `(block_count + 1,)`: the index of each block's first sentence, and the sentence count.
    """

    files: list[Path]
    block_starts: np.ndarray

    def __len__(self) -> int:
        return int(self.block_starts[-1])

    def __getitem__(self, index: int) -> BackboneStates:
        block_index = int(self.block_starts.searchsorted(index, "right")) - 1
        states, offsets = _map_block(self.files[block_index])
        start, end = offsets[index - self.block_starts[block_index] :][:2]
        return states[start:end]

    def sample_hidden_states(self) -> Tensor:
        """Return `(token_count, feature_size)` from random sentences, without the states of `<s>`."""
        parts: list[Tensor] = []
        token_count = 0
        for index in np.random.default_rng(0).permutation(len(self)).tolist():
            parts.append(self[index].hidden_states[1:])
            if (token_count := token_count + len(parts[-1])) >= _MAX_STATISTICS_TOKENS:
                break
        return torch.cat(parts)


@dataclass
class ExamplesWithStates:
    """A map-style dataset that adds `backbone_states` to each of `examples`."""

    examples: Any
    states: CachedStates

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.examples[index] | {"backbone_states": self.states[index]}


def cache_backbone_states(
    backbone: FrozenBackbone,
    sequences: Iterable[list[int]],
    cache_directory: Path,
    device: torch.device,
    *,
    progress: bool = False,
) -> CachedStates:
    """Compute the blocks that are not yet cached. The processes of a launch each compute a shard.

    Args:
        backbone: The frozen model.
        sequences: The backbone's token ids of each sentence, starting with `<s>`.
        cache_directory: Holds one file per block, named after its ids and the backbone's revision.
        device: The device that runs the backbone.
        progress: Whether to show a progress bar.

    Returns:
        The states of all shards.

    Raises:
        InputError: A file cannot be written, or the processes do not share `cache_directory`.
    """
    state, files, sizes = PartialState(), list[Path](), list[int]()
    directory = cache_directory / compute_fingerprint(_CACHE_VERSION, backbone.revision, str(_DTYPE))
    with tqdm(desc="Backbone states", unit=" sentences", disable=None if progress else True) as progress_bar:
        for block_index, block in enumerate(_iter_blocks(sequences)):
            files.append(directory / f"{compute_fingerprint(block)}.safetensors")
            sizes.append(len(block))
            if block_index % state.num_processes == state.process_index and not files[-1].exists():
                generator = torch.Generator().manual_seed(int(files[-1].stem, 16))
                parts = {
                    index: compress_states(states, block[index], generator).to("cpu")
                    for index, states in backbone.iter_states(block, device, _DTYPE)
                }
                _write_block(files[-1], [parts[index] for index in range(len(block))])
            progress_bar.update(len(block))
    state.wait_for_everyone()
    if missing_file := next((file for file in files if not file.exists()), None):
        raise InputError(f"{missing_file} is missing: every process must see the same --backbone_cache")
    return CachedStates(files, np.cumsum([0, *sizes]))


def compress_states(
    states: BackboneStates, token_ids: Sequence[int], generator: torch.Generator
) -> BackboneStates:
    """Convert to float16, and replace each distribution with its top tokens and a sample of the others.

    This is a sampled softmax: the tail is divided into strata of equal probability, with one random token
    from each, and the actual next token represents its own stratum. Otherwise training would learn to
    raise the classes that a sample omits.

    Args:
        states: The backbone's output for one sentence.
        token_ids: Its input.
        generator: A generator on the CPU.
    """
    log_probs, device = states.log_probs, states.log_probs.device
    top_log_probs, top_ids = log_probs.topk(min(TOP_TOKEN_COUNT, log_probs.shape[1]), sorted=False)
    tail_probs = log_probs.exp().scatter_(1, top_ids, 0.0)
    tail_sums = tail_probs.cumsum(1)
    weights = tail_sums[:, -1:] / _TAIL_COUNT
    offsets = torch.rand(len(log_probs), _TAIL_COUNT + 1, generator=generator).to(device)
    quantiles = weights * (torch.arange(_TAIL_COUNT, device=device) + offsets[:, 1:])
    tail_ids = torch.searchsorted(tail_sums, quantiles).clamp(max=tail_sums.shape[1] - 1)

    next_ids = torch.tensor(token_ids, device=device).roll(-1)[:, None]
    next_probs = tail_probs.gather(1, next_ids)
    strata = ((tail_sums.gather(1, next_ids) - offsets[:, :1] * next_probs) / weights).nan_to_num().long()
    is_next = (torch.arange(_TAIL_COUNT, device=device) == strata.clamp(0, _TAIL_COUNT - 1)) & (
        next_probs > 0
    )
    limit = torch.finfo(torch.float16).max
    return BackboneStates(
        states.hidden_states.float().clamp(-limit, limit).half(),
        states.next_log_probs.float().clone(),  # A view would keep the complete batch in memory.
        torch.cat([top_log_probs, weights.log().expand(-1, _TAIL_COUNT)], 1).half(),
        torch.cat([top_ids, next_ids.where(is_next, tail_ids)], 1).int(),
    )


def _iter_blocks(sequences: Iterable[list[int]]) -> Iterator[list[list[int]]]:
    block: list[list[int]] = []
    for token_ids in sequences:
        block.append(token_ids)
        is_boundary = zlib.crc32(np.array(token_ids, dtype="<i4")) % MEAN_BLOCK_SENTENCES == 0
        if is_boundary or len(block) == _MAX_BLOCK_SENTENCES:
            yield block
            block = []
    if block:
        yield block


def _write_block(file: Path, parts: Sequence[BackboneStates]) -> None:
    offsets = torch.tensor([0, *accumulate(len(part.hidden_states) for part in parts)])
    try:
        with atomic_output_file(file) as temporary_file:
            save_file(vars(BackboneStates.concatenate(parts)) | {"offsets": offsets}, temporary_file)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file.parent}: the backbone's states cannot be saved: {error}") from error


@lru_cache(_MAX_MAPPED_FILES)
def _map_block(file: Path) -> tuple[BackboneStates, np.ndarray]:
    tensors = load_file(file)
    offsets = tensors.pop("offsets").numpy()
    return BackboneStates(**tensors), offsets
