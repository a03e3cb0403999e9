"""Read the sentences to parse or score, from plain text or from a treebank."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Literal, NamedTuple

from ..errors import InputError
from .constituency.treebank import TreebankTree, iter_part_trees
from .conventions import WordConventions
from .dependency.conllu_reader import iter_conllu_sentences
from .dependency.sentence import Sentence
from .formats import FileFormat, check_format
from .normalization import normalize_nfc
from .segmentation import iter_text_sentences, make_tokens, make_unparsed_sentence
from .sources import SourcePart
from .spacing import align_words, detokenize_words, segment_words
from .text import iter_part_sentences
from .text_file import TextFile

InputFormat = Literal["auto", "text", "lines", "pretokenized", "conllu", "trees"]
_INPUT_FORMATS: dict[FileFormat, InputFormat] = {
    FileFormat.TEXT: "text",
    FileFormat.CONLLU: "conllu",
    FileFormat.TREES: "trees",
}


class SentenceWords(NamedTuple):
    """The words of one sentence, in their input form and in the model's form.

    Attributes:
        forms: The tokens as they are written in the input.
        normalized: The same tokens in the notation of the model's treebank.
        word_count: The number of input words, before any were split into several tokens.
        segments: Strings that concatenate to the sentence with natural spacing.
    """

    forms: list[str]
    normalized: list[str]
    word_count: int
    segments: list[str]

    @classmethod
    def from_tokens(cls, tokens: Sequence[str], segments: Sequence[str]) -> SentenceWords:
        """Create the words of a pretokenized sentence from its `tokens` and its `segments`."""
        forms = [token.replace(" ", "\N{NO-BREAK SPACE}") for token in tokens]  # A space would split a leaf.
        return cls(forms, list(map(normalize_nfc, forms)), len(forms), list(map(normalize_nfc, segments)))

    @classmethod
    def from_tree(cls, tree: TreebankTree) -> SentenceWords:
        """Create the words of a sentence from the leaves of `tree`."""
        if tree.original_text:
            return cls.from_tokens(tree.words, align_words(tree.words, tree.original_text))
        return cls.from_tokens(tree.words, detokenize_words(tree.words, tree.tags))


def iter_unparsed_sentences(
    file: TextFile, sentence_ids: Iterator[int], input_format: InputFormat, language: str
) -> Iterator[Sentence]:
    """Stream the sentences of a file in CoNLL-U form.

    Args:
        file: The file to read.
        sentence_ids: Supplies the `sent_id` of each sentence that is not read from CoNLL-U.
        input_format: The result of `resolve_input_format`.
        language: The language code that selects the segmentation rules.

    Yields:
        Each sentence.
    """
    if input_format == "conllu":
        yield from iter_conllu_sentences(file, annotated=False)
    elif input_format == "trees":
        for tree in _iter_file_trees(file):
            yield make_unparsed_sentence(next(sentence_ids), " ".join(tree.words), make_tokens(tree.words))
    else:
        yield from iter_text_sentences(file, sentence_ids, language, input_format)


def iter_sentence_words(
    file: TextFile,
    conventions: WordConventions | None,
    input_format: InputFormat = "auto",
    language: str = "en",
) -> Iterator[SentenceWords]:
    """Stream the words of each sentence of a file.

    Args:
        file: The file to read.
        conventions: The treebank conventions for splitting plain text. If `None`, it is split only at spaces.
        input_format: The format of the input, or `"auto"` to detect it.
        language: The language code that selects the segmentation rules.

    Yields:
        The words of each sentence.
    """
    input_format = resolve_input_format(file, input_format)
    if input_format == "trees":
        yield from map(SentenceWords.from_tree, _iter_file_trees(file))
        return
    for sentence in iter_unparsed_sentences(file, count(1), input_format, language):
        if input_format == "conllu":
            yield SentenceWords.from_tokens(sentence.words, segment_words(sentence.text))
        elif input_format == "pretokenized":
            yield SentenceWords.from_tokens(sentence.words, detokenize_words(sentence.words))
        else:
            yield split_words(sentence.text, conventions, language)[0]


def read_word_documents(
    part: SourcePart, conventions: WordConventions | None, input_format: InputFormat, language: str
) -> list[list[SentenceWords]]:
    """Read the sentences of a file or Hub split, grouped by document.

    Args:
        part: A file or a Hub split. It is one document, unless it is a Hub split with a `document` column
            next to its `tree` column.
        conventions: The treebank conventions for splitting plain text. If `None`, it is split only at spaces.
        input_format: The format of the input, or `"auto"` to detect it.
        language: The language code that selects the segmentation rules.

    Returns:
        For each document, the words of each sentence.
    """
    if isinstance(part, TextFile):
        return [list(iter_sentence_words(part, conventions, input_format, language))]
    if "tree" not in part.rows.column_names:
        return [[split_words(text, conventions, language)[0] for text in iter_part_sentences(part, language)]]
    documents: dict[str, list[SentenceWords]] = {}
    for tree in iter_part_trees(part.name, [part]):
        documents.setdefault(tree.document, []).append(SentenceWords.from_tree(tree))
    return list(documents.values())


def split_words(
    text: str, conventions: WordConventions | None, language: str
) -> tuple[SentenceWords, list[int]]:
    """Tokenize one sentence.

    Args:
        text: The sentence.
        conventions: The treebank conventions for splitting plain text. If `None`, it is split only at spaces.
        language: The language code that selects the segmentation rules.

    Returns:
        The words of the sentence, and the number of tokens for each input word.
    """
    return split_segments(segment_words(text), conventions, language)


def split_segments(
    segments: Sequence[str], conventions: WordConventions | None, language: str
) -> tuple[SentenceWords, list[int]]:
    """Tokenize a sentence that has one of `segments` for each input word. See `split_words`."""
    segments = list(map(normalize_nfc, segments))
    chunks = [segment.removeprefix(" ") for segment in segments]
    if conventions is None:
        return SentenceWords(chunks, chunks, len(chunks), segments), [1] * len(chunks)
    chunk_words = [conventions.split_chunk(chunk, language) for chunk in chunks]
    forms = [form for words in chunk_words for form in words]
    normalized = [word for words in chunk_words for word in conventions.normalize_quotes(words)]
    return SentenceWords(forms, normalized, len(chunks), segments), list(map(len, chunk_words))


def resolve_input_format(file: TextFile, input_format: InputFormat) -> InputFormat:
    """Replace `"auto"` with the format of `file`, or raise `InputError` if that is not supported."""
    if input_format != "auto":
        return input_format
    return _INPUT_FORMATS[
        check_format(file, *_INPUT_FORMATS, remedy="or specify the format with --input_format")
    ]


def _iter_file_trees(file: TextFile) -> Iterator[TreebankTree]:
    try:
        yield from iter_part_trees(file.name, [file])
    except InputError as error:
        raise InputError(f"{error}; if this is plain text, pass --input_format text") from error
