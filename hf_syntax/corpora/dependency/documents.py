"""Read the input of a dependency parser: plain text, a table of documents, or a treebank."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from ..formats import FileFormat, detect_format
from ..parser_input import InputFormat, iter_unparsed_sentences, resolve_input_format
from ..segmentation import iter_text_sentences
from ..tables import Record, read_table
from ..text_file import TextFile
from ..token_rules import TokenRules
from .layout import TextLocator
from .sentence import Sentence


@dataclass(frozen=True)
class DocumentReader:
    """Splits documents into unparsed sentences, which it numbers consecutively.

    Attributes:
        rules: The model's own. Without them, words are split by the rules of `language` alone.
        language: The language code that selects the segmentation rules.
        input_format: The format of the input, or `"auto"` to detect it. In a table, that of each text.
        has_layout: Whether the sentences of plain text get character offsets and paragraph breaks. Those of
            a table always do.
    """

    rules: TokenRules | None
    language: str
    input_format: InputFormat = "auto"
    has_layout: bool = True
    _sentence_ids: Iterator[int] = field(default_factory=lambda: count(1))

    def iter_files(
        self, files: Sequence[TextFile], text_column: str | None = None, id_column: str | None = None
    ) -> Iterator[Sentence]:
        """Stream the sentences of all files.

        Args:
            files: Each is one document, or a table with one in each row.
            text_column: Of a table. By default `text`. If it is set, every file is read as a table.
            id_column: Of a table. By default `id`, or if there is none, the row's line number is its id.

        Yields:
            Each sentence.
        """
        for file in files:
            is_detected = self.input_format == "auto" or file.has_suffix(".csv", ".tsv", ".json", ".jsonl")
            if text_column or (is_detected and detect_format(file) in (FileFormat.TABLE, FileFormat.JSON)):
                prefix = f"{file.name}:" * (len(files) > 1)
                yield from self._iter_table(file, text_column or "text", id_column, prefix)
            else:
                yield from self.iter_file(file, document_id=file.name if len(files) > 1 else None)

    def iter_file(
        self, file: TextFile, text: str | None = None, document_id: str | None = None
    ) -> Iterator[Sentence]:
        """Stream the sentences of plain text or of a treebank.

        Args:
            file: The input.
            text: What offsets refer to, if `file` was made from a string. By default its lines, joined by
                line feeds.
            document_id: For the `newdoc` comment of plain text.

        Yields:
            Each sentence.
        """
        input_format = resolve_input_format(file, self.input_format)
        if input_format in ("conllu", "trees"):
            return iter_unparsed_sentences(file, self._sentence_ids, input_format, self.language)
        if not self.has_layout:
            return iter_text_sentences(file, self._sentence_ids, self.language, input_format, self.rules)
        return self._iter_text(file, file.read_text() if text is None else text, input_format, document_id)

    def _iter_table(
        self, file: TextFile, text_column: str, id_column: str | None, id_prefix: str
    ) -> Iterator[Sentence]:
        remedy = "this looks like a table, so name it with --text_column, or else pass --input_format text"
        input_format = self.input_format if self.input_format in ("lines", "pretokenized") else "text"
        for record in read_table(file, [text_column], remedy=remedy):
            if not (text := record.get_text(text_column.lower())).strip():
                logging.getLogger(__name__).warning(
                    "%s: the text is empty, so it has no output", record.location
                )
            document_id = _get_document_id(record, id_column) or f"{id_prefix}{record.number}"
            yield from self._iter_text(
                TextFile.from_text(record.location, text), text, input_format, document_id
            )

    def _iter_text(
        self, file: TextFile, text: str, input_format: str, document_id: str | None
    ) -> Iterator[Sentence]:
        locator = TextLocator(text)
        sentences = iter_text_sentences(
            file, self._sentence_ids, self.language, input_format, self.rules, locator
        )
        for index, sentence in enumerate(sentences):
            if document_id is not None and not index:  # A comment cannot hold a line break.
                sentence.comments.insert(0, f"# newdoc id = {' '.join(document_id.split())}")
            yield sentence


def _get_document_id(record: Record, id_column: str | None) -> str | None:
    if id_column and id_column.lower() not in record.fields:
        raise record.make_error(f"no column {id_column!r}; found {list(record.names)}")
    value = record.fields.get((id_column or "id").lower())
    return None if value is None else str(value).strip()
