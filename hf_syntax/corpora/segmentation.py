"""Split plain text into sentences and words, with rules that require no downloaded model."""

import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from itertools import accumulate
from typing import Any

lazy import spacy

from ..errors import InputError
from .dependency.sentence import Sentence, SurfaceToken, find_length_error, make_row
from .normalization import split_as_nfc, split_between_graphemes
from .sentence_splitting import split_sentences
from .spacing import has_unspaced_script, segment_words, split_punctuation
from .text_file import TextFile
from .wrapping import iter_paragraphs
lazy from .dependency.layout import TextLocator
lazy from .token_rules import TokenRules

_MAX_CHUNK_CHARACTERS = 2_000
MULTILINGUAL = "xx"  # spaCy's language-neutral rules
# spaCy has external or character segmenters for these.
_LANGUAGES_WITHOUT_RULES = ("ja", "ko", "th", "vi", "zh")
# spaCy splits contractions that lack an apostrophe, but `wed`, `id` and `wont` are also ordinary words.
_UNAMBIGUOUS_CONTRACTION = re.compile(r"(?!cant|wont)\w+nt|cannot|gonna|gotta", re.IGNORECASE)


def iter_text_sentences(
    file: TextFile,
    sentence_ids: Iterator[int],
    language: str,
    input_format: str = "text",
    rules: TokenRules | None = None,
    locator: TextLocator | None = None,
) -> Iterator[Sentence]:
    """Split a plain-text file into unparsed sentences.

    Args:
        file: The file to read.
        sentence_ids: Supplies the `sent_id` of each sentence.
        language: The language code that selects the segmentation rules.
        input_format: `"text"` to unwrap hard-wrapped lines, `"lines"` to end a sentence at every line break,
            or `"pretokenized"` for one sentence per line with spaces between its tokens.
        rules: A treebank's corrections to those of `language`, and its multiword tokens. With them, sentences
            also end inside quotations.
        locator: Adds character offsets and paragraph breaks.

    Yields:
        Each sentence, with only the ID, FORM and MISC columns set.
    """
    is_pretokenized = input_format == "pretokenized"
    for line_number, line in iter_paragraphs(file, unwrap=input_format == "text"):
        if is_pretokenized:
            texts = [" ".join(line.split())]
        else:
            texts = split_sentences(line, language, splits_quotations=rules is not None)
        for index, text in enumerate(texts):
            tokens = make_tokens(words := text.split())
            if not (is_pretokenized or find_length_error(words)):
                tokens = (
                    rules.split_text(text, language)
                    if rules
                    else make_tokens(split_text_words(text, language))
                )
            if message := find_length_error([word for token in tokens for word in token.words]):
                raise InputError.from_location(file.name, line_number, message)
            sentence = make_unparsed_sentence(next(sentence_ids), text, tokens)
            if locator:
                locator.locate_sentence(sentence, starts_paragraph=input_format == "text" and not index)
            yield sentence


def make_tokens(words: Iterable[str]) -> list[SurfaceToken]:
    """Make one token of each word."""
    return [SurfaceToken(word, (word,)) for word in words]


def split_text_words(text: str, language: str) -> list[str]:
    """Split the sentence `text` into words by the rules of `language`."""
    return [word for segment in segment_words(text) for word in split_chunk(segment.lstrip(" "), language)]


@lru_cache(maxsize=100_000)
def split_chunk(chunk: str, language: str) -> list[str]:
    """Split `chunk`, a run of characters between spaces, into words by the rules of `language`."""
    if len(chunk) > _MAX_CHUNK_CHARACTERS:  # spaCy takes quadratic time on long runs of punctuation.
        return [chunk]
    if has_unspaced_script(chunk):
        words = split_punctuation(chunk)
    else:
        words = split_as_nfc(chunk, lambda text: [word.text for word in load_word_tokenizer(language)(text)])
    # spaCy splits an emoji at its joiners and modifiers.
    return split_between_graphemes(chunk, accumulate(map(len, words)))


def make_unparsed_sentence(sentence_id: int, text: str, tokens: Iterable[SurfaceToken]) -> Sentence:
    """Create a CoNLL-U sentence without annotation.

    Args:
        sentence_id: The value of the `sent_id` comment.
        text: The sentence, from which `SpaceAfter=No` is derived.
        tokens: Their forms must occur in `text` in order.

    Returns:
        The sentence, with only the ID, FORM and MISC columns set.
    """
    rows, end, next_id = [], 0, 1
    for form, words in tokens:
        end = text.index(form, end) + len(form)
        misc = "SpaceAfter=No" if end < len(text) and text[end] != " " else "_"
        if len(words) == 1:
            rows.append(make_row(id=next_id, form=form, misc=misc))
        else:
            rows.append(make_row(id=(next_id, "-", next_id + len(words) - 1), form=form, misc=misc))
            rows += [make_row(id=word_id, form=word) for word_id, word in enumerate(words, next_id)]
        next_id += len(words)
    return Sentence([f"# sent_id = {sentence_id}", f"# text = {text}"], rows)


def load_language_class(language: str) -> Any:
    """Return spaCy's `Language` subclass for the code `language`, or raise `InputError`."""
    try:
        return spacy.util.get_lang_class(language)
    except ImportError as error:
        raise InputError(
            f"spaCy has no rules for the language {language!r}; pass a code such as de, or {MULTILINGUAL} for"
            " language-neutral rules"
        ) from error


@cache
def load_word_tokenizer(language: str) -> Any:
    """Return spaCy's rule-based tokenizer for the code `language`."""
    code = load_language_class(language).lang
    tokenizer = spacy.blank(MULTILINGUAL if code in _LANGUAGES_WITHOUT_RULES else code).tokenizer
    if code == "en":
        tokenizer.rules = {
            text: tokens
            for text, tokens in tokenizer.rules.items()
            if not text.isalpha() or _UNAMBIGUOUS_CONTRACTION.fullmatch(text)
        }
    return tokenizer
