"""Benchmarks of the word measures, of large word tables, and of pseudo-log-likelihood."""

import random
import tracemalloc
from argparse import Namespace
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any

import pandas as pd
import torch
from transformers import AutoModelForMaskedLM

from hf_syntax import Scorer
from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.inference.measures import PSEUDO_LOG_LIKELIHOOD
from hf_syntax.inference.scorer import list_supported_measures

from .measuring import Metrics, measure_seconds, time_call

SENTENCES_PER_BATCH = 12
SCALE_FACTOR = 10
REPEAT_COUNT = 2


class WordMeasureBenchmark:
    """Runs `Scorer` on random sentences of the dev trees."""

    def __init__(self, args: Namespace) -> None:
        self.args = args

    @cached_property
    def texts(self) -> list[str]:
        """The distinct sentences, shuffled."""
        texts = sorted({tree.text for tree in read_trees(self.args.trees, default_split="dev")})
        return random.Random(self.args.seed).sample(texts, len(texts))

    def measure_word_measures(self) -> Metrics:
        """Divide the time of all measures by that of surprisal alone, for a frozen SET and a plain model."""
        table, metrics = self._make_word_table(SENTENCES_PER_BATCH * self.args.batches), {}
        for prefix, name in (("set", self.args.frozen_set), ("stock", self.args.stock)):
            scorer = Scorer.from_pretrained(name)
            score_table = partial(scorer.score_table, word_column="word", sentence_column="item")
            score_all = partial(score_table, measures=list_supported_measures(scorer.model.config))
            score_all(table)  # The first run also fills the caches of words and of the allocator.
            runs = [
                [measure_seconds(score, table) for score in (score_table, score_all)]
                for _ in range(REPEAT_COUNT)
            ]
            seconds, all_seconds = map(min, zip(*runs, strict=True))
            metrics[f"{prefix}_relative_time"] = all_seconds / seconds
            metrics[f"{prefix}_words_per_second"] = len(table) / seconds
        return metrics | {"words": float(len(table))}

    def measure_word_table(self) -> Metrics:
        """Compare the time and the Python memory of a table with those of one that is ten times as long."""
        scorer = Scorer.from_pretrained(self.args.stock)
        score_table = partial(scorer.score_table, word_column="word", sentence_column="item")
        count = 2 * SENTENCES_PER_BATCH * self.args.batches
        small, large = self._make_word_table(count), self._make_word_table(SCALE_FACTOR * count)
        score_table(small[:5])
        seconds = [measure_seconds(score_table, table) / len(table) for table in (small, large)]
        peaks = []
        for table in (small, large):
            tracemalloc.start()
            score_table(table)
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
        return {
            "relative_time": SCALE_FACTOR * seconds[1] / seconds[0],
            "bytes_per_added_row": (peaks[1] - peaks[0]) / (len(large) - len(small)),
            "words": float(len(large)),
        }

    def measure_pseudo_log_likelihood(self) -> Metrics:
        """Compare with one batch for each sentence, in which the model computes the logits of all tokens."""
        scorer = Scorer.from_pretrained(self.args.model, measures=PSEUDO_LOG_LIKELIHOOD)
        model = AutoModelForMaskedLM.from_pretrained(self.args.model).to(scorer.model.device)
        run_baseline = partial(_compute_pseudo_log_likelihoods, model, scorer.tokenizer)
        texts = self.texts[: SENTENCES_PER_BATCH * self.args.batches]
        scorer.surprisal("It is.")
        run_baseline(["It is."])
        outputs, seconds = time_call(scorer.surprisal, texts)
        expected, baseline_seconds = time_call(run_baseline, texts)
        actual = [sum(output.measures[PSEUDO_LOG_LIKELIHOOD]) for output in outputs]
        return {
            "ratio": baseline_seconds / seconds,
            "words_per_second": sum(len(output.words) for output in outputs) / seconds,
            "score_difference": max(
                abs(first - second) for first, second in zip(actual, expected, strict=True)
            ),
        }

    def _make_word_table(self, sentence_count: int) -> pd.DataFrame:
        texts = islice(cycle(self.texts), sentence_count)
        return pd.DataFrame(
            [(item, word) for item, text in enumerate(texts) for word in text.split()],
            columns=["item", "word"],
        )


@torch.no_grad()
def _compute_pseudo_log_likelihoods(model: Any, tokenizer: Any, texts: Sequence[str]) -> list[float]:
    totals = []
    for encoding in map(tokenizer, texts):
        input_ids = torch.tensor(encoding.input_ids, device=model.device)
        word_ids = input_ids.new_tensor([-1, *encoding.word_ids()[1:-1], -1])
        is_masked = (word_ids[:, None] == word_ids).triu()[1:-1]
        logits = model(input_ids.where(~is_masked, tokenizer.mask_token_id)).logits
        log_probs = logits.diagonal(1)[:, : len(is_masked)].T.log_softmax(1)
        totals.append(log_probs.gather(1, input_ids[1:-1, None]).sum().item())
    return totals
