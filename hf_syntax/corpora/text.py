"""Read unlabeled sentences, for replay or for measuring perplexity."""

from collections.abc import Iterable, Iterator, Sequence

lazy from datasets import Dataset

from ..errors import InputError
from .constituency.brackets import LabeledSpan, build_tree
from .constituency.treebank import UNLABELED, TreebankTree, iter_part_trees
from .dependency.conllu_reader import CONLLU_SUFFIXES, iter_conllu_sentences
from .dependency.sentence import find_length_error
from .dependency.treebank import has_dependencies
from .formats import FileFormat, check_format, detect_format
from .hub import HubSplit
from .memory_mapping import write_dataset
from .normalization import normalize_nfc
from .overlap import build_training_dataset
from .segmentation import split_text_words
from .sentence_splitting import split_sentences
from .sources import DataSource, Source, SourcePart, resolve_source
from .wrapping import iter_paragraphs


def load_text(
    source: Source, split: str | None = None, *, language: str = "en", encoding: str | None = None
) -> Dataset:
    """Load the sentences of plain text or of a treebank.

    Args:
        source: A file, directory, glob, archive or Hub dataset id.
        split: The split to read, such as `"train"` or `"dev"`. By default, all splits are read.
        language: The language code that selects the segmentation rules.
        encoding: The encoding of the files. The default is UTF-8, or UTF-16 with a byte-order mark.

    Returns:
        A memory-mapped dataset with one sentence per row, in the column `text`.

    Raises:
        InputError: If the source is missing or empty, or is in another format, such as a table.

    Examples:
        >>> from hf_syntax import load_text
        >>> sentences = load_text("hf_syntax/corpora/sample", split="train")
        >>> "I don't like crowded trains." in sentences["text"]
        True
    """
    sentences = iter_sentences(DataSource.from_source(source, encoding), split, language=language)
    return write_dataset({"text": text} for text in sentences)


def build_replay_dataset(source: Source, language: str, evaluation_sets: Iterable[Iterable[str]]) -> Dataset:
    """Build a dataset of replay sentences that excludes leaked evaluation data.

    Args:
        source: Plain text or a treebank. Its training split is read.
        language: The language code that selects the segmentation rules.
        evaluation_sets: The sentences of each evaluation set.

    Returns:
        A memory-mapped dataset with the column `text`.
    """
    sentences = iter_sentences(source, default_split="train", language=language)
    return build_training_dataset(source, ({"text": text} for text in sentences), evaluation_sets)


def read_text(
    source: Source, split: str | None = None, *, default_split: str | None = None, language: str = "en"
) -> list[str]:
    """Return the sentences of `iter_sentences` as a list."""
    return list(iter_sentences(source, split, default_split=default_split, language=language))


def iter_sentences(
    source: Source, split: str | None = None, *, default_split: str | None = None, language: str = "en"
) -> Iterator[str]:
    """Stream the sentences of plain text or of a treebank.

    Args:
        source: A file, directory, glob, archive or Hub dataset id.
        split: A split that the source must contain.
        default_split: The split to read if `split` is `None` and the source contains several.
        language: The language code that selects the segmentation rules.

    Yields:
        The text of each sentence.
    """
    is_empty = True
    for part in resolve_source(source, split, default_split=default_split, suffixes=CONLLU_SUFFIXES):
        for sentence in iter_part_sentences(part, language):
            is_empty = False
            yield sentence
    if is_empty:
        raise InputError(f"{source}: no text")


def iter_part_sentences(part: SourcePart, language: str) -> Iterator[str]:
    """Yield the sentences of one file or Hub split. Plain text is split by the rules of `language`."""
    if not isinstance(part, HubSplit):
        file_format = check_format(part, FileFormat.TEXT, FileFormat.CONLLU, FileFormat.TREES)
        if file_format is FileFormat.CONLLU:
            yield from (sentence.text for sentence in iter_conllu_sentences(part, annotated=False))
            return
        if file_format is FileFormat.TREES:
            yield from (tree.text for tree in iter_part_trees(part.name, [part]))
            return
    for line_number, paragraph in _iter_part_paragraphs(part):
        for sentence in split_sentences(paragraph, language):
            if message := find_length_error(sentence.split()):
                raise InputError.from_location(part.name, line_number, message)
            yield sentence


def is_plain_text(part: SourcePart) -> bool:
    """Return whether a file or Hub split holds text without annotation."""
    if isinstance(part, HubSplit):
        return "tree" not in part.rows.column_names and not has_dependencies(part)
    return detect_format(part) is FileFormat.TEXT


def iter_flat_trees(name: str, parts: Sequence[SourcePart], language: str) -> Iterator[TreebankTree]:
    """Yield each sentence of the source `name` as a tree with one constituent. Each part is a document."""
    is_empty = True
    for part in parts:
        for text in map(normalize_nfc, iter_part_sentences(part, language)):
            words, is_empty = split_text_words(text, language), False
            tree = build_tree([LabeledSpan(0, len(words), UNLABELED)], words)
            yield TreebankTree(tree, words, [""] * len(words), part.name, text)
    if is_empty:
        raise InputError(f"{name}: no text")


def iter_text_blocks(source: Source, block_size: int) -> Iterator[list[str]]:
    """Stream the paragraphs of a plain-text source in blocks.

    Args:
        source: Plain text. Its training split is read.
        block_size: The character count at which a block ends. A block never spans two files.

    Yields:
        The paragraphs of each block.
    """
    for part in resolve_source(source, default_split="train"):
        if not isinstance(part, HubSplit):
            check_format(part, FileFormat.TEXT)
        block, character_count = [], 0
        for _, paragraph in _iter_part_paragraphs(part):
            block.append(paragraph)
            character_count += len(paragraph)
            if character_count >= block_size:
                yield block
                block, character_count = [], 0
        if block:
            yield block


def _iter_part_paragraphs(part: SourcePart) -> Iterator[tuple[int, str]]:
    if isinstance(part, HubSplit):
        return ((number, text) for number, text in enumerate(part.rows[part.find_column("text")], 1) if text)
    return iter_paragraphs(part)
