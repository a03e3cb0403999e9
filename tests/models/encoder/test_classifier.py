from copy import deepcopy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForSequenceClassification

from hf_syntax.models.encoder.classifier import enable_packing, prune_embeddings
from tests.support.tiny import MODEL_TYPES, TOKENIZER, make_tiny_config

BATCH = TOKENIZER(["The dog barks loudly", "a", "It rose"], padding=True, return_tensors="pt")
INPUTS = {name: BATCH[name] for name in ("input_ids", "attention_mask")}


def make_classifier(model_type="bert"):
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(make_tiny_config(model_type)).eval()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_enable_packing_preserves_logits_and_weight_names(model_type):
    model = make_classifier(model_type)
    expected_logits, expected_names = model(**INPUTS).logits, list(model.state_dict())
    enable_packing(model)
    assert_close(model(**INPUTS).logits, expected_logits)
    assert_close(deepcopy(model)(**INPUTS).logits, expected_logits)
    assert list(model.state_dict()) == expected_names


def test_enable_packing_skips_padding_and_unused_last_layer_outputs():
    model, token_counts = make_classifier(), []
    for layer in model.bert.encoder.layer:
        layer.intermediate.register_forward_pre_hook(
            lambda _, inputs: token_counts.append(inputs[0].shape[:2].numel())
        )
    enable_packing(model)
    model(**INPUTS)
    token_count = INPUTS["attention_mask"].sum().item()
    assert token_counts == [token_count, token_count, len(INPUTS["input_ids"])]


def test_prune_embeddings_with_remapped_ids_preserves_logits():
    model, used_ids = make_classifier("roberta"), INPUTS["input_ids"].unique()
    expected = model(**INPUTS).logits
    new_ids = prune_embeddings(model, used_ids)
    assert len(model.get_input_embeddings().weight) == len(used_ids)
    assert_close(model(new_ids[INPUTS["input_ids"]], INPUTS["attention_mask"]).logits, expected)


def test_enable_packing_in_eval_mode_leaves_dropout_disabled():
    model = AutoModelForSequenceClassification.from_config(make_tiny_config(dropout=0.5)).eval()
    enable_packing(model)
    assert torch.equal(model(**INPUTS).logits, model(**INPUTS).logits)
