"""Benchmarks of beam search and reranking. They use trained models, because the weights shape the beam."""

import cProfile
import random
import subprocess
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import cached_property, partial
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from hf_syntax import Scorer
from hf_syntax.corpora.benchmarks.syntaxgym import join_regions, read_suites
from hf_syntax.corpora.constituency.treebank import TreebankTree, read_trees
from hf_syntax.inference.search.settings import BeamSettings
from hf_syntax.inference.span_parser import ChartParser
from hf_syntax.inference.tree_scorer import TreeWordScorer
from hf_syntax.models.loading import ModelKind, load_model
from hf_syntax.models.set.heads import DensePrediction
from hf_syntax.models.set.transitions import TransitionSystem

from .baseline_search import BaselineBackboneSearch, BaselineSearch
from .measuring import Metrics, measure_seconds, time_call
from .segmented_set import DenseSegment, SegmentedBaseline, build_dense_segments, collate_segments
from .trained_models import resolve_flag

COLD_SENTENCE = b"The committee that the mayor appointed has approved the plan."
BEAM_OPTIONS = asdict(BeamSettings())  # `Scorer` would give some models a wider beam than others.
PROPOSAL_COUNT = 300
BASELINE_BATCH_SIZE = 50
SENTENCES_PER_BATCH = {"cpu": 25}
ACCELERATOR_SENTENCES_PER_BATCH = 400


class ScoringBenchmark:
    """Compares the time and the scores of `TreeWordScorer` with those of dense baselines."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.rng = args, random.Random(args.seed)

    @cached_property
    def scorer(self) -> TreeWordScorer:
        """The scorer of the model in `--set`."""
        return TreeWordScorer(*load_model(resolve_flag(self.args, "set"), ModelKind.SET))

    def measure_beam_search(self) -> Metrics:
        """Compare word-synchronous beam search with a search that copies a dense cache per hypothesis."""
        baseline = BaselineSearch(self.scorer)
        return _compare_searches(self.scorer, baseline, self._sample_sentences(3 * self.args.batches))

    def measure_search_corpus(self) -> Metrics:
        """Measure `Scorer.surprisal` on random sentences of the dev trees, and count its Python calls."""
        scorer = Scorer(self.scorer.model, self.scorer.tokenizer, pretokenized=True, **BEAM_OPTIONS)
        texts = self._sample_dev_texts(scorer, lambda tree: " ".join(tree.words))
        with cProfile.Profile() as profile:  # This run is also the warmup.
            word_count = sum(len(output.words) for output in scorer.surprisal(texts))
        return {
            "words_per_second": word_count / measure_seconds(scorer.surprisal, texts),
            "words": float(word_count),
            "python_calls_per_word": sum(entry.callcount for entry in profile.getstats()) / word_count,
        }

    def measure_frozen_search(self) -> Metrics:
        """Measure `Scorer.surprisal` with a frozen backbone, against the same backbone fine-tuned."""
        scorer = Scorer.from_pretrained(self.args.frozen_set)
        baseline = Scorer.from_pretrained(resolve_flag(self.args, "fine_tuned_set"), **BEAM_OPTIONS)
        texts = self._sample_dev_texts(scorer, lambda tree: tree.text)
        for warm_scorer in (scorer, baseline):
            warm_scorer.surprisal("It is.")
        subset = texts[: 2 * self.args.batches]  # The baseline would take too long on all of them.
        baseline_seconds = measure_seconds(baseline.surprisal, subset)
        command = [sys.executable, "-m", "hf_syntax.cli", "surprisal", "--model", self.args.frozen_set, "-"]
        run_cold = partial(subprocess.run, command, input=COLD_SENTENCE, capture_output=True, check=True)
        word_count = sum(len(text.split()) for text in texts)
        return {
            "ratio": baseline_seconds / measure_seconds(scorer.surprisal, subset),
            "words_per_second": word_count / measure_seconds(scorer.surprisal, texts),
            "words": float(word_count),
            "baseline_words_per_second": sum(len(text.split()) for text in subset) / baseline_seconds,
            "cold_process_seconds": measure_seconds(run_cold),
        }

    def measure_backbone_search(self) -> Metrics:
        """Compare the searches on a backbone, and measure the gain from not computing all logits."""
        scorer = TreeWordScorer(*load_model(resolve_flag(self.args, "backbone_set"), ModelKind.SET))
        sentences = self._sample_sentences(self.args.batches)
        metrics = _compare_searches(scorer, BaselineBackboneSearch(scorer), sentences)
        # Ablation: the same search, with the logits of the full vocabulary at every action.
        lm_head = scorer.model.lm_head
        lm_head.predict = lambda hidden_states: DensePrediction(lm_head(hidden_states))
        ablation_seconds = measure_seconds(_score_sentences, scorer, sentences)
        optimized_seconds = metrics["words"] / metrics["words_per_second"]
        return metrics | {"ratio_to_whole_vocabulary": ablation_seconds / optimized_seconds}

    def measure_rerank(self) -> Metrics:
        """Compare scoring a parser's `PROPOSAL_COUNT` best trees with scoring them in padded batches."""
        parser = ChartParser(*load_model(resolve_flag(self.args, "parser"), ModelKind.SPAN_PARSER))
        gold_trees = read_trees(self.args.trees, default_split="dev")
        sample_size = min(4 * self.args.batches, len(gold_trees))
        sentences = [tree.words for tree in self.rng.sample(gold_trees, sample_size)]
        proposals = [[tree for tree, _ in parses] for parses in parser.parse(sentences, PROPOSAL_COUNT)]
        warmup_trees = proposals[0][:5]
        list(self.scorer.rerank([sentences[:1]], [warmup_trees]))
        self._score_with_baseline(warmup_trees)

        optimized_seconds = baseline_seconds = max_difference = 0.0
        for words, trees in zip(sentences, proposals, strict=True):
            # `rerank` returns a lazy iterator, which `list` consumes.
            reranked: list[Any]
            reranked, seconds = time_call(list, self.scorer.rerank([[words]], [trees]))
            optimized_seconds += seconds
            expected, seconds = self._score_with_baseline(trees)
            baseline_seconds += seconds
            max_difference = max(
                max_difference, *(abs(expected[tree] - score) for tree, score in reranked[0])
            )
        return {
            "ratio": baseline_seconds / optimized_seconds,
            "trees_per_second": sum(map(len, proposals)) / optimized_seconds,
            "score_difference": max_difference,
        }

    def _sample_dev_texts(self, scorer: Scorer, get_text: Callable[[TreebankTree], str]) -> list[str]:
        texts = sorted(set(map(get_text, read_trees(self.args.trees, default_split="dev"))))
        count = SENTENCES_PER_BATCH.get(scorer.model.device.type, ACCELERATOR_SENTENCES_PER_BATCH)
        return self.rng.sample(texts, min(count * self.args.batches, len(texts)))

    def _sample_sentences(self, item_count: int) -> list[list[str]]:
        """Sample SyntaxGym items from all suites, which share fewer prefixes than the items of one suite."""
        items = [item for suite in read_suites(self.args.suites) for item in suite.items]
        sampled_items = self.rng.sample(items, min(item_count, len(items)))
        return sorted(join_regions(regions).split() for item in sampled_items for regions in item.values())

    @torch.no_grad()
    def _score_with_baseline(self, trees: Sequence[str]) -> tuple[dict[str, float], float]:
        """Score `trees` in batches of similar length.

        Returns:
            The log probability of each tree, and the seconds spent, without building the dense masks.
        """
        model, tokenizer = deepcopy(self.scorer.model), self.scorer.tokenizer
        token_ids, total_seconds = time_call(lambda: {tree: tokenizer.encode_tree(tree) for tree in trees})
        system = TransitionSystem.from_config(model.config)
        lengths = {tree: int(system.count_positions(torch.tensor(token_ids[tree])).sum()) for tree in trees}
        log_probs: dict[str, float] = {}
        for batch_trees in batched(sorted(trees, key=lengths.__getitem__), BASELINE_BATCH_SIZE, strict=False):
            max_length = model.config.segment_length = lengths[batch_trees[-1]]
            segments = (build_dense_segments(model.config, token_ids[tree])[0] for tree in batch_trees)
            batch = collate_segments(segments, model.device)
            # Each tree fits in one segment, so the baseline is spared the memory.
            batch = batch._replace(
                attention_mask=batch.attention_mask[..., max_length:],
                relative_positions=batch.relative_positions[..., max_length:],
            )
            baseline = SegmentedBaseline(model, len(batch_trees))
            baseline.layer_memories = [memory[:, :0] for memory in baseline.layer_memories]
            batch_log_probs, seconds = time_call(_compute_tree_log_probs, baseline, batch)
            total_seconds += seconds
            log_probs |= dict(zip(batch_trees, batch_log_probs, strict=True))
        return log_probs, total_seconds


def _score_sentences(scorer: TreeWordScorer, sentences: Sequence[list[str]]) -> list[Any]:
    return list(scorer.score_documents([words] for words in sentences))


def _compare_searches(
    scorer: TreeWordScorer, baseline: BaselineSearch, sentences: Sequence[list[str]]
) -> Metrics:
    warmup_words = sentences[0][:2]
    baseline.compute_log_probs(warmup_words)
    _score_sentences(scorer, [warmup_words])
    actual, optimized_seconds = time_call(_score_sentences, scorer, sentences)
    expected, baseline_seconds = time_call(lambda: list(map(baseline.compute_log_probs, sentences)))
    # The last value of the baseline is for the final closing nonterminals, not for a word.
    max_difference = max(
        np.abs(np.subtract(scores.word_log_probs, log_probs[:-1])).max()
        for scores, log_probs in zip(actual, expected, strict=True)
    )
    word_count = sum(map(len, sentences))
    return {
        "ratio": baseline_seconds / optimized_seconds,
        "words_per_second": word_count / optimized_seconds,
        "words": float(word_count),
        "plain_actions_per_word": baseline.action_count / word_count,
        "surprisal_difference": max_difference.item() / np.log(2).item(),
    }


def _compute_tree_log_probs(baseline: SegmentedBaseline, batch: DenseSegment) -> list[float]:
    logits = baseline.compute_logits(batch, update_memory=False).flatten(0, 1)
    losses = functional.cross_entropy(logits, batch.labels.flatten(), ignore_index=0, reduction="none")
    return (-losses.view_as(batch.labels).sum(1, dtype=torch.float64)).tolist()
