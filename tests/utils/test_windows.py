import pytest

from hf_syntax.utils.windows import iter_windows


@pytest.mark.parametrize("window_size", [3, 4, 7, 8])
@pytest.mark.parametrize("length", [1, 2, 6, 7, 8, 9, 30])
def test_iter_windows_covers_each_position_once_with_its_next_token(length, window_size):
    token_ids, covered_ids = list(range(length)), []
    for window in iter_windows(token_ids, window_size):
        assert window.token_ids[0] == 0
        assert len(window.token_ids) <= window_size
        assert window.start == len(covered_ids)
        covered_ids += window.token_ids[window.columns]
        assert covered_ids[-1] == length - 1 or window.token_ids[-1] == covered_ids[-1] + 1
    assert covered_ids == token_ids
