"""Remove treebank annotation other than phrases and words: ids, comments, traces and function tags."""

import re
from collections.abc import Sequence

from .brackets import Action, ActionType

WRAPPER_LABELS = ("", "ROOT", "Root", "TOP", "Top", "VROOT", "S1")
_FUNCTION_TAGS = re.compile(r"(?<=[^-=])[-=;].+")
_PHRASE_LABEL = re.compile(
    r"(W|WH)?(NP|PP|QP|ADJP|ADVP)|VP|IP|CP|DP|AP|S|SBARQ?|SINV|SQ|FRAG|INTJP?|PRN|PRT|UCP|CONJP|NML|NX|NAC|RRC|LST|X"
)
_METADATA_LABELS = ("CODE", "COMMENT", "METADATA")  # Used by the Penn historical corpora.
_NAMED_TRACE = re.compile(r"\*(T|U|ICH|EXP|RNR|PPA|NOT|PRO|OP|pro|con|exp|arb|\?)\*(-\d+)?|\*-\d+")
_POSSIBLE_TRACE = re.compile(r"\*(\S+\*)?(-\d+)?")  # Also matches a literal asterisk, or `*emphasis*`.


def strip_function_tags(label: str) -> str:
    """Reduce a `label` such as `NP-SBJ-1`, `NP=2` or Keyaki's `NP;{CAT}` to its category, `NP`."""
    return _FUNCTION_TAGS.sub("", label)


def is_phrase_label(label: str) -> bool:
    """Return whether the Penn treebanks use `label` for phrases and never as a part-of-speech tag."""
    return _PHRASE_LABEL.fullmatch(strip_function_tags(label)) is not None


def is_only_child(actions: Sequence[Action], index: int) -> bool:
    """Return whether `actions[index]` is a word that is the only child of its parent."""
    return (
        actions[index].type is ActionType.WORD
        and actions[index - 1].type is ActionType.OPEN
        and actions[index + 1].type is ActionType.CLOSE
    )


def remove_annotation(actions: Sequence[Action]) -> list[Action]:
    """Remove metadata nodes and traces from the `actions` of one tree, and any nodes left empty."""
    id_indices = _find_id_nodes(actions)
    retained: list[Action] = []
    depth, skipped_depth = 0, None
    for index, action in enumerate(actions):
        action_type, text = action
        depth -= action_type is ActionType.CLOSE
        if skipped_depth is not None:
            if depth == skipped_depth:
                skipped_depth = None
        elif action_type is ActionType.OPEN:
            is_below_wrapper = depth == 1 and actions[0].text in WRAPPER_LABELS
            is_markup = actions[index + 1].text.startswith(("<", "{"))  # as in `(CODE <TURN>)`
            is_metadata = text in _METADATA_LABELS and (is_below_wrapper or is_markup or bool(id_indices))
            if text == "-NONE-" or is_metadata or index in id_indices:
                skipped_depth = depth
            else:
                retained.append(action)
        elif action_type is ActionType.CLOSE and retained[-1].type is ActionType.OPEN:
            retained.pop()
        elif action_type is ActionType.CLOSE or not _is_bare_trace(actions, index, has_id=bool(id_indices)):
            retained.append(action)
        depth += action_type is ActionType.OPEN
    return retained


def _find_id_nodes(actions: Sequence[Action]) -> list[int]:
    """Return the indices of `(ID ...)` nodes that are the first or last child of the root."""
    return [
        index
        for index in {1, len(actions) - 4}
        if 0 < index <= len(actions) - 4
        and actions[index] == (ActionType.OPEN, "ID")
        and is_only_child(actions, index + 1)
        and (actions[0].text in WRAPPER_LABELS or any(map(str.isdigit, actions[index + 1].text)))
    ]


def _is_bare_trace(actions: Sequence[Action], index: int, *, has_id: bool) -> bool:
    """Return whether a word is an empty category without `-NONE-`, as in untagged treebanks."""
    word = actions[index].text
    if word[0] not in "*0":
        return False
    if _NAMED_TRACE.fullmatch(word):
        return True
    if actions[index - 1].type is not ActionType.OPEN:
        return False
    parent_label = actions[index - 1].text
    category = strip_function_tags(parent_label)
    if not is_only_child(actions, index):
        return word == "0" and category == "SBAR" and actions[index + 1].type is ActionType.OPEN
    if word == "0":
        return category == "C" or (category.startswith("W") and is_phrase_label(category))
    # Cleaned trees have neither function tags nor a wrapper, and `(NP *)` in them is a word.
    is_raw_tree = category != parent_label or not actions[0].text
    return bool(_POSSIBLE_TRACE.fullmatch(word)) and (has_id or (is_raw_tree and is_phrase_label(category)))
