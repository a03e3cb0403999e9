"""Read gold key phrases, and remove the documents that overlap with them from training data."""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import Any, Literal, NamedTuple

lazy from nltk.stem.porter import PorterStemmer

from ...errors import InputError
from ...utils.extras import require_module
from ..documents import CharacterSpan, Document, convert_record_to_document
from ..normalization import fold_case
from ..sources import Source, resolve_source
from ..tables import Record, parse_json, read_table
from ..text_file import TextFile

KeyphraseLevel = Literal["sentence", "document"]
# Two documents overlap if they share an n-gram of this size, or a sentence of at least this length.
_NGRAM_SIZE = 12
_MIN_SENTENCE_WORDS = 4
_OFFSET = re.compile(r"([0-9]{1,12})(\.0)?")  # pandas writes 6 as 6.0
# The file names in UCPhrase's datasets.
_SENTENCES_FILE = re.compile(r".*\.tagging\.docs\.jsonl")
_ANNOTATOR_FILE = re.compile(r".*\.tagging\.human_\d+\.json")
_DOCUMENTS_FILE = re.compile(r"(?!stem\.).*\.test\.jsonl")
_REFERENCES_FILE = re.compile(r"stem\.doc2references\.json")


class GoldKeyphrases(NamedTuple):
    """Documents with their gold key phrases.

    Attributes:
        level: `"sentence"` if the phrases are character spans, or `"document"` if they are stemmed strings.
        documents: The annotated documents.
        phrases: For each document and each annotator, the distinct phrases in sorted order.
    """

    level: KeyphraseLevel
    documents: list[Document]
    phrases: list[list[list[Any]]]


def read_gold_keyphrases(
    source: Source, level: KeyphraseLevel | None = None, split: str | None = None, language: str = "en"
) -> GoldKeyphrases:
    """Read gold key phrases.

    Args:
        source: One of UCPhrase's datasets, or records with `text` and either `spans` or `keyphrases`.
        level: The level to read. The default is `"sentence"` if the source has spans.
        split: A split that the source must contain. The default is `"test"` if it contains several.
        language: The language code that selects the segmentation rules.

    Returns:
        The documents and their phrases.

    Raises:
        InputError: If the annotation is invalid, or the level is `"document"` and `nltk` is not installed.
    """
    parts = resolve_source(source)
    files = [part for part in parts if isinstance(part, TextFile)]
    has_spans = bool(_match_files(files, _SENTENCES_FILE))
    if has_spans or _match_files(files, _REFERENCES_FILE):
        return _read_ucphrase(source, files, _resolve_level(level, has_spans=has_spans))
    parts = resolve_source(source, split, default_split="test") if split or len(parts) > 1 else parts
    if not (records := [record for part in parts for record in read_table(part, ["text"])]):
        raise InputError(f"{source}: no documents")
    level = _resolve_level(level, has_spans="spans" in records[0].fields)
    documents = [convert_record_to_document(record, language) for record in records]
    phrases = [
        [_parse_record_phrases(record, document, level)]
        for record, document in zip(records, documents, strict=True)
    ]
    return GoldKeyphrases(level, documents, phrases)


def stem_phrase(words: Sequence[str]) -> str:
    """Lowercase and Porter-stem `words`, and join them with spaces."""
    return " ".join(map(_stem_word, words))


def drop_gold_overlap(documents: Sequence[Document], gold: Sequence[Document]) -> list[Document]:
    """Remove the documents that overlap with evaluation data.

    Args:
        documents: The training documents.
        gold: The evaluation documents.

    Returns:
        The `documents` that share no sentence and no long n-gram with `gold`, ignoring case and punctuation.
    """
    gold_keys = {key for document in gold for key in _iter_overlap_keys(document)}
    return [document for document in documents if gold_keys.isdisjoint(_iter_overlap_keys(document))]


def _resolve_level(level: KeyphraseLevel | None, *, has_spans: bool) -> KeyphraseLevel:
    level = level or ("sentence" if has_spans else "document")
    if level == "document":  # Predictions are stemmed too, so fail before the model runs.
        require_module("nltk", "stemming document-level key phrases")
    return level


def _iter_overlap_keys(document: Document) -> Iterator[tuple[str, ...]]:
    sentences = [_extract_words(document.text[spans[0][0] : spans[-1][1]]) for spans in document.sentences]
    yield from (words for words in sentences if len(words) >= _MIN_SENTENCE_WORDS)
    words = _extract_words(document.text)
    yield from (words[start : start + _NGRAM_SIZE] for start in range(len(words) - _NGRAM_SIZE + 1))


def _extract_words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", fold_case(text)))


def _parse_record_phrases(record: Record, document: Document, level: KeyphraseLevel) -> list[Any]:
    key = "spans" if level == "sentence" else "keyphrases"
    if not isinstance(raw_phrases := record.fields.get(key), list):
        raise record.make_error(f"no list of `{key}`; gold phrases come as JSON Lines")
    if level == "sentence":
        spans = _parse_spans(raw_phrases, document, record.location)
        for start, end in spans:
            if (phrase := document.text[start:end]) != phrase.strip():
                raise record.make_error(f"the span [{start}, {end}] is {phrase!r}; are the offsets shifted?")
        return spans
    if not all(isinstance(phrase, str) for phrase in raw_phrases):
        raise record.make_error("`keyphrases` must be a list of strings")
    return sorted({stem_phrase(phrase.split()) for phrase in raw_phrases})


def _parse_spans(raw_spans: Any, document: Document, location: str) -> list[CharacterSpan]:
    spans = set()
    for span in raw_spans if isinstance(raw_spans, list) else [raw_spans]:
        offsets = [_OFFSET.fullmatch(str(offset)) for offset in span[:2]] if isinstance(span, list) else []
        match [int(offset[1]) for offset in offsets if offset]:
            case [start, end] if start < end <= len(document.text):
                spans.add((start, end))
            case _:
                raise InputError(
                    f"{location}: {span!r} is not a [start, end] among {len(document.text)} characters"
                )
    return sorted(spans)


def _read_ucphrase(source: Source, files: list[TextFile], level: KeyphraseLevel) -> GoldKeyphrases:
    patterns = (
        (_SENTENCES_FILE, _ANNOTATOR_FILE) if level == "sentence" else (_DOCUMENTS_FILE, _REFERENCES_FILE)
    )
    text_files, annotation_files = (_match_files(files, pattern) for pattern in patterns)
    if len(text_files) != 1 or not annotation_files:
        raise InputError(
            f"{source}: the {level} level needs one of UCPhrase's directories, with all its files"
        )
    documents = [convert_record_to_document(record, "en") for record in read_table(text_files[0], ["sents"])]
    phrases: list[list[list[Any]]] = [[] for _ in documents]
    for file in annotation_files:
        if not isinstance(phrases_by_id := parse_json(file.name, file.read_text()), dict):
            raise InputError.from_location(
                file.name, 1, "expected a JSON object, with the phrases of each id"
            )
        for document, annotations in zip(documents, phrases, strict=True):
            if level == "document":
                annotations.append(sorted(set(map(str, phrases_by_id.get(document.id, [])))))
            else:
                annotations.append(
                    _parse_spans(phrases_by_id.get(document.id), document, f"{file.name}, id {document.id}")
                )
    return GoldKeyphrases(level, documents, phrases)


def _match_files(files: list[TextFile], pattern: re.Pattern[str]) -> list[TextFile]:
    return [file for file in files if pattern.fullmatch(file.path.name.removesuffix(".gz"))]


@lru_cache(maxsize=100_000)
def _stem_word(word: str) -> str:
    return _load_stemmer().stem(fold_case(word))


@cache
def _load_stemmer() -> Any:
    return PorterStemmer()
