from random import Random

import pytest
import torch

from hf_syntax.utils import cpu_kernels
from hf_syntax.utils.cpu_kernels import apply_fast_dropout
from tests.support.backbone import SAMPLE_TREES, TOKENIZER, make_tiny_backbone_set
from tests.support.set_models import compute_gradients, make_tiny_set, pad_rows, sample_tree


def test_fast_dropout_matches_statistics_of_independent_draws():
    torch.manual_seed(0)
    output = apply_fast_dropout(torch.ones(700, 600), 0.1)
    assert output.unique().tolist() == pytest.approx([0, 1 / 0.9])
    drop_mask = (output == 0).float()
    assert drop_mask.mean().item() == pytest.approx(0.1, abs=0.002)
    for mask in (drop_mask, drop_mask.T):
        row_length = mask.shape[1]
        assert mask.sum(1).var().item() == pytest.approx(row_length * 0.1 * 0.9, rel=0.2)
        squared_correlations = mask.corrcoef().fill_diagonal_(0).square()
        assert squared_correlations.mean().item() == pytest.approx(1 / row_length, rel=0.05)
    # Three elements of a 2 x 2 block must not predict the fourth.
    three_dropped = drop_mask[1:, 1:] * drop_mask[1:, :-1] * drop_mask[:-1, 1:]
    assert (three_dropped * drop_mask[:-1, :-1]).sum() / three_dropped.sum() == pytest.approx(0.1, abs=0.05)


def test_fast_dropout_compiles_without_graph_break_and_matches_eager():
    outputs, states = [], torch.ones(30, 20, requires_grad=True)
    for function in (torch.compile(apply_fast_dropout, fullgraph=True, backend="eager"), apply_fast_dropout):
        torch.manual_seed(0)
        outputs.append(function(states, 0.1))
    assert torch.equal(*outputs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")
@pytest.mark.parametrize(
    ("variant", "layer_class"), [("set", cpu_kernels.FastLinear), ("gpt2", cpu_kernels.FastConv1D)]
)
def test_onednn_layers_match_default_logits_and_gradients(variant, layer_class, monkeypatch):
    monkeypatch.setattr(cpu_kernels, "_MIN_FAST_FEATURES", 1)
    results = []
    for prefers_onednn in (False, True):
        monkeypatch.setattr(cpu_kernels, "_IS_AMD", prefers_onednn)
        monkeypatch.setattr(cpu_kernels, "_PREFERS_ONEDNN", prefers_onednn)
        if variant == "set":
            model, input_ids = make_tiny_set(), pad_rows([sample_tree(Random(seed)) for seed in range(4)])
        else:
            model = make_tiny_backbone_set()[0]
            input_ids = torch.tensor(
                [[token_id for tree in SAMPLE_TREES[:12] for token_id in TOKENIZER.encode_tree(tree)]]
            )
        assert any(isinstance(module, layer_class) for module in model.modules()) == prefers_onednn
        with torch.no_grad():
            logits = model(input_ids).logits
        results.append((logits, compute_gradients(model, model(input_ids, labels=input_ids).loss)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("batch_shape", [(), (0,), (1,), (3,), (3, 1), (2, 5)])
@pytest.mark.parametrize(("thread_count", "has_bias"), [(2, True), (4, False), (5, True)])
def test_fast_linear_with_few_rows_matches_linear(batch_shape, thread_count, has_bias, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    layer, inputs = cpu_kernels.FastLinear(7, 12, has_bias), torch.randn(*batch_shape, 7)
    torch.testing.assert_close(layer(inputs), torch.nn.functional.linear(inputs, layer.weight, layer.bias))
