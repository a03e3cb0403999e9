from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

from hf_syntax.inference.sampling import generate_samples, sample_sequences, sample_tokens
from hf_syntax.models.loading import ModelKind, load_model
from tests.support.frozen import ORDERS, get_backbone, make_tiny_frozen_set


class ForbidFloat64(TorchFunctionMode):
    """Fails on any float64 tensor, as Apple's MPS backend does."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        assert getattr(result, "dtype", None) != torch.float64, function
        return result


def add_seeded_noise(pad_id, input_ids, scores):
    """Add noise that depends only on the tokens of each row, and not on the rest of the batch."""
    rows = (tuple(token_id for token_id in row if token_id != pad_id) for row in input_ids.tolist())
    generators = (torch.Generator().manual_seed(hash(row) % 2**31) for row in rows)
    noise = [torch.randn(scores.shape[1], generator=generator) for generator in generators]
    return scores + 3 * torch.stack(noise)


def make_noisy_greedy_options(tokenizer, max_new_tokens):
    processors = [lambda input_ids, scores: add_seeded_noise(tokenizer.pad_token_id, input_ids, scores)]
    return {"do_sample": True, "top_k": 1, "logits_processor": processors, "max_new_tokens": max_new_tokens}


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("max_new_tokens", [9, 40])
@pytest.mark.parametrize("action_order", ORDERS)
def test_sample_sequences_on_frozen_backbone_matches_transformers_loop_with_fewer_calls(
    action_order, max_new_tokens
):
    model, tokenizer = make_tiny_frozen_set(action_order)
    words = ("The", "The old", "A", "A dog", "Some", "It", "We", "Rain")
    prompts = [tokenizer.encode_prefix(f"(NP {word}") for word in words]
    prompts = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").input_ids
    options, outputs, call_counts = make_noisy_greedy_options(tokenizer, max_new_tokens), [], Counter()
    get_backbone(model).register_forward_pre_hook(lambda *_: call_counts.update([len(outputs)]))
    for loop in (None, sample_sequences):
        outputs.append(model.generate(prompts, **options, custom_generate=loop))
    assert torch.equal(*outputs)
    assert call_counts[1] < call_counts[0]


@pytest.mark.slow
@pytest.mark.parametrize("model_fixture", ["trained_set_directory", "trained_backbone_set_directory"])
def test_sample_sequences_matches_transformers_loop(model_fixture, request):
    model, tokenizer = load_model(str(request.getfixturevalue(model_fixture)), ModelKind.SET, "cpu")
    prompts = torch.tensor([[tokenizer.bos_token_id, opening_id] for opening_id in model.config.opening_ids])
    options = make_noisy_greedy_options(tokenizer, 40)
    expected = model.generate(prompts, **options)
    assert len({*(expected == tokenizer.pad_token_id).sum(1).tolist()}) > 1  # Some rows finish early.
    assert torch.equal(model.generate(prompts, **options, custom_generate=sample_sequences), expected)


def test_sample_tokens_frequencies_match_probabilities():
    torch.manual_seed(0)
    probabilities = torch.tensor([0, 0.5, 0, 0.01, 0.49, 0])
    frequencies = sample_tokens(probabilities.expand(100_000, -1))[:, 0].bincount(minlength=6) / 100_000
    assert frequencies.tolist() == pytest.approx(probabilities.tolist(), rel=0.1, abs=0)


def test_generate_samples_creates_no_float64_tensor(trained_set_directory):
    model, tokenizer = load_model(str(trained_set_directory), ModelKind.SET, "cpu")
    with ForbidFloat64():
        assert len(list(generate_samples(model, tokenizer, 2, max_new_tokens=9))) == 2
