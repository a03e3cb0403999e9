import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from hf_syntax import SETForCausalLM, TreeCollator
from hf_syntax.models.set import packing
from tests.support.backbone import (
    BACKBONE_VARIANTS,
    SAMPLE_TREES,
    TOKENIZER,
    compute_dense_backbone_log_probs,
    make_tiny_backbone_set,
)
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm

ROWS = [TOKENIZER.encode_tree(tree) for tree in SAMPLE_TREES[:4]]
TOLERANCES = {"atol": 2e-4, "rtol": 1e-4}


def make_batch(loss_only=False):
    return TreeCollator(TOKENIZER, loss_only)([{"input_ids": row} for row in ROWS])


def select_nonterminals(token_ids):
    return [token_id for token_id in token_ids if token_id in TOKENIZER.brackets]


@pytest.mark.parametrize("variant", BACKBONE_VARIANTS)
def test_backbone_set_matches_backbone_with_dense_mask(variant, monkeypatch):
    model, backbone = make_tiny_backbone_set(variant)
    expected_rows = [compute_dense_backbone_log_probs(model, backbone, row) for row in ROWS]
    for actual, expected in zip(model(**make_batch()).logits, expected_rows, strict=True):
        assert_close(actual[: len(expected)], expected, **TOLERANCES)

    losses = [
        -log_probs[range(len(row) - 1), row[1:]] for row, log_probs in zip(ROWS, expected_rows, strict=True)
    ]
    (expected_loss := torch.cat(losses).mean()).backward()
    model.zero_grad()
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", 100)
    (actual_loss := model(**make_batch(loss_only=True)).loss).backward()
    assert_close(actual_loss, expected_loss)
    for name, weight in model.model.backbone.transformer.named_parameters():
        assert_close(weight.grad, backbone.base_model.get_parameter(name).grad[: len(weight)], **TOLERANCES)


@pytest.mark.parametrize("variant", ["gpt2", "llama, untied", "llama, mixed"])
def test_forward_as_backbone_matches_backbone(variant):
    model, backbone = make_tiny_backbone_set(variant)
    input_ids = TOKENIZER("The (S old ferry </s> left.", return_tensors="pt").input_ids
    expected = backbone(input_ids, labels=input_ids)
    assert_close(model(input_ids, labels=input_ids, as_backbone=True).logits, expected.logits, **TOLERANCES)
    assert_close(model(input_ids, labels=input_ids, as_backbone=True, loss_only=True).loss, expected.loss)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [{"do_sample": True, "top_k": None}, {"num_beams": 3}])
@pytest.mark.parametrize("variant", ["gpt2", "gpt2, unmasked", "llama, mixed"])
def test_backbone_generate_with_cache_matches_uncached_and_returns_trees(variant, strategy):
    model, _ = make_tiny_backbone_set(variant)
    model.lm_head.kinds.bias.data[0] = 0.1  # Without this bias, the model rarely generates a word.
    prefixes = [TOKENIZER.encode_prefix(prefix) for prefix in ("", "(S (NP The old ferry) (VP")]
    prompts = TOKENIZER.pad({"input_ids": prefixes}, padding_side="left", return_tensors="pt")
    options = {"max_new_tokens": 30, "output_logits": True, "return_dict_in_generate": True, **strategy}
    outputs = []
    for use_cache in (True, False):
        torch.manual_seed(0)
        outputs.append(model.generate(**prompts, use_cache=use_cache, **options))
    assert_close(outputs[0].logits, outputs[1].logits, **TOLERANCES)
    for output_ids in outputs[0].sequences.tolist():
        tree = TOKENIZER.decode_tree(output_ids)
        assert select_nonterminals(TOKENIZER.encode_tree(tree)) == select_nonterminals(output_ids)
        assert not any(character < " " for character in tree)
        assert BYTE_TOKENIZER.eos_token not in tree


@pytest.mark.parametrize("variant", ["gpt2", "llama, untied", "qwen2, spare rows"])
def test_backbone_set_after_save_and_load_is_unchanged(variant, tmp_path):
    model, backbone = make_tiny_backbone_set(variant)
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    loaded_model, loading_info = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading_info.values())
    assert_close(loaded_model.state_dict(), model.state_dict())
    is_tied = loaded_model.get_output_embeddings().weight is loaded_model.get_input_embeddings().weight
    assert is_tied == backbone.config.tie_word_embeddings
    input_ids = torch.tensor(ROWS[:1])
    assert_close(loaded_model(input_ids).logits, model(input_ids).logits)
    hidden_states = AutoModel.from_pretrained(tmp_path)(input_ids, output_hidden_states=True).hidden_states
    assert len(hidden_states) == 3
    assert_close(hidden_states[-1], model.model(input_ids).last_hidden_state)
    assert AutoTokenizer.from_pretrained(tmp_path).encode_tree(SAMPLE_TREES[0]) == ROWS[0]


def test_from_backbone_shares_no_weights_with_backbone():
    model, backbone = make_tiny_backbone_set()
    for weight in model.parameters():
        weight.data.zero_()
    assert_close(backbone.state_dict(), make_tiny_causal_lm().state_dict())


def test_factorized_head_with_large_logits_is_accurate_in_bfloat16():
    head = make_tiny_backbone_set()[0].lm_head
    head.pieces.weight.data[:, 0] = 1.0  # GPT-2 has outlier features that shift all logits equally.
    hidden_states = torch.randn(8, 16).index_fill(1, torch.tensor(0), -200.0)
    with torch.autocast("cpu", torch.bfloat16):
        actual = head.compute_subword_logits(hidden_states).float().log_softmax(1)
    assert_close(actual, head.pieces(hidden_states).log_softmax(1), atol=0.1, rtol=0)


def test_backbone_set_with_activation_checkpointing_has_equal_gradients():
    gradients = []
    for use_checkpointing in (False, True):
        model = make_tiny_backbone_set()[0].train()
        if use_checkpointing:
            model.activation_checkpointing_enable()
        model(**make_batch(loss_only=True)).loss.backward()
        gradients.append([weight.grad for weight in model.parameters()])
    assert_close(*gradients)


@pytest.mark.parametrize("prefix", ["", "(S (NP a a a a)"])
def test_backbone_generate_by_default_fits_position_embeddings(prefix):
    model = SETForCausalLM.from_backbone(make_tiny_causal_lm(n_positions=12), TOKENIZER)
    model.lm_head.kinds.bias.data[0] = 1  # With this bias, the model always prefers another word.
    output_ids = model.generate(torch.tensor([TOKENIZER.encode_prefix(prefix)]))
    assert 9 <= (output_ids < TOKENIZER.pad_token_id).sum() <= 12
    assert TOKENIZER.decode_tree(output_ids[0]).endswith(")")


def test_backbone_forward_with_too_many_subwords_raises():
    model = SETForCausalLM.from_backbone(make_tiny_causal_lm(n_positions=4), TOKENIZER)
    model(torch.tensor([TOKENIZER.encode_tree("(S (NP (NP a) a) (VP a))")]))
    with pytest.raises(ValueError, match="has 4 subword tokens, but the backbone reads at most 3"):
        model(torch.tensor([TOKENIZER.encode_tree("(S a a a a)")]))


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("bloom", {}, "a bloom model cannot be a backbone"),
        ("gpt2", {"hidden_size": 32}, r"`hidden_size` \(32\) must equal that of the backbone \(16\)"),
        ("gpt2", {"segment_length": 8}, r"`segment_length` \(8\).* must not be set"),
    ],
)
def test_from_backbone_with_invalid_arguments_raises(model_type, overrides, message):
    with pytest.raises(ValueError, match=message):
        SETForCausalLM.from_backbone(make_tiny_causal_lm(model_type), TOKENIZER, **overrides)
