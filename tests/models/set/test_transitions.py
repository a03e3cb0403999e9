import random

import pytest
import torch
from torch.testing import assert_close

from hf_syntax import SETConfig
from hf_syntax.models.set.attention import HeadTypes
from hf_syntax.models.set.transitions import StackState, TransitionSystem
from tests.support.set_models import (
    BOS_ID,
    LABEL_COUNT,
    OPENING_IDS,
    PAD_ID,
    VOCABULARY_CONFIG,
    WORD_IDS,
    pad_rows,
    sample_tree,
)

CONFIG = SETConfig(**VOCABULARY_CONFIG)
LEFT_CORNER_CONFIG = SETConfig(**VOCABULARY_CONFIG, action_order="left-corner")


def list_attended_times(system, token_ids, chunk_length):
    """Return the times that each position attends to, with `chunk_length` ids in each call."""
    state, attended_times = StackState.from_start_times(torch.tensor([1])), []
    for chunk in torch.tensor([token_ids]).split(chunk_length, dim=1):
        positions, state = system.advance(state, chunk)
        (relative_positions,) = HeadTypes.from_config(CONFIG).compute_relative_positions(
            positions[0][:, None], state.keys[0]
        )
        attended_times += [(state.keys.times[0, row > 0] - 1).tolist() for row in relative_positions]
        state.remove_expired_keys()
    return attended_times


def find_first_error(token_ids):
    """Return the index of the first closing nonterminal without a match, with a list as the stack."""
    expected_ids = []
    for index, token_id in enumerate(token_ids):
        if token_id == BOS_ID:
            expected_ids.clear()
        elif token_id in OPENING_IDS:
            expected_ids.append(token_id + LABEL_COUNT)
        elif token_id in CONFIG.closing_ids and (not expected_ids or expected_ids.pop() != token_id):
            return index
    return None


@pytest.mark.parametrize("chunk_length", [1, 3, 99])
def test_advance_in_left_corner_order_composes_first_child(chunk_length):
    token_ids = [BOS_ID, 8, 14, 9, 17, 15, 10, 18]  # <s> the (NP dog NP) (S barked S)
    assert list_attended_times(TransitionSystem.from_config(LEFT_CORNER_CONFIG), token_ids, chunk_length) == [
        *([0], [0, 1], [0, 1, 2], [0, 1, 2, 3]),
        *([1, 2, 3, 4], [0, 4, 5]),
        *([0, 4, 6], [0, 4, 6, 7]),
        *([4, 6, 7, 8], [0, 8, 9]),
    ]


@pytest.mark.parametrize("config", [CONFIG, LEFT_CORNER_CONFIG], ids=["top-down", "left-corner"])
@pytest.mark.parametrize("seed", range(10))
def test_advance_with_arbitrary_ids_is_independent_of_chunk_length(seed, config):
    rng, system = random.Random(seed), TransitionSystem.from_config(config)
    token_ids = [BOS_ID, *rng.choices([BOS_ID, 4, 5, *WORD_IDS, *range(14, 20), *OPENING_IDS], k=30)]
    expected = list_attended_times(system, token_ids, 99)
    assert list_attended_times(system, token_ids, rng.randint(1, 4)) == expected


@pytest.mark.parametrize("seed", range(5))
def test_apply_actions_one_at_a_time_matches_complete_rows(seed):
    rng, system = random.Random(seed), TransitionSystem.from_config(CONFIG)
    trees = [sample_tree(rng) for _ in range(6)]
    input_ids, state = pad_rows([tree[: rng.randint(2, len(tree) - 1)] for tree in trees], "left"), None
    for column in input_ids.split(1, dim=1):
        state = system.apply_actions(column, state)
    assert_close(system.get_legal_actions(state), system.get_legal_actions(system.apply_actions(input_ids)))
    completed_ids = torch.cat(
        [input_ids, torch.full((6, 1), 8), system.get_legal_actions(state).closing_ids[:, None]], 1
    )
    assert not any(map(find_first_error, completed_ids.tolist()))


def test_check_brackets_reports_first_mismatch_of_reference():
    rng, system, error_count = random.Random(0), TransitionSystem.from_config(CONFIG), 0
    for _ in range(100):
        token_ids = sample_tree(rng, 2)
        token_ids.insert(rng.randrange(len(token_ids)), rng.choice([PAD_ID, BOS_ID, 8]))
        if (index := find_first_error(token_ids)) is None:
            system.check_brackets(torch.tensor([token_ids]))
            continue
        error_count += 1
        with pytest.raises(ValueError, match=f"index {index} does not match"):
            system.check_brackets(torch.tensor([token_ids]))
    assert 10 < error_count < 90
