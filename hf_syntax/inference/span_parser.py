"""Decode constituency trees from a span parser: the k best, or a sample without replacement."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from ..corpora.constituency.brackets import LabeledSpan, build_tree, extract_spans, get_words, parse_tree
from ..corpora.conventions import WordConventions
from ..corpora.parser_input import SentenceWords
from ..errors import InputError
from ..models.parser.chart import Chart, Derivation
from ..models.parser.model import SpanParser
from ..models.parser.viterbi import backtrack_best_derivation, fill_viterbi_charts
from ..utils.model_modes import check_finite, use_eval_mode
from ..utils.transfers import HostCopy, iter_prefetched
from .parser_batches import ScoredBatch, iter_scored_batches

MAX_CHART_WORDS = 1_000  # A chart takes quadratic memory and cubic time in the number of words.
# A chunk of sentences is sorted into batches by length, and all of its trees are held in memory.
_MAX_CHUNK_SENTENCES = 1_000
_MAX_CHUNK_TREES = 20_000

type _IndexedDerivations = Iterator[tuple[int, list[Derivation]]]  # with the index of their sentence


class ScoredTree(NamedTuple):
    """A constituency tree with its score.

    Attributes:
        tree: The tree in bracket notation, on one line and without part-of-speech tags.
        score: A span parser's sum of span scores, or a language model's log-probability in nats.
    """

    tree: str
    score: float


@dataclass(frozen=True)
class ChartParser:
    """Decodes exact k-best trees or samples from the span scores of a trained parser.

    Args:
        model: A model of `AutoModelForConstituencyParsing`.
        tokenizer: The model's tokenizer.
        seed: If set, trees are sampled without replacement, in proportion to the exponential of their score.
            The samples of a sentence depend only on the seed and its words.

    Examples:
        >>> from hf_syntax import AutoModelForConstituencyParsing, ChartParser
        >>> from transformers import AutoTokenizer
        >>> model = AutoModelForConstituencyParsing.from_pretrained("runs/parser")
        >>> parser = ChartParser(model, AutoTokenizer.from_pretrained("runs/parser"))
        >>> (trees,) = parser.parse([["The", "market", "rose", "."]])
        >>> best_tree = trees[0].tree
    """

    model: SpanParser
    tokenizer: PreTrainedTokenizerBase
    seed: int | None = None

    @property
    def conventions(self) -> WordConventions:
        """The word tokenization and quotation marks of the parser's training treebank."""
        return WordConventions.from_config_or_tokenizer(self.model.config)

    def get_model_input(self, words: SentenceWords) -> list[str]:
        """Return the words as `parse` takes them."""
        return words.normalized

    def parse(self, sentences: Iterable[Sequence[str]], count: int = 1) -> Iterator[list[ScoredTree]]:
        """Parse tokenized sentences.

        Args:
            sentences: The words of each sentence, tokenized as in the training treebank.
            count: The number of distinct trees for each sentence.

        Yields:
            The trees of each sentence, best first unless they are sampled. There are fewer than `count` only
            if the sentence has no more trees.

        Raises:
            InputError: A sentence is empty or has more than 1,000 words.

        Examples:
            >>> from hf_syntax import AutoModelForConstituencyParsing, ChartParser
            >>> from transformers import AutoTokenizer
            >>> model = AutoModelForConstituencyParsing.from_pretrained("runs/parser")
            >>> parser = ChartParser(model, AutoTokenizer.from_pretrained("runs/parser"), seed=0)
            >>> (samples,) = parser.parse([["The", "market", "rose", "."]], count=3)
            >>> len({sample.tree for sample in samples})
            3
        """
        sentences = list(sentences)
        for number, words in enumerate(sentences, 1):
            if not 0 < len(words) <= MAX_CHART_WORDS:
                raise InputError(
                    f"sentence {number} has {len(words):,} words; the parser takes 1 to {MAX_CHART_WORDS:,}"
                )
        chunk_size = min(max(_MAX_CHUNK_TREES // max(count, 1), 1), _MAX_CHUNK_SENTENCES)
        for chunk in batched(sentences, chunk_size, strict=False):
            yield from self._parse_chunk(chunk, count)

    def _parse_chunk(self, sentences: Sequence[Sequence[str]], count: int) -> list[list[ScoredTree]]:
        labels, trees = ["", *self.model.config.span_labels], {}
        with use_eval_mode(self.model):
            if count == 1 and self.seed is None:
                results = self._iter_viterbi_derivations(sentences)
            else:
                results = self._iter_chart_derivations(sentences, count)
            for index, derivations in results:
                trees[index] = [_build_scored_tree(item, labels, sentences[index]) for item in derivations]
        return [trees[index] for index in range(len(sentences))]

    def _iter_viterbi_derivations(self, sentences: Sequence[Sequence[str]]) -> _IndexedDerivations:
        """Fill the charts on the device, and follow their backpointers while it works on the next batch."""

        def start_decoding(batch: ScoredBatch) -> tuple[list[int], HostCopy]:
            charts = fill_viterbi_charts(
                batch.scores, batch.inputs["packing"].span_indices, batch.inputs["word_starts"].shape
            )
            return batch.indices, HostCopy(batch.scores.max(), *charts)

        batches = iter_scored_batches(self.model, self.tokenizer, sentences)
        for indices, copy in iter_prefetched(map(start_decoding, batches)):
            max_score, *charts = copy.wait_for_arrays()
            check_finite(max_score)
            for index, *chart in zip(indices, *charts, strict=True):
                yield index, [backtrack_best_derivation(len(sentences[index]), *chart)]

    def _iter_chart_derivations(self, sentences: Sequence[Sequence[str]], count: int) -> _IndexedDerivations:
        """Decode each sentence on the host, while the device scores the next batch."""
        batches = iter_scored_batches(self.model, self.tokenizer, sentences)
        for indices, copy in iter_prefetched((batch.indices, HostCopy(batch.scores)) for batch in batches):
            (batch_scores,), end = copy.wait_for_arrays(), 0
            for index in indices:
                words, rng = sentences[index], None
                start, end = end, end + len(words) * (len(words) + 1) // 2
                if self.seed is not None:  # Seeding from the words makes samples independent of the batch.
                    rng = np.random.default_rng([self.seed % 2**64, zlib.crc32(" ".join(words).encode())])
                chart = Chart(check_finite(batch_scores[start:end]), len(words), rng)
                yield index, chart.decode_derivations(count)


def _build_scored_tree(derivation: Derivation, labels: Sequence[str], words: Sequence[str]) -> ScoredTree:
    spans = (LabeledSpan(start, end, labels[label_id]) for start, end, label_id in derivation.spans)
    return ScoredTree(build_tree(spans, words), derivation.score)


def restore_word_forms(trees: Sequence[ScoredTree], words: SentenceWords) -> list[ScoredTree]:
    """Undo the normalization of the leaves, such as that of quotation marks.

    Args:
        trees: Trees with one leaf for each of `words.forms`.
        words: The sentence of these trees.

    Returns:
        The same trees with `words.forms` as their leaves.
    """
    if not trees or get_words(parse_tree(trees[0].tree)) == words.forms:
        return list(trees)
    return [ScoredTree(build_tree(extract_spans(tree), words.forms), score) for tree, score in trees]
