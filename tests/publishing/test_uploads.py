"""A push uploads only the model's files, and loading a model writes nothing to the Hub."""

import io
import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support.commands import assert_mentions, load_saved_weights
from tests.support.hub import MockHub, get_hub_environment, serve_mock_hub
from tests.support.processes import run_python
from tests.support.push_scenarios import HUB_STRATEGIES, HUB_TOKEN, RENAMED_MODULES

pytestmark = pytest.mark.slow

MODEL_FILES = {"README.md", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
TRAINING_STATE_FILES = {
    "optimizer.pt",
    "scheduler.pt",
    "rng_state.pth",
    "trainer_state.json",
    "replay_state.json",
}


class ScenarioResults(NamedTuple):
    root: Path
    hub: MockHub
    errors: dict[str, str | None]

    def list_uploads(self, repo_id):
        return [upload for upload in self.hub.uploads if upload.repo_id == repo_id]

    def list_uploaded_paths(self, repo_id):
        return [upload.path for upload in self.list_uploads(repo_id)]


def read_model_files(directory, *, as_pickle=False):
    files = {file.name: file.read_bytes() for file in directory.iterdir()}
    if as_pickle:
        torch.save(load_saved_weights(directory), buffer := io.BytesIO())
        files["pytorch_model.bin"] = buffer.getvalue()
        del files["model.safetensors"]
    return files


@pytest.fixture(scope="module")
def scenario_results(
    trained_encoder_directory,
    tiny_bert_directory,
    trained_set_directory,
    tiny_gpt2_directory,
    tmp_path_factory,
):
    """The state of the disk and the mock Hub after all scenarios of tests/support/push_scenarios.py."""
    root = tmp_path_factory.mktemp("uploads")
    directories = (root, trained_encoder_directory, tiny_bert_directory, trained_set_directory)
    with serve_mock_hub() as hub:
        hub.repos |= {
            "me/public": {},
            "me/merged": {"notes.txt": b"user data", "training_args.bin": b"from 0.5.0"},
            "me/gpt2": read_model_files(tiny_gpt2_directory),
            "me/pickle": read_model_files(tiny_gpt2_directory, as_pickle=True),
            "me/bert-pickle": read_model_files(tiny_bert_directory, as_pickle=True),
        }
        result = run_python(
            "-m", "tests.support.push_scenarios", *directories, **get_hub_environment(hub, root)
        )
    return ScenarioResults(root, hub, json.loads(result.stdout))


@pytest.mark.parametrize("strategy", HUB_STRATEGIES)
def test_trainer_push_any_strategy_uploads_only_model_and_checkpoint_files(scenario_results, strategy):
    assert scenario_results.errors[f"strategy {strategy}"] is None
    checkpoints = {"checkpoint": ["last-checkpoint"], "all_checkpoints": ["checkpoint-2", "checkpoint-4"]}
    checkpoint_files = {
        f"{checkpoint}/{name}"
        for checkpoint in checkpoints.get(strategy, ())
        for name in MODEL_FILES | TRAINING_STATE_FILES
    }
    paths = scenario_results.list_uploaded_paths(f"me/{strategy}")
    assert set(paths) == MODEL_FILES | checkpoint_files
    assert paths.count("model.safetensors") == (1 if strategy == "end" else 3)


@pytest.mark.parametrize("strategy", HUB_STRATEGIES)
def test_trainer_push_any_strategy_uploads_no_token_or_local_path(scenario_results, strategy):
    uploaded_bytes = b"".join(upload.content for upload in scenario_results.list_uploads(f"me/{strategy}"))
    assert b"model_type" in uploaded_bytes
    assert HUB_TOKEN.encode() not in uploaded_bytes
    assert bytes(scenario_results.root) not in uploaded_bytes


@pytest.mark.parametrize(
    ("scenario", "repo_id"), [("training command", "me/command"), ("push command", "me/push")]
)
def test_command_push_next_to_user_files_uploads_only_model_files(scenario_results, scenario, repo_id):
    assert scenario_results.errors[scenario] is None
    assert set(scenario_results.list_uploaded_paths(repo_id)) == MODEL_FILES


def test_push_adapter_removes_base_model_path_only_from_upload(scenario_results, trained_encoder_directory):
    assert scenario_results.errors["adapter"] is None
    files = scenario_results.hub.repos["me/adapter"]
    assert json.loads(files["adapter_config.json"])["base_model_name_or_path"] is None
    assert not [path for path, content in files.items() if bytes(trained_encoder_directory.parent) in content]
    local_config = scenario_results.root / "adapter" / "adapter_config.json"
    assert str(trained_encoder_directory) in local_config.read_text()


def test_push_merged_model_deletes_stale_adapter(scenario_results):
    assert scenario_results.errors["merged"] is None
    assert "adapter_config.json" in scenario_results.list_uploaded_paths("me/merged")
    assert scenario_results.hub.repos["me/merged"].keys() == MODEL_FILES | {"notes.txt"}
    assert {file.name for file in (scenario_results.root / "lora").iterdir()} == MODEL_FILES


@pytest.fixture
def current_set_files(trained_set_directory):
    return {file.name for file in trained_set_directory.iterdir() if file.is_file()}


def test_push_command_with_older_remote_code_uploads_that_code(scenario_results, current_set_files):
    assert scenario_results.errors["renamed code"] is None
    renamed_files = {f"{module}.py" for module in RENAMED_MODULES}
    expected = {f"old_{name}" if name in renamed_files else name for name in current_set_files}
    assert scenario_results.hub.repos["me/old-code"].keys() == expected


def test_model_push_and_save_replace_older_remote_code(scenario_results, current_set_files):
    assert scenario_results.errors["renamed code"] is None
    assert scenario_results.hub.repos["me/new-code"].keys() == current_set_files
    directory = scenario_results.root / "renamed"
    assert {file.name for file in directory.iterdir()} == current_set_files
    assert '"old_' not in (directory / "config.json").read_text()


def test_private_push_to_new_repository_creates_private_repository(scenario_results):
    assert scenario_results.errors["new private"] is None
    assert scenario_results.hub.private_repos == {"me/private"}


@pytest.mark.parametrize("entry_point", ["command", "model", "tokenizer", "pipeline", "trainer"])
def test_private_push_to_public_repository_raises(scenario_results, entry_point):
    assert_mentions(
        str(scenario_results.errors[f"public {entry_point}"]), "me/public", "private", "is public"
    )
    assert scenario_results.list_uploads("me/public") == []


@pytest.mark.parametrize("entry_point", ["command", "class", "pipeline"])
def test_load_hub_model_with_only_pickle_raises_without_conversion(scenario_results, entry_point):
    assert_mentions(str(scenario_results.errors[f"pickle {entry_point}"]), "save_pretrained", "safetensors")


def test_scorer_from_pretrained_uses_revision_and_cache_dir(scenario_results):
    assert scenario_results.errors["revision"] is None
    (repo_cache,) = scenario_results.root.glob("cache/models--*")
    assert {file.name for file in repo_cache.glob("snapshots/*/*")} >= MODEL_FILES - {"README.md"}
    assert (repo_cache / "refs" / "v1").exists()
