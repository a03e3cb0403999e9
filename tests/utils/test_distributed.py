"""Unit tests with a simulated second rank. The workflow tests start real processes."""

from unittest import mock

import pytest

from hf_syntax import InputError
from hf_syntax.utils.distributed import distributed_map, enable_distributed_map, is_distributed_map_enabled


def mock_process_group(rank_1_output):
    """Return a context in which this process is rank 0 of 2."""

    def gather(rank_outputs, output):
        rank_outputs[:] = [output, rank_1_output]

    return mock.patch.multiple(
        "torch.distributed",
        is_initialized=lambda: True,
        get_world_size=lambda: 2,
        get_rank=lambda: 0,
        all_gather_object=gather,
    )


def test_distributed_map_outside_context_processes_all_items():
    with mock_process_group([]):
        assert distributed_map(lambda shard: map(str.upper, shard), "abc") == ["A", "B", "C"]


def test_distributed_map_two_ranks_merges_shards_in_input_order():
    with mock_process_group(["second", "fourth"]), enable_distributed_map(0):
        results = distributed_map(lambda shard: map(str.upper, shard), "abcde")
    assert results == ["A", "second", "C", "fourth", "E"]
    assert not is_distributed_map_enabled()


def test_distributed_map_input_error_on_other_rank_raises():
    with (
        mock_process_group(InputError("invalid item")),
        enable_distributed_map(0),
        pytest.raises(InputError, match="invalid item"),
    ):
        distributed_map(list, "ab")
