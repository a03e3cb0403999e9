"""Tiny SETs, random trees, and an unoptimized reference implementation of the forward pass."""

import math
from itertools import pairwise

import torch
from torch.nn import functional

from hf_syntax import SETConfig, SETForCausalLM, TreeCollator

PAD_ID, BOS_ID, EOS_ID = 0, 1, 2
CONTINUATION_IDS, WORD_MARKER_ID, WORD_IDS, OPENING_IDS, LABEL_COUNT = (
    range(4, 7),
    7,
    range(8, 14),
    range(14, 17),
    3,
)
VOCABULARY_CONFIG = {
    "vocab_size": 20,
    "first_word_id": WORD_MARKER_ID,
    "word_marker_id": WORD_MARKER_ID,
    "first_opening_id": OPENING_IDS.start,
    "num_phrase_labels": LABEL_COUNT,
}
VARIANTS = {
    "set": {},
    "set in segments": {"segment_length": 5},
    "capped": {"segment_length": 5, "max_stack_memory": 3},
    "clipped": {"max_relative_position": 1},
    "mixed": {"unrestricted_heads": 1, "segment_length": 6, "history_length": 8},
    "txl-trees": {"architecture": "txl-trees", "segment_length": 4},
    "txl-words": {"architecture": "txl-words", "segment_length": 4, "history_length": 2},
}
TREE_VARIANTS = [name for name in VARIANTS if name != "txl-words"]


def make_tiny_set(**overrides):
    """Build a SET with large random weights, so that every parameter affects the output."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 3, "num_attention_heads": 3, "intermediate_size": 16}
    model = SETForCausalLM(SETConfig(**(VOCABULARY_CONFIG | sizes | overrides)))
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm.weight" in name), std=0.3)
    return model.eval()


def sample_constituent(rng, depth=4):
    """Sample the ids of a constituent with at most `depth` levels below it."""
    opening_id = rng.choice(OPENING_IDS)
    children = (
        sample_constituent(rng, depth - 1) if depth and rng.random() < 0.55 else [rng.choice(WORD_IDS)]
        for _ in range(rng.randint(1, 3))
    )
    return [opening_id, *(token_id for child in children for token_id in child), opening_id + LABEL_COUNT]


def sample_tree(rng, depth=4):
    """Sample the ids of `<s>` and one tree."""
    return [BOS_ID, *sample_constituent(rng, depth)]


def sample_document(rng, sentence_count):
    """Sample the ids of `<s>` and a constituent with `sentence_count` children."""
    token_ids = (token_id for _ in range(sentence_count) for token_id in sample_constituent(rng, 3))
    return [BOS_ID, OPENING_IDS[0], *token_ids, OPENING_IDS[0] + LABEL_COUNT]


def pad_rows(rows, side="right", device="cpu"):
    """Pad lists of ids to a `(batch_size, sequence_length)` tensor."""
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_side=side).to(device)


def collate_rows(model, rows, loss_only=True):
    """Collate lists of ids for `model`. With a config, the collator does not use its tokenizer."""
    return TreeCollator(None, loss_only, model.config, "cpu")([{"input_ids": row} for row in rows])


def reorder_left_corner(token_ids):
    """Convert the ids of `<s>` and one top-down tree, recursively."""

    def convert(start):
        """Return the actions of the child at `start`, and the index after it."""
        end = start + 1
        if token_ids[start] not in OPENING_IDS:
            while token_ids[end] in CONTINUATION_IDS:
                end += 1
            return token_ids[start:end], end
        actions, end = convert(end)
        actions.append(token_ids[start])
        while token_ids[end] != token_ids[start] + LABEL_COUNT:
            child, end = convert(end)
            actions += child
        return [*actions, token_ids[end]], end + 1

    return [BOS_ID, *convert(1)[0], EOS_ID]


def compute_reference_positions(config, input_ids, continuation_ids=CONTINUATION_IDS):
    """Return each position's token id, key distances, whether it predicts, and the positions of its keys."""
    positions, depths, stack, open_positions, item_start = [], [], [], [], 0

    def add_position(token_id, depth, is_predicting, visible_positions):
        depths.append(depth)
        visible = [*visible_positions, len(positions)]
        positions.append((token_id, [depth - depths[key] for key in visible], is_predicting, visible))

    def truncate_stack():
        if config.max_stack_memory is not None and len(positions) % config.segment_length == 0:
            del stack[: max(len(stack) - config.max_stack_memory, 0)]

    for previous_id, token_id in pairwise([config.bos_token_id, *input_ids]):
        if config.has_stack and token_id in config.closing_ids:
            start, item_start = open_positions.pop(), len(positions)
            add_position(token_id, len(open_positions) + 1, False, [key for key in stack if key >= start])
            stack[:] = [*(key for key in stack if key < start), len(positions) - 1]
            truncate_stack()
            add_position(token_id, len(open_positions) + 1, True, stack)
        else:
            has_first_child = config.is_left_corner and token_id in config.opening_ids
            if has_first_child:
                depths[item_start:] = [depth + 1 for depth in depths[item_start:]]
            start = item_start if has_first_child else len(positions)
            boundary_ids = (
                config.bos_token_id,
                config.eos_token_id,
                *config.opening_ids,
                *config.closing_ids,
            )
            if token_id not in continuation_ids or previous_id in boundary_ids:
                item_start = len(positions)
            add_position(
                token_id, 0 if token_id == config.bos_token_id else len(open_positions) + 1, True, stack
            )
            stack.append(len(positions) - 1)
            if token_id in config.opening_ids:
                open_positions.append(start)
        truncate_stack()
    return positions


def compute_reference_logits(model, input_ids):
    """Return `(len(input_ids), vocab_size)` logits, computed for one position and one head at a time."""
    positions, embeddings = (
        compute_reference_positions(model.config, input_ids),
        model.model.embed_tokens.weight,
    )
    states = compute_reference_states(model, positions, embeddings[[position[0] for position in positions]])
    return states @ embeddings.T + model.lm_head.bias


def compute_reference_states(model, positions, embeddings):
    """Return the final states of the `positions` that predict. `embeddings` has a row for each position."""
    config = model.config
    token_ids, stack_distances, is_predicting, visible = zip(*positions, strict=True)
    hidden_size, head_count = config.hidden_size, config.num_attention_heads
    frequencies = torch.tensor(
        [10000 ** (-2 * index / hidden_size) for index in range(hidden_size // 2)], dtype=embeddings.dtype
    )

    def compute_head_output(attention, states, position, head):
        segment_start = position - position % config.segment_length
        if head < head_count - config.num_linear_heads:
            key_positions = visible[position]
            distances = [
                min(distance, config.max_relative_position) for distance in stack_distances[position]
            ]
        else:
            history_length = config.segment_length if config.history_length is None else config.history_length
            key_positions = range(max(segment_start - history_length, 0), position + 1)
            distances = [position - key for key in key_positions]
        inputs = torch.stack(
            [states[key] if key >= segment_start else states[key].detach() for key in key_positions]
        )
        keys, values = attention.key_value(inputs).view(len(inputs), 2, head_count, -1)[:, :, head].unbind(1)
        angles = torch.tensor(distances)[:, None] * frequencies
        sinusoids = torch.cat([angles.sin(), angles.cos()], 1)
        position_keys = attention.position(sinusoids).view(len(inputs), head_count, -1)[:, head]
        query = attention.query(states[position]).view(head_count, -1)[head]
        scores = keys @ (query + attention.content_bias[head, 0])
        scores = scores + position_keys @ (query + attention.position_bias[head, 0])
        return (scores / math.sqrt(hidden_size / head_count)).softmax(0) @ values

    states = embeddings
    for layer in model.model.layers:
        outputs = [
            torch.cat(
                [compute_head_output(layer.attention, states, position, head) for head in range(head_count)]
            )
            for position in range(len(token_ids))
        ]
        states = layer.attention_norm(states + layer.attention.output(torch.stack(outputs)))
        states = layer.feed_forward_norm(
            states + layer.down(functional.gelu(layer.up(states), approximate="tanh"))
        )
    return states[list(is_predicting)]


def compute_reference_loss(model, rows):
    """Return the mean next-token loss of `compute_reference_logits`."""
    logits = torch.cat([compute_reference_logits(model, row)[:-1] for row in rows])
    return functional.cross_entropy(logits, torch.tensor([token_id for row in rows for token_id in row[1:]]))


def compute_gradients(model, loss):
    """Return the gradient of `loss` for each parameter name."""
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, weights), strict=True))
