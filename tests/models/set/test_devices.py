"""The device-specific and dtype-specific code paths match the float32 CPU path."""

import random
from copy import deepcopy

import pytest
import torch
from accelerate.utils import send_to_device
from torch.testing import assert_close

from hf_syntax import SETForCausalLM
from hf_syntax.models.set.attention import HeadTypes
from tests.support.backbone import SAMPLE_TREES, TOKENIZER, make_tiny_backbone_set
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.set_models import (
    VARIANTS,
    collate_rows,
    compute_gradients,
    make_tiny_set,
    pad_rows,
    sample_tree,
)
from tests.support.tiny import DEVICES, requires_cuda

parametrize_variants = pytest.mark.parametrize("variant", ["set in segments", "mixed", "txl-trees"])
INPUT_IDS = pad_rows([sample_tree(random.Random(seed)) for seed in range(6)])
BACKBONE_INPUT_IDS = torch.tensor(
    [TOKENIZER.encode_tree(SAMPLE_TREES[0]) + TOKENIZER.encode_tree(SAMPLE_TREES[1])]
)
# Fused attention kernels require a head size that is a multiple of 8.
FUSED_OVERRIDES = {"hidden_size": 48, "dropout": 0.0}


def compute_loss_and_gradient(model):
    input_ids = (BACKBONE_INPUT_IDS if model.config.backbone else INPUT_IDS).to(model.device)
    loss = model(input_ids, labels=input_ids, loss_only=True).loss
    gradients = compute_gradients(model, loss).values()
    return loss.cpu(), torch.cat([gradient.flatten().cpu() for gradient in gradients])


def assert_bfloat16_close(model, device, min_similarity):
    """Compare autocast and bfloat16 weights with float32. This converts `model` to bfloat16."""
    expected_loss, expected_gradient = compute_loss_and_gradient(model)
    with torch.autocast(device, torch.bfloat16):
        autocast_result = compute_loss_and_gradient(model.to(device))
        assert model.generate(max_new_tokens=8).shape[1] > 3
    for loss, gradient in (autocast_result, compute_loss_and_gradient(model.bfloat16())):
        assert loss.item() == pytest.approx(expected_loss.item(), rel=0.02)
        assert torch.cosine_similarity(gradient.float(), expected_gradient, dim=0) > min_similarity
    assert model.generate(max_new_tokens=8, num_beams=2).shape[1] > 3


def collate_batch(model):
    input_ids = BACKBONE_INPUT_IDS if model.config.backbone else INPUT_IDS
    return collate_rows(model, [row[row != model.config.pad_token_id] for row in input_ids])


@parametrize_variants
def test_collated_loss_on_meta_device_reads_no_tensor_values(variant):
    """Meta tensors have no values, so any operation that would synchronize with a GPU fails on them."""
    model = make_tiny_set(**VARIANTS[variant]).to("meta").train()
    loss = model(**collate_batch(model)).loss
    assert all(gradient.is_meta for gradient in compute_gradients(model, loss).values())


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["set", "set in segments", "mixed", "txl-trees", "gpt2", "llama, mixed"])
def test_collated_loss_compiles_without_graph_break(variant):
    model = make_tiny_set(**VARIANTS[variant]) if variant in VARIANTS else make_tiny_backbone_set(variant)[0]
    batch = collate_batch(model.train())
    torch.compiler.reset()
    losses = []
    for module in (model, torch.compile(model, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        losses.append(module(**batch).loss)
    assert_close(*losses)


@pytest.mark.parametrize(
    "variant", ["set in segments", "capped", "mixed", "txl-trees", "gpt2", "llama, mixed"]
)
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@torch.no_grad()
def test_flex_attention_logits_match_dense_blocks(variant, monkeypatch):
    if variant in VARIANTS:
        model, input_ids = make_tiny_set(**VARIANTS[variant]), INPUT_IDS
    else:
        model, input_ids = make_tiny_backbone_set(variant)[0], BACKBONE_INPUT_IDS
    expected = model(input_ids).logits
    monkeypatch.setattr(
        type(model.model),
        "_build_attention",
        lambda self, packed_pass: packed_pass.build_flex_attention(HeadTypes.from_config(self.config)),
    )
    assert_close(model(input_ids).logits, expected, atol=1e-4, rtol=1e-4)


@parametrize_variants
def test_flex_attention_tiles_are_those_with_visible_keys(variant):
    """The uncompiled kernel ignores the tiles, so the comparison of logits does not cover them."""
    model = make_tiny_set(**VARIANTS[variant])
    rows = [sample_tree(random.Random(seed)) for seed in range(12)]
    (packed_pass,) = collate_rows(model, rows)["packed_batch"].passes
    head_types = HeadTypes.from_config(model.config)
    queries, keys = packed_pass.positions.times, torch.arange(len(packed_pass.keys.times))
    is_visible = sum(packed_pass.compute_relative_positions(head_types, queries[:, None], keys)) > 0
    expected = torch.nn.functional.max_pool2d(is_visible[None].float(), 128, ceil_mode=True)
    assert 0 < expected.mean() < 1
    assert torch.equal(
        packed_pass.build_flex_attention(head_types).block_mask.to_dense()[0].float(), expected
    )


@parametrize_variants
@pytest.mark.parametrize("device", DEVICES)
def test_set_in_bfloat16_approximates_float32(variant, device):
    model = make_tiny_set(**VARIANTS[variant], **FUSED_OVERRIDES)
    for weight in model.parameters():
        weight.data /= 3 if weight.ndim > 1 else 1
    assert_bfloat16_close(model, device, min_similarity=0.99)


@pytest.mark.parametrize("variant", ["gpt2", "llama, mixed"])
@pytest.mark.parametrize("device", DEVICES)
def test_backbone_set_in_bfloat16_approximates_float32(variant, device):
    assert_bfloat16_close(make_tiny_backbone_set(variant)[0], device, min_similarity=0.98)


@requires_cuda
@parametrize_variants
@pytest.mark.parametrize("implementation", ["eager", "flex_attention"])
def test_fused_attention_on_cuda_matches_cpu(variant, implementation):
    cpu_model = make_tiny_set(**VARIANTS[variant], **FUSED_OVERRIDES).train()
    cuda_model = deepcopy(cpu_model).cuda()
    cuda_model.set_attn_implementation(implementation)
    actual, expected = compute_loss_and_gradient(cuda_model), compute_loss_and_gradient(cpu_model)
    assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    for num_beams in (1, 3):
        options = {"max_new_tokens": 12, "num_beams": num_beams}
        assert torch.equal(cuda_model.eval().generate(**options).cpu(), cpu_model.eval().generate(**options))


@requires_cuda
def test_backbone_training_on_cuda_with_default_attention_matches_cpu():
    backbone = make_tiny_causal_lm(
        "llama", hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=16
    )
    model = SETForCausalLM.from_backbone(backbone, TOKENIZER, unrestricted_heads=2).train()
    expected = compute_loss_and_gradient(model)
    assert_close(compute_loss_and_gradient(model.cuda()), expected, atol=1e-3, rtol=1e-3)


@requires_cuda
def test_collated_loss_on_cuda_does_not_synchronize():
    model = make_tiny_set(segment_length=9, hidden_size=48).cuda().train()
    batch = send_to_device(collate_batch(model), "cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        gradients = compute_gradients(model, model(**batch).loss)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(gradient.isfinite().all() for gradient in gradients.values())
