from copy import deepcopy
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from transformers import DataCollatorForLanguageModeling

from hf_syntax import DependencyCollator, encode_dependencies
from hf_syntax.models.encoder import packing
from hf_syntax.models.encoder.fused_layers import can_fuse_layers
from hf_syntax.models.registry import list_model_types
from tests.support.tiny import DEVICES, ROWS, TOKENIZER, make_tiny_encoder
from tests.support.training import REPLAY


@pytest.fixture(autouse=True)
def accelerator_layout(monkeypatch):
    monkeypatch.setattr(packing, "_GATHERING_DEVICE_TYPES", ())


def make_batch(task, model):
    if task == "mlm":
        return DataCollatorForLanguageModeling(TOKENIZER)(REPLAY[:6])
    return DependencyCollator(TOKENIZER)(encode_dependencies(ROWS[:6], TOKENIZER, model.config.syntax_labels))


def compute_loss_and_gradient(model, batch, bf16):
    torch.manual_seed(0)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=bf16):
        loss = model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss
    loss.backward()
    return loss, torch.cat(
        [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("bf16", "tolerance"), [(False, 1e-4), (True, 0.05)])
@pytest.mark.parametrize("task", ["dependencies", "mlm"])
@pytest.mark.parametrize("model_type", list_model_types("has_bert_layers"))
def test_fused_layers_with_dropout_match_module_calls(model_type, task, bf16, tolerance, device):
    model = make_tiny_encoder(model_type, dropout=0.1).to(device).train()
    for name, weight in model.base_model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(weight, std=0.1)
    reference_model, batch = deepcopy(model), make_batch(task, model)
    reference_model.base_model.register_forward_hook(lambda *_: None)  # A hook disables fusion.
    with mock.patch.object(packing, "run_fused_layers", wraps=packing.run_fused_layers) as run_fused_layers:
        loss, gradient = compute_loss_and_gradient(model, batch, bf16)
        expected_loss, expected_gradient = compute_loss_and_gradient(reference_model, batch, bf16)
    assert run_fused_layers.call_count == 1
    assert_close(loss, expected_loss, atol=0, rtol=tolerance)
    assert (gradient - expected_gradient).norm() < tolerance * expected_gradient.norm()


MODIFICATIONS = {
    "lora": lambda model, _: get_peft_model(model, LoraConfig(target_modules=["value"])),
    "checkpointing": lambda model, _: model.activation_checkpointing_enable(),
    "forward hook": lambda _, layer: layer.register_forward_hook(lambda *_: None),
    "forward pre-hook": lambda _, layer: layer.output.dense.register_forward_pre_hook(lambda *_: None),
    "backward hook": lambda _, layer: layer.register_full_backward_hook(lambda *_: None),
    "patched forward": lambda _, layer: setattr(layer, "forward", layer.forward),
    "frozen layer": lambda _, layer: layer.requires_grad_(False),
}


@pytest.mark.parametrize("modification", MODIFICATIONS)
def test_can_fuse_layers_of_modified_model_is_false(modification):
    model = make_tiny_encoder()
    assert can_fuse_layers(model.bert)
    MODIFICATIONS[modification](model, model.bert.encoder.layer[1])
    assert not can_fuse_layers(model.bert)
