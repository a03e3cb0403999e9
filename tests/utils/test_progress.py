import sys

import pytest

from hf_syntax.utils.progress import track_progress


@pytest.mark.parametrize("is_terminal", [False, True])
@pytest.mark.parametrize("enabled", [False, True])
def test_track_progress_shows_bar_only_if_enabled_on_terminal(enabled, is_terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    assert list(track_progress("abc", 3, enabled, unit="letters")) == ["a", "b", "c"]
    assert ("letters" in capsys.readouterr().err) == (enabled and is_terminal)
