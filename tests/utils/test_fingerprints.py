import pytest

from hf_syntax.utils.fingerprints import (
    compute_files_fingerprint,
    compute_fingerprint,
    read_json_if_exists,
    write_json_atomically,
)


def test_compute_fingerprint_depends_on_values_and_their_order():
    assert (
        len({compute_fingerprint(*values) for values in [("a", "b"), ("b", "a"), ("ab",), ("a", "b")]}) == 3
    )


def test_compute_files_fingerprint_depends_on_content_but_not_argument_order(tmp_path):
    files = [tmp_path / "a", tmp_path / "b"]
    for file in files:
        file.write_text(file.name)
    original = compute_files_fingerprint(files)
    assert compute_files_fingerprint(files[::-1]) == original
    files[1].write_text("changed")
    assert compute_files_fingerprint(files) != original


def test_write_json_atomically_new_directory_round_trips(tmp_path):
    file = tmp_path / "results" / "run.json"
    assert read_json_if_exists(file) is None
    write_json_atomically(file, {"score": 1.5})
    assert read_json_if_exists(file) == {"score": 1.5}
    assert list(file.parent.iterdir()) == [file]


def test_write_json_atomically_failure_names_destination_and_removes_temporary_file(tmp_path):
    (file := tmp_path / "run.json").mkdir()
    with pytest.raises(OSError) as error_info:
        write_json_atomically(file, {})
    assert error_info.value.filename == str(file)
    assert list(tmp_path.iterdir()) == [file]
