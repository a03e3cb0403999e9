"""Restrict a beam search to given trees."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ...utils.trie import Trie


class DerivationTrie:
    """The action sequences of the given trees, as one trie for each distinct set of trees.

    Args:
        derivations: For each sentence, the token ids of each of its trees, without `<s>`.
        vocab_size: The model's.
        device: The model's.

    Attributes:
        roots: The node before the first action of each sentence.
    """

    def __init__(
        self, derivations: Sequence[Sequence[Sequence[int]]], vocab_size: int, device: torch.device
    ) -> None:
        trie, self.roots = Trie[int](), list[int]()
        set_indices: dict[frozenset[tuple[int, ...]], int] = {}
        for sequences in derivations:
            set_index = set_indices.setdefault(frozenset(map(tuple, sequences)), len(set_indices))
            for token_ids in sequences:
                trie.add_sequence([-1 - set_index, *token_ids])  # A negative item has a negative key.
            self.roots.append(trie.paths[-1][0])
        parents, items = torch.tensor([trie.parents, trie.items], device=device)
        self.vocab_size = vocab_size
        self._keys, self._children = (parents * vocab_size + items).sort()

    def find_children(self, nodes: Tensor, token_ids: Tensor) -> Tensor:
        """Return the node after each action, or -1 if no tree has it. The arguments are broadcast."""
        keys = nodes * self.vocab_size + token_ids
        indices = torch.searchsorted(self._keys, keys).clamp(max=len(self._keys) - 1)
        return self._children[indices].where(self._keys[indices] == keys, -1)
