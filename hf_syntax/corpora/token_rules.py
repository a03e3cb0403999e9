"""Split text into tokens and words as a dependency treebank does, by corrections to a language's rules.

A chunk is a run of characters between spaces. A multiword token, such as `zum`, has several words: `zu dem`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Self

from .dependency.sentence import SurfaceToken
from .normalization import fold_case, normalize_nfc, split_as_nfc, split_at_offsets, split_between_graphemes
from .segmentation import split_chunk
from .spacing import STRAIGHT_QUOTES, has_unspaced_script, segment_words

_ATOM = re.compile(r"\w+|.")
_MIN_RULE_COUNT = 2  # occurrences that contradict the more general rule
_MIN_RULE_PRECISION = 2 / 3
_MIN_CLITIC_HOSTS = 3
_MIN_CLITIC_PRECISION = 0.8  # over distinct tokens, since the rule is for unseen ones


@dataclass(frozen=True)
class TokenRules:
    """How a treebank differs from spaCy's tokenizer. The attributes are saved as `config.token_rules`.

    Attributes:
        boundaries: Whether a token ends in a context, for the contexts in which spaCy decides otherwise.
        clitics: Endings that are a word of their own in a multiword token, longest first.
        expansions: The words of each lowercase token for which `clitics` gives others.
    """

    boundaries: dict[str, bool] = field(default_factory=dict)
    clitics: list[str] = field(default_factory=list)
    expansions: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def from_config(cls, config: Any) -> Self | None:
        """Return the rules that `train-encoder` saved in `config`, if it did."""
        rules = getattr(config, "token_rules", None)
        return None if rules is None else cls(**rules)

    @classmethod
    def from_sentences(cls, sentences: Iterable[tuple[str, Sequence[SurfaceToken]]], language: str) -> Self:
        """Learn the rules from the text and the tokens of each sentence."""
        chunk_counts: Counter[tuple[tuple[str, ...], bool]] = Counter()
        token_counts: Counter[SurfaceToken] = Counter()
        for text, tokens in sentences:
            token_counts.update(tokens)
            chunk_counts.update(_iter_gold_chunks(text, [token.form for token in tokens]))
        return cls(_learn_boundaries(chunk_counts, language), *_learn_expansions(token_counts))

    def split_text(self, text: str, language: str) -> list[SurfaceToken]:
        """Split one sentence into tokens."""
        chunks = [segment.lstrip(" ") for segment in segment_words(text)]
        return [
            SurfaceToken(form, self.expand_token(form))
            for number, chunk in enumerate(chunks, 1)
            for form in split_as_nfc(chunk, partial(self._split_chunk, number == len(chunks), language))
        ]

    def expand_token(self, form: str) -> tuple[str, ...]:
        """Return the words of a token, in its case."""
        key = _normalize_token(form)
        words = self.expansions.get(key) or _split_clitic(key, self.clitics)
        if len(words) == 1:
            return (form,)
        if "".join(words) == key and len(key) == len(normalize_nfc(form)):
            lengths = list(map(len, words))
            return tuple(split_as_nfc(form, lambda text: split_at_offsets(text, accumulate(lengths[:-1]))))
        if len(form) > 1 and form.isupper():
            return tuple(word.upper() for word in words)
        return (words[0].capitalize() if form[0].isupper() else words[0], *words[1:])

    def _split_chunk(self, is_last: bool, language: str, chunk: str) -> list[str]:
        offsets = [
            offset
            for offset, default, general_key, specific_key in _iter_boundary_contexts(
                chunk, is_last, language
            )
            if self.boundaries.get(specific_key, self.boundaries.get(general_key, default))
        ]
        forms: list[str] = []
        # spaCy may have split a multiword token that is too rare for a rule.
        for form in split_between_graphemes(chunk, offsets):
            if forms and self.expand_token(forms[-1] + form) == (forms[-1], form):
                forms[-1] += form
            else:
                forms.append(form)
        return forms


def _normalize_token(form: str) -> str:
    return fold_case(form).translate(STRAIGHT_QUOTES)


def _split_clitic(key: str, clitics: Sequence[str]) -> list[str]:
    clitic = next((clitic for clitic in clitics if key.endswith(clitic)), "")
    host = key.removesuffix(clitic)
    return [host, clitic] if clitic and any(map(str.isalnum, host)) else [key]


def _get_shape(atom: str) -> str:
    return "0" if atom.isdigit() else "a" if atom[0].isalnum() else atom


def _iter_boundary_contexts(chunk: str, is_last: bool, language: str) -> Iterator[tuple[int, bool, str, str]]:
    """Yield each offset at which a token may end, spaCy's decision, and two keys for the context.

    The general key has the shapes of two atoms on each side. The specific key spells out the word before.
    """
    default_offsets = set(accumulate(map(len, split_chunk(chunk, language))))
    offsets = sorted(default_offsets.union(match.end() for match in _ATOM.finditer(chunk)))[:-1]
    if not offsets:
        return
    atoms = list(map(_normalize_token, split_at_offsets(chunk, offsets)))
    shapes = ["<", *map(_get_shape, atoms), ">>" if is_last else ">"]
    for index, offset in enumerate(offsets):
        default, context = offset in default_offsets, shapes[index : index + 4]
        general_key = " ".join([*context, "split" if default else "join"])
        word = next((atom for atom in atoms[max(index - 1, 0) : index + 1][::-1] if atom.isalpha()), "")
        yield offset, default, general_key, f"{general_key} {word}"


def _iter_gold_chunks(text: str, forms: Sequence[str]) -> Iterator[tuple[tuple[str, ...], bool]]:
    """Yield the tokens of each chunk, and whether it is the last. The forms must spell the text."""
    chunks = normalize_nfc(text).split()
    parts = [part for form in forms for part in normalize_nfc(form).split()]
    if "".join(chunks) != "".join(parts) or has_unspaced_script(text):
        return
    token_ends, start = set(accumulate(map(len, parts))), 0
    for number, chunk in enumerate(chunks, 1):
        offsets = [offset for offset in range(1, len(chunk)) if start + offset in token_ends]
        yield tuple(split_at_offsets(chunk, offsets)), number == len(chunks)
        start += len(chunk)


def _learn_boundaries(
    chunk_counts: Mapping[tuple[tuple[str, ...], bool], int], language: str
) -> dict[str, bool]:
    """Learn the general rules, and then the exceptions to them."""
    observations = []
    for (forms, is_last), count in chunk_counts.items():
        gold_offsets = set(accumulate(map(len, forms)))
        for offset, default, *keys in _iter_boundary_contexts("".join(forms), is_last, language):
            observations.append((keys, default, offset in gold_offsets, count))
    rules: dict[str, bool] = {}
    for level in range(2):
        counts: dict[tuple[str, bool], Counter[bool]] = defaultdict(Counter)
        for keys, default, is_boundary, count in observations:
            counts[keys[level], rules.get(keys[0], default)][is_boundary] += count
        rules |= {
            key: not decision
            for (key, decision), outcomes in counts.items()
            if outcomes[not decision] >= max(_MIN_RULE_COUNT, _MIN_RULE_PRECISION * outcomes.total())
        }
    return rules


def _learn_expansions(token_counts: Mapping[SurfaceToken, int]) -> tuple[list[str], dict[str, list[str]]]:
    """Return `clitics` and `expansions`. An ambiguous token gets its most frequent words."""
    counts: dict[str, Counter[tuple[str, ...]]] = defaultdict(Counter)
    for (form, words), count in token_counts.items():
        counts[_normalize_token(form)][tuple(map(_normalize_token, words))] += count
    analyses = {key: list(max(outcomes, key=outcomes.__getitem__)) for key, outcomes in counts.items()}
    host_counts = Counter(
        words[1] for key, words in analyses.items() if words[1:] and words[0] + words[1] == key
    )
    clitics = [
        clitic
        for clitic in sorted(host_counts, key=lambda clitic: (-len(clitic), clitic))
        if host_counts[clitic] >= _MIN_CLITIC_HOSTS
        and host_counts[clitic]
        >= _MIN_CLITIC_PRECISION * sum(len(_split_clitic(key, [clitic])) > 1 for key in analyses)
    ]
    return clitics, {key: words for key, words in analyses.items() if words != _split_clitic(key, clitics)}
