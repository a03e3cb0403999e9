"""The CoNLL-U representation of a sentence, and checks of its length and its tree."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from conllu import Token, TokenList
from conllu.parser import DEFAULT_FIELDS

from ..spacing import detokenize_words

# Arc scores grow with the square of the length. The longest sentence of UD English EWT has 159 words.
MAX_WORDS = 2_000
MAX_CHARACTERS = 40_000


class SurfaceToken(NamedTuple):
    """A token as the text has it, and its syntactic words. Only a multiword token has several."""

    form: str
    words: tuple[str, ...]


@dataclass(frozen=True)
class Sentence:
    """A CoNLL-U sentence that can be serialized again without loss.

    Attributes:
        comments: The comment lines, including their `#`.
        rows: The rows. Every field is a string except `id`, which is `3` for a word, `(3, "-", 4)` for a
            multiword token, and `(3, ".", 1)` for an empty node.
        original_text: The text of a Hub row, whose tokens do not record spacing.
    """

    comments: list[str]
    rows: list[Token]
    original_text: str | None = None

    @cached_property
    def word_rows(self) -> list[Token]:
        """The rows of syntactic words, without multiword tokens and empty nodes."""
        return [row for row in self.rows if isinstance(row["id"], int)]

    @property
    def multiword_rows(self) -> list[Token]:
        """The rows of multiword tokens."""
        return [row for row in self.rows if isinstance(row["id"], tuple) and row["id"][1] == "-"]

    @property
    def token_rows(self) -> list[Token]:
        """The rows that spell the text: multiword tokens, and the words that those do not cover."""
        rows, last_covered_id = [], 0
        for row in self.rows:
            first_id, separator, last_id = _get_id_range(row)
            if separator == "-" and first_id > last_covered_id:
                rows.append(row)
                last_covered_id = last_id
        return rows

    @property
    def tokens(self) -> list[SurfaceToken]:
        """The form and the words of each of `token_rows`."""
        words, ranges = self.words, ((row["form"], *_get_id_range(row)) for row in self.token_rows)
        return [
            SurfaceToken(form, tuple(words[first_id - 1 : last_id])) for form, first_id, _, last_id in ranges
        ]

    @property
    def words(self) -> list[str]:
        """The form of each word."""
        return [row["form"] for row in self.word_rows]

    @property
    def upos(self) -> list[str]:
        """The universal part-of-speech tag of each word."""
        return [row["upos"] for row in self.word_rows]

    @property
    def lemmas(self) -> list[str]:
        """The lemma of each word."""
        return [row["lemma"] for row in self.word_rows]

    @property
    def feats(self) -> list[str]:
        """The morphological features of each word, as CoNLL-U writes them."""
        return [row["feats"] for row in self.word_rows]

    @property
    def heads(self) -> list[int]:
        """The 1-based index of each word's head, or 0 for the root."""
        return [int(row["head"]) for row in self.word_rows]

    @property
    def deprels(self) -> list[str]:
        """The dependency relation of each word."""
        return [row["deprel"] for row in self.word_rows]

    @property
    def text(self) -> str:
        """The surface text, with multiword tokens unsplit and the original spacing."""
        if self.original_text:
            return self.original_text
        tokens = [
            (row["form"], "" if "SpaceAfter=No" in row["misc"].split("|") else " ") for row in self.token_rows
        ]
        if all(space for _, space in tokens):  # The treebank may not record spacing in MISC.
            comments = (
                line.removeprefix("# text =") for line in self.comments if line.startswith("# text =")
            )
            return next(comments, "").strip() or "".join(detokenize_words([form for form, _ in tokens]))
        return "".join(form + space for form, space in tokens).rstrip(" ")

    def to_conllu(self) -> str:
        """Serialize the sentence, including the blank line that terminates it."""
        return "".join(f"{comment}\n" for comment in self.comments) + TokenList(self.rows).serialize()


def _get_id_range(row: Token) -> tuple[int, str, int]:
    return (row["id"], "-", row["id"]) if isinstance(row["id"], int) else row["id"]


def make_row(**fields: object) -> Token:
    """Create a CoNLL-U row from `fields`, with `_` in all other columns."""
    return Token(dict.fromkeys(DEFAULT_FIELDS, "_") | fields)


def find_text_error(text: str) -> str | None:
    """Return an error message if the sentence `text` is empty or too long, and otherwise `None`."""
    return find_length_error(text.split()) if text.strip() else "the sentence is empty"


def find_length_error(words: Sequence[str], max_words: int = MAX_WORDS) -> str | None:
    """Return an error message if `words` exceed `max_words` or `MAX_CHARACTERS`, and otherwise `None`."""
    for size, limit, unit in (
        (len(words), max_words, "words"),
        (sum(map(len, words)), MAX_CHARACTERS, "characters"),
    ):
        if size > limit:
            return f"the sentence has {size:,} {unit}; the limit is {limit:,}"
    return None


def find_tree_error(heads: Sequence[int]) -> tuple[int, str] | None:
    """Check that heads form a tree with a single root.

    Args:
        heads: The 1-based index of each word's head, or 0 for the root.

    Returns:
        The 1-based id of the first invalid word and an error message, or `None` if the tree is valid.
    """
    for word_id, head in enumerate(heads, 1):
        if not 0 <= head <= len(heads):
            return word_id, f"head {head} is out of range: the sentence has {len(heads)} words"
    roots = [word_id for word_id, head in enumerate(heads, 1) if head == 0]
    if len(roots) > 1:
        return roots[1], f"several roots: words {roots[0]} and {roots[1]} both have head 0"
    if cycle := find_cycle(heads):
        return min(cycle), "the heads form a cycle: " + " -> ".join(map(str, [*cycle, cycle[0]]))
    return None


def find_cycle(heads: Sequence[int]) -> list[int]:
    """Find a cycle in a dependency graph.

    Args:
        heads: The 1-based index of each word's head, or 0 for the root.

    Returns:
        The 1-based ids of the words on one cycle, or an empty list if there is none.
    """
    visited_from = [-1] + [0] * len(heads)
    for start_id in range(1, len(heads) + 1):
        word_id, path = start_id, []
        while not visited_from[word_id]:
            visited_from[word_id] = start_id
            path.append(word_id)
            word_id = heads[word_id - 1]
        if visited_from[word_id] == start_id:
            return path[path.index(word_id) :]
    return []
