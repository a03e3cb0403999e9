"""Sample replay text from a causal language model's initial weights, and cache it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import batched, chain, islice
from math import ceil
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from huggingface_hub import cached_assets_path
from torch import nn
from torch.distributed.fsdp import register_fsdp_forward_method
from torch.distributed.tensor import DTensor
from tqdm.auto import tqdm
from transformers import GenerationConfig

from ...errors import InputError
from ...utils.batching import IGNORE_INDEX
from ...utils.fingerprints import compute_fingerprint, read_json_if_exists, write_json_atomically
from ...utils.model_modes import derive_seed, use_eval_mode
from ..collectives import call_on_main_process, sum_across_processes
from ..lora import get_base_model
from ..losses import is_causal_lm
from ..sharding import get_local_shard, has_nonzero_values, is_sharded_model, reshard_model
from .prompts import build_prompts
from .sources import IndexedSource, is_indexable
lazy from ..retention_mixin import RetentionMixin

type Sample = dict[str, list[int]]

_CHUNK_SIZE = 64  # Samples that have one seed and one cache file.
_LENGTH_PROBE_SIZE = 100  # training examples
_MIN_LENGTH, _MAX_LENGTH = 16, 1024


class SampledSource:
    """The source of `replay_dataset="self"`. It is empty until `generate_samples` or `set_samples` is called.

    Attributes:
        samples: The held-out samples, then the others.
    """

    def __init__(self, trainer: RetentionMixin) -> None:
        if not is_causal_lm(model := get_base_model(trainer.model)):
            raise InputError(
                f"replay_dataset='self' requires a causal language model, not {type(model).__name__}; pass a"
                " dataset"
            )
        self._trainer = trainer
        self.set_samples([])

    def set_samples(self, samples: list[Sample]) -> None:
        """Replace the samples."""
        held_out_count = min(self._trainer.retention_config.replay_eval_samples, len(samples))
        self._source = IndexedSource(samples, range(held_out_count), self._trainer.args.seed)
        self.samples, self.held_out, self.size = samples, self._source.held_out, self._source.size

    def generate_samples(self, count: int) -> None:
        """Sample the held-out examples and `count` more from the current weights. Every process must call."""
        config = self._trainer.retention_config
        total_count = config.replay_eval_samples + min(count, config.self_replay_samples)
        self.set_samples(load_or_generate_samples(self._trainer, total_count))

    def draw_examples(self, draw_index: int, count: int) -> list[Any]:
        """Return `count` random samples, or all if there are fewer."""
        return self._source.draw_examples(draw_index, count)


def load_or_generate_samples(trainer: RetentionMixin, count: int) -> list[Sample]:
    """Return `count` sequences of equal length. They do not depend on the number of processes.

    Each chunk is cached as soon as it is complete, so an interrupted or a longer run generates only the rest.
    """
    args, model = trainer.args, trainer.model
    prompts = build_prompts(trainer)
    length = _compute_sample_length(trainer, max(map(len, prompts)))
    config = get_base_model(model).config.to_diff_dict() | {"transformers_version": None}
    key = compute_fingerprint(
        _compute_checksums(model), repr(sorted(config.items())), prompts, length, args.seed
    )
    directory = cached_assets_path("hf-syntax", subfolder="self-replay") / key
    files = [directory / f"{index}.json" for index in range(ceil(count / _CHUNK_SIZE))]
    chunks = call_on_main_process(lambda: list(map(read_json_if_exists, files)))
    rounds = list(
        batched((index for index, chunk in enumerate(chunks) if not chunk), args.world_size, strict=False)
    )
    is_quiet = args.disable_tqdm or args.process_index > 0 or not rounds
    for indices in tqdm(rounds, "Sampling replay text", leave=False, disable=is_quiet):
        # A spare process repeats a chunk, because under FSDP the others need its shards.
        seeds = (args.seed, indices[args.process_index % len(indices)])
        new_chunks = gather_object([_generate_chunk(trainer, prompts, length, seeds)])
        for index, chunk in zip(indices, new_chunks, strict=False):
            chunks[index] = chunk
            if trainer.is_world_process_zero():
                write_json_atomically(files[index], chunk)
    return list(chain.from_iterable(chunks))[:count]


def _compute_sample_length(trainer: RetentionMixin, prompt_length: int) -> int:
    """Match the training examples, so that replay's share of the examples is its share of the time."""
    if (length := trainer.retention_config.self_replay_length) is None:
        lengths = call_on_main_process(lambda: _list_example_lengths(trainer.train_dataset))
        length = min(max(round(fmean(lengths or [0])), prompt_length + _MIN_LENGTH), _MAX_LENGTH)
    config = get_base_model(trainer.model).config.get_text_config()
    if (length := min(length, getattr(config, "max_position_embeddings", None) or length)) <= prompt_length:
        raise InputError(f"`self_replay_length` ({length}) must exceed the prompt's {prompt_length} tokens")
    return length


def _list_example_lengths(dataset: Any) -> list[int]:
    if is_indexable(dataset):  # It may be sorted by length.
        indices = np.linspace(0, len(dataset) - 1, min(len(dataset), _LENGTH_PROBE_SIZE), dtype=int)
        dataset = [dataset[index] for index in indices.tolist()]
    examples = islice(dataset or (), _LENGTH_PROBE_SIZE)
    return [len(item["input_ids"]) for item in examples if isinstance(item, Mapping) and "input_ids" in item]


def _compute_checksums(model: nn.Module) -> list[int]:
    """Sum the bits of each weight. Unlike a hash, that needs no copy and is the same for any sharding."""
    reshard_model(model)
    sums = []
    for name, weight in model.named_parameters():
        # A new adapter has no effect: its second factor is zero, and then its random first one is irrelevant.
        if "lora_A" in name and not has_nonzero_values(model.get_parameter(name.replace("lora_A", "lora_B"))):
            continue
        shard = get_local_shard(weight).reshape(-1)
        integers = shard.view(torch.int16 if shard.itemsize > 1 else torch.int8)
        total = sum(int(block.sum()) for block in integers.split(2**24))  # `sum` casts its input to int64.
        sums.append(sum_across_processes([total])[0] if isinstance(weight, DTensor) else total)
    return [total for total in sums if total]


def _generate_chunk(
    trainer: RetentionMixin, prompts: list[list[int]], length: int, seeds: tuple[int, int]
) -> list[Sample]:
    """Generate equally many samples for each prompt, interleaved. The prompts have no labels."""
    model, device = trainer.model, trainer.args.device
    if is_sharded_model(model) and "generate" not in vars(model):
        register_fsdp_forward_method(model, "generate")
    groups = []
    with (
        use_eval_mode(model),
        _use_plain_sampling(get_base_model(model), length),
        trainer.accelerator.autocast(),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
    ):
        torch.manual_seed(derive_seed(*seeds))
        for prompt in prompts:
            input_ids = torch.tensor([prompt] * (_CHUNK_SIZE // len(prompts)), device=device)
            rows = model.generate(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)).tolist()
            ignored = [IGNORE_INDEX] * len(prompt)
            groups.append([{"input_ids": row, "labels": ignored + row[len(prompt) :]} for row in rows])
    reshard_model(model)
    return list(chain.from_iterable(zip(*groups, strict=True)))


@contextmanager
def _use_plain_sampling(model: Any, length: int) -> Iterator[None]:
    """Sample the model's own distribution. Text continues after an end token, as packed documents do."""
    original_config = model.generation_config
    model.generation_config = GenerationConfig(do_sample=True, top_k=0, max_length=length, use_cache=True)
    try:
        yield
    finally:
        model.generation_config = original_config
