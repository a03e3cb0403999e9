"""Word pooling, a tagger, and biaffine scorers of dependency arcs and labels (Dozat and Manning 2017)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.utils.generic import maybe_autocast

from ...tokenization.packing import Packing
from .decoding import decode_mst_batch

# Saved checkpoints depend on these constants.
ARC_SIZE = 512
LABEL_SIZE = 128
MAX_DISTANCE_BUCKET = 16
TAGGER_SIZE = 768
_MAX_EXACT_DISTANCE = 8
_ARC_SCALE = 0.25


class WordPooler(nn.Module):
    """Represents a word by the mean of its first and last subword, in a learned mix of encoder layers.

    The mix covers the upper half of the encoder. The middle layers encode most syntax, so including them
    improves parsing and interferes less with the masked language model, which reads the last layer.

    Args:
        layer_count: The number of layers in the encoder.
    """

    def __init__(self, layer_count: int) -> None:
        super().__init__()
        self.layer_logits = nn.Parameter(torch.zeros((layer_count + 1) // 2))

    def forward(self, all_hidden_states: Sequence[Tensor], boundary_indices: Sequence[Tensor]) -> Tensor:
        """Compute the state of each node, `(node_count, hidden_size)`.

        Args:
            all_hidden_states: For each layer `(state_count, hidden_size)`, from `run_encoder`.
            boundary_indices: From `compute_boundary_indices`.
        """
        # Normalize the layers, because their scales differ, especially in pre-norm encoders.
        upper_states = torch.stack(list(all_hidden_states[-len(self.layer_logits) :]))
        layer_weights = self.layer_logits.softmax(0)[:, None, None]
        mixed_states = (layer_weights * functional.layer_norm(upper_states, upper_states.shape[-1:])).sum(0)
        first_states, last_states = (mixed_states.index_select(0, indices) for indices in boundary_indices)
        return (first_states + last_states) / 2


def build_node_mask(word_starts: Tensor) -> Tensor:
    """Return `(batch_size, 1 + word_count)`, with True for each node: the root, and then the words."""
    return functional.pad(word_starts > 0, (1, 0), value=True)


def compute_boundary_indices(
    state_indices: Tensor, attention_mask: Tensor, word_starts: Tensor, node_indices: Tensor
) -> list[Tensor]:
    """Return the state index of each node's first and last subword. The root's subword is the first token.

    Args:
        state_indices: `(batch_size, sequence_length)`, from `run_encoder`.
        attention_mask: `(batch_size, sequence_length)`.
        word_starts: `(batch_size, word_count)`: the index of each word's first token, or 0 for padding.
        node_indices: `(node_count,)`, as in `Packing`.
    """
    token_counts = attention_mask.cumsum(1)
    cls_indices = (token_counts > 0).int().argmax(1, keepdim=True)
    sep_indices = token_counts.argmax(1, keepdim=True)
    next_starts = functional.pad(word_starts, (0, 1))
    first_indices = torch.cat([cls_indices, word_starts], 1)
    last_indices = next_starts.where(next_starts > 0, sep_indices) - 1
    return [
        state_indices.gather(1, indices).flatten()[node_indices] for indices in (first_indices, last_indices)
    ]


class ZeroInitLinear(nn.Linear):
    """A linear layer that the model initializes to zero, so an untrained head adds no gradient noise."""


class LabelScorer(nn.Module):
    """Scores one task's labels for selected arcs, which is cheaper than for all pairs of words."""

    def __init__(self, label_count: int) -> None:
        super().__init__()
        self.biaffine = ZeroInitLinear(LABEL_SIZE, label_count * (LABEL_SIZE + 1))

    def forward(self, dependent_states: Tensor, head_states: Tensor) -> Tensor:
        """Map two `(arc_count, LABEL_SIZE)` tensors to logits, `(arc_count, label_count)`."""
        queries = self.biaffine(dependent_states).unflatten(1, (-1, LABEL_SIZE + 1))
        keys = functional.pad(head_states, (0, 1), value=1.0)[:, None]
        return (queries * keys).sum(-1, dtype=torch.float32)


class WordTagger(nn.Module):
    """Classifies each word, for each column in `config.word_labels`.

    Besides a word's state, it reads the embeddings of its first and last subword. An edit script depends on
    the spelling, of which the upper layers keep little.
    """

    def __init__(self, config: PreTrainedConfig, dropout_rate: float) -> None:
        super().__init__()
        self.hidden = nn.Linear(3 * config.hidden_size, TAGGER_SIZE)
        self.dropout = nn.Dropout(dropout_rate)
        self.columns = nn.ModuleDict(
            {
                column: ZeroInitLinear(TAGGER_SIZE, len(labels))
                for column, labels in config.word_labels.items()
            }
        )

    def forward(
        self, node_states: Tensor, embeddings: Tensor, boundary_indices: Sequence[Tensor]
    ) -> tuple[Tensor, ...]:
        """Compute the logits of each column, `(node_count, label_count)`.

        Args:
            node_states: `(node_count, hidden_size)`.
            embeddings: `(state_count, hidden_size)`: the input of the first layer.
            boundary_indices: From `compute_boundary_indices`.
        """
        subwords = torch.stack([embeddings.index_select(0, indices) for indices in boundary_indices], 1)
        subwords = functional.layer_norm(subwords, subwords.shape[-1:]).flatten(1).to(node_states.dtype)
        states = self.hidden(self.dropout(torch.cat([node_states, subwords], 1)))
        states = self.dropout(functional.leaky_relu(states, 0.1))
        return tuple(classifier(states) for classifier in self.columns.values())


@dataclass(frozen=True)
class SyntaxScores:
    """The arc scores of a batch, and the states from which label scores are computed on demand.

    Attributes:
        arcs: `(batch_size, word_count, 1 + word_count)`: the logit of each head. Head 0 is the root.
        word_mask: `(batch_size, word_count)`, with False for padding.
        node_indices: `(node_count,)`, as in `Packing`.
        label_dependent: `(node_count, LABEL_SIZE)`: each node's state as a dependent.
        label_head: `(batch_size, 1 + word_count, LABEL_SIZE)`: each node's state as a head.
        label_scorers: The `LabelScorer` of each task.
        word_logits: For each column of the tagger, `(node_count, label_count)`.
    """

    arcs: Tensor
    word_mask: Tensor
    node_indices: Tensor
    label_dependent: Tensor
    label_head: Tensor
    label_scorers: nn.ModuleDict
    word_logits: tuple[Tensor, ...]

    def pad_words(self, rows: Tensor) -> Tensor:
        """Turn `(node_count, size)` into `(batch_size, word_count, size)`, without the roots."""
        batch_size, word_count = self.word_mask.shape
        return _pad_rows(rows, self.node_indices, torch.Size([batch_size, 1 + word_count]))[:, 1:]

    def decode_heads(self) -> Tensor:
        """Return the heads of each sentence's best single-root tree, `(batch_size, word_count)`."""
        heads = decode_mst_batch(self.arcs.numpy(force=True), self.word_mask.sum(1).numpy(force=True))
        return torch.as_tensor(heads, device=self.arcs.device)

    def compute_label_logits(self, heads: Tensor) -> tuple[Tensor, ...]:
        """Score the labels of the arcs from `heads`.

        Args:
            heads: `(batch_size, word_count)`: the head of each word.

        Returns:
            For each task, `(batch_size, word_count, label_count)`.
        """
        node_heads = functional.pad(heads, (1, 0))  # The roots are scored too, and then dropped.
        head_states = self.label_head.gather(1, node_heads[..., None].expand(-1, -1, LABEL_SIZE))
        head_states = head_states.flatten(0, 1).index_select(0, self.node_indices)
        return tuple(
            self.pad_words(scorer(self.label_dependent, head_states))
            for scorer in self.label_scorers.values()
        )


class SyntaxHead(nn.Module):
    """One arc scorer, a label scorer for each task in `config.syntax_labels`, and perhaps a tagger."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.words = WordPooler(config.num_hidden_layers)
        self.dropout = nn.Dropout(getattr(config, "hidden_dropout_prob", getattr(config, "dropout", 0.0)))
        self.roles = nn.Linear(config.hidden_size, 2 * ARC_SIZE + 2 * LABEL_SIZE)
        self.arc = ZeroInitLinear(ARC_SIZE, ARC_SIZE)
        self.distance = ZeroInitLinear(ARC_SIZE, 2 * MAX_DISTANCE_BUCKET + 2)
        self.labels = nn.ModuleDict(
            {task: LabelScorer(len(labels)) for task, labels in config.syntax_labels.items()}
        )
        self.tagger = WordTagger(config, self.dropout.p) if getattr(config, "word_labels", None) else None

    @property
    def is_trained(self) -> bool:
        """Whether the arc scorer differs from its zero initialization."""
        return bool(self.arc.weight.any())

    def forward(
        self,
        state_indices: Tensor,
        attention_mask: Tensor,
        word_starts: Tensor,
        all_hidden_states: Sequence[Tensor],
        packing: Packing,
    ) -> SyntaxScores:
        """Score all arcs. The arguments are as in `compute_boundary_indices` and `WordPooler.forward`."""
        node_indices, node_mask = cast("Tensor", packing.node_indices), build_node_mask(word_starts)
        boundary_indices = compute_boundary_indices(state_indices, attention_mask, word_starts, node_indices)
        node_states = self.words(all_hidden_states, boundary_indices)
        projected_states = self.dropout(functional.leaky_relu(self.roles(self.dropout(node_states)), 0.1))
        arc_dependent, arc_head, label_dependent, label_head = projected_states.split(
            [ARC_SIZE, ARC_SIZE, LABEL_SIZE, LABEL_SIZE], -1
        )

        def pad_nodes(states: Tensor) -> Tensor:
            return _pad_rows(states, node_indices, node_mask.shape)

        positions = torch.arange(node_mask.shape[1], device=node_mask.device)
        # Use float32: each score sums ARC_SIZE products, for which half precision is too coarse.
        queries, keys = pad_nodes(self.arc(arc_dependent)).float(), pad_nodes(arc_head).float()
        with maybe_autocast(node_states.device.type, enabled=False):
            arc_logits = _ARC_SCALE * (queries @ keys.mT)  # (batch_size, dependent, head)
        distance_buckets = _compute_distance_buckets(positions).expand_as(arc_logits)
        arc_logits = arc_logits + pad_nodes(self.distance(arc_dependent)).gather(2, distance_buckets)
        is_candidate = node_mask[:, None] & (positions[:, None] != positions)
        arc_logits = arc_logits.masked_fill(~is_candidate, -torch.inf)[:, 1:]
        word_logits = ()
        if self.tagger is not None:
            word_logits = self.tagger(node_states, all_hidden_states[0], boundary_indices)
        return SyntaxScores(
            arc_logits,
            node_mask[:, 1:],
            node_indices,
            label_dependent,
            pad_nodes(label_head),
            self.labels,
            word_logits,
        )


def _pad_rows(rows: Tensor, flat_indices: Tensor, shape: torch.Size) -> Tensor:
    """Scatter `rows`, `(row_count, size)`, to `flat_indices` in a zero tensor of shape `(*shape, size)`."""
    return (
        rows.new_zeros(shape[0] * shape[1], rows.shape[1])
        .index_copy(0, flat_indices, rows)
        .unflatten(0, shape)
    )


def _compute_distance_buckets(positions: Tensor) -> Tensor:
    """Return the bucket of each `(dependent, head)` pair's signed distance.

    Buckets are exact up to `_MAX_EXACT_DISTANCE` and logarithmic beyond it. Root arcs have a separate bucket.
    """
    offsets = positions - positions[:, None]
    distances = offsets.abs()
    log_distances = torch.log2(distances.clamp(min=_MAX_EXACT_DISTANCE) / _MAX_EXACT_DISTANCE)
    unsigned_buckets = torch.minimum(distances, (_MAX_EXACT_DISTANCE + 3 * log_distances).long())
    buckets = unsigned_buckets.clamp(max=MAX_DISTANCE_BUCKET) * offsets.sign() + MAX_DISTANCE_BUCKET
    buckets[:, 0] = 2 * MAX_DISTANCE_BUCKET + 1
    return buckets
