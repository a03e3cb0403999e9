"""Benchmarks of one encoder training step. The implementations alternate on the same random batches."""

import gc
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from math import isclose
from random import Random
from statistics import median
from tempfile import gettempdir
from typing import Any

import torch
from torch import nn
from transformers import DataCollatorForLanguageModeling, set_seed

from hf_syntax.corpora.dependency.treebank import convert_to_row, read_treebank
from hf_syntax.corpora.text import read_text
from hf_syntax.models.loading import ModelKind, load_model
from hf_syntax.tokenization.parsing import DependencyCollator, encode_dependencies, label_vocabularies
from hf_syntax.tokenization.subwords import encode_texts
from hf_syntax.trainers.losses import Batch
from hf_syntax.utils.transfers import get_default_device, move_to_device

from .encoder_steps import PaddedModel, Step, StepFactory
from .measuring import (
    TRAINING_FLOPS_PER_WEIGHT,
    Metrics,
    TensorMemoryTracker,
    measure_peak_flops,
    measure_seconds,
)

BATCH_SIZE = 32
# The number of batches whose examples are sorted by length together, as by `group_by_length` in `Trainer`.
BATCHES_PER_POOL = 50

_ACCELERATOR_PASS_COUNT = 10  # A step takes only milliseconds there.

# A task batch and a replay batch.
type BatchPair = tuple[Batch, Batch]


def select_length_grouped_batches(lengths: Sequence[int], batch_count: int) -> list[list[int]]:
    """Sort a pool of examples by `lengths` into batches, and return the indices of evenly spaced ones."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__)
    starts = (
        int((index + 0.5) * BATCHES_PER_POOL / batch_count) * BATCH_SIZE for index in range(batch_count)
    )
    return [order[start : start + BATCH_SIZE] for start in starts]


class EncoderBenchmark:
    """Compares the time and the memory of a `RetentionTrainer` step with those of padded baselines.

    `ratio` is against the fastest baseline. The baselines get batches that are already on the device, and
    `RetentionTrainer` gets them on the host, as in its training loop.
    """

    def __init__(self, args: Namespace) -> None:
        set_seed(0)
        self.device = get_default_device()
        self.dtype = torch.bfloat16 if args.bf16 else torch.float32
        rows = list(map(convert_to_row, read_treebank(args.treebank, default_split="train")))
        labels = label_vocabularies(rows, ["ud"])
        self.model, tokenizer = load_model(
            args.model,
            ModelKind.DEPENDENCY_PARSER,
            "cpu",
            allow_new_head=True,
            require_mlm_head=True,
            syntax_labels=labels,
        )
        # A zero-initialized head would give the encoder no gradient.
        for weight in self.model.syntax_head.parameters():
            nn.init.normal_(weight, std=0.02)
        self.model.to(self.device)
        training_kwargs = {
            "output_dir": gettempdir(),
            "bf16": args.bf16,
            "use_cpu": self.device.type == "cpu",
            "per_device_train_batch_size": BATCH_SIZE,
            "disable_tqdm": True,
        }
        self.step_factory = StepFactory(self.model, training_kwargs)

        pool_size = BATCH_SIZE * BATCHES_PER_POOL
        # In WikiText, a line that starts with "=" is a heading.
        texts = [line for line in read_text(args.text, default_split="dev") if not line.startswith("=")]
        pools: Sequence[list[Any]] = (
            encode_dependencies(Random(args.seed).choices(rows, k=pool_size), tokenizer, labels),
            encode_texts(tokenizer, Random(args.seed).choices(texts, k=pool_size)),
        )
        self.collators = DependencyCollator(tokenizer), DataCollatorForLanguageModeling(tokenizer)
        random_indices = list(batched(range(args.batches * BATCH_SIZE), BATCH_SIZE, strict=True))
        self.random_pairs = [self._collate_pair(pools, indices, indices) for indices in random_indices]
        grouped_indices = (
            select_length_grouped_batches([len(example["input_ids"]) for example in pool], args.batches)
            for pool in pools
        )
        self.grouped_pairs = [
            self._collate_pair(pools, *indices) for indices in zip(*grouped_indices, strict=True)
        ]
        self.warmup_pair = self._collate_pair(pools, [-2, -1], [-2, -1])

    def measure_plain_step(self) -> Metrics:
        """Compare a step without retention with `transformers.Trainer`."""
        return self._compare_steps("none", self.step_factory.build_transformers_trainer_step)

    def measure_ewc_step(self) -> Metrics:
        """Compare an EWC step with one that differentiates the penalty."""
        return self._compare_steps("ewc", self.step_factory.build_autograd_ewc_step)

    def measure_pcgrad_step(self) -> Metrics:
        """Compare a PCGrad step with one on flattened gradients, and with TorchJD."""
        factory = self.step_factory
        metrics = self._compare_steps(
            "pcgrad", factory.build_flattened_pcgrad_step, torchjd=factory.build_torchjd_pcgrad_step
        )
        extra_gigabytes = metrics["ours_peak_gb"] - self._measure_gigabytes_without_retention()
        return metrics | {"extra_gradient_copies": extra_gigabytes / metrics["gradient_copy_gb"]}

    def _measure_gigabytes_without_retention(self) -> float:
        """Train on the replay batches too, so that the peak includes the same activations as with PCGrad."""
        with TensorMemoryTracker() as memory:
            run_step = self.step_factory.build_retention_trainer_step("none")
            for batch in (*self.warmup_pair, *self.random_pairs[0]):
                run_step(batch, batch)
        return memory.peak / 1e9

    def _compare_steps(
        self, retention: str, build_baseline_step: Callable[[], Step], **library_builders: Callable[[], Step]
    ) -> Metrics:
        """Time all steps. Memory is not measured for `library_builders`, which are further baselines."""
        batches_per_step = 2 if retention == "pcgrad" else 1  # Only PCGrad reads a replay batch at each step.
        loss_difference = self._check_losses_match(self.random_pairs[0][:batches_per_step])
        # The keys become part of the metric names.
        builders: dict[str, Callable[[], Step]] = {
            "ours": partial(self.step_factory.build_retention_trainer_step, retention),
            "baseline": build_baseline_step,
            **library_builders,
        }
        steps, memory_metrics = {}, {}
        device_pairs = move_to_device(self.random_pairs, self.device)
        pairs = {name: self.random_pairs if name == "ours" else device_pairs for name in builders}
        for name, build_step in builders.items():
            with TensorMemoryTracker() as memory:
                steps[name] = build_step()
                # Allocates the optimizer state and estimates the Fisher.
                steps[name](*move_to_device(self.warmup_pair, self.device))
                if name not in library_builders:
                    steps[name](*pairs[name][0])
                    memory_metrics[f"{name}_peak_gb"] = memory.peak / 1e9

        steps["length_grouped"] = steps["baseline"]
        pairs["length_grouped"] = move_to_device(self.grouped_pairs, self.device)
        seconds = self._time_steps(steps, pairs)
        del steps
        gc.collect()

        random_batches, grouped_batches = (
            [batch for pair in pairs for batch in pair[:batches_per_step]]
            for pairs in (self.random_pairs, self.grouped_pairs)
        )
        token_count, step_count = _count_tokens(random_batches), len(self.random_pairs)
        # The length-grouped batches contain other sentences, so their time is scaled to the same token count.
        seconds["length_grouped"] *= token_count / _count_tokens(grouped_batches)
        peak_flops = measure_peak_flops(self.device, self.dtype)
        optimized_seconds = seconds["ours"]
        ratios = {
            "ratio_to_padded": seconds["baseline"] / optimized_seconds,
            **{
                f"ratio_to_{name}": seconds[name] / optimized_seconds
                for name in ("length_grouped", *library_builders)
            },
        }
        return {
            "ratio": min(ratios.values()),
            **ratios,
            "ours_seconds": optimized_seconds / step_count,
            "baseline_seconds": seconds["baseline"] / step_count,
            "padded_size": sum(batch["input_ids"].numel() for batch in random_batches) / token_count,
            "matrix_product_gflops": peak_flops / 1e9,
            "matrix_product_share": sum(map(self._count_flops, random_batches))
            / optimized_seconds
            / peak_flops,
            **memory_metrics,
            "gradient_copy_gb": sum(weight.nbytes for weight in self.model.parameters()) / 1e9,
            "loss_difference": loss_difference,
        }

    def _time_steps(self, steps: dict[str, Step], pairs: dict[str, list[BatchPair]]) -> dict[str, float]:
        """Return the seconds that each step takes on all its pairs. The implementations alternate."""

        def time_pass() -> dict[str, float]:
            seconds = dict.fromkeys(steps, 0.0)
            for index in range(len(self.random_pairs)):
                for name, run_step in steps.items():
                    seconds[name] += measure_seconds(run_step, *pairs[name][index])
            return seconds

        if self.device.type == "cpu":
            return time_pass()
        time_pass()  # An accelerator selects its kernels when it first sees a shape.
        passes = [time_pass() for _ in range(_ACCELERATOR_PASS_COUNT)]
        return {name: median(seconds[name] for seconds in passes) for name in steps}

    def _collate_pair(self, pools: Sequence[list[Any]], *pool_indices: Sequence[int]) -> BatchPair:
        task_batch, replay_batch = (
            dict(collator([pool[index] for index in indices]))
            for collator, pool, indices in zip(self.collators, pools, pool_indices, strict=True)
        )
        return task_batch, replay_batch

    @torch.no_grad()
    def _check_losses_match(self, batches: Sequence[Batch]) -> float:
        """Return the largest difference between a packed and a padded loss, or raise if it is too large."""
        padded_model = PaddedModel(self.model).to(self.device).eval()
        self.model.eval()
        losses = [
            (self.model(**batch).loss.item(), padded_model(**batch)["loss"].item())
            for batch in move_to_device(batches, self.device)
        ]
        if not all(isclose(packed, padded, rel_tol=1e-4) for packed, padded in losses):
            raise RuntimeError(f"the packed and padded losses differ by more than rel_tol=1e-4: {losses}")
        return max(abs(packed - padded) for packed, padded in losses)

    def _count_flops(self, batch: Batch) -> int:
        """Count the floating-point operations of the linear layers in a step on `batch`, without padding."""
        layers = (layer for layer in self.model.base_model.modules() if isinstance(layer, nn.Linear))
        weight_use_count = _count_tokens([batch]) * sum(layer.weight.numel() for layer in layers)
        if "word_starts" not in batch:
            masked_count = int((batch["labels"] >= 0).sum())
            weight_use_count += masked_count * self.model.get_output_embeddings().weight.numel()
        return TRAINING_FLOPS_PER_WEIGHT * weight_use_count


def _count_tokens(batches: Sequence[Batch]) -> int:
    return sum(int(batch["attention_mask"].sum()) for batch in batches)
