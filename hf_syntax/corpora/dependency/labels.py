"""The label sets of additional syntactic training (Iwamoto et al. 2023), derived from a UD tree."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ...errors import InputError
from .sentence import find_tree_error

_FUNCTION_WORD_RELATIONS = {"aux", "case", "cc", "clf", "cop", "det", "mark"}
_PHRASE_INTERNAL_RELATIONS = {"amod", "compound", "fixed", "flat", "goeswith", "nummod"}
_CLAUSE_RELATIONS = {"acl", "advcl", "ccomp", "csubj", "xcomp"}
_OTHER_RELATIONS = {
    *("advmod", "appos", "conj", "dep", "discourse", "dislocated", "expl", "iobj", "list", "nmod"),
    *("nsubj", "obj", "obl", "orphan", "parataxis", "punct", "reparandum", "root", "vocative"),
}
UNIVERSAL_RELATIONS = sorted(
    _FUNCTION_WORD_RELATIONS | _PHRASE_INTERNAL_RELATIONS | _CLAUSE_RELATIONS | _OTHER_RELATIONS
)


def get_universal_relation(deprel: str) -> str:
    """Remove the subtype from `deprel`, so that `acl:relcl` becomes `acl`."""
    return deprel.partition(":")[0]


@dataclass(frozen=True)
class _DependencyTree:
    """The head and the universal relation of each word, by 1-based word id."""

    heads: dict[int, int]
    relations: dict[int, str]

    def find_ancestor_relation(self, word_id: int, skipped_relations: Collection[str]) -> str:
        """Follow heads from `word_id` to the first relation not in `skipped_relations`, or to the root."""
        while self.relations[word_id] in skipped_relations and self.heads[word_id]:
            word_id = self.heads[word_id]
        return self.relations[word_id]


def _compute_deprel_labels(tree: _DependencyTree) -> list[str]:
    """Label each word with its relation. A conjunct inherits the relation of the first conjunct."""
    return [tree.find_ancestor_relation(word_id, {"conj"}) for word_id in tree.heads]


def _compute_phrase_labels(tree: _DependencyTree) -> list[str]:
    """Label each word with the relation of the phrase that contains it."""
    skipped_relations = _FUNCTION_WORD_RELATIONS | _PHRASE_INTERNAL_RELATIONS | {"conj"}
    return [tree.find_ancestor_relation(word_id, skipped_relations) for word_id in tree.heads]


def _compute_main_sub_labels(tree: _DependencyTree) -> list[str]:
    """Label each word as part of the main clause or of a subordinate clause."""
    skipped_relations = set(tree.relations.values()) - _CLAUSE_RELATIONS
    return [
        "sub" if tree.find_ancestor_relation(word_id, skipped_relations) in _CLAUSE_RELATIONS else "main"
        for word_id in tree.heads
    ]


def _compute_coord_labels(tree: _DependencyTree) -> list[str]:
    """Label each word as a conjunction, a conjunct, a child of a conjunct, or other."""
    last_conjunct_ids = {
        head_id: word_id for word_id, head_id in tree.heads.items() if tree.relations[word_id] == "conj"
    }

    def is_conjunct(word_id: int) -> bool:
        return word_id != 0 and (tree.relations[word_id] == "conj" or word_id in last_conjunct_ids)

    def get_label(word_id: int, head_id: int) -> str:
        if tree.find_ancestor_relation(word_id, {"conj", "fixed"}) == "cc":
            return "cc"
        if is_conjunct(word_id):
            return "conj"
        # A dependent after the last conjunct modifies the entire coordination, not the first conjunct.
        if is_conjunct(head_id) and word_id <= last_conjunct_ids.get(head_id, word_id):
            return "child"
        return "other"

    return [get_label(word_id, head_id) for word_id, head_id in tree.heads.items()]


_LABEL_FUNCTIONS: dict[str, Callable[[_DependencyTree], list[str]]] = {
    "deprel": _compute_deprel_labels,
    "phrase": _compute_phrase_labels,
    "main_sub": _compute_main_sub_labels,
    "coord": _compute_coord_labels,
}
SYNTAX_TASKS = (*_LABEL_FUNCTIONS, "ud")
# The key of each task's label in the MISC column, such as "MainSub" for "main_sub".
MISC_KEYS = {task: task.title().replace("_", "") for task in _LABEL_FUNCTIONS}


def syntax_labels(heads: Sequence[int], deprels: Sequence[str], task: str) -> list[str]:
    """Derive the word labels of a syntactic training task from a Universal Dependencies tree.

    Args:
        heads: The 1-based index of each word's head, or 0 for the root.
        deprels: The dependency relation of each word.
        task: `"deprel"`, `"phrase"`, `"main_sub"`, `"coord"`, or `"ud"` for `deprels` unchanged.

    Returns:
        One label for each word.

    Raises:
        InputError: If `task` is unknown, the lengths differ, or `heads` is not a tree with one root.

    Examples:
        >>> from hf_syntax import syntax_labels
        >>> # The dog barks
        >>> syntax_labels([2, 3, 0], ["det", "nsubj", "root"], "phrase")
        ['nsubj', 'nsubj', 'root']
    """
    if task not in SYNTAX_TASKS:
        raise InputError(f"unknown task {task!r}; choose from {', '.join(SYNTAX_TASKS)}")
    if len(heads) != len(deprels):
        raise InputError(f"{len(heads)} heads but {len(deprels)} relations")
    if tree_error := find_tree_error(heads):
        word_id, message = tree_error
        raise InputError(f"word {word_id}: {message}")
    if task == "ud":
        return list(deprels)
    tree = _DependencyTree(
        dict(enumerate(heads, 1)), dict(enumerate(map(get_universal_relation, deprels), 1))
    )
    return _LABEL_FUNCTIONS[task](tree)
