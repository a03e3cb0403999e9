"""Record where sentences are in their document, in CoNLL-U's comments and MISC column, and read that back."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from .labels import MISC_KEYS
from .sentence import Sentence
from .word_labels import WORD_COLUMNS

_SPACE = r"[\s\ufeff]*"
_LEADING_SPACE = re.compile(_SPACE)
_BLANK_LINE = re.compile(r"(\r?\n|\r(?!\n))\s*[\r\n]")
_TOKEN_RANGE = re.compile(r"(?:^|\|)TokenRange=(\d+):(\d+)")  # UDPipe's attribute
_COMMENT = re.compile(r"#\s*(newdoc|newpar|sent_id)\b(?:[^=]*=\s*(.*))?")


class TextLocator:
    """Adds character offsets and paragraph breaks to the sentences of one text, which it receives in order.

    Args:
        text: It differs from the sentences' tokens only in whitespace.
    """

    def __init__(self, text: str) -> None:
        self._text, self._end = text, 0

    def locate_sentence(self, sentence: Sentence, starts_paragraph: bool) -> None:
        """Modify `sentence` in place. A sentence after a blank line always starts a paragraph."""
        previous_end, spans = self._end, []
        for row in sentence.token_rows:
            spans.append(self._find_token(row["form"]))
            token_range = "TokenRange={}:{}".format(*spans[-1])
            row["misc"] = token_range if row["misc"] == "_" else f"{row['misc']}|{token_range}"
        if starts_paragraph or not previous_end or _BLANK_LINE.search(self._text, previous_end, spans[0][0]):
            sentence.comments.insert(0, "# newpar")

    def _find_token(self, form: str) -> tuple[int, int]:
        start = _LEADING_SPACE.match(self._text, self._end).end()  # type: ignore[union-attr]
        if self._text.startswith(form, start):
            self._end = start + len(form)
        else:  # Unwrapping has joined its parts from two lines.
            pattern = re.compile(_SPACE.join(map(re.escape, form)))
            start, self._end = next(pattern.finditer(self._text, self._end)).span()
        return start, self._end


def iter_json_records(sentences: Iterable[Sentence]) -> Iterator[dict[str, Any]]:
    """Convert parsed sentences to the objects of `parse --json`. Each carries its document and paragraph."""
    document_id, paragraph_number = None, 0
    for sentence in sentences:
        comments = {match[1]: match[2] for line in sentence.comments if (match := _COMMENT.match(line))}
        if "newdoc" in comments:
            document_id, paragraph_number = comments["newdoc"], 0
        paragraph_number += "newpar" in comments
        attributes = [
            dict(item.partition("=")[::2] for item in row["misc"].split("|")) for row in sentence.word_rows
        ]
        yield {
            "document": document_id,
            "paragraph": paragraph_number or None,
            "sent_id": comments.get("sent_id"),
            "text": sentence.text,
            "words": sentence.words,
            **{name: getattr(sentence, name) for name in (*WORD_COLUMNS.values(), "heads", "deprels")},
            "labels": {
                task: [item[key] for item in attributes]
                for task, key in MISC_KEYS.items()
                if key in attributes[0]
            },
            "offsets": _list_word_offsets(sentence),
            "multiword_tokens": [
                {"first": row["id"][0], "last": row["id"][2], "form": row["form"]}
                for row in sentence.multiword_rows
            ],
        }


def _list_word_offsets(sentence: Sentence) -> list[tuple[int, int] | None]:
    """Each word of a multiword token has the offsets of that token."""
    offsets: list[tuple[int, int] | None] = []
    for row, token in zip(sentence.token_rows, sentence.tokens, strict=True):
        match = _TOKEN_RANGE.search(row["misc"])
        offsets += [(int(match[1]), int(match[2])) if match else None] * len(token.words)
    return offsets
