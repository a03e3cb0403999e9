"""Attachment and bracket scores as `evaluate` metrics. No other module imports that slow-loading library."""

from collections.abc import Mapping, Sequence
from typing import Any

import evaluate
from datasets import Features, List, Value

from .attachment import compute_attachment_scores
from .brackets import compute_bracket_scores


class Attachment(evaluate.Metric):
    """Unlabeled and labeled attachment scores, as the official UD scorer computes them on gold words.

    Punctuation is included, and relation subtypes are ignored. The constructor is that of `evaluate.Metric`;
    the arguments below are those of `compute` and `add_batch`.

    Args:
        predictions: For each sentence, a dictionary with the `heads` and the `deprels` of its words. Heads
            are counted from 1, and the root has head 0.
        references: The gold trees, in the same format.

    Returns:
        `uas` and `las`, from 0 to 100.

    Examples:
        >>> from hf_syntax.evaluation.metrics import Attachment
        >>> Attachment(cache_dir="runs/metrics").compute(
        ...     predictions=[{"heads": [0, 1], "deprels": ["root", "obl"]}],
        ...     references=[{"heads": [0, 1], "deprels": ["root", "obj"]}],
        ... )
        {'uas': 100.0, 'las': 50.0}
    """

    def _info(self) -> evaluate.MetricInfo:
        tree_features = {"heads": List(Value("int32")), "deprels": List(Value("string"))}
        return evaluate.MetricInfo(
            description="Unlabeled and labeled attachment scores, from 0 to 100.",
            citation="",
            features=Features({"predictions": tree_features, "references": tree_features}),
        )

    def _compute(
        self, predictions: Sequence[Mapping[str, Any]], references: Sequence[Mapping[str, Any]]
    ) -> dict[str, float]:
        return compute_attachment_scores(
            [(tree["heads"], tree["deprels"]) for tree in predictions],
            [(tree["heads"], tree["deprels"]) for tree in references],
        )


class Brackets(evaluate.Metric):
    """Labeled bracket scores, with the conventions of EVALB's COLLINS.prm.

    Punctuation is ignored, and PRT is equivalent to ADVP. The constructor is that of `evaluate.Metric`; the
    arguments below are those of `compute` and `add_batch`.

    Args:
        predictions: For each sentence, a bracketed tree without part-of-speech tags.
        references: For each sentence, a dictionary with the `tree`, `words` and `tags` of `load_trees`.

    Returns:
        `f1`, `precision`, `recall` and `exact_match`, from 0 to 100; the 95% `interval` of `f1`; and the
        number of `sentences`.

    Examples:
        >>> from hf_syntax.evaluation.metrics import Brackets
        >>> gold = {"tree": "(S (NP It) (VP rose))", "words": ["It", "rose"], "tags": ["PRP", "VBD"]}
        >>> metric = Brackets(cache_dir="runs/metrics")
        >>> metric.compute(predictions=["(S (NP It) rose)"], references=[gold])["f1"]
        80.0
    """

    def _info(self) -> evaluate.MetricInfo:
        gold_features = {
            "tree": Value("string"),
            "words": List(Value("string")),
            "tags": List(Value("string")),
        }
        return evaluate.MetricInfo(
            description="Labeled bracket precision, recall and F1, from 0 to 100.",
            citation="",
            features=Features({"predictions": Value("string"), "references": gold_features}),
        )

    def _compute(self, predictions: Sequence[str], references: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        return compute_bracket_scores(predictions, references)
