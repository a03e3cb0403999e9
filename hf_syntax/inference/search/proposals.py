"""Candidate trees for a language model to rerank, from a span parser or from a file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ...corpora.constituency.treebank import read_trees
from ...corpora.hub import is_hub_id
from ...corpora.sources import DataSource, Source
from ...errors import InputError
from ...models.loading import ModelKind, load_model
from ..span_parser import ChartParser


class Proposals(Protocol):
    """A source of candidate trees."""

    @property
    def description(self) -> str:
        """A noun phrase for the `method` field of a benchmark's results."""

    def propose_trees(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[str]]:
        """Propose candidate trees.

        Args:
            sentences: The words of each sentence.

        Returns:
            An iterator over the distinct bracketed trees of each sentence.
        """


@dataclass(frozen=True)
class ParserProposals:
    """The best or sampled trees of a span parser.

    Args:
        parser: It samples if it has a seed.
        count: The maximum number of trees for a sentence.
    """

    parser: ChartParser
    count: int

    @property
    def description(self) -> str:
        """See `Proposals`."""
        return f"the parser's {self.count} {'best' if self.parser.seed is None else 'sampled'} proposals"

    def propose_trees(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[str]]:
        """Parse `sentences` lazily. See `Proposals`."""
        return ([tree for tree, _ in trees] for trees in self.parser.parse(sentences, self.count))


class FileProposals:
    """Trees that are read from a source, and matched to sentences by their words.

    Args:
        source: Bracketed trees, in any format and order that `read_trees` accepts.
        count: The maximum number of trees for a sentence. The first ones in `source` are used.
    """

    def __init__(self, source: Source, count: int) -> None:
        self.source = source
        self.count = count
        self.description = f"up to {count} proposals from a file"
        self._trees_by_words: dict[tuple[str, ...], dict[str, None]] = {}  # The values are ordered sets.
        for row in read_trees(source):
            self._trees_by_words.setdefault(tuple(row.words), {})[row.tree] = None

    def propose_trees(self, sentences: Sequence[Sequence[str]]) -> Iterator[list[str]]:
        """Look up `sentences`, and raise `InputError` before any is scored if one has no tree."""
        for words in sentences:
            if tuple(words) not in self._trees_by_words:
                raise InputError(f"{self.source}: no tree has the words {' '.join(words)[:200]!r}")
        return (list(self._trees_by_words[tuple(words)])[: self.count] for words in sentences)


def resolve_proposals(
    source: DataSource, count: int, device: str | None, dtype: str, seed: int | None = None
) -> Proposals:
    """Load the proposals that `--proposals` names.

    Args:
        source: The directory or Hub id of a span parser, or a source of bracketed trees.
        count: The maximum number of trees for a sentence.
        device: The device of the parser.
        dtype: The dtype of the parser.
        seed: If set, the parser samples its trees.

    Returns:
        `ParserProposals` for a parser, and `FileProposals` otherwise.
    """
    name = str(source)
    if Path(name, "config.json").is_file() or is_hub_id(name):
        model, tokenizer = load_model(name, ModelKind.SPAN_PARSER, device, dtype)
        return ParserProposals(ChartParser(model, tokenizer, seed), count)
    return FileProposals(source, count)
