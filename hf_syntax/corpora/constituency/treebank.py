"""Load constituency treebanks, and clean their trees for language models and parsers."""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby, islice
from typing import Any, NamedTuple

lazy from datasets import Dataset

from ...errors import InputError
from ..dependency.phrases import convert_to_phrases
from ..dependency.sentence import MAX_WORDS, find_length_error
from ..dependency.treebank import has_dependencies, iter_part_dependencies
from ..formats import FileFormat, detect_format, make_format_error
from ..hub import HubSplit
from ..memory_mapping import write_dataset
from ..normalization import normalize_nfc
from ..sources import DataSource, Source, SourcePart, resolve_source
from ..spacing import detokenize_words
from ..tables import is_json
from ..text_file import TextFile
from .annotation import WRAPPER_LABELS, is_phrase_label, remove_annotation, strip_function_tags
from .brackets import Action, ActionType, format_tree, get_words, iter_bracketed_trees

UNLABELED = "X"  # The Penn Treebank's label for a phrase of unknown category.
_ESCAPES = {"-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}", r"\/": "/", r"\*": "*"}
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
_INDEXED_WORD = re.compile(r"\d+=.+")
_PENN_TAG = re.compile(r"DT|IN|JJ[RS]?|MD|NNP?S?|PRP\$?|RB|VB[DGNPZ]?")
# The fraction of words that are an only child is nearly 1 with tags, and about a third without them.
_MIN_TAGGED_FRACTION = 0.9
_TAG_DETECTION_SAMPLE_SIZE = 2_000
_COLUMNS = ("tree", "words", "tags", "document")


class TreebankTree(NamedTuple):
    """A cleaned tree.

    Attributes:
        tree: The tree on one line, without wrapper nodes, part-of-speech tags, function tags and traces.
        words: Its words, unescaped.
        tags: The part-of-speech tag of each word, or empty strings if the source has no tags.
        document: The name of the document that contains the tree.
        original_text: The sentence as it is written, if the source records it.
    """

    tree: str
    words: list[str]
    tags: list[str]
    document: str
    original_text: str | None = None

    @property
    def text(self) -> str:
        """The sentence with natural spacing."""
        return self.original_text or "".join(detokenize_words(self.words, self.tags))

    def to_row(self) -> dict[str, Any]:
        """Return the columns of `load_trees` and `text` as a dataset row."""
        return {name: getattr(self, name) for name in (*_COLUMNS, "text")}


class _RawTree(NamedTuple):
    location: str  # For error messages.
    document: str
    actions: list[Action]


def load_trees(
    source: Source, split: str | None = None, *, has_tags: bool | None = None, encoding: str | None = None
) -> Dataset:
    """Load a constituency treebank, or a dependency treebank that is converted to one.

    Args:
        source: A file, directory, glob, archive or Hub dataset id. Each file is one document.
        split: The split to read, such as `"train"` or `"dev"`. By default, all splits are read.
        has_tags: Whether words have part-of-speech tags. By default, this is detected once for the source.
        encoding: The encoding of the files. The default is UTF-8, or UTF-16 with a byte-order mark.

    Returns:
        A memory-mapped dataset with the columns `tree`, `words`, `tags` and `document`. Each `tree` is one
        line in NFC, without wrapper nodes, part-of-speech tags, function tags and traces.

    Raises:
        InputError: If the source or the split is missing, or a tree is malformed.

    Examples:
        >>> from hf_syntax import load_trees
        >>> trees = load_trees("hf_syntax/corpora/sample_trees", split="dev")
        >>> trees.column_names
        ['tree', 'words', 'tags', 'document']
    """
    trees = iter_trees(DataSource.from_source(source, encoding), split, has_tags=has_tags)
    return write_dataset({name: getattr(tree, name) for name in _COLUMNS} for tree in trees)


def iter_trees(
    source: Source,
    split: str | None = None,
    *,
    default_split: str | None = None,
    has_tags: bool | None = None,
    max_words: int = MAX_WORDS,
) -> Iterator[TreebankTree]:
    """Stream the cleaned trees of a constituency treebank.

    Args:
        source: A file, directory, glob, archive or Hub dataset id.
        split: A split that the source must contain.
        default_split: The split to read if `split` is `None` and the source contains several.
        has_tags: Whether words have part-of-speech tags. By default, this is detected once for the source.
        max_words: The maximum sentence length. A longer sentence raises `InputError`.

    Returns:
        An iterator over the trees.
    """
    parts = resolve_source(source, split, default_split=default_split)
    return iter_part_trees(str(source), parts, has_tags=has_tags, max_words=max_words)


def read_trees(
    source: Source,
    split: str | None = None,
    *,
    default_split: str | None = None,
    has_tags: bool | None = None,
) -> list[TreebankTree]:
    """Return the trees of `iter_trees` as a list."""
    return list(iter_trees(source, split, default_split=default_split, has_tags=has_tags))


def iter_part_trees(
    name: str, parts: Sequence[SourcePart], *, has_tags: bool | None = None, max_words: int = MAX_WORDS
) -> Iterator[TreebankTree]:
    """Stream the cleaned trees of already resolved files or Hub splits.

    Args:
        name: The name of the source, for messages.
        parts: Its files or Hub splits.
        has_tags: As for `iter_trees`.
        max_words: As for `iter_trees`.

    Yields:
        Each tree, except those that contain only traces or comments.
    """
    if dependency_parts := list(filter(has_dependencies, parts)):
        _check_no_bracketed_trees(parts)  # A treebank's repository also holds statistics and logs.
        yield from _iter_converted_trees(name, dependency_parts, max_words)
        return
    raw_trees: Iterable[_RawTree] = (
        raw_tree._replace(actions=remove_annotation(raw_tree.actions))
        for part, document in zip(parts, _get_document_names(parts), strict=True)
        for raw_tree in (
            _iter_hub_trees(part) if isinstance(part, HubSplit) else _iter_file_trees(part, document)
        )
    )
    is_tagging_detected = has_tags is None
    if has_tags is None:
        sample = list(islice(raw_trees, _TAG_DETECTION_SAMPLE_SIZE))
        has_tags, raw_trees = _detect_tags(sample), chain(sample, raw_trees)
    tree_count = skipped_count = 0
    for raw_tree in raw_trees:
        if not raw_tree.actions:
            skipped_count += 1
            continue
        _check_layout(raw_tree, has_tags, is_tagging_detected)
        tree_count += 1
        yield _clean_tree(raw_tree, has_tags, max_words)
    if not tree_count:
        raise InputError(f"{name}: no trees")
    if skipped_count:
        message = "%s: skipped %d trees that hold only traces or comments"
        logging.getLogger(__name__).warning(message, name, skipped_count)


def _check_no_bracketed_trees(parts: Sequence[SourcePart]) -> None:
    for part in parts:
        if isinstance(part, TextFile) and detect_format(part) is FileFormat.TREES:
            raise InputError.from_location(
                part.name, 1, "this file has bracketed trees, but others are CoNLL-U; select one format"
            )


def _iter_converted_trees(name: str, parts: Sequence[SourcePart], max_words: int) -> Iterator[TreebankTree]:
    """Convert dependency trees. A document ends at a `newdoc` comment, or with its file."""
    is_empty = True
    for part, document in zip(parts, _get_document_names(parts), strict=True):
        suffix = ""
        for number, sentence in enumerate(iter_part_dependencies(part), 1):
            if any(re.match(r"#\s*newdoc\b", comment) for comment in sentence.comments):
                suffix = f", from sentence {number}"
            actions = convert_to_phrases(sentence)
            if message := find_length_error(words := get_words(actions), max_words):
                raise InputError(f"{part.name}, sentence {number}: {message}")
            text, is_empty = " ".join(normalize_nfc(sentence.text).split()), False
            yield TreebankTree(format_tree(actions), words, [""] * len(words), document + suffix, text)
    if is_empty:
        raise InputError(f"{name}: no trees")


def _get_document_names(parts: Sequence[SourcePart]) -> list[str]:
    """Return the path of each part relative to the deepest directory that contains all `parts`."""
    paths = [re.split(r"[/\\]", part.name) for part in parts]
    common_depth = 0
    while all(
        len(path) > common_depth + 1 and path[common_depth] == paths[0][common_depth] for path in paths
    ):
        common_depth += 1
    return ["/".join(path[common_depth:]) for path in paths]


def _iter_file_trees(file: TextFile, document: str) -> Iterator[_RawTree]:
    if is_json(file):
        raise make_format_error(file, FileFormat.JSON, FileFormat.TREES)
    for line_number, actions in iter_bracketed_trees(file.name, map(_normalize_line, file.iter_lines())):
        yield _RawTree(f"{file.name}, line {line_number}", document, actions)


def _normalize_line(line: str) -> str:
    """Convert `line` to NFC, and replace no-break spaces between brackets, as in text from web pages."""
    return line if line.isascii() else re.sub(r"^\s+|(?<!\s)\s+(?=\()|(?<=\))\s+", " ", normalize_nfc(line))


def _iter_hub_trees(part: HubSplit) -> Iterator[_RawTree]:
    column = part.find_column("tree")
    for row_number, row in enumerate(part.rows, 1):
        location = f"{part.name}, row {row_number}"
        for _, actions in iter_bracketed_trees(location, normalize_nfc(str(row[column])).split("\n")):
            yield _RawTree(location, str(row.get("document", part.path.name)), actions)


def _iter_word_runs(actions: Sequence[Action]) -> Iterator[tuple[str | None, list[str]]]:
    """Yield each run of words, with the label of the bracket that contains only that run, if any."""
    index = 0
    for is_word, group in groupby(actions, lambda action: action.type is ActionType.WORD):
        texts = [action.text for action in group]
        if is_word:
            is_leaf = (
                actions[index - 1].type is ActionType.OPEN
                and actions[index + len(texts)].type is ActionType.CLOSE
            )
            yield actions[index - 1].text if is_leaf else None, texts
        index += len(texts)


def _detect_tags(trees: Sequence[_RawTree]) -> bool:
    """Return whether the words of `trees` have part-of-speech tags.

    A label that never dominates another node counts as a tag even over several words, as in `(N học sinh)`.
    """
    runs = [run for tree in trees for run in _iter_word_runs(tree.actions)]
    leaf_labels = {label for label, words in runs if label and len(words) == 1 and not is_phrase_label(label)}
    leaf_labels -= {
        action.text
        for tree in trees
        for action, next_action in zip(tree.actions, tree.actions[1:], strict=False)
        if action.type is next_action.type is ActionType.OPEN
    }
    is_tagged_run = [label is not None and (len(words) == 1 or label in leaf_labels) for label, words in runs]
    tagged_count = sum(
        len(words) for (_, words), is_tagged in zip(runs, is_tagged_run, strict=True) if is_tagged
    )
    return tagged_count >= _MIN_TAGGED_FRACTION * sum(len(words) for _, words in runs)


def _check_layout(raw_tree: _RawTree, has_tags: bool, is_tagging_detected: bool) -> None:
    """Raise `InputError` if the tree is in an unsupported format or is inconsistent with `has_tags`."""
    runs = list(_iter_word_runs(raw_tree.actions))
    words = [word for _, run in runs for word in run]
    message = None
    if all(map(_INDEXED_WORD.fullmatch, words)) and any(word.startswith(("0=", "1=")) for word in words):
        message = "words such as `0=word` mark the discbracket layout; convert to continuous trees"
    elif len(words) > 2 and set(words) == {"_"}:
        message = "every word is `_`: this treebank is distributed without its text, so restore that first"
    elif has_tags:
        for label, run in runs:
            if label is None or (len(run) > 1 and is_tagging_detected and is_phrase_label(label)):
                message = f"the word {run[0]!r} has no part-of-speech tag, unlike other words"
            elif len(run) > 1 and is_tagging_detected:
                message = (
                    f"{' '.join(run)!r} may be one word with the tag {label}; if so, pass --has_tags true"
                )
            if message:
                message += "; if these trees have no tags, pass --has_tags false"
                break
    elif is_tagging_detected and len(runs) == len(words) > 1:
        labels = [label for label, _ in runs if label]
        if len(labels) == len(words) and sum(bool(_PENN_TAG.fullmatch(label)) for label in labels) > 1:
            message = "this tree has part-of-speech tags, but others do not; use one layout for a source"
    if message:
        raise InputError(f"{raw_tree.location}: {message}")


def _unescape_words(actions: Sequence[Action], has_tags: bool) -> list[Action]:
    """Replace Penn escapes, and join the words under one part-of-speech tag into a single word."""
    unescaped: list[Action] = []
    for action in actions:
        if action.type is ActionType.WORD:
            word = _ESCAPE.sub(lambda match: _ESCAPES[match[0]], action.text)
            if has_tags and unescaped[-1].type is ActionType.WORD:
                # An ASCII space would split the word again when the tree is parsed.
                word = f"{unescaped.pop().text}\N{NO-BREAK SPACE}{word}"
            action = Action(ActionType.WORD, word)
        unescaped.append(action)
    return unescaped


def _clean_tree(raw_tree: _RawTree, has_tags: bool, max_words: int) -> TreebankTree:
    unescaped = _unescape_words(raw_tree.actions, has_tags)
    word_indices = [index for index, action in enumerate(unescaped) if action.type is ActionType.WORD]
    tags = [unescaped[index - 1].text if has_tags else "" for index in word_indices]
    tag_indices = {index + offset for index in word_indices for offset in (-1, 1)} if has_tags else set()
    actions = [
        action if action.type is ActionType.WORD else Action(action.type, strip_function_tags(action.text))
        for index, action in enumerate(unescaped)
        if index not in tag_indices
    ]
    if message := find_length_error(words := get_words(actions), max_words):
        raise InputError(f"{raw_tree.location}: {message}")
    tree = format_tree(
        Action(action_type, text or UNLABELED) for action_type, text in _remove_wrappers(actions)
    )
    return TreebankTree(tree, words, tags, raw_tree.document)


def _remove_wrappers(actions: list[Action]) -> list[Action]:
    """Remove wrapper nodes such as `ROOT`. If no phrase covers all words, add an `UNLABELED` root."""
    depths = list(
        accumulate(
            (action_type is ActionType.OPEN) - (action_type is ActionType.CLOSE) for action_type, _ in actions
        )
    )
    for level, (action_type, label) in enumerate(actions):
        inner_actions = actions[level : len(actions) - level]
        # The bracket that opens here must stay open until the last of the inner actions.
        if action_type is not ActionType.OPEN or min(depths[level : len(actions) - level - 1]) <= level:
            break
        if label not in WRAPPER_LABELS:
            return inner_actions
    return [Action(ActionType.OPEN, UNLABELED), *inner_actions, Action(ActionType.CLOSE, UNLABELED)]
