import json
from unittest.mock import Mock

import pytest

from hf_syntax.models import hub
from hf_syntax.models.files import replace_model_files


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).write_text(text)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def test_replace_model_files_removes_stale_files_and_retains_user_files(tmp_path):
    write_files(
        tmp_path, dict.fromkeys(("adapter_model.safetensors", "pytorch_model.bin", "notes.txt"), "old")
    )
    with replace_model_files(tmp_path) as staging_directory:
        write_files(staging_directory, {"model.safetensors": "new"})
    assert read_files(tmp_path) == {"model.safetensors": "new", "notes.txt": "old"}


def test_replace_model_files_after_exception_retains_old_model(tmp_path):
    write_files(tmp_path, {"model.safetensors": "old"})
    with pytest.raises(OSError, match="disk full"), replace_model_files(tmp_path) as staging_directory:
        write_files(staging_directory, {"model.safetensors": "new"})
        raise OSError("disk full")
    assert read_files(tmp_path) == {"model.safetensors": "old"}


def test_upload_model_omits_user_files_and_local_paths(tmp_path, monkeypatch):
    api = Mock()
    api.create_repo.return_value.repo_id = "me/model"
    api.model_info.return_value.siblings = []
    monkeypatch.setattr(hub, "HfApi", lambda **_: api)
    config = json.dumps({"_name_or_path": str(tmp_path)})
    write_files(tmp_path, {"config.json": config, "model.safetensors": "weights", "notes.txt": "private"})
    hub.upload_model(tmp_path, "me/model")
    _, operations = api.create_commit.call_args.args
    assert [operation.path_in_repo for operation in operations] == ["config.json", "model.safetensors"]
    assert json.loads(operations[0].path_or_fileobj) == {"_name_or_path": None}
