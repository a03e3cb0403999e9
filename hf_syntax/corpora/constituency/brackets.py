"""Parse and format bracketed trees as flat action sequences, without recursion, so that deep trees work."""

import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ...errors import InputError

# Only ASCII whitespace separates tokens, because a word may contain a no-break space.
WHITESPACE = " \t\n\r\f\v"
_TOKEN = re.compile(r"[()]|[^\s()]+", re.ASCII)
_COMMENT_PREFIXES = ("*x*", "%%", ";;", "//", "#")  # The first is the Penn Treebank's copyright notice.
MAX_DEPTH = 10_000  # Treebanks stay below 100.


class ActionType(Enum):
    """The type of an action: an opening nonterminal, a word, or a closing nonterminal."""

    OPEN = auto()
    WORD = auto()
    CLOSE = auto()


class Action(NamedTuple):
    """One step of the depth-first traversal of a tree.

    Attributes:
        type: The type of the action.
        text: A word with its parentheses unescaped, or a nonterminal label, which may be empty.
    """

    type: ActionType
    text: str


_UNLABELED_OPEN = Action(ActionType.OPEN, "")


def iter_bracketed_trees(
    name: str, lines: Iterable[str], *, allow_incomplete: bool = False
) -> Iterator[tuple[int, list[Action]]]:
    """Parse a stream of bracketed trees.

    Args:
        name: The file name, for error messages.
        lines: The lines to parse. A tree may span several lines, and a line may hold several trees.
        allow_incomplete: Whether the last tree may have unclosed brackets.

    Yields:
        The number of each tree's first line, and its actions.

    Raises:
        InputError: If brackets are unbalanced, empty or nested more than `MAX_DEPTH` deep.
    """
    escape_line_number = None

    def iter_lines_tracking_escapes() -> Iterator[str]:
        nonlocal escape_line_number
        for line_number, line in enumerate(lines, 1):
            if "\\(" in line or "\\)" in line:
                escape_line_number = line_number
            yield line

    try:
        yield from _parse_brackets(name, iter_lines_tracking_escapes(), allow_incomplete)
    except InputError as error:
        if escape_line_number is None:
            raise
        # Escapes are reported only after an error, because `(SYM \)` is a valid tree for a backslash.
        raise InputError(
            f"{error}; line {escape_line_number} escapes a bracket with a backslash, which is not"
            " supported: write -LRB- and -RRB-"
        ) from error


def is_comment_line(line: str) -> bool:
    """Return whether `line` starts with a comment prefix of a known treebank."""
    return line.lstrip().startswith(_COMMENT_PREFIXES)


def _parse_brackets(
    name: str, lines: Iterable[str], allow_incomplete: bool
) -> Iterator[tuple[int, list[Action]]]:
    actions: list[Action] = []
    open_brackets: list[tuple[int, int]] = []  # The action index and line number of each.
    expects_label = False
    for line_number, line in enumerate(lines, 1):
        if not open_brackets and is_comment_line(line):
            continue
        for token in _TOKEN.findall(line):
            if token == "(":
                if len(open_brackets) == MAX_DEPTH:
                    message = f"the tree that starts here is over {MAX_DEPTH:,} brackets deep, or lacks a `)`"
                    raise InputError.from_location(name, open_brackets[0][1], message)
                open_brackets.append((len(actions), line_number))
                actions.append(_UNLABELED_OPEN)
            elif not open_brackets:
                message = (
                    "a `)` with no `(` to close" if token == ")" else f"{token[:40]!r} is outside any bracket"
                )
                raise InputError.from_location(name, line_number, message)
            elif token == ")":
                open_index, first_line_number = open_brackets.pop()
                if open_index == len(actions) - 1:
                    raise InputError.from_location(
                        name, line_number, f"an empty bracket, `({actions[open_index].text})`"
                    )
                actions.append(Action(ActionType.CLOSE, actions[open_index].text))
                if not open_brackets:
                    yield first_line_number, actions
                    actions = []
            elif expects_label:
                if not token.isprintable():
                    raise InputError.from_location(
                        name,
                        line_number,
                        f"the label {token[:40]!r} has a non-printable character or a non-ASCII space",
                    )
                actions[-1] = Action(ActionType.OPEN, token)
            else:
                actions.append(Action(ActionType.WORD, token.replace("-LRB-", "(").replace("-RRB-", ")")))
            expects_label = token == "("
    if open_brackets:
        if not allow_incomplete:
            raise InputError.from_location(name, open_brackets[0][1], "the tree that starts here lacks a `)`")
        yield open_brackets[0][1], actions


def parse_tree(tree: str, *, allow_incomplete: bool = False) -> list[Action]:
    """Parse a string of bracketed trees into actions.

    Args:
        tree: One or more trees, in which every bracket is a labeled phrase.
        allow_incomplete: Whether `tree` may be empty or end with unclosed brackets.

    Returns:
        The concatenated actions of all trees.

    Raises:
        InputError: If `tree` is malformed.
    """
    name = repr(tree if len(tree) <= 60 else f"{tree[:57]}...")
    trees = iter_bracketed_trees(name, tree.split("\n"), allow_incomplete=allow_incomplete)
    actions = [action for _, tree_actions in trees for action in tree_actions]
    if not actions and not allow_incomplete:
        raise InputError(f"{name}: no tree")
    if _UNLABELED_OPEN in actions:
        raise InputError(f"{name}: a bracket has no label")
    return actions


def format_tree(actions: Iterable[Action]) -> str:
    """Format `actions` as a tree on one line, such as `(S (NP the market) (VP rose))`."""
    return "".join(map(format_action, actions)).removeprefix(" ")


def format_action(action: Action) -> str:
    """Return the text that `action` appends to a tree on one line, including its leading space."""
    action_type, text = action
    if action_type is ActionType.WORD:
        return " " + escape_brackets(text)
    return f" ({text}" if action_type is ActionType.OPEN else ")"


def escape_brackets(word: str) -> str:
    """Replace the parentheses in `word` with `-LRB-` and `-RRB-`."""
    return word.replace("(", "-LRB-").replace(")", "-RRB-")


def get_words(actions: Sequence[Action]) -> list[str]:
    """Return the text of the word actions in `actions`."""
    return [text for action_type, text in actions if action_type is ActionType.WORD]


def remove_words(actions: Iterable[Action], is_retained: Iterable[bool]) -> list[Action]:
    """Remove the words of top-down `actions` that are not retained, and the constituents left empty."""
    flags = iter(is_retained)
    retained: list[Action] = []
    for action in actions:
        if action.type is ActionType.CLOSE and retained and retained[-1].type is ActionType.OPEN:
            retained.pop()
        elif action.type is not ActionType.WORD or next(flags):
            retained.append(action)
    return retained


class LabeledSpan(NamedTuple):
    """A constituent that covers the words from index `start` up to, but excluding, `end`."""

    start: int
    end: int
    label: str


def extract_spans(tree: str) -> list[LabeledSpan]:
    """Return the constituents of the bracketed `tree` in preorder."""
    spans: list[LabeledSpan] = []
    open_span_indices, word_count = [], 0
    for action_type, text in parse_tree(tree):
        if action_type is ActionType.WORD:
            word_count += 1
        elif action_type is ActionType.OPEN:
            open_span_indices.append(len(spans))
            spans.append(LabeledSpan(word_count, word_count, text))
        else:
            index = open_span_indices.pop()
            spans[index] = LabeledSpan(spans[index].start, word_count, text)
    return spans


def collapse_unary_chains(tree: str) -> list[LabeledSpan]:
    """Return the constituents of `tree`, with the labels of each unary chain joined by spaces."""
    chains: dict[tuple[int, int], list[str]] = {}
    for start, end, label in extract_spans(tree):
        chains.setdefault((start, end), []).append(label)
    return [LabeledSpan(*boundaries, " ".join(labels)) for boundaries, labels in chains.items()]


def build_tree(chains: Iterable[LabeledSpan], words: Sequence[str]) -> str:
    """Build a bracketed tree. This is the inverse of `extract_spans` and of `collapse_unary_chains`.

    Args:
        chains: The constituents in preorder. A label with spaces is a unary chain.
        words: The words of the sentence.

    Returns:
        The tree on one line.
    """
    opening_actions: list[list[Action]] = [[] for _ in words]
    close_counts = [0] * len(words)
    for start, end, chain in chains:
        for label in chain.split(" "):
            opening_actions[start].append(Action(ActionType.OPEN, label))
            close_counts[end - 1] += 1
    close_action = Action(ActionType.CLOSE, "")
    return format_tree(
        action
        for openings, word, close_count in zip(opening_actions, words, close_counts, strict=True)
        for action in (*openings, Action(ActionType.WORD, word), *[close_action] * close_count)
    )
