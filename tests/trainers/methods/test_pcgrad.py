from itertools import permutations
from unittest import mock

import pytest
import torch
from torchjd.aggregation import PCGrad

from hf_syntax import RetentionTrainer
from hf_syntax.trainers.gradients import GradientAccumulator
from hf_syntax.trainers.gramian import combine_gradients, compute_gramian
from hf_syntax.trainers.methods.pcgrad import compute_pcgrad_weights
from hf_syntax.trainers.methods.replay import compute_loss_weights
from tests.support.tiny import make_tiny_encoder
from tests.support.training import flatten_weights, make_arguments, make_trainer


def aggregate_with_torchjd(jacobian, order):
    with mock.patch("torch.randperm", lambda _: torch.tensor(order)):
        return PCGrad()(jacobian)


def accumulate_gradients(parameters, gradients):
    accumulator = GradientAccumulator(parameters)
    for parameter, gradient in gradients.items():
        accumulator.add(parameter, gradient)
    return accumulator.reduce()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("weight", [1.0, 0.2])
def test_pcgrad_weights_match_torchjd_and_skip_heads(seed, weight):
    torch.manual_seed(seed)
    parameters = first, task_head, second, replay_head = [torch.empty(shape) for shape in ((2, 2), 3, 6, 3)]
    a, b = torch.randn(2, 10)
    task, replay = (
        accumulate_gradients(
            parameters, {first: values[:4].view(2, 2), second: values[4:], head: torch.ones(3)}
        )
        for values, head in ((a, task_head), (b, replay_head))
    )

    weights = torch.tensor([1, weight])
    shared_weights = compute_pcgrad_weights(compute_gramian([task, replay], a.device), weights, range(2))
    result = combine_gradients([task, replay], shared_weights, weights)
    expected = PCGrad()(torch.stack([a, weight * b]))
    torch.testing.assert_close(torch.cat([result[first].flatten(), result[second]]), expected)
    assert result[task_head].tolist() == [1.0] * 3
    assert result[replay_head].tolist() == pytest.approx([weight] * 3)


@pytest.mark.parametrize("seed", range(20))
def test_pcgrad_weights_of_several_losses_match_torchjd(seed):
    torch.manual_seed(seed)
    loss_count = 3 + seed % 3
    parameters = [torch.empty(2) for _ in range(3)]
    jacobian, weights = torch.randn(loss_count, 3, 2), torch.rand(loss_count)
    jacobian[1, 0] = 0  # The second loss does not use the first parameter.
    gradients = [
        accumulate_gradients(
            parameters, {key: part for key, part in zip(parameters, row, strict=True) if part.any()}
        )
        for row in jacobian
    ]
    order = torch.randperm(loss_count).tolist()
    shared_weights = compute_pcgrad_weights(compute_gramian(gradients, jacobian.device), weights, order)
    result = combine_gradients(gradients, shared_weights, weights)
    expected = aggregate_with_torchjd(weights[:, None] * jacobian.flatten(1), order)
    torch.testing.assert_close(torch.cat([result[key] for key in parameters]), expected)


def test_pcgrad_step_with_named_sets_matches_torchjd(tmp_path):
    """Each loss is linear, so its gradient is its row of the Jacobian."""

    class LinearModel(torch.nn.Linear):
        def forward(self, direction):
            return {"loss": super().forward(direction).mean()}

    jacobian = torch.tensor([[1.0, 0.2, 0], [-1, 1, 0.3], [-0.5, -2, 1]])
    model = LinearModel(3, 1, bias=False)
    initial_weights, (task, first, second) = (
        flatten_weights(model),
        ([{"direction": row}] for row in jacobian),
    )
    trainer = RetentionTrainer(
        model,
        make_arguments(tmp_path, max_steps=1, learning_rate=1, replay_weight=1, logging_steps=1),
        train_dataset=task,
        replay_dataset={"first": first, "second": second},
        replay_loss={"second": lambda model, batch: 2 * model(**batch)["loss"]},
    )
    trainer.train()
    jacobian[2] *= 2
    candidates = torch.stack([aggregate_with_torchjd(jacobian, order) for order in permutations(range(3))])
    assert (candidates - (initial_weights - flatten_weights(model))).norm(dim=1).min() < 1e-5
    assert (candidates - jacobian.sum(0)).norm(dim=1).min() > 0.1
    log = trainer.state.log_history[0]
    assert [log["replay_first_loss"], log["replay_second_loss"]] == pytest.approx(
        (jacobian @ initial_weights)[1:], abs=1e-6
    )
    assert log["first_conflict_rate"] == log["second_conflict_rate"] == 1


def test_loss_weights_scale_down_and_never_up():
    assert compute_loss_weights(torch.tensor([4.0, 400, 0.1]).diag(), 0.5).tolist() == pytest.approx(
        [1, 0.05, 1]
    )
    zeros = torch.zeros(2, 2)
    assert compute_pcgrad_weights(zeros, compute_loss_weights(zeros, 0.5), range(2)).tolist() == [1, 1]


@pytest.mark.parametrize("retention", ["pcgrad", "replay"])
@pytest.mark.parametrize("weight", [1.0, None])
def test_training_step_matches_autograd_and_torchjd(tmp_path, retention, weight):
    trainer, reference = (
        make_trainer(tmp_path, retention=retention, replay_weight=weight),
        make_tiny_encoder(),
    )
    parameters, conflict_count = dict(reference.named_parameters()), 0
    for step in range(6):
        trainer.state.global_step = step
        batch = trainer.data_collator(trainer.train_dataset[4 * step : 4 * step + 4])
        (replay,) = trainer.replay_sets[0].sample_micro_batches(step)
        a, b = (
            torch.autograd.grad(reference(**inputs).loss, parameters, allow_unused=True)
            for inputs in (batch, replay)
        )
        shared = [name for name in parameters if a[name] is not None and b[name] is not None]
        jacobian = torch.stack(
            [torch.cat([gradients[name].flatten() for name in shared]) for gradients in (a, b)]
        )
        jacobian[1] *= weight or min(1, trainer.args.replay_ratio * jacobian[0].norm() / jacobian[1].norm())
        conflict_count += jacobian[0] @ jacobian[1] < 0

        trainer.model.zero_grad()
        trainer.training_step(trainer.model, batch)
        gradient = torch.cat([trainer.model.get_parameter(name).grad.flatten() for name in shared])
        torch.testing.assert_close(gradient, PCGrad()(jacobian) if retention == "pcgrad" else jacobian.sum(0))
        torch.testing.assert_close(trainer.model.syntax_head.arc.weight.grad, a["syntax_head.arc.weight"])
        assert trainer.model.bert.pooler.dense.weight.grad is None
    assert 0 < conflict_count < 6
