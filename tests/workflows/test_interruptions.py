"""After a kill, a full disk or divergence, a training command keeps its checkpoints and can resume."""

import random
import shutil
import signal
import time

import pytest
import torch

from hf_syntax import RetentionTrainer
from hf_syntax.trainers.checkpoints import find_last_checkpoint
from tests.support.commands import (
    TRAINING_COMMANDS,
    assert_identical_weights,
    assert_mentions,
    get_training_flags,
    load_saved_weights,
)
from tests.support.fault_injection import (
    count_file_changes,
    kill_after_delay,
    kill_at_file_change,
    run_with_full_disk,
)
from tests.support.processes import start_forked_process
from tests.support.training import truncate_run

MAX_STEPS = 8
TIMEOUT_SECONDS = 120
JIT_CHECKPOINT_DELAY_SECONDS = 3.5  # transformers acts on SIGTERM after 3 seconds.
parametrize_commands = pytest.mark.parametrize("command_name", TRAINING_COMMANDS)


@pytest.fixture
def build_command(command_name, tiny_bert_directory, abstracts_file):
    """Runs use dropout and span several epochs, so resuming must restore the RNG state and the data order."""
    common_flags = ["--max_steps", MAX_STEPS, "--save_steps", 2, "--dropout", 0.1]
    common_flags += ["--per_device_train_batch_size", 30]
    common_flags += get_training_flags(command_name, tiny_bert_directory, abstracts_file)

    def build_arguments(output_directory, *flags):
        return [command_name, *map(str, [*common_flags, "--output_dir", output_directory, *flags])]

    return build_arguments


@pytest.fixture
def executed_steps(spy_on_training_step):
    """The numbers of the training steps that have run in this process, counted from 1."""
    return spy_on_training_step(lambda trainer: trainer.state.global_step + 1)


def wait_for_exit_code(process):
    process.join(TIMEOUT_SECONDS)
    return process.exitcode


def run_forked(function, *arguments):
    return wait_for_exit_code(start_forked_process(function, *arguments))


def find_last_saved_step(directory):
    checkpoint = find_last_checkpoint(directory)
    return int(checkpoint.name.removeprefix("checkpoint-")) if checkpoint else 0


def read_all_files(directory):
    return {file.relative_to(directory): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def list_file_names(directory):
    return {file.name for file in directory.glob("*.*")}


@pytest.mark.slow
@parametrize_commands
def test_resume_after_sigkill_matches_uninterrupted_run(
    command_name, build_command, run_cli, executed_steps, tmp_path
):
    expected_directory, count_file = tmp_path / "uninterrupted", tmp_path / "change_count"
    command = build_command(expected_directory)
    process = start_forked_process(count_file_changes, command, expected_directory, count_file)
    start_time = time.monotonic()
    assert wait_for_exit_code(process) == 0
    duration, change_count = time.monotonic() - start_time, int(count_file.read_text())

    # Four kills at random times, four at random file changes, and two while the final files are renamed.
    rng = random.Random(command_name)
    delays = [rng.random() * duration for _ in range(4)]
    change_numbers = [*rng.sample(range(2, change_count), 4), change_count - 1, change_count - 3]
    directories = []
    for index, delay in enumerate(delays):
        directories.append(directory := tmp_path / f"delay-{index}")
        assert run_forked(kill_after_delay, build_command(directory), delay) == -signal.SIGKILL
    for index, number in enumerate(change_numbers):
        directories.append(directory := tmp_path / f"change-{index}")
        assert run_forked(kill_at_file_change, build_command(directory), directory, number) == -signal.SIGKILL

    resume_count = 0
    for directory in directories:
        if not (directory / "README.md").exists():  # The card is the last file of a finished model.
            executed_steps.clear()
            saved_step = find_last_saved_step(directory)
            run_cli(*build_command(directory))
            assert executed_steps == list(range(saved_step + 1, MAX_STEPS + 1))
            resume_count += saved_step > 0
        assert_identical_weights(load_saved_weights(directory), load_saved_weights(expected_directory))
        assert list_file_names(directory) - {".lock"} == list_file_names(expected_directory)
    assert resume_count >= 2


@pytest.mark.slow
@pytest.mark.parametrize("command_name", ["train-lm"])
def test_jit_checkpoint_after_sigterm_leaves_run_resumable(
    build_command, run_cli, spy_on_training_step, tmp_path
):
    def terminate_at_fourth_step(trainer):
        if trainer.state.global_step == 3 and not is_resumed:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(JIT_CHECKPOINT_DELAY_SECONDS)
        return trainer.state.global_step + 1

    steps, is_resumed = spy_on_training_step(terminate_at_fourth_step), False
    command = build_command(tmp_path, "--enable_jit_checkpoint", "true")
    assert_mentions(run_cli(*command, fails=True), tmp_path, "SIGTERM", f"4 of {MAX_STEPS}")
    assert not (tmp_path / "model.safetensors").exists()

    saved_step, is_resumed = find_last_saved_step(tmp_path), True
    steps.clear()
    run_cli(*command)
    assert saved_step >= 3
    assert steps == list(range(saved_step + 1, MAX_STEPS + 1))
    assert (tmp_path / "model.safetensors").exists()


@pytest.mark.slow
@parametrize_commands
def test_finished_model_without_overwrite_is_not_replaced(build_command, run_cli, tmp_path):
    run_cli(*build_command(tmp_path))
    expected_files = read_all_files(tmp_path)
    for flags in ((), ("--resume_from_checkpoint", find_last_checkpoint(tmp_path), "--max_steps", 10)):
        assert_mentions(run_cli(*build_command(tmp_path, *flags), fails=True), tmp_path, "--overwrite")
    assert read_all_files(tmp_path) == expected_files

    (tmp_path / "README.md").unlink()  # The weights are protected without their card, too.
    assert_mentions(run_cli(*build_command(tmp_path), fails=True), tmp_path, "--overwrite")


@pytest.mark.slow
@pytest.mark.parametrize("command_name", ["train-lm"])
def test_overwrite_after_sigkill_keeps_old_model_and_resumes(
    build_command, run_cli, executed_steps, tmp_path
):
    directory, count_file = tmp_path / "out", tmp_path / "change_count"
    run_cli(*build_command(directory))
    old_weights, flags = load_saved_weights(directory), ("--seed", 1, "--overwrite")
    expected_directory = shutil.copytree(directory, tmp_path / "uninterrupted")
    command = build_command(expected_directory, *flags)
    assert run_forked(count_file_changes, command, expected_directory, count_file) == 0

    command, change_number = build_command(directory, *flags), int(count_file.read_text()) * 2 // 3
    assert run_forked(kill_at_file_change, command, directory, change_number) == -signal.SIGKILL
    assert_identical_weights(load_saved_weights(directory), old_weights)

    executed_steps.clear()
    saved_step = find_last_saved_step(directory)
    assert saved_step > 0
    run_cli(*command)
    assert executed_steps == list(range(saved_step + 1, MAX_STEPS + 1))
    assert_identical_weights(load_saved_weights(directory), load_saved_weights(expected_directory))


@pytest.mark.slow
@parametrize_commands
@pytest.mark.parametrize("saved_step", [4, MAX_STEPS], ids=["checkpoint", "final_model"])
def test_save_on_full_disk_keeps_checkpoints_and_resumes(build_command, saved_step, run_cli, tmp_path):
    directory, stderr_file = tmp_path / "out", tmp_path / "stderr"
    run_cli(*build_command(directory, "--save_total_limit", 0))
    expected_weights = load_saved_weights(directory)
    # The next save writes files as large as these, so it fails under a slightly lower limit.
    saved_files = (directory if saved_step == MAX_STEPS else directory / "checkpoint-2").glob("*.*")
    max_file_size = max(file.stat().st_size for file in saved_files) - 100
    truncate_run(directory, saved_step)
    expected_files = read_all_files(directory)

    assert run_forked(run_with_full_disk, build_command(directory), max_file_size, stderr_file) == 1
    stderr = stderr_file.read_text()
    assert_mentions(stderr.splitlines()[-1], directory, "MB", "free")
    assert "Traceback" not in stderr
    assert read_all_files(directory) == expected_files

    run_cli(*build_command(directory))
    assert_identical_weights(load_saved_weights(directory), expected_weights)


@pytest.mark.slow
@parametrize_commands
@pytest.mark.parametrize(
    ("corrupt_loss", "expected_terms"),
    [
        (lambda loss: loss * torch.nan, ("loss", "nan")),
        # The square root of 0 is finite, but its derivative is not.
        (lambda loss: loss + (loss - loss.detach()).sqrt(), ("weights", "finite")),
    ],
    ids=["loss", "gradient"],
)
def test_non_finite_step_raises_and_keeps_last_checkpoint(
    build_command, corrupt_loss, expected_terms, run_cli, monkeypatch, tmp_path
):
    compute_loss = RetentionTrainer.compute_loss

    def compute_corrupt_loss(trainer, *args, **kwargs):
        loss = compute_loss(trainer, *args, **kwargs)
        return corrupt_loss(loss) if trainer.state.global_step == 3 else loss

    monkeypatch.setattr(RetentionTrainer, "compute_loss", compute_corrupt_loss)
    message = run_cli(*build_command(tmp_path, "--save_total_limit", 1), fails=True)
    assert_mentions(message, "step 4", *expected_terms)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]
    assert all(weight.isfinite().all() for weight in load_saved_weights(tmp_path / "checkpoint-2").values())


@pytest.mark.slow
@parametrize_commands
def test_divergence_error_names_learning_rate(build_command, run_cli, tmp_path):
    flags = ("--learning_rate", 1e30, "--warmup_steps", 0, "--save_steps", 1)
    assert_mentions(run_cli(*build_command(tmp_path, *flags), fails=True), "--learning_rate")


def test_find_last_checkpoint_skips_truncated_trainer_state(tmp_path):
    for step, state in ((9, '{"global_step": 9}'), (10, '{"global_st'), (11, "")):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "trainer_state.json").write_text(state)
    assert find_last_checkpoint(tmp_path) == tmp_path / "checkpoint-9"
