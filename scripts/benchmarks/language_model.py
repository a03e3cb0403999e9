"""Benchmarks of SET training and sampling against the segmented baseline, and of long documents."""

import gc
import random
from argparse import Namespace
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from hf_syntax import SETConfig, SETForCausalLM, TreeActionTokenizer, TreeCollator, encode_trees
from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.models.set.transitions import TransitionSystem
from hf_syntax.utils.batching import TokenBudgetSampler
from hf_syntax.utils.cpu_kernels import apply_fast_dropout
from hf_syntax.utils.transfers import get_default_device

from .measuring import (
    TRAINING_FLOPS_PER_WEIGHT,
    Metrics,
    TensorMemoryTracker,
    measure_peak_flops,
    measure_seconds,
)
from .segmented_set import DenseSegment, SegmentedBaseline, build_dense_segments, iter_segment_batches

# The authors' batch size. At the fastest segment length, it holds about as many trees as `BATCH_TOKENS`.
BASELINE_BATCH_SIZE = 64
FASTEST_SEGMENT_LENGTH = 64
# The segment length in the authors' released configuration.
RELEASED_SEGMENT_LENGTH = 256
BATCH_TOKENS = 2048
WARMUP_STEPS = 2


class LanguageModelBenchmark:
    """Measures untrained SETs of hidden size `--width` on the trees of `--trees`."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.device = get_default_device()
        self.rows, self.tokenizer, self.examples = load_training_examples(args)
        gc.freeze()  # The training commands do the same. It applies to the baselines too.
        self.autocast = partial(torch.autocast, self.device.type, torch.bfloat16, enabled=args.bf16)

    def measure_set_train(self) -> Metrics:
        """Compare training throughput with 4 and with 16 layers. The main ratio is the lower of the two."""
        metrics_by_depth = {layer_count: self._measure_training(layer_count) for layer_count in (4, 16)}
        return {"ratio": min(metrics["ratio"] for metrics in metrics_by_depth.values())} | {
            f"{name}_{layer_count}_layers": value
            for layer_count, metrics in metrics_by_depth.items()
            for name, value in metrics.items()
        }

    def measure_set_generate(self) -> Metrics:
        """Compare sampling throughput with batch sizes 1 and `--sample_batch`."""
        model, batch_size = self._build_model(16).eval(), self.args.sample_batch
        metrics = self._measure_sampling(model, 1, tree_count=5 * self.args.batches, baseline_step_count=4)
        batch_metrics = self._measure_sampling(model, batch_size, tree_count=2 * batch_size)
        return metrics | {f"{name}_batch_{batch_size}": value for name, value in batch_metrics.items()}

    def measure_set_document(self) -> Metrics:
        """Measure a training step on one document of average length, and on one of ten times that length."""
        metrics = {}
        sentences_per_document = round(len(self.rows) / len({row["document"] for row in self.rows}))
        for architecture in ("set", "txl-trees"):
            model = self._build_model(4, architecture=architecture)
            for scale in (1, 10):
                rows = islice(cycle(self.rows), scale * sentences_per_document)
                examples = encode_trees(
                    (row | {"document": ""} for row in rows), self.tokenizer, documents=True
                )
                run_step = self._build_training_step(model, partial(self._compute_loss, model))
                run_step(examples)  # Allocates the optimizer state.
                with TensorMemoryTracker() as memory:
                    run_step(examples)
                prefix = f"{architecture}_{scale}x"
                metrics[f"{prefix}_tokens"] = float(len(examples[0]["input_ids"]))
                metrics[f"{prefix}_seconds"] = median(measure_seconds(run_step, examples) for _ in range(3))
                metrics[f"{prefix}_megabytes"] = memory.peak / 1e6
        return metrics

    def _measure_training(self, layer_count: int) -> Metrics:
        timed_step_count = 3 * self.args.batches
        step_count = WARMUP_STEPS + timed_step_count
        batches = sample_batches(self.examples, BATCH_TOKENS, step_count, self.args.seed)
        model = self._build_model(layer_count)
        baseline_model = self._build_baseline_model(layer_count, FASTEST_SEGMENT_LENGTH)
        segmented_trees = [
            build_dense_segments(baseline_model.config, example["input_ids"].tolist())
            for batch in batches
            for example in batch
        ]
        # The baseline gets the same trees twice, so that none of its timed batches has an empty row.
        baseline_batches = list(
            islice(iter_segment_batches(segmented_trees * 2, BASELINE_BATCH_SIZE, self.device), step_count)
        )
        loss_difference = self._compute_loss_difference(
            baseline_model, batches[0], segmented_trees[: len(batches[0])]
        )

        baselines = {
            "baseline": SegmentedBaseline(baseline_model, BASELINE_BATCH_SIZE),
            "fast_dropout": SegmentedBaseline(
                deepcopy(baseline_model), BASELINE_BATCH_SIZE, apply_fast_dropout
            ),
        }
        steps = {"optimized": self._build_training_step(model, partial(self._compute_loss, model))} | {
            name: self._build_training_step(baseline.model, partial(_compute_baseline_loss, baseline))
            for name, baseline in baselines.items()
        }
        step_seconds: dict[str, list[float]] = {name: [] for name in steps}
        for batch, baseline_batch in zip(batches, cycle(baseline_batches), strict=False):
            for name, run_step in steps.items():
                step_seconds[name].append(
                    measure_seconds(run_step, baseline_batch if name in baselines else batch)
                )
        seconds = {name: sum(values[WARMUP_STEPS:]) for name, values in step_seconds.items()}

        timed_examples = [example for batch in batches[WARMUP_STEPS:] for example in batch]
        trees_per_second = len(timed_examples) / seconds["optimized"]
        trees_per_segment = len(segmented_trees) / sum(map(len, segmented_trees))
        baseline_tree_count = timed_step_count * BASELINE_BATCH_SIZE * trees_per_segment
        dtype = torch.bfloat16 if self.args.bf16 else torch.float32
        peak_flops = measure_peak_flops(self.device, dtype)
        ratios = {
            "ratio_with_pytorch_dropout": trees_per_second * seconds["baseline"] / baseline_tree_count,
            "ratio_with_our_dropout": trees_per_second * seconds["fast_dropout"] / baseline_tree_count,
        }
        return {
            "ratio": min(ratios.values()),
            **ratios,
            "trees_per_second": trees_per_second,
            "share_of_matrix_rate": count_training_flops(model.config, timed_examples)
            / seconds["optimized"]
            / peak_flops,
            "matrix_gigaflops": peak_flops / 1e9,
            "loss_difference": loss_difference,
        }

    @torch.no_grad()
    def _compute_loss_difference(
        self,
        model: SETForCausalLM,
        examples: Sequence[Any],
        segmented_trees: Sequence[Sequence[DenseSegment]],
    ) -> float:
        """Compare the mean loss of `model` with that of the baseline on the same weights and trees."""
        batch_size = 8
        baseline = SegmentedBaseline(model.eval(), batch_size)
        batches = iter_segment_batches(segmented_trees, batch_size, self.device)
        summed_baseline_loss = sum(baseline.compute_summed_loss(batch).item() for batch in batches)
        loss = self._compute_loss(model, examples).item()
        model.train()
        return abs(loss - summed_baseline_loss / _count_predictions(examples))

    @torch.no_grad()
    def _measure_sampling(
        self, model: SETForCausalLM, batch_size: int, tree_count: int, baseline_step_count: int = 1
    ) -> Metrics:
        """Random weights would rarely sample a bracket, so `generate` is forced to follow treebank trees."""
        examples = list(islice(cycle(self.examples), tree_count))
        collator = TreeCollator(self.tokenizer)
        target_batches = [
            collator(examples[start : start + batch_size])["input_ids"]
            for start in range(0, tree_count, batch_size)
        ]
        baseline = SegmentedBaseline(
            self._build_baseline_model(16, RELEASED_SEGMENT_LENGTH).eval(), batch_size
        )
        first_segments = [
            build_dense_segments(baseline.model.config, example["input_ids"].tolist())[:1]
            for example in examples[:batch_size]
        ]
        baseline_batch = next(iter_segment_batches(first_segments, batch_size, self.device))

        def sample_with_generate(target_ids: Tensor) -> None:
            options: dict[str, Any] = {
                "do_sample": True,
                "top_k": 0,
                "max_length": max(target_ids.shape[1], 4),
            }
            model.generate(
                target_ids[:, :1], logits_processor=[_ForcedTokensProcessor(target_ids)], **options
            )

        def sample_with_baseline() -> None:
            # The baseline recomputes the complete segment for each action, so a few steps give its rate.
            for position in range(baseline_step_count):
                _sample_tokens(baseline.compute_logits(baseline_batch, update_memory=False)[:, position])

        optimized_seconds = baseline_seconds = 0.0
        with self.autocast():
            sample_with_generate(target_batches[0].to(self.device))
            sample_with_baseline()
            for target_ids in target_batches:
                optimized_seconds += measure_seconds(sample_with_generate, target_ids.to(self.device))
                baseline_seconds += measure_seconds(sample_with_baseline)
        actions_per_second = _count_predictions(examples) / optimized_seconds
        # This assumes, in the baseline's favor, that none of its rows finishes early.
        baseline_actions_per_second = (
            len(target_batches) * baseline_step_count * batch_size / baseline_seconds
        )
        return {
            "ratio": actions_per_second / baseline_actions_per_second,
            "actions_per_second": actions_per_second,
        }

    def _build_model(self, layer_count: int, **config_kwargs: Any) -> SETForCausalLM:
        torch.manual_seed(self.args.seed)
        sizes = {"hidden_size": self.args.width, "intermediate_size": 4 * self.args.width}
        config = SETConfig.for_tokenizer(
            self.tokenizer, num_hidden_layers=layer_count, **sizes, **config_kwargs
        )
        return SETForCausalLM(config).to(self.device)

    def _build_baseline_model(self, layer_count: int, segment_length: int) -> SETForCausalLM:
        return self._build_model(layer_count, segment_length=segment_length, max_stack_memory=segment_length)

    def _compute_loss(self, model: SETForCausalLM, examples: Sequence[Any]) -> Tensor:
        return model(**TreeCollator(self.tokenizer, config=model.config)(examples)).loss

    def _build_training_step(
        self, model: SETForCausalLM, compute_loss: Callable[[Any], Tensor]
    ) -> Callable[[Any], None]:
        """Build a function that takes a batch and updates `model` with a new optimizer."""
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, fused=True)

        def run_step(batch: Any) -> None:
            with self.autocast():
                loss = compute_loss(batch)
            loss.backward()
            optimizer.step()
            model.zero_grad()

        return run_step


class _ForcedTokensProcessor(LogitsProcessor):
    """Raises the score of each row's next token in `target_ids` so far that sampling selects it."""

    def __init__(self, target_ids: Tensor) -> None:
        self.target_ids = target_ids

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.scatter(1, self.target_ids[:, input_ids.shape[1], None], 50.0)


def _sample_tokens(logits: Tensor) -> Tensor:
    return logits.float().softmax(dim=-1).multinomial(1)


def _compute_baseline_loss(baseline: SegmentedBaseline, batch: DenseSegment) -> Tensor:
    return baseline.compute_summed_loss(batch) / batch.labels.count_nonzero()


def _count_predictions(examples: Sequence[Any]) -> int:
    return sum(len(example["input_ids"]) - 1 for example in examples)


def load_training_examples(args: Namespace) -> tuple[list[dict[str, Any]], TreeActionTokenizer, list[Any]]:
    """Return the training rows of `--trees`, a tokenizer trained on them, and their shuffled examples."""
    rows = [tree._asdict() for tree in read_trees(args.trees, default_split="train")]
    tokenizer = TreeActionTokenizer.train(row["tree"] for row in rows)
    examples = encode_trees(rows, tokenizer)
    random.Random(args.seed).shuffle(examples)
    return rows, tokenizer, examples


def sample_batches(
    examples: Sequence[Any], batch_tokens: int, batch_count: int, seed: int
) -> list[list[Any]]:
    """Return `batch_count` batches of about `batch_tokens` tokens. They repeat if `examples` are too few."""
    sampler = TokenBudgetSampler([len(example["input_ids"]) for example in examples], batch_tokens, seed)
    return [[examples[index] for index in indices] for indices in islice(cycle(sampler), batch_count)]


def count_positions(config: SETConfig, examples: Sequence[Any]) -> int:
    """Count the positions of `examples`, in which a closing nonterminal has two."""
    token_ids = torch.cat([torch.as_tensor(example["input_ids"]) for example in examples])
    return int(TransitionSystem.from_config(config).count_positions(token_ids).sum())


def count_training_flops(config: SETConfig, examples: Sequence[Any]) -> int:
    """Count the floating-point operations that the linear layers need in a training step on `examples`.

    Padding and attention are not counted. The last layer needs keys and values at every position, but its
    other matrices only at the positions that make a prediction.
    """
    position_count = count_positions(config, examples)
    hidden_size, layer_count = config.hidden_size, config.num_hidden_layers
    key_value_weight_count = 2 * hidden_size**2
    other_weight_count = 2 * hidden_size**2 + 2 * hidden_size * config.intermediate_size
    weights_per_position = layer_count * key_value_weight_count + (layer_count - 1) * other_weight_count
    weights_per_prediction = other_weight_count + hidden_size * config.vocab_size
    return TRAINING_FLOPS_PER_WEIGHT * (
        position_count * weights_per_position + _count_predictions(examples) * weights_per_prediction
    )
