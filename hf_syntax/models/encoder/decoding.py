"""Maximum spanning tree decoding for dependency parsing."""

import numpy as np
from numpy.typing import NDArray


def decode_mst_batch(arc_scores: NDArray[np.floating], word_counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """Apply `decode_mst` to a batch, with array operations for the sentences whose best heads form a tree.

    Args:
        arc_scores: `(batch_size, word_count, 1 + word_count)`, with -inf for heads that are padding.
        word_counts: `(batch_size,)`: the number of words in each sentence.

    Returns:
        The heads, `(batch_size, word_count)`, with 0 for padding.
    """
    word_mask = np.arange(arc_scores.shape[1]) < word_counts[:, None]
    heads = arc_scores.argmax(2) * word_mask
    # Each pass doubles the distance to the ancestor. Only a word in or below a cycle never reaches the root.
    ancestors = np.insert(heads, 0, 0, axis=1)
    for _ in range(heads.shape[1].bit_length()):
        ancestors = np.take_along_axis(ancestors, ancestors, axis=1)
    is_tree = ~ancestors.any(1) & (((heads == 0) & word_mask).sum(1) == 1)
    for row_index in np.flatnonzero(~is_tree):
        word_count = word_counts[row_index]
        heads[row_index, :word_count] = decode_mst(arc_scores[row_index, :word_count, : word_count + 1])
    return heads


def decode_mst(arc_scores: NDArray[np.floating]) -> list[int]:
    """Find the highest-scoring dependency tree with a single root. It may be non-projective.

    This is the Chu-Liu-Edmonds algorithm with one change: the root arc is chosen last, after all words have
    been contracted into one node, so that exactly one word attaches to the root.

    Args:
        arc_scores: `(word_count, 1 + word_count)`: the score of each head of each word. Column 0 is the root.

    Returns:
        The head of each word: a 1-based word index, or 0 for the root.
    """
    word_count = len(arc_scores)
    # A node is a word or a contracted cycle, and node 0 is the root. `scores[node][head]` is the score of the
    # best arc from the word `head` into `node`, relative to the arc that it would replace.
    word_to_node = np.arange(word_count + 1)
    scores = {word: arc_scores[word - 1].astype(np.float64) for word in range(1, word_count + 1)}
    dependents = {word: np.full(word_count + 1, word) for word in scores}
    incoming_arcs: dict[int, tuple[int, int]] = {}  # node -> (dependent, head)
    enclosing_cycles: dict[int, int] = {}  # node -> the node that it was contracted into
    path, last_node = [1], word_count
    while len(scores) > 1:
        node = path[-1]
        candidate_heads = np.flatnonzero(word_to_node[1:] != node) + 1
        head = int(candidate_heads[scores[node][candidate_heads].argmax()])
        incoming_arcs[node] = int(dependents[node][head]), head
        if (head_node := int(word_to_node[head])) not in path:
            path.append(head_node)
            continue
        cycle_start = path.index(head_node)
        cycle, last_node = path[cycle_start:], last_node + 1
        gains = np.stack([scores[member] - scores[member][incoming_arcs[member][1]] for member in cycle])
        member_dependents = np.stack([dependents.pop(member) for member in cycle])
        scores[last_node] = gains.max(0)
        dependents[last_node] = member_dependents[gains.argmax(0), np.arange(word_count + 1)]
        for member in cycle:
            enclosing_cycles[member] = last_node
            del scores[member]
        word_to_node[np.isin(word_to_node, cycle)] = last_node
        path[cycle_start:] = [last_node]
    incoming_arcs[last_node] = int(dependents[last_node][0]), 0

    # Expand the cycles, outermost first. An arc into a cycle replaces the arcs of the inner nodes that
    # contain its dependent.
    heads = [0] * word_count
    for node in range(last_node, 0, -1):
        if node in incoming_arcs:
            inner_node, head = incoming_arcs[node]
            heads[inner_node - 1] = head
            while inner_node != node:
                del incoming_arcs[inner_node]
                inner_node = enclosing_cycles[inner_node]
    return heads
