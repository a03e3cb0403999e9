"""Documents for key-phrase extraction, whose words are character spans of the original text."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from .conventions import WordConventions
from .formats import FileFormat, check_format
from .hub import HubSplit
from .sentence_splitting import split_sentences
from .sources import Source, SourcePart, resolve_source
from .spacing import segment_words
from .tables import Record, read_table
from .wrapping import iter_paragraphs

CharacterSpan = tuple[int, int]  # The start offset and the exclusive end offset.
DocumentUnit = Literal["lines", "files"]
_ANNOTATION_SUFFIXES = (".ann", ".key")  # Key-phrase datasets store gold phrases next to each text.
_KP20K_CONVENTIONS = WordConventions(splits_hyphens=False)


class Document(NamedTuple):
    """A text with its sentence and word boundaries.

    Attributes:
        id: The identifier that the output shows.
        text: The original text.
        sentences: For each sentence, the character span of each word.
    """

    id: str
    text: str
    sentences: list[list[CharacterSpan]]

    @classmethod
    def from_text(cls, document_id: str, text: str, language: str = "en") -> Document:
        """Segment raw text into sentences and words.

        Args:
            document_id: The identifier of the document.
            text: The text. A single line break counts as a space, and a blank line ends a sentence.
            language: The language code that selects the segmentation rules.

        Returns:
            The segmented document.
        """
        sentences = (
            [
                word
                for segment in segment_words(sentence)
                for word in _KP20K_CONVENTIONS.split_chunk(segment.lstrip(), language)
            ]
            for paragraph in re.split(r"\n\s*\n", text)
            for sentence in split_sentences(paragraph, language)
        )
        return cls.from_words(document_id, text, sentences)

    @classmethod
    def from_words(cls, document_id: str, text: str, sentences: Iterable[Sequence[str]]) -> Document:
        """Locate the words of already tokenized sentences in a text.

        Args:
            document_id: The identifier of the document.
            text: The text, which must contain all words in order.
            sentences: The words of each sentence. Empty sentences are dropped.

        Returns:
            The segmented document.
        """
        word_spans: list[list[CharacterSpan]] = []
        end = 0
        for words in filter(None, sentences):
            word_spans.append([])
            for word in words:
                start = text.index(word, end)
                word_spans[-1].append((start, end := start + len(word)))
        return cls(document_id, text, word_spans)

    def get_words(self) -> list[list[str]]:
        """Return the words of each sentence."""
        return [[self.text[start:end] for start, end in sentence] for sentence in self.sentences]


def read_documents(
    source: Source,
    *,
    default_split: str | None = None,
    unit: DocumentUnit | None = None,
    language: str = "en",
) -> list[Document]:
    """Read documents from plain text, a table or JSON.

    Args:
        source: A file, directory, glob, archive or Hub dataset id.
        default_split: The split to read if the source contains several.
        unit: What one document is in plain text. The default is a paragraph if the source has one file, and
            a file if it has several.
        language: The language code that selects the segmentation rules.

    Returns:
        The documents, in source order.
    """
    parts = resolve_source(source, default_split=default_split)
    parts = [part for part in parts if part.path.suffix not in _ANNOTATION_SUFFIXES]
    return [document for part in parts for document in _iter_documents(part, unit, language, len(parts) > 1)]


def convert_record_to_document(record: Record, language: str) -> Document:
    """Convert a table record to a document.

    Args:
        record: A record with the field `text`, or with UCPhrase's `sents`, a list of pretokenized sentences.
        language: The language code that selects the segmentation rules.

    Returns:
        The document. Its id is the field `id` or `_id_`, or the record's number if it has neither.
    """
    fields = record.fields
    document_id = str(fields.get("id", fields.get("_id_", record.number)))
    text, sentences = fields.get("text"), fields.get("sents")
    if isinstance(text, str):
        return Document.from_text(document_id, text, language)
    if isinstance(sentences, list) and all(isinstance(sentence, str) for sentence in sentences):
        return Document.from_words(document_id, " ".join(sentences), map(str.split, sentences))
    raise record.make_error(f"no `text`, and no list of `sents`; found {list(fields)}")


def _iter_documents(
    part: SourcePart, unit: DocumentUnit | None, language: str, has_multiple_parts: bool
) -> Iterator[Document]:
    accepted = (FileFormat.TEXT, FileFormat.JSON, FileFormat.TABLE)
    if isinstance(part, HubSplit) or check_format(part, *accepted) is not FileFormat.TEXT:
        yield from (convert_record_to_document(record, language) for record in read_table(part, ["text"]))
    elif unit == "files" or (unit is None and has_multiple_parts):
        yield Document.from_text(part.name, part.read_text(), language)
    else:
        for line_number, text in iter_paragraphs(part, unwrap=unit is None):
            yield Document.from_text(
                f"{part.name}:{line_number}" if has_multiple_parts else str(line_number), text, language
            )
