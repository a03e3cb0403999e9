"""Benchmarks of GLUE fine-tuning and of keyphrase tagging."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from tempfile import gettempdir

import numpy as np
import torch
from torch import nn
from transformers import Trainer, TrainingArguments

from hf_syntax.corpora.benchmarks.classification import LabeledExample, read_glue
from hf_syntax.corpora.documents import Document, read_documents
from hf_syntax.inference.keyphrases import KeyphraseExtractor, ScoredSpans, select_spans
from hf_syntax.models.loading import ModelKind, load_model
from hf_syntax.trainers.fine_tuning import FineTuner, FineTuningConfig
from hf_syntax.utils.model_modes import clone_weights

from .baseline_tagger import BaselineTagger
from .encoder import BATCH_SIZE, BATCHES_PER_POOL, select_length_grouped_batches
from .encoder_steps import build_trainer_step
from .measuring import TRAINING_FLOPS_PER_WEIGHT, Metrics, measure_peak_flops, measure_seconds, time_call
from .trained_models import resolve_flag

DOCUMENTS_PER_BATCH = 25
GLUE_TASKS = ("cola", "rte", "mrpc")

type _DocumentScorer = Callable[[Sequence[Document]], list[ScoredSpans]]


class DownstreamBenchmark:
    """Compares fine-tuning with `transformers.Trainer`, and tagging with the method of UCPhrase."""

    def __init__(self, args: Namespace) -> None:
        self.args = args

    def measure_glue_finetune(self) -> Metrics:
        """Time fine-tuning steps on each of `GLUE_TASKS`. `ratio` is CoLA's, against the fastest baseline."""
        metrics = {
            f"{name}_{task}": value
            for task in GLUE_TASKS
            for name, value in self._measure_fine_tuning(task).items()
        }
        return {"ratio": metrics["ratio_cola"]} | metrics

    def measure_keyphrase_tagging(self) -> Metrics:
        """Time tagging from words to selected spans, including tokenization.

        Raises:
            RuntimeError: If the baseline selects other spans.
        """
        args = self.args
        extractor = KeyphraseExtractor(*load_model(resolve_flag(args, "tagger"), ModelKind.KEYPHRASE_TAGGER))
        baseline, threshold = BaselineTagger(extractor, args.model), extractor.model.config.threshold
        sample_size = 1 + DOCUMENTS_PER_BATCH * args.batches
        warmup_document, *documents = Random(args.seed).choices(read_documents(args.abstracts), k=sample_size)

        def score_with_extractor(batch: Sequence[Document]) -> list[ScoredSpans]:
            return [sentence for _, sentences in extractor.score_documents(batch) for sentence in sentences]

        def score_with_baseline(batch: Sequence[Document]) -> list[ScoredSpans]:
            return baseline.score_sentences([words for document in batch for words in document.get_words()])

        def tag_documents(score_documents: _DocumentScorer) -> tuple[list, np.ndarray]:
            sentences = score_documents(documents)
            selected_spans = [select_spans(candidates, scores, threshold) for candidates, scores in sentences]
            return selected_spans, np.concatenate([scores for _, scores in sentences])

        score_with_extractor([warmup_document])
        (spans, probabilities), optimized_seconds = time_call(tag_documents, score_with_extractor)
        score_with_baseline([warmup_document])
        (baseline_spans, baseline_probabilities), baseline_seconds = time_call(
            tag_documents, score_with_baseline
        )
        if spans != baseline_spans:
            raise RuntimeError("KeyphraseExtractor and the baseline selected different spans")
        return {
            "ratio": baseline_seconds / optimized_seconds,
            "sentences_per_second": len(spans) / optimized_seconds,
            "sentences": len(spans),
            "phrases": sum(map(len, spans)),
            "probability_difference": float(np.abs(probabilities - baseline_probabilities).max()),
        }

    def _measure_fine_tuning(self, task: str) -> Metrics:
        """Time complete optimizer steps. The implementations alternate on the same random batches."""
        args, examples = self.args, read_glue(task, self.args.glue).train
        config, rng = FineTuningConfig(batch_size=BATCH_SIZE, bf16=args.bf16), Random(args.seed)
        batches = [rng.choices(range(len(examples)), k=config.batch_size) for _ in range(args.batches)]
        tuner = FineTuner(
            *load_model(args.model, ModelKind.SEQUENCE_CLASSIFIER, num_labels=2),
            [example.texts for example in examples],
            config,
        )
        optimizer = tuner.begin_training()

        def run_optimized_step(indices: Sequence[int]) -> None:
            tuner.backward(indices, torch.tensor([examples[index].label for index in indices]))
            optimizer.step(config.learning_rate)

        run_baseline_step = self._build_baseline_step(examples, tuner.max_length)
        steps: dict[str, Callable[[Sequence[int]], None]] = {
            "optimized": run_optimized_step,
            "fixed_padding": partial(run_baseline_step, "max_length"),
            "dynamic_padding": partial(run_baseline_step, "longest"),
        }
        for run_step in steps.values():
            run_step(batches[0][:2])  # Allocates the optimizer state.
        lengths = list(map(len, tuner.inputs["input_ids"]))
        pool = rng.choices(range(len(examples)), k=BATCH_SIZE * BATCHES_PER_POOL)
        grouped_batches = [
            [pool[index] for index in indices]
            for indices in select_length_grouped_batches([lengths[index] for index in pool], args.batches)
        ]
        seconds = dict.fromkeys([*steps, "length_grouped"], 0.0)
        for indices, grouped_indices in zip(batches, grouped_batches, strict=True):
            for name, run_step in steps.items():
                seconds[name] += measure_seconds(run_step, indices)
            seconds["length_grouped"] += measure_seconds(steps["dynamic_padding"], grouped_indices)

        token_count, grouped_token_count = (
            sum(lengths[index] for indices in group for index in indices)
            for group in (batches, grouped_batches)
        )
        seconds["length_grouped"] *= token_count / grouped_token_count  # They contain other examples.
        optimized_seconds = seconds.pop("optimized")
        ratios = {f"ratio_to_{name}": value / optimized_seconds for name, value in seconds.items()}
        layers = (layer for layer in tuner.model.modules() if isinstance(layer, nn.Linear))
        flop_count = TRAINING_FLOPS_PER_WEIGHT * sum(layer.weight.numel() for layer in layers) * token_count
        peak_flops = measure_peak_flops(tuner.model.device, torch.bfloat16 if args.bf16 else torch.float32)
        return {
            "ratio": min(ratios.values()),
            **ratios,
            "ours_seconds": optimized_seconds / len(batches),
            "matrix_product_share": flop_count / optimized_seconds / peak_flops,
        }

    def _build_baseline_step(
        self, examples: Sequence[LabeledExample], max_length: int
    ) -> Callable[[str, Sequence[int]], None]:
        """Build a `transformers.Trainer` step that takes a padding strategy and indices into `examples`."""
        model, tokenizer = load_model(self.args.model, ModelKind.SEQUENCE_CLASSIFIER, num_labels=2)
        clone_weights(model)  # `FineTuner` does the same, so neither side trains memory-mapped weights.
        training_args = TrainingArguments(
            gettempdir(), bf16=self.args.bf16, use_cpu=model.device.type == "cpu"
        )
        run_trainer_step = build_trainer_step(Trainer(model, training_args))

        def run_step(padding: str, indices: Sequence[int]) -> None:
            text_columns = map(list, zip(*(examples[index].texts for index in indices), strict=True))
            inputs = tokenizer(
                *text_columns, padding=padding, truncation=True, max_length=max_length, return_tensors="pt"
            )
            labels = torch.tensor([examples[index].label for index in indices])
            run_trainer_step({**inputs, "labels": labels}, {})

        return run_step
