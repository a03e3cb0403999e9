"""A prefix tree, which lets a model compute the common prefix of several sequences once."""

from collections.abc import Hashable, Iterable, Sequence

ROOT = -1  # The node of the empty prefix. It has no item.


class Trie[Item: Hashable]:
    """A prefix tree whose nodes are numbered in insertion order, so that a parent precedes its children.

    Args:
        sequences: The sequences to add initially.

    Attributes:
        items: The item of each node.
        parents: The parent of each node.
        children: For each node and for `ROOT`, a mapping from item to child node.
        paths: For each added sequence, the node of each of its items.
    """

    def __init__(self, sequences: Iterable[Sequence[Item]] = ()) -> None:
        self.items: list[Item] = []
        self.parents: list[int] = []
        self.children: dict[int, dict[Item, int]] = {ROOT: {}}
        self.paths: list[list[int]] = []
        for sequence in sequences:
            self.add_sequence(sequence)

    def __len__(self) -> int:
        return len(self.items)

    def add_sequence(self, sequence: Sequence[Item]) -> None:
        """Create the missing nodes of `sequence`, and append its path to `paths`."""
        node, path = ROOT, []
        for item in sequence:
            children = self.children[node]
            if item not in children:
                children[item] = len(self.items)
                self.children[len(self.items)] = {}
                self.items.append(item)
                self.parents.append(node)
            node = children[item]
            path.append(node)
        self.paths.append(path)
