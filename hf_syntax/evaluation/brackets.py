"""Labeled bracket scores, with the conventions of EVALB's COLLINS.prm."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from ..corpora.constituency.brackets import LabeledSpan, extract_spans
from ..corpora.constituency.treebank import UNLABELED
from ..corpora.parser_input import SentenceWords
from ..corpora.spacing import detokenize_words
from ..inference.search.proposals import Proposals
from ..inference.span_parser import ChartParser
from ..inference.tree_scorer import TreeWordScorer
from ..utils.distributed import distributed_map
from ..utils.progress import track_progress
from .intervals import compute_bootstrap_interval

_PUNCTUATION_TAGS = (",", ":", ".", "``", "''")
# For trees without tags: the characters of the words that have those tags, with all dashes and quotes.
_PUNCTUATION_CHARACTERS = frozenset(",:;.?!`'\"-…")
_PUNCTUATION_CATEGORIES = ("Pd", "Pi", "Pf")
_EQUIVALENT_LABELS = {"PRT": "ADVP"}


def evaluate_brackets(
    parser: ChartParser | TreeWordScorer,
    gold: Sequence[Mapping[str, Any]],
    proposals: Proposals | None = None,
    *,
    progress: bool = False,
) -> dict[str, Any]:
    """Parse the gold words of a treebank, and score the best tree of each sentence.

    Args:
        parser: A span parser, or a language model that generates trees.
        gold: Rows of `load_trees`.
        proposals: If set, a language model reranks these trees instead of running beam search.
        progress: Whether to show a progress bar.

    Returns:
        The result of `compute_bracket_scores`, and a description of the decoding `method`.
    """
    method = "the span parser"
    if isinstance(parser, TreeWordScorer):
        method = f"reranking {proposals.description}" if proposals else str(parser.settings)

    def parse_shard(rows: Sequence[Mapping[str, Any]]) -> Iterable[str]:
        inputs = [
            parser.get_model_input(
                SentenceWords.from_tokens(row["words"], detokenize_words(row["words"], row["tags"]))
            )
            for row in rows
        ]
        if proposals and isinstance(parser, TreeWordScorer):
            proposed_trees = proposals.propose_trees([row["words"] for row in rows])
            parses = parser.rerank(([words] for words in inputs), proposed_trees)
        else:
            parses = parser.parse(inputs)
        return (trees[0].tree for trees in track_progress(parses, len(rows), progress))

    predicted = distributed_map(parse_shard, gold)
    return compute_bracket_scores(predicted, gold) | {"method": method}


def compute_bracket_scores(predicted: Iterable[str], gold: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Compare the labeled brackets of predicted and gold trees, ignoring punctuation.

    Args:
        predicted: Bracketed trees without part-of-speech tags.
        gold: Rows of `load_trees`, with `tree`, `words` and `tags`.

    Returns:
        `f1`, `precision`, `recall` and `exact_match`, from 0 to 100; the 95% `interval` of `f1`; and the
        number of `sentences`.

    Raises:
        ValueError: The numbers of sentences or words differ.
    """
    counts = np.array([_count_brackets(tree, row) for tree, row in zip(predicted, gold, strict=True)])
    matched_count, predicted_count, gold_count = counts.sum(axis=0).tolist()
    return {
        "f1": _compute_f1(matched_count, predicted_count, gold_count),
        "precision": 100 * matched_count / max(predicted_count, 1),
        "recall": 100 * matched_count / max(gold_count, 1),
        "exact_match": 100 * float((counts == counts[:, :1]).all(axis=1).mean()),
        "interval": compute_bootstrap_interval([counts], lambda means: _compute_f1(*means[0].tolist())),
        "sentences": len(counts),
    }


def _compute_f1(matched_count: float, predicted_count: float, gold_count: float) -> float:
    return 200 * matched_count / (predicted_count + gold_count) if matched_count else 0.0


def _count_brackets(tree: str, gold: Mapping[str, Any]) -> tuple[int, int, int]:
    """Return the numbers of matched, predicted and gold brackets of one sentence."""
    is_scored = (
        not _is_punctuation(word, tag) for word, tag in zip(gold["words"], gold["tags"], strict=True)
    )
    offsets = list(accumulate(is_scored, initial=0))
    predicted_brackets, gold_brackets = (
        _extract_brackets(tree, offsets),
        _extract_brackets(gold["tree"], offsets),
    )
    return (predicted_brackets & gold_brackets).total(), predicted_brackets.total(), gold_brackets.total()


def _extract_brackets(tree: str, offsets: Sequence[int]) -> Counter[LabeledSpan]:
    """Return the scored brackets. `offsets` maps each word boundary to its offset without punctuation."""
    spans = extract_spans(tree)
    word_count, gold_word_count = max(span.end for span in spans), len(offsets) - 1
    if word_count != gold_word_count:
        raise ValueError(
            f"a tree has {word_count} words, but its gold tree has {gold_word_count}: {tree[:60]}"
        )
    if spans[0].label == UNLABELED:  # `load_trees` gives this label to a root wrapper with several children.
        spans = spans[1:]
    return Counter(
        LabeledSpan(offsets[start], offsets[end], _EQUIVALENT_LABELS.get(label, label))
        for start, end, label in spans
        if offsets[start] < offsets[end]
    )


def _is_punctuation(word: str, tag: str) -> bool:
    if tag:
        return tag in _PUNCTUATION_TAGS
    return all(
        character in _PUNCTUATION_CHARACTERS or unicodedata.category(character) in _PUNCTUATION_CATEGORIES
        for character in word
    )
