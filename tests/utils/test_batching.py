from random import Random

import pytest

from hf_syntax.utils.batching import TokenBudgetSampler, iter_batch_indices


@pytest.mark.parametrize(
    ("device_type", "expected"), [("cpu", [[2], [4, 1], [3, 0]]), ("cuda", [[2, 4, 1, 3, 0]])]
)
def test_iter_batch_indices_bounds_padded_tokens_by_device(device_type, expected):
    examples = [{"input_ids": [0] * length} for length in (1, 400, 2000, 2, 512)]
    assert list(iter_batch_indices(examples, device_type)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_token_budget_sampler_yields_every_example_once_in_balanced_batches(seed):
    rng = Random(seed)
    lengths = [rng.randint(1, 60) for _ in range(rng.randint(50, 300))]
    budget, multiple_of = rng.randint(100, 500), rng.randint(1, 4)
    sampler = TokenBudgetSampler(lengths, budget, seed, multiple_of)
    epochs = []
    for epoch in (0, 1, 0):
        sampler.set_epoch(epoch)
        epochs.append(batches := list(sampler))
        token_counts = [sum(lengths[index] for index in batch) for batch in batches]
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert len(batches) == len(sampler)
        assert len(batches) % multiple_of == 0
        assert budget * (len(batches) - multiple_of) < sum(token_counts) <= budget * len(batches)
        assert max(token_counts) - min(token_counts) <= max(lengths)
    assert epochs[0] == epochs[2] != epochs[1]


def test_token_budget_sampler_examples_above_budget_yields_no_empty_batch():
    assert sorted(map(len, TokenBudgetSampler([900] * 5, 100, 0, 2))) == [1, 1, 1, 2]
    assert list(TokenBudgetSampler([900], 100, 0, 2)) == [[0]]
