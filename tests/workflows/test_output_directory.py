"""A run locks its output directory, deletes no user files, and never loses a trained model."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCardData
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from hf_syntax import BertForSyntacticPretraining, InputError
from tests.support.commands import assert_mentions, load_saved_weights, load_trainer_state
from tests.support.processes import run_python
from tests.support.tiny import TREES
from tests.support.training import make_trainer, truncate_run


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def command(output_directory):
    flags = ("--train", TREES, "--hidden_size", 8, "--num_hidden_layers", 1, "--bf16", False)
    return ("train-lm", *flags, "--max_steps", 4, "--save_steps", 1, "--output_dir", output_directory)


@pytest.mark.slow
def test_overwrite_and_checkpoint_rotation_keep_user_files(run_cli, command, output_directory):
    run_cli(*command)
    names = ("model.safetensors.bak", "model_old.safetensors", "adapter_model.old", "checkpoint-50-keep/a")
    user_files = [output_directory / name for name in names]
    for file in user_files:
        file.parent.mkdir(exist_ok=True)
        file.write_text("user data")
    run_cli(*command, "--overwrite", "--seed", 1)
    assert [file for file in user_files if not file.exists()] == []
    assert {path.name for path in output_directory.glob("checkpoint-?")} == {"checkpoint-3", "checkpoint-4"}


@pytest.mark.parametrize("flags", [(), ("--overwrite",)], ids=["default", "overwrite"])
def test_user_module_named_like_remote_code_raises(run_cli, command, flags, output_directory):
    output_directory.mkdir()
    (user_module := output_directory / "cache.py").write_text("user data")
    assert_mentions(run_cli(*command, *flags, fails=True), user_module)
    assert user_module.read_text() == "user data"


@pytest.mark.slow
def test_concurrent_run_in_same_directory_raises(run_cli, command, spy_on_training_step, output_directory):
    def start_second_run(trainer):
        if trainer.state.global_step == 0:
            return run_python("-m", "hf_syntax.cli", *command, "--seed", 1, check=False)
        return None

    results = spy_on_training_step(start_second_run)
    run_cli(*command)
    assert results[0].returncode == 1
    assert_mentions(results[0].stderr, output_directory, "another run")
    assert not list(output_directory.glob(".*"))  # The first run has removed its lock file.


def test_read_only_directory_raises_before_training(
    run_cli, command, spy_on_training_step, output_directory, monkeypatch
):
    """Simulate a read-only mount, because permission bits have no effect for root."""
    output_directory.mkdir()
    os_open, os_mkdir = os.open, os.mkdir

    def check_writable(path):
        if str(path).startswith(str(output_directory)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))

    def open_if_writable(path, *args, **kwargs):
        check_writable(path)
        return os_open(path, *args, **kwargs)

    def mkdir_if_writable(path, *args, **kwargs):
        if not Path(path).exists():
            check_writable(path)
        return os_mkdir(path, *args, **kwargs)

    monkeypatch.setattr(os, "open", open_if_writable)
    monkeypatch.setattr(os, "mkdir", mkdir_if_writable)
    executed_steps = spy_on_training_step(lambda trainer: trainer.state.global_step)
    assert_mentions(run_cli(*command, fails=True), output_directory, os.strerror(errno.EROFS))
    assert executed_steps == []


@pytest.mark.slow
def test_card_rendering_error_keeps_model_and_is_reported(
    run_cli, command, output_directory, monkeypatch, tmp_path
):
    def raise_key_error(*args, **kwargs):
        raise KeyError("missing key")

    run_cli(*command, "--output_dir", tmp_path / "expected")
    monkeypatch.setattr(ModelCardData, "to_yaml", raise_key_error)
    message = run_cli(*command, fails=True)
    assert_mentions(message, output_directory, "card", "KeyError('missing key')")
    assert "disk" not in message
    assert_close(load_saved_weights(output_directory), load_saved_weights(tmp_path / "expected"))


@pytest.mark.slow
def test_resume_with_other_eval_data_requires_flag_and_resets_best_checkpoint(
    run_cli, command, output_directory, tmp_path
):
    run_cli(*command, "--eval", TREES, "--save_total_limit", 0)
    truncate_run(output_directory, 2)
    checkpoint, eval_file = output_directory / "checkpoint-2", tmp_path / "hard.ptb"
    eval_file.write_text("(FRAG (PP (PP (PP ζζζζ ξξξξ))))")  # Its loss exceeds the best loss so far.
    message = run_cli(*command, "--eval", eval_file, fails=True)
    assert_mentions(message, checkpoint, "eval", "--resume_from_checkpoint")

    run_cli(*command, "--eval", eval_file, "--resume_from_checkpoint", checkpoint)
    assert load_trainer_state(output_directory / "checkpoint-4")["best_global_step"] > 2


def test_save_model_adapter_in_base_model_directory_keeps_base_weights(trained_encoder_directory, tmp_path):
    ignore_checkpoints = shutil.ignore_patterns("checkpoint-*")
    directory = shutil.copytree(trained_encoder_directory, tmp_path / "model", ignore=ignore_checkpoints)
    base_model = BertForSyntacticPretraining.from_pretrained(directory)
    peft_model = get_peft_model(base_model, LoraConfig(target_modules=["query"]))
    make_trainer(directory, peft_model, merge_lora=False).save_model()
    assert {file.stem for file in directory.glob("*.safetensors")} == {"model", "adapter_model"}


def test_save_model_to_existing_file_raises(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(InputError) as error_info:
        make_trainer(tmp_path).save_model(file)
    assert_mentions(str(error_info.value), file, os.strerror(errno.EEXIST))


def test_save_pretrained_deletes_old_shards(trained_encoder_directory, tmp_path):
    model = BertForSyntacticPretraining.from_pretrained(trained_encoder_directory)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model.save_pretrained(tmp_path)
    assert {file.name for file in tmp_path.iterdir()} == {"README.md", "config.json", "model.safetensors"}
