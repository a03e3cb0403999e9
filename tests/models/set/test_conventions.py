"""`forward` follows the conventions of causal language models in transformers, with any kind of input."""

import random

import pytest
import torch
from torch.testing import assert_close

from hf_syntax import SETConfig, SETForCausalLM, TreeActionTokenizer, TreeCollator
from hf_syntax.models.set import modeling_set
from tests.support import backbone
from tests.support.set_models import (
    PAD_ID,
    VARIANTS,
    collate_rows,
    compute_reference_positions,
    make_tiny_set,
    pad_rows,
    sample_tree,
)

ROWS = [sample_tree(random.Random(seed), 2) for seed in range(3)]


@pytest.mark.parametrize("variant", ["set", "set in segments", "capped"])
def test_output_attentions_are_distributions_over_the_stack(variant):
    model, input_ids = make_tiny_set(**VARIANTS[variant]), pad_rows(ROWS, "left")
    output = model(input_ids, output_attentions=True)
    assert_close(output.logits, model(input_ids).logits)
    assert [weights.shape for weights in output.attentions] == [(3, 3, *[input_ids.shape[1]] * 2)] * 3
    assert_close(output.attentions[1].sum(3)[:, 0], (input_ids != PAD_ID).float())
    for row, weights in zip(ROWS, output.attentions[1], strict=True):
        positions = compute_reference_positions(model.config, row)
        columns = [
            sum(is_predicting for _, _, is_predicting, _ in positions[:index])
            for index in range(len(positions))
        ]
        expected = [
            sorted({columns[key] for key in keys}) for _, _, is_predicting, keys in positions if is_predicting
        ]
        actual = weights[0, -len(row) :, -len(row) :]
        assert [row_weights.nonzero()[:, 0].tolist() for row_weights in actual] == expected


def test_output_attentions_on_plain_text_match_backbone():
    model, base_model = backbone.make_tiny_backbone_set("llama, mixed")
    input_ids = backbone.TOKENIZER("The old ferry left.", return_tensors="pt").input_ids
    base_model.set_attn_implementation("eager")
    expected = base_model(input_ids, output_attentions=True).attentions
    assert_close(model(input_ids, output_attentions=True).attentions, expected)


def test_generate_with_output_attentions_and_hidden_states_matches_forward():
    model = make_tiny_set(**VARIANTS["mixed"])
    options = {"output_attentions": True, "output_hidden_states": True}
    output = model.generate(max_new_tokens=6, min_new_tokens=6, return_dict_in_generate=True, **options)
    expected = model(output.sequences[:, :-1], **options)
    assert_close(output.attentions[-1], tuple(layer[:, :, -1:] for layer in expected.attentions))
    assert_close(output.hidden_states[-1], tuple(layer[:, -1:] for layer in expected.hidden_states))


@pytest.mark.parametrize("name", ["hidden_states", "attentions"])
def test_output_flag_in_config_is_the_default(name):
    model, input_ids = make_tiny_set(), pad_rows(ROWS)
    expected = model(input_ids, **{f"output_{name}": True})[name]
    model.set_attn_implementation("eager")
    setattr(model.config, f"output_{name}", True)
    assert_close(model(input_ids)[name], expected)
    assert_close(model.model(input_ids)[name], expected)
    assert name not in model(input_ids, **{f"output_{name}": False})


@pytest.mark.parametrize("with_labels", [False, True])
@pytest.mark.parametrize(("logits_to_keep", "columns"), [(2, [-2, -1]), (torch.tensor([3, 0]), [3, 0])])
def test_logits_to_keep_selects_columns(logits_to_keep, columns, with_labels):
    model, input_ids = make_tiny_set(), pad_rows(ROWS, "left")
    labels = input_ids if with_labels else None
    actual, expected = (
        model(input_ids, labels=labels, logits_to_keep=logits_to_keep),
        model(input_ids, labels=labels),
    )
    assert_close((actual.logits, actual.loss), (expected.logits[:, columns], expected.loss))


def test_set_attn_implementation_keeps_stack_mask_of_backbone():
    model = backbone.make_tiny_backbone_set()[0]
    input_ids = torch.tensor([backbone.TOKENIZER.encode_tree(backbone.SAMPLE_TREES[0])])
    expected = model(input_ids).logits
    model.set_attn_implementation("eager")
    assert_close(model(input_ids).logits, expected)


def test_forward_with_unknown_argument_raises():
    model, input_ids = make_tiny_set(), pad_rows(ROWS)
    for module in (model, model.model):
        with pytest.raises(TypeError, match="unexpected keyword argument 'lables'"):
            module(input_ids, lables=input_ids)


@pytest.mark.parametrize("variant", ["scratch", "gpt2", "llama, mixed"])
def test_default_collator_batch_is_not_packed_again(variant, monkeypatch):
    if variant == "scratch":
        tokenizer = TreeActionTokenizer.train(backbone.SAMPLE_TREES, 400)
        model = SETForCausalLM(SETConfig.for_tokenizer(tokenizer, hidden_size=8, intermediate_size=8)).eval()
    else:
        tokenizer, model = backbone.TOKENIZER, backbone.make_tiny_backbone_set(variant)[0]
    batch = TreeCollator(tokenizer)(
        [{"input_ids": tokenizer.encode_tree(tree)} for tree in backbone.SAMPLE_TREES[:3]]
    )
    expected = model(batch["input_ids"], labels=batch["labels"]).loss
    monkeypatch.delattr(modeling_set, "pack_batch")
    assert_close(model(**batch).loss, expected)


@pytest.mark.parametrize("change", ["config", "input_ids", "attention_mask", "labels", "rows"])
def test_batch_changed_after_collation_gives_loss_of_its_inputs(change):
    model = make_tiny_set(**VARIANTS["txl-trees" if change == "config" else "set"])
    batch = collate_rows(make_tiny_set(), ROWS)
    if change == "input_ids":
        batch["input_ids"][batch["input_ids"] == 9] = 8
    elif change == "attention_mask":
        batch["attention_mask"][:, 4:] = False
    elif change == "labels":
        batch["labels"][:, :4] = -100
    elif change == "rows":
        batch |= {name: batch[name][:2] for name in ("input_ids", "attention_mask", "labels")}
    assert_close(model(**batch).loss, model(**batch | {"packed_batch": None}).loss)


@pytest.mark.parametrize("use_cache", [False, True])
def test_forward_with_only_padding_returns_zero_states(use_cache):
    output = make_tiny_set().model(torch.full((2, 3), PAD_ID), use_cache=use_cache)
    assert_close(output.last_hidden_state, torch.zeros(2, 3, 12))
