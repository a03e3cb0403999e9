"""Convert the actions of trees between top-down and left-corner order."""

from collections.abc import Iterable

from ...errors import InputError
from .brackets import Action, ActionType


def convert_to_left_corner(actions: Iterable[Action]) -> list[Action]:
    """Move each opening nonterminal after its first child.

    Args:
        actions: Trees in top-down order, of which the last may be incomplete.

    Returns:
        The actions in left-corner order.

    Raises:
        InputError: The first child of an open constituent is incomplete, so its opening has no position yet.
    """
    converted: list[Action] = []
    stack: list[Action | None] = []  # For each open constituent, its opening until that is emitted.
    for action in actions:
        if action.type is ActionType.OPEN:
            stack.append(action)
            continue
        if action.type is ActionType.CLOSE:
            stack.pop()
        converted.append(action)
        if stack and (opening := stack[-1]):
            converted.append(opening)
            stack[-1] = None
    if opening := next(filter(None, stack), None):
        raise InputError(
            f"in left-corner order, `({opening.text}` follows its first child, which the prefix does not"
            f" complete; complete that child, or remove `({opening.text}`"
        )
    return converted


def convert_to_top_down(actions: Iterable[Action]) -> list[Action]:
    """Move each opening nonterminal before its first child. `actions` may be malformed."""
    converted: list[Action] = []
    item_start, open_starts = 0, list[int]()
    for action in actions:
        if action.type is ActionType.OPEN:
            open_starts.append(item_start)
            converted.insert(item_start, action)
            item_start = len(converted)
            continue
        if action.type is ActionType.CLOSE and open_starts:
            item_start = open_starts.pop()
        elif open_starts or not converted or converted[-1].type is not ActionType.WORD:
            item_start = len(converted)  # Otherwise the root takes all words before it, as in `"Go`.
        converted.append(action)
    return converted
