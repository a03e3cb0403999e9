"""Each capability that `ARCHITECTURES` declares is verified on a tiny model of that type."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, GPT2Config, T5Config

from hf_syntax import (
    AutoModelForConstituencyParsing,
    AutoModelForSyntacticPretraining,
    InputError,
    SETForCausalLM,
)
from hf_syntax.models.encoder.selection import enable_last_layer_selection
from hf_syntax.models.registry import Architecture, get_architecture, list_model_types
from tests.support import backbone
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.tiny import MODEL_TYPES, make_tiny_config, make_tiny_encoder, make_tiny_span_parser

INPUT_IDS = torch.tensor([[2, 40, 50, 60, 3]])
TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}


def parametrize_model_types(capability):
    return pytest.mark.parametrize("model_type", list_model_types(capability))


@pytest.mark.parametrize("capability", ["dependency_parser", "span_parser"])
def test_list_model_types_for_parsers_returns_tested_encoders(capability):
    assert sorted(list_model_types(capability)) == sorted(MODEL_TYPES)


@parametrize_model_types("dependency_parser")
def test_dependency_parser_class_scores_each_arc(model_type):
    model = make_tiny_encoder(model_type, tasks=["ud"])
    assert model.config_class.model_type == model_type
    assert model(INPUT_IDS, word_starts=torch.tensor([[1, 3]])).arc_logits.shape == (1, 2, 3)


@parametrize_model_types("span_parser")
def test_span_parser_class_scores_each_span(model_type):
    model = make_tiny_span_parser(model_type, span_labels=["S"])
    assert model.config_class.model_type == model_type
    assert model(INPUT_IDS, word_starts=torch.tensor([[1, 3]])).span_logits.shape == (3, 2)


@parametrize_model_types("has_bert_layers")
def test_last_layer_selection_matches_full_output(model_type):
    encoder = AutoModel.from_config(make_tiny_config(model_type)).eval()
    expected = encoder(INPUT_IDS).last_hidden_state[:, :2]
    enable_last_layer_selection(encoder)
    actual = encoder(INPUT_IDS, select_states=lambda hidden_states: hidden_states[:, :2]).last_hidden_state
    assert_close(actual, expected, **TOLERANCES)


@parametrize_model_types("is_set_backbone")
def test_set_backbone_on_plain_text_matches_pretrained_model(model_type):
    pretrained_model = make_tiny_causal_lm(model_type)
    model = SETForCausalLM.from_backbone(pretrained_model, backbone.TOKENIZER)
    input_ids = backbone.TOKENIZER("The ferry left.", return_tensors="pt").input_ids
    actual = model(input_ids, as_backbone=True).logits.log_softmax(-1)
    assert_close(actual, pretrained_model(input_ids).logits.log_softmax(-1), **TOLERANCES)


@parametrize_model_types("accepts_tree_mask")
def test_tree_mask_matches_separate_sequences(model_type):
    model = make_tiny_causal_lm(model_type)
    # A trie with the prefix (10, 20) and the branches (30,) and (40,).
    attention_mask = torch.full((4, 4), -torch.inf).triu(1)
    attention_mask[3, 2] = -torch.inf
    actual = model(
        torch.tensor([[10, 20, 30, 40]]),
        attention_mask=attention_mask[None, None],
        position_ids=torch.tensor([[0, 1, 2, 2]]),
    ).logits[0, 2:]
    assert_close(actual, model(torch.tensor([[10, 20, 30], [10, 20, 40]])).logits[:, 2], **TOLERANCES)


def test_get_architecture_for_unlisted_type_has_no_capabilities():
    assert get_architecture(T5Config()) == Architecture()


@pytest.mark.parametrize("auto_class", [AutoModelForSyntacticPretraining, AutoModelForConstituencyParsing])
def test_auto_class_with_unsupported_type_raises(auto_class):
    with pytest.raises(InputError, match=r"'gpt2' model does not support syntax heads; .*: bert, distilbert"):
        auto_class.from_config(GPT2Config())
