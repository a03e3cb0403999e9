"""A script for two ranks. It checks `GradientAccumulator` against autograd, and when it communicates."""

from random import Random
from unittest import mock

import torch
from torch import distributed, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from hf_syntax.trainers.gradients import GradientAccumulator

LAYER_COUNT = 6


def compute_loss(layers, layer_indices, seed, use_checkpoint=False):
    states = torch.randn(3, 4, generator=torch.Generator().manual_seed(seed), requires_grad=True)
    for index in layer_indices:
        states = (
            checkpoint(layers[index], states, use_reentrant=True) if use_checkpoint else layers[index](states)
        )
    return states.square().sum()


def check_random_steps(layers):
    """The ranks use different layers, some twice or none, and other ones in each step."""
    parameters, random = list(layers.parameters()), Random(0)
    accumulator = GradientAccumulator(parameters)
    for step in range(40):
        rank_indices = [random.choices(range(LAYER_COUNT), k=random.randrange(8)) for _ in range(2)]
        total_loss = sum(compute_loss(layers, indices, step) for indices in rank_indices)
        expected = zip(
            parameters, torch.autograd.grad(total_loss, parameters, allow_unused=True), strict=True
        )
        if indices := rank_indices[distributed.get_rank()]:
            for is_last in (False, True):
                with accumulator.capture(is_last):
                    (compute_loss(layers, indices, step, use_checkpoint=True) / 2).backward()
        actual = accumulator.reduce()
        assert_close([actual.get(key) for key in parameters], [gradient for _, gradient in expected])


def check_overlap(layers):
    accumulator, calls_before_first_layer = GradientAccumulator(list(layers.parameters())), []
    with mock.patch.object(distributed, "all_reduce", side_effect=distributed.all_reduce) as all_reduce:
        layers[0].weight.register_hook(lambda _: calls_before_first_layer.append(all_reduce.call_count))
        for step in range(2):
            all_reduce.reset_mock()
            with accumulator.capture(is_last=True):
                compute_loss(layers, range(LAYER_COUNT), step).backward()
            accumulator.reduce()
    # The first step finds the parameters that are used.
    assert calls_before_first_layer[0] == 0
    assert calls_before_first_layer[1] >= LAYER_COUNT - 1


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    for check in (check_random_steps, check_overlap):
        for uses_hooks in (True, False):
            torch.manual_seed(0)
            with mock.patch("hf_syntax.trainers.gradients._needs_hook", lambda _, result=uses_hooks: result):
                check(nn.ModuleList(nn.Linear(4, 4) for _ in range(LAYER_COUNT)))
    print(f"checked {distributed.get_world_size()} ranks")
    distributed.destroy_process_group()
