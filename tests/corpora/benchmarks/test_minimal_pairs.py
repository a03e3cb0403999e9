import pytest

from hf_syntax import InputError
from hf_syntax.corpora.benchmarks.minimal_pairs import MinimalPair, read_paradigms


@pytest.mark.parametrize(("name", "text"), [("notes.csv", "id,note\n1,a\n"), ("notes.jsonl", '{"id": 1}\n')])
def test_read_paradigms_file_without_pair_columns_is_skipped_unless_alone(tmp_path, caplog, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}, line 1: no column 'sentence_good'"):
        read_paradigms(tmp_path)
    (tmp_path / "order.csv").write_text("good,bad\na b,b a\n")
    assert read_paradigms(tmp_path) == {"order": [MinimalPair("a b", "b a", "order", "order")]}
    assert f"{name}: skipped" in caplog.text
