import json
import shutil
from copy import deepcopy
from itertools import product

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

from hf_syntax import InputError, SETConfig, SETForCausalLM, TreeCollator
from hf_syntax.corpora.constituency.brackets import parse_tree
from hf_syntax.models.set.frozen import BackboneStates
from hf_syntax.workflows.backbone_cache import compress_states
from tests.support.backbone import TOKENIZER
from tests.support.causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from tests.support.frozen import (
    ORDERS,
    TREES,
    compute_reference_log_probs,
    get_backbone,
    make_natural_tokenizer,
    make_tiny_frozen_set,
    save_tiny_backbone,
    score_uncached,
)
from tests.support.set_models import compute_gradients
from tests.support.tiny import requires_cuda

SUBWORD_COUNT = len(BYTE_TOKENIZER)
BACKBONES = {  # The model type and its config overrides.
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {}),
    "spare embeddings": ("qwen2", {"vocab_size": 512}),
    "sliding window": ("mistral", {"sliding_window": 4}),
    "alibi": ("bloom", {}),
    "recurrent": ("mamba", {}),
}


def collate_trees(model, tokenizer):
    return TreeCollator(tokenizer, True, model.config, "cpu")(
        [{"input_ids": tokenizer.encode_tree(tree)} for tree in TREES]
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("architecture", ["set", "txl-trees"])
@pytest.mark.parametrize("action_order", ORDERS)
def test_frozen_logits_sum_to_one_and_match_reference(action_order, architecture, device):
    model, tokenizer = make_tiny_frozen_set(action_order, architecture=architecture)
    rows, batch = list(map(tokenizer.encode_tree, TREES)), collate_trees(model, tokenizer)
    expected = [compute_reference_log_probs(model, tokenizer, row) for row in rows]
    with torch.no_grad():
        logits = model.to(device)(batch["input_ids"], batch["attention_mask"]).logits.cpu()
        loss = model(**batch).loss.item()
    assert_close(logits.exp().sum(2), torch.ones(logits.shape[:2]))
    for row, actual, log_probs in zip(rows, logits, expected, strict=True):
        assert_close(actual[: len(row)], log_probs, atol=2e-4, rtol=1e-4)
    losses = torch.cat(
        [-log_probs[range(len(row) - 1), row[1:]] for row, log_probs in zip(rows, expected, strict=True)]
    )
    assert loss == pytest.approx(losses.mean().item(), abs=1e-4)


def test_frozen_untrained_token_marginal_equals_backbone():
    tokenizer = make_natural_tokenizer()
    model = SETForCausalLM.from_frozen_backbone(save_tiny_backbone(), tokenizer, hidden_size=16).eval()
    prefix, nonterminal_ids = (
        tokenizer.encode_prefix("(NP The old"),
        range(tokenizer.eos_token_id, len(tokenizer)),
    )
    with torch.no_grad():  # Runs of more than two nonterminals become negligible.
        model.lm_head.kinds.bias[0], model.lm_head.kinds.bias[1] = 7, -100
    runs = [run for length in range(3) for run in product(nonterminal_ids, repeat=length)]
    totals, next_log_probs = score_uncached(model, [[*prefix, *run] for run in runs])
    actual = ((totals - totals[0])[:, None] + next_log_probs[:, :SUBWORD_COUNT]).logsumexp(0)
    subword_ids = torch.tensor([[token_id for token_id in prefix if token_id < SUBWORD_COUNT]])
    expected = get_backbone(model)(subword_ids).logits[0, -1].log_softmax(0).double()
    assert_close(actual, expected, atol=1e-3, rtol=0)
    assert (next_log_probs[0, :SUBWORD_COUNT] - expected).abs().max() > 5e-3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("backbone", BACKBONES)
def test_frozen_cached_logits_match_uncached_for_any_backbone(backbone, device):
    model_type, overrides = BACKBONES[backbone]
    model, tokenizer = make_tiny_frozen_set(backbone_directory=save_tiny_backbone(model_type, **overrides))
    rows = list(map(tokenizer.encode_tree, TREES))
    input_ids = tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").input_ids.to(
        device
    )
    is_token, parts = input_ids != tokenizer.pad_token_id, []
    with torch.no_grad():
        expected = model.to(device)(input_ids).logits
        output = model(input_ids[:, :3], use_cache=True)
        parts.append(output.logits)
        for column in input_ids[:, 3:].split(1, 1):
            output.cache.reorder_cache(torch.tensor([1, 0], device=device))
            output.cache.reorder_cache(torch.tensor([1, 0], device=device))
            parts.append(model(column, cache=output.cache).logits)
    assert_close(torch.cat(parts, 1)[is_token], expected[is_token], atol=1e-3, rtol=1e-3)


def test_frozen_generation_runs_backbone_once_for_each_token():
    model, tokenizer = make_tiny_frozen_set()
    token_counts = []
    get_backbone(model).register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].numel()))
    output = model.generate(
        torch.tensor([tokenizer.encode_prefix("(NP The old")]), max_new_tokens=30, min_new_tokens=20
    )
    assert sum(token_counts) == (output[:, :-1] < SUBWORD_COUNT).sum()


@pytest.mark.parametrize("action_order", ORDERS)
def test_frozen_samples_decode_to_complete_trees(action_order):
    model, tokenizer = make_tiny_frozen_set(action_order)
    with torch.no_grad():
        model.lm_head.kinds.bias[0] += 2
    for row in model.generate(do_sample=True, top_k=None, num_return_sequences=30, max_new_tokens=14):
        actions = parse_tree(tokenizer.decode_tree(row))
        assert len(actions) >= 3


def test_frozen_loss_from_compressed_states_approximates_exact_loss():
    model, tokenizer = make_tiny_frozen_set()
    batch = collate_trees(model, tokenizer)
    subword_ids = batch["input_ids"][batch["input_ids"] < SUBWORD_COUNT].tolist()
    exact_states = model.model.compute_conditioning(batch["input_ids"]).states
    states = compress_states(exact_states, subword_ids, torch.Generator().manual_seed(0))
    assert states.token_ids.shape[1] < SUBWORD_COUNT
    exact, estimate = model(**batch).loss, model(**batch, backbone_states=states).loss
    assert estimate != exact
    assert_close(estimate, exact, atol=0.02, rtol=0)
    gradients = [
        torch.cat([part.flatten() for part in compute_gradients(model, loss).values()])
        for loss in (estimate, exact)
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > 0.98


def test_compress_states_includes_next_token_and_estimates_rare_class_without_bias():
    """If the text follows the backbone's distribution, raising a class must not lower the estimated loss."""
    generator, row_count = torch.Generator().manual_seed(0), 20_000
    probs = torch.full((1000,), 1e-3)
    is_in_class = torch.arange(1000) >= 997
    token_ids = probs.multinomial(row_count, True, generator=generator).tolist()
    log_probs = (probs.log() - 1e-4 * torch.arange(1000).div(1000)).expand(row_count, -1)
    states = compress_states(
        BackboneStates(torch.zeros(row_count, 1), log_probs[:, 0], log_probs), token_ids, generator
    )
    factors = 1 + 20.0 * is_in_class
    normalizers = (states.log_probs.float().exp() * factors[states.token_ids]).sum(1)
    gains = (factors[torch.tensor(token_ids).roll(-1)] / normalizers).log()
    assert gains.mean() < -0.02
    assert (states.token_ids == torch.tensor(token_ids).roll(-1)[:, None]).any(1).all()
    assert normalizers.mean().item() == pytest.approx((probs * factors).sum().item(), rel=0.01)


def test_frozen_checkpoint_holds_only_small_network(tmp_path):
    model, tokenizer = make_tiny_frozen_set()
    model.save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == model.state_dict().keys()
    assert not any("backbone" in name for name in model.state_dict())
    input_ids = torch.tensor([tokenizer.encode_tree(TREES[0])])
    expected = model(input_ids, output_hidden_states=True)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(input_ids).logits, expected.logits)
    assert_close(AutoModel.from_pretrained(tmp_path)(input_ids).last_hidden_state, expected.hidden_states[-1])
    assert get_backbone(deepcopy(model)) is get_backbone(model)


def test_frozen_backbone_with_changed_weights_raises(tmp_path):
    backbone_directory = shutil.copytree(save_tiny_backbone(), tmp_path / "backbone")
    model, tokenizer = make_tiny_frozen_set(backbone_directory=backbone_directory)
    model.save_pretrained(tmp_path / "set")
    make_tiny_causal_lm(num_hidden_layers=3, n_positions=64).save_pretrained(backbone_directory)
    with pytest.raises(InputError, match="its weights have changed"):
        SETForCausalLM.from_pretrained(tmp_path / "set")(torch.tensor([tokenizer.encode_tree(TREES[0])]))


def test_frozen_backbone_with_pickled_weights_raises(tmp_path):
    model, tokenizer = make_tiny_frozen_set()
    model.save_pretrained(tmp_path / "set")
    get_backbone(model).config.save_pretrained(tmp_path / "backbone")
    torch.save(get_backbone(model).state_dict(), tmp_path / "backbone/pytorch_model.bin")
    config = json.loads((file := tmp_path / "set/config.json").read_bytes())
    config["frozen_backbone"] |= {"name": str(tmp_path / "backbone"), "revision": "main"}
    file.write_text(json.dumps(config))
    with pytest.raises(InputError, match="its weights are a pickle"):
        SETForCausalLM.from_pretrained(tmp_path / "set")(torch.tensor([tokenizer.encode_tree(TREES[0])]))


def test_frozen_forward_without_start_token_or_beyond_context_raises():
    model, tokenizer = make_tiny_frozen_set(backbone_directory=save_tiny_backbone(n_positions=8))
    input_ids = torch.tensor([tokenizer.encode_tree(TREES[0])])
    with pytest.raises(ValueError, match="must start with `bos_token_id`"):
        model(input_ids[:, 1:4])
    with pytest.raises(ValueError, match="the backbone reads at most 7"):
        model(input_ids)


def test_tokenizer_spacing_must_match_kind_of_backbone():
    with pytest.raises(ValueError, match="natural_spacing=True"):
        SETForCausalLM.from_frozen_backbone(save_tiny_backbone(), TOKENIZER)
    with pytest.raises(ValueError, match="requires a frozen backbone"):
        SETConfig.for_backbone(make_tiny_causal_lm().config, make_natural_tokenizer())
