import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hf_syntax.trainers import gradients
from hf_syntax.trainers.gradients import GradientAccumulator
from tests.support import overlapped_reduction
from tests.support.processes import launch_two_ranks


@pytest.mark.parametrize("uses_hooks", [True, False])
def test_accumulator_sums_micro_batches_as_autograd_does(uses_hooks, monkeypatch):
    monkeypatch.setattr(gradients, "_needs_hook", lambda _: uses_hooks)
    torch.manual_seed(0)
    convolution = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    embedding, unused = nn.Embedding(5, 3, sparse=True), nn.Parameter(torch.ones(2))
    used_parameters = [*convolution.parameters(), embedding.weight]
    accumulator = GradientAccumulator([unused, *used_parameters])
    for _ in range(2):  # The second step must not include the first.
        losses = [convolution(torch.randn(1, 3, 2, 2)).sum() for _ in range(2)]
        losses[1] = losses[1] + embedding(torch.randint(5, (2,))).sum()
        expected = torch.autograd.grad(sum(losses), used_parameters, retain_graph=True)
        for loss in losses:
            with accumulator.capture():
                loss.backward()
        actual = accumulator.reduce()
        assert_close(list(actual.values()), [gradient.to_dense() for gradient in expected])
        assert all(parameter.grad is None for parameter in used_parameters)
    assert actual[convolution.weight].stride() == convolution.weight.stride()


def test_list_segments_merges_adjacent_gradients_up_to_maximum(monkeypatch):
    for name, value in {"_MAX_BUFFER_ELEMENTS": 4, "_MIN_BUFFER_COUNT": 1, "_ALIGNMENT_ELEMENTS": 2}.items():
        monkeypatch.setattr(gradients, name, value)
    parameters = [torch.empty(2) for _ in range(5)]
    accumulator = GradientAccumulator(parameters)
    for index, parameter in enumerate(parameters):
        accumulator.add(parameter, torch.full((2,), index))
    segments = accumulator.reduce().list_segments({*parameters[:3], parameters[4]})
    assert [segment.tolist() for segment in segments] == [[0, 0, 1, 1], [2, 2], [4, 4]]


@pytest.mark.slow
def test_two_ranks_reduce_during_backward_pass_and_match_autograd():
    assert "checked 2 ranks" in launch_two_ranks(overlapped_reduction.__file__).stdout
