"""Convert a dependency tree to a constituency tree, in which a head and its dependents form one phrase."""

import re
from collections.abc import Sequence

import numpy as np

from ..constituency.brackets import Action, ActionType
from ..normalization import normalize_nfc
from .labels import get_universal_relation
from .sentence import Sentence

_ROOT = -1


def convert_to_phrases(sentence: Sentence) -> list[Action]:
    """Return the actions of the constituency tree of `sentence`, in top-down order.

    A phrase is labeled with its head's part of speech, or with the relation if that is missing. A word
    without dependents is no phrase, unless it is the root. A multiword token is one word of the tree.
    """
    forms, head_words, heads = _merge_multiword_tokens(sentence)
    heads = lift_nonprojective_arcs(heads)
    dominates = _compute_dominance(heads)
    starts, sizes = dominates.argmax(1), dominates.sum(1)
    openings: list[list[Action]] = [[] for _ in forms]
    closings: list[list[Action]] = [[] for _ in forms]
    for index in np.argsort(-sizes).tolist():
        if sizes[index] > 1 or heads[index] == _ROOT:
            row = sentence.word_rows[head_words[index]]
            label = get_universal_relation(row["deprel"]) if row["upos"] == "_" else row["upos"]
            label = re.sub(r"[\s()]", "_", label)
            openings[starts[index]].append(Action(ActionType.OPEN, label))
            closings[starts[index] + sizes[index] - 1].insert(0, Action(ActionType.CLOSE, label))
    # A form may contain spaces, as in Vietnamese, and plain text would be split at those.
    words = [
        [Action(ActionType.WORD, word) for word in normalize_nfc(form).split() or [form]] for form in forms
    ]
    return [
        action
        for groups in zip(openings, words, closings, strict=True)
        for group in groups
        for action in group
    ]


def lift_nonprojective_arcs(heads: Sequence[int]) -> list[int]:
    """Attach each word to its lowest ancestor that dominates all words between them (Nivre and Nilsson 2005).

    Args:
        heads: The 0-based index of each word's head, or -1 for the root.

    Returns:
        The heads of a projective tree.
    """
    lifted, indices = np.array(heads), np.arange(len(heads))
    while True:
        # A lift only removes descendants, so it cannot repair another arc, and all can be lifted at once.
        gap_counts = (~_compute_dominance(lifted.tolist())).cumsum(1)
        has_gap = (lifted != _ROOT) & (gap_counts[lifted, indices] != gap_counts[lifted, lifted])
        if not has_gap.any():
            return lifted.tolist()
        lifted = np.where(has_gap, lifted[lifted], lifted)


def _merge_multiword_tokens(sentence: Sentence) -> tuple[list[str], list[int], list[int]]:
    """Return the form of each surface token, the index of its highest word, and the index of its head."""
    word_heads = [head - 1 for head in sentence.heads]
    depths = _compute_dominance(word_heads).sum(0)
    ranges = {row["id"][0] - 1: row for row in sentence.multiword_rows}
    forms, head_words, token_indices = list[str](), list[int](), list[int]()
    while (start := len(token_indices)) < len(word_heads):
        end = ranges[start]["id"][2] if start in ranges else start + 1
        token_indices += [len(forms)] * (end - start)
        forms.append(ranges.get(start, sentence.word_rows[start])["form"])
        head_words.append(start + int(depths[start:end].argmin()))
    return forms, head_words, [[*token_indices, _ROOT][word_heads[word]] for word in head_words]


def _compute_dominance(heads: Sequence[int]) -> np.ndarray:
    """Return `(word_count, word_count)`: whether the row's word is the column's word or an ancestor of it."""
    head_array = np.array(heads)
    dominates = np.zeros((len(heads), len(heads)), dtype=bool)
    ancestors = words = np.arange(len(heads))
    while words.size:
        dominates[ancestors, words] = True
        has_head = head_array[ancestors] != _ROOT
        ancestors, words = head_array[ancestors][has_head], words[has_head]
    return dominates
