"""Align the words of a tree with the tokens of its text as it is naturally written.

A token belongs to the word in which it starts. `do` and `n't` thus have the tokens ` don` and `'t`. A word
has no token if it lies within the previous word's, as the second of `.` and `"` may.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate

from ..corpora.constituency.brackets import Action, ActionType

_CHUNK = re.compile(r"\S+", re.ASCII)  # A leaf may contain a no-break space.


def group_tokens(
    segments: Sequence[str], token_ids: Sequence[int], token_starts: Iterable[int]
) -> list[list[int]]:
    """Return the token ids of each of `segments`. `token_starts` are offsets into their concatenation."""
    segment_ends = list(accumulate(map(len, segments)))[:-1]
    groups: list[list[int]] = [[] for _ in segments]
    for token_id, start in zip(token_ids, token_starts, strict=True):
        groups[bisect_right(segment_ends, start)].append(token_id)
    return groups


def decode_natural_actions(
    token_ids: Iterable[int],
    brackets: Mapping[int, Action],
    decode: Callable[[list[int]], str],
    split_chunk: Callable[[str], list[str]],
) -> list[Action]:
    """Decode the subword tokens as one text, split that into words, and insert the nonterminals between them.

    Args:
        token_ids: Subword tokens and nonterminals.
        brackets: The action of each nonterminal.
        decode: Converts subword tokens to text.
        split_chunk: Splits a run of characters without spaces into words.

    Returns:
        The actions, in the order of `token_ids`. A nonterminal inside a word splits it.
    """
    subword_ids: list[int] = []
    nonterminals: dict[int, list[Action]] = {}  # By the number of subword tokens before them.
    for token_id in token_ids:
        if token_id in brackets:
            nonterminals.setdefault(len(subword_ids), []).append(brackets[token_id])
        else:
            subword_ids.append(token_id)

    def count_characters(token_count: int) -> int:
        # An incomplete UTF-8 sequence decodes to U+FFFD, and counts once its character is complete.
        return sum(map(len, _CHUNK.findall(decode(subword_ids[:token_count]).rstrip("\ufffd"))))

    words = [word for chunk in _CHUNK.findall(decode(subword_ids)) for word in split_chunk(chunk)]
    boundaries = list(accumulate(map(len, words), initial=0))  # All offsets exclude spaces.
    insertions: dict[int, list[Action]] = {}
    for token_count, group in nonterminals.items():
        offset = boundaries[-1] if token_count == len(subword_ids) else count_characters(token_count)
        boundary = boundaries[bisect_right(boundaries, offset) - 1]
        # The previous token may extend into the next word, as ` don` does into `n't`.
        is_straddled = boundary < offset and count_characters(token_count - 1) < boundary
        insertions.setdefault(boundary if is_straddled else offset, []).extend(group)

    characters, actions, start = "".join(words), list[Action](), 0
    for end in sorted({*boundaries, *insertions}):
        if end > start:
            actions.append(Action(ActionType.WORD, characters[start:end]))
        actions += insertions.get(end, ())
        start = end
    return actions
