from random import Random

import pytest
import torch

from hf_syntax.inference.search import prefixes
from hf_syntax.inference.search.prefixes import PrefixDecoder
from tests.support.backbone import (
    SAMPLE_TREES,
    TOKENIZER,
    compute_dense_backbone_log_probs,
    make_tiny_backbone_set,
)
from tests.support.set_models import (
    BOS_ID,
    LABEL_COUNT,
    OPENING_IDS,
    VARIANTS,
    compute_reference_logits,
    make_tiny_set,
    pad_rows,
    sample_tree,
)
from tests.support.tiny import requires_cuda


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
@torch.no_grad()
def test_score_sequences_common_prefixes_match_reference(variant, monkeypatch):
    model, rng = make_tiny_set(**VARIANTS[variant]), Random(3)
    trees = [sample_tree(rng, 2) for _ in range(8)]
    sequences = [*trees, trees[0], trees[1][:3], [BOS_ID], *([*tree[:-1], 8, tree[-1]] for tree in trees)]
    decoder = PrefixDecoder(model)
    decoder.max_step_size = 40
    monkeypatch.setattr(prefixes, "MAX_CHUNK_LENGTH", 7)
    for input_ids, actual in zip(sequences, decoder.score_sequences(sequences), strict=True):
        log_probs = compute_reference_logits(model, input_ids).log_softmax(1)
        assert actual[0] == pytest.approx(
            log_probs[range(len(input_ids) - 1), input_ids[1:]].tolist(), abs=1e-4
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("variant", ["gpt2", "gpt2, unmasked", "llama, mixed"])
@torch.no_grad()
def test_score_sequences_backbone_matches_dense_reference(variant, device):
    model, base_model = make_tiny_backbone_set(variant)
    sequences = [TOKENIZER.encode_tree(tree) for tree in SAMPLE_TREES[:6]]
    expected_rows = [
        compute_dense_backbone_log_probs(model, base_model, input_ids)[
            range(len(input_ids) - 1), input_ids[1:]
        ]
        for input_ids in sequences
    ]
    decoder = PrefixDecoder(model.to(device))
    decoder.max_step_size = 50
    for actual, expected in zip(decoder.score_sequences(sequences), expected_rows, strict=True):
        assert actual[0] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(("depth", "expected_state_count"), [(1, 2), (2, 1)])
@torch.no_grad()
def test_extend_difference_nested_below_layer_count_reuses_later_states(depth, expected_state_count):
    model, opening_id = make_tiny_set(num_hidden_layers=2), OPENING_IDS[0]
    trees = [
        [BOS_ID, *[opening_id] * (depth + 1), word_id, *[opening_id + LABEL_COUNT] * depth, 10]
        for word_id in (8, 9)
    ]
    decoder = PrefixDecoder(model)
    _, prediction, rows = decoder.extend(decoder.pool.make_empty_prefixes(2), pad_rows(trees))
    assert len(rows[:, -1].unique()) == expected_state_count
    torch.testing.assert_close(prediction.log_probs[rows], model(pad_rows(trees)).logits.log_softmax(2))
