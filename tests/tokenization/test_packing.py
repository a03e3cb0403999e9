import numpy as np
import pytest
import torch

from hf_syntax.tokenization.packing import add_packing, split_into_windows


@pytest.mark.parametrize("length", [1, 2, 11, 12, 13, 17, 18, 50, 333])
def test_split_into_windows_covers_each_token_with_context(length):
    windows = split_into_windows(np.ones((1, length), bool), 12)
    assert windows.lengths.max() <= 12
    assert windows.source_indices[windows.unpack_indices[0]].tolist() == list(range(length))
    assert set(windows.source_indices[windows.positions == 0]) == {0}
    assert set(windows.source_indices[windows.lengths.cumsum() - 1]) == {length - 1}
    assert set(windows.positions[windows.unpack_indices[0, 3:-3]]) <= set(range(3, 9))


def test_add_packing_places_short_sequences_in_one_grid_row():
    attention_mask = torch.arange(5) < torch.tensor([2, 5, 2])[:, None]
    packing = add_packing({"input_ids": torch.ones(3, 5), "attention_mask": attention_mask})["packing"]
    assert packing.cell_windows.tolist() == [[1, 1, 1, 1, 1], [0, 0, 2, 2, -1]]
    assert packing.cell_tokens.tolist() == [[2, 3, 4, 5, 6], [0, 1, 7, 8, 0]]
    assert packing.source_indices.tolist() == [0, 1, 5, 6, 7, 8, 9, 10, 11]


def test_add_packing_repacks_only_windows_above_max_length():
    batch = add_packing({"input_ids": torch.ones(1, 9)})
    assert add_packing(batch, 9)["packing"] is batch["packing"]
    assert add_packing(batch, 8)["packing"].cell_windows.shape == (2, 8)
