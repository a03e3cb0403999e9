"""Score dependency parses against a treebank. Scores range from 0 to 100, and include punctuation."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import eq, ne
from statistics import fmean
from typing import Any

from ..corpora.dependency.labels import get_universal_relation, syntax_labels
from ..corpora.dependency.sentence import Sentence
from ..errors import InputError
from ..inference.dependency_parser import DependencyParse, DependencyParser
from ..utils.distributed import distributed_map

DependencyTree = tuple[Sequence[int], Sequence[str]]  # The head and the relation of each word.
# The official scorer ignores all other features.
_UNIVERSAL_FEATURES = {
    *("PronType", "NumType", "Poss", "Reflex", "Foreign", "Abbr", "Gender", "Animacy", "Number", "Case"),
    *("Definite", "Degree", "VerbForm", "Mood", "Tense", "Aspect", "Voice", "Evident", "Polarity", "Person"),
    "Polite",
}


def evaluate_attachment(
    parser: DependencyParser, treebank: Sequence[Sentence], *, progress: bool = False
) -> dict[str, Any]:
    """Parse the gold words of a treebank, and score the trees and the labels of each task.

    Args:
        parser: The parser to evaluate.
        treebank: The gold sentences.
        progress: Whether to show a progress bar.

    Returns:
        `uas`, `las`, `head_pair_f1`, the numbers of `sentences` and `words`, and label scores under `tasks`.
        A model with a tagger also has those of `upos`, `ufeats` and `lemmas` that it predicts.
    """

    def parse_shard(shard: Sequence[Sentence]) -> list[DependencyParse]:
        gold_heads = [sentence.heads for sentence in shard]
        return parser.parse([sentence.words for sentence in shard], gold_heads, progress=progress)

    parses = distributed_map(parse_shard, treebank)
    gold = [(sentence.heads, sentence.deprels) for sentence in treebank]
    head_pair_f1 = compute_head_pair_f1([parse.heads for parse in parses], [heads for heads, _ in gold])
    return {
        **compute_attachment_scores([(parse.heads, parse.deprels) for parse in parses], gold),
        **compute_column_scores(parses, treebank),
        "sentences": len(treebank),
        "words": sum(len(heads) for heads, _ in gold),
        "head_pair_f1": head_pair_f1,
        "tasks": {task: _compute_task_scores(task, parses, gold, head_pair_f1) for task in parses[0].labels},
    }


def compute_attachment_scores(
    predicted: Sequence[DependencyTree], gold: Sequence[DependencyTree]
) -> dict[str, float]:
    """Compute attachment scores as the official UD scorer does on gold words, ignoring relation subtypes.

    Args:
        predicted: The predicted tree of each sentence.
        gold: The gold tree of each sentence.

    Returns:
        The unlabeled and labeled attachment scores, `uas` and `las`.

    Raises:
        InputError: The numbers of sentences or words differ.
    """
    if [len(heads) for heads, _ in predicted] != [len(heads) for heads, _ in gold]:
        raise InputError("`predicted` and `gold` must have the same number of words in each sentence")
    predicted_arcs, gold_arcs = _list_arcs(predicted), _list_arcs(gold)
    return {
        "uas": _compute_accuracy((head for head, _ in predicted_arcs), (head for head, _ in gold_arcs)),
        "las": _compute_accuracy(predicted_arcs, gold_arcs),
    }


def compute_column_scores(parses: Sequence[DependencyParse], gold: Sequence[Sentence]) -> dict[str, float]:
    """Compute the official UD scorer's UPOS, UFeats and Lemmas on gold words, for the predicted columns."""
    gold_rows = [row for sentence in gold for row in sentence.word_rows]
    comparisons: dict[str, tuple[str, Callable[[str, str], bool]]] = {
        "upos": ("upos", eq),
        "feats": (
            "ufeats",
            lambda first, second: _get_universal_features(first) == _get_universal_features(second),
        ),
        "lemma": ("lemmas", lambda predicted, expected: expected in (predicted, "_")),
    }
    scores = {}
    for column, (name, is_correct) in comparisons.items():
        if column in parses[0].columns:
            values = (value for parse in parses for value in parse.columns[column])
            scores[name] = 100 * fmean(
                map(is_correct, values, (row[column] for row in gold_rows), strict=True)
            )
    return scores


def compute_head_pair_f1(predicted: Sequence[Sequence[int]], gold: Sequence[Sequence[int]]) -> float:
    """Compute the micro F1 of the binary decision "arc or no arc" for each word and candidate head.

    In a sentence of n words, a word has n candidate heads: the other words and the root. An incorrect head
    makes two decisions incorrect.

    Args:
        predicted: The predicted heads of each sentence.
        gold: The gold heads of each sentence.

    Returns:
        The F1 score.
    """
    error_count = sum(
        sum(map(ne, predicted_heads, gold_heads, strict=True))
        for predicted_heads, gold_heads in zip(predicted, gold, strict=True)
    )
    return 100 * (1 - 2 * error_count / sum(len(heads) ** 2 for heads in gold))


def compute_label_scores(predicted: Sequence[str], gold: Sequence[str]) -> dict[str, dict[str, float]]:
    """Score each label that occurs in `predicted` or `gold`.

    Args:
        predicted: The predicted label of each word.
        gold: The gold label of each word.

    Returns:
        For each label, its `precision`, `recall`, `f1` and `support`, which is its count in `gold`.
    """
    predicted_counts, gold_counts = Counter(predicted), Counter(gold)
    correct_counts = Counter(
        label for label, gold_label in zip(predicted, gold, strict=True) if label == gold_label
    )
    return {
        label: {
            "precision": 100 * correct_counts[label] / max(predicted_counts[label], 1),
            "recall": 100 * correct_counts[label] / max(gold_counts[label], 1),
            "f1": 200 * correct_counts[label] / (predicted_counts[label] + gold_counts[label]),
            "support": gold_counts[label],
        }
        for label in sorted(predicted_counts | gold_counts)
    }


def _compute_task_scores(
    task: str, parses: Sequence[DependencyParse], gold: Sequence[DependencyTree], head_pair_f1: float
) -> dict[str, Any]:
    gold_labels = [label for tree in gold for label in syntax_labels(*tree, task)]
    predicted_labels = [label for parse in parses for label in parse.labels[task]]
    labels_at_gold_heads = [label for parse in parses for label in parse.labels_at_gold_heads[task]]
    label_scores = compute_label_scores(predicted_labels, gold_labels)
    # Each word has exactly one label, so micro F1 equals accuracy.
    gold_head_label_f1 = _compute_accuracy(labels_at_gold_heads, gold_labels)
    return {
        "label_accuracy": _compute_accuracy(predicted_labels, gold_labels),
        "label_macro_f1": fmean(scores["f1"] for scores in label_scores.values()),
        "gold_head_label_f1": gold_head_label_f1,
        # Iwamoto et al. average a head F1 and a label F1, but define neither.
        "reconstructed_paper_f1": (head_pair_f1 + gold_head_label_f1) / 2,
        "labels": label_scores,
    }


def _get_universal_features(feats: str) -> set[str]:
    return {feature for feature in feats.split("|") if feature.partition("=")[0] in _UNIVERSAL_FEATURES}


def _list_arcs(trees: Sequence[DependencyTree]) -> list[tuple[int, str]]:
    """Return the head and the universal relation of every word."""
    return [
        (head, get_universal_relation(deprel)) for tree in trees for head, deprel in zip(*tree, strict=True)
    ]


def _compute_accuracy[Value](predicted: Iterable[Value], gold: Iterable[Value]) -> float:
    return 100 * fmean(map(eq, predicted, gold, strict=True))
