import random

import pytest
import torch
from torch.testing import assert_close

from hf_syntax import SETConfig, SETForCausalLM
from hf_syntax.models.set import attention, packing
from scripts.benchmarks.measuring import TensorMemoryTracker
from tests.support.set_models import (
    BOS_ID,
    PAD_ID,
    VARIANTS,
    VOCABULARY_CONFIG,
    collate_rows,
    compute_gradients,
    compute_reference_logits,
    compute_reference_loss,
    make_tiny_set,
    pad_rows,
    sample_document,
    sample_tree,
)

parametrize_variants = pytest.mark.parametrize("overrides", VARIANTS.values(), ids=VARIANTS)


def sample_trees(count, seed=0, depth=3):
    rng = random.Random(seed)
    return [sample_tree(rng, depth) for _ in range(count)]


@pytest.mark.slow
@parametrize_variants
@pytest.mark.parametrize("padding_side", ["left", "right"])
@torch.no_grad()
def test_forward_logits_match_reference(overrides, padding_side, monkeypatch):
    monkeypatch.setitem(attention.MIN_BUCKET_QUERIES, "cpu", 1)
    model, rows = make_tiny_set(**overrides), sample_trees(5)
    input_ids = pad_rows(rows, padding_side)
    attention_mask = input_ids != PAD_ID
    # The padding has a word's id, so only `attention_mask` identifies it.
    logits = model(input_ids.where(attention_mask, 9), attention_mask=attention_mask).logits
    assert logits.shape == (*input_ids.shape, 20)
    assert_close(logits[attention_mask], torch.cat([compute_reference_logits(model, row) for row in rows]))


@pytest.mark.parametrize("seed", range(20))
@torch.no_grad()
def test_forward_with_random_config_matches_reference(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setitem(attention.MIN_BUCKET_QUERIES, "cpu", rng.choice((1, 100, 10**6)))
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", rng.randint(1, 200))
    model = make_tiny_set(
        num_hidden_layers=2,
        segment_length=rng.choice((rng.randint(1, 12), 256)),
        unrestricted_heads=rng.choice((0, 0, 1, 2)),
        history_length=rng.randint(0, 9),
        max_stack_memory=rng.choice((None, rng.randint(0, 6))),
        max_relative_position=rng.randint(0, 5),
    ).double()
    rows = [sample_tree(rng, 2), sample_document(rng, 2)]
    input_ids = pad_rows(rows, rng.choice(("left", "right")))
    expected = torch.cat([compute_reference_logits(model, row) for row in rows])
    assert_close(model(input_ids).logits[input_ids != PAD_ID], expected)


@pytest.mark.slow
@parametrize_variants
@pytest.mark.parametrize("pass_length", [8192, 13])
def test_gradients_across_segments_and_passes_match_reference(overrides, pass_length, monkeypatch):
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", pass_length)
    model = make_tiny_set(**overrides).double()
    rows = [*sample_trees(2), sample_document(random.Random(1), 4)]
    expected_loss = compute_reference_loss(model, rows)
    expected_gradients = compute_gradients(model, expected_loss)
    input_ids = pad_rows(rows)
    for loss_only in (False, True):
        output = model(input_ids, labels=input_ids, loss_only=loss_only)
        assert (output.logits is None) == loss_only
        assert_close(output.loss, expected_loss)
        assert_close(compute_gradients(model, output.loss), expected_gradients)


def test_segment_length_changes_gradients_but_not_logits():
    input_ids = pad_rows([sample_document(random.Random(0), 8)])
    logits, gradients = [], []
    for segment_length in (999, 4):
        model = make_tiny_set(segment_length=segment_length)
        output = model(input_ids, labels=input_ids)
        logits.append(output.logits)
        gradients.append(compute_gradients(model, output.loss))
    assert_close(*logits)
    lower_name, upper_name = "model.layers.0.up.weight", "model.layers.2.attention.key_value.weight"
    assert not torch.allclose(gradients[0][lower_name], gradients[1][lower_name], atol=1e-4)
    # The last layer projects the states of earlier segments again, so its gradient is not truncated.
    assert_close(gradients[0][upper_name], gradients[1][upper_name])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["set in segments", "mixed", "txl-trees"])
def test_loss_of_large_batch_equals_sum_of_rows(variant, monkeypatch):
    """The batch is large enough for several buckets and several passes."""
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", 900)
    model, rows = make_tiny_set(**VARIANTS[variant]).double(), sample_trees(40, depth=5)
    input_ids = pad_rows(rows)
    actual = model(input_ids, labels=input_ids, loss_only=True, num_items_in_batch=1).loss
    batches = (torch.tensor([row]) for row in rows)
    expected = sum(model(batch, labels=batch, num_items_in_batch=1).loss for batch in batches)
    assert_close(actual, expected)
    assert_close(compute_gradients(model, actual), compute_gradients(model, expected))


def test_forward_with_trees_packed_in_one_row_matches_separate_rows():
    model, rows = make_tiny_set(**VARIANTS["mixed"]), sample_trees(3)
    packed_ids, padded_ids = pad_rows([[token_id for row in rows for token_id in row]]), pad_rows(rows)
    actual, expected = model(packed_ids, labels=packed_ids), model(padded_ids, labels=padded_ids)
    assert_close(actual.logits[0], expected.logits[padded_ids != PAD_ID])
    assert_close(actual.loss, expected.loss)


@pytest.mark.parametrize("loss_only", [False, True])
def test_loss_excludes_ignored_labels(loss_only):
    model, input_ids = make_tiny_set(), pad_rows(sample_trees(1, seed=2))
    labels = input_ids.clone()
    labels[0, :4] = -100
    expected = torch.nn.functional.cross_entropy(model(input_ids).logits[0, 3:-1], input_ids[0, 4:])
    assert_close(model(input_ids, labels=labels, loss_only=loss_only).loss, expected)
    empty_loss = model(input_ids, labels=torch.full_like(input_ids, -100), loss_only=loss_only).loss
    empty_loss.backward()
    assert empty_loss == 0


def test_output_hidden_states_returns_embeddings_and_each_layer():
    model, input_ids = make_tiny_set(), pad_rows(sample_trees(3))
    hidden_states, token_mask = model(input_ids, output_hidden_states=True).hidden_states, input_ids != PAD_ID
    assert len(hidden_states) == 4
    assert_close(hidden_states[0][token_mask], model.get_input_embeddings()(input_ids[token_mask]))
    assert_close(hidden_states[-1], model.model(input_ids).last_hidden_state)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["set", "txl-trees"])
def test_peak_activation_memory_with_loss_only_is_independent_of_length(architecture, monkeypatch):
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", 256)
    model = make_tiny_set(architecture=architecture, segment_length=32, intermediate_size=256).train()
    document, peaks = sample_document(random.Random(0), 20), []
    for repeat_count in (1, 10):  # Repeating a closed document hardly increases the size of the stack.
        batch = collate_rows(model, [[BOS_ID, *document[1:] * repeat_count]])
        with TensorMemoryTracker() as memory:
            model(**batch).loss.backward()
        peaks.append(memory.peak)
    assert peaks[1] < 1.2 * peaks[0]


@pytest.mark.slow
def test_recomputation_with_dropout_matches_finite_difference(monkeypatch):
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", 20)
    model, input_ids = make_tiny_set(segment_length=7).double().train(), pad_rows(sample_trees(4))
    weight_name = "model.layers.2.attention.position.weight"

    def compute_loss():
        torch.manual_seed(0)
        return model(input_ids, labels=input_ids, loss_only=True).loss

    gradients = compute_gradients(model, compute_loss())
    model.activation_checkpointing_enable()
    assert_close(compute_gradients(model, compute_loss()), gradients)
    with torch.no_grad():
        initial_loss = compute_loss()
        model.get_parameter(weight_name)[0, 0] += 1e-7
        finite_difference = (compute_loss() - initial_loss) / 1e-7
    assert_close(finite_difference, gradients[weight_name][0, 0], atol=1e-6, rtol=1e-4)


def test_parameter_count_with_paper_config_matches_formula():
    sizes = {"hidden_size": 1024, "num_hidden_layers": 16, "intermediate_size": 4096, "vocab_size": 32_768}
    with torch.device("meta"):
        model = SETForCausalLM(SETConfig(**(VOCABULARY_CONFIG | sizes), num_attention_heads=8))
    assert model.num_parameters() == 16 * (5 * 1024**2 + 2 * 1024 * 4096 + 4096 + 8 * 1024) + 32_768 * 1025


def test_initial_weights_match_original_implementation():
    torch.manual_seed(0)
    model = SETForCausalLM(SETConfig(**(VOCABULARY_CONFIG | {"vocab_size": 500})))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    layer = model.model.layers[1]
    assert model.lm_head.weight.var().item() == pytest.approx(1 / 256, rel=0.03)
    assert layer.down.weight.var().item() == pytest.approx(2 / (4 * 1024), rel=0.03)
    assert layer.attention.position_bias.var().item() == pytest.approx(1 / 256, rel=0.4)
    assert not layer.up.bias.any()
    assert not model.lm_head.bias.any()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1, 14, 8, 17, 17], "index 4 does not match"),
        ([1, 14, 8, 18], "index 3 does not match"),
        ([1, 14, 17], "index 2 closes an empty constituent"),
    ],
)
def test_forward_with_labels_and_malformed_tree_raises(row, message):
    input_ids = pad_rows([[1, 14, 8, 17], row])
    with pytest.raises(ValueError, match=f"row 1 .*{message}"):
        make_tiny_set()(input_ids, labels=input_ids)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_phrase_labels": 0}, "for_tokenizer"),
        ({"architecture": "rnng"}, r"`architecture` \('rnng'\)"),
        ({"num_attention_heads": 5}, r"multiple of `num_attention_heads` \(5\)"),
        ({"unrestricted_heads": 3}, r"`unrestricted_heads` \(3\) must be less than"),
        ({"architecture": "txl-trees", "max_stack_memory": 4}, "no stack"),
        ({"segment_length": 0}, r"`segment_length` \(0\) must be at least 1"),
        ({"dropout": 1}, r"`dropout` \(1\)"),
        ({"vocab_size": 19}, r"must not exceed `vocab_size` \(19\)"),
        ({"carries_last_piece": True}, "requires a pretrained `backbone`"),
        ({"syntax_format_version": 4}, "newer hf-syntax"),
    ],
)
def test_config_with_invalid_value_raises(overrides, message):
    with pytest.raises(ValueError, match=message):
        make_tiny_set(**overrides)


def test_forward_with_unsupported_argument_raises():
    input_ids = pad_rows(sample_trees(1))
    with pytest.raises(ValueError, match="position_ids"):
        make_tiny_set()(input_ids, position_ids=input_ids)


def test_forward_with_unbatched_input_raises():
    with pytest.raises(ValueError, match=r"must be \(batch_size, sequence_length\)"):
        make_tiny_set()(torch.tensor([BOS_ID, 14, 8]))
