"""Trials and their processes, with stub jobs in place of training and evaluation."""

import json
import os
import signal
from functools import partial
from pathlib import Path

import pytest

from hf_syntax import InputError
from hf_syntax.workflows.sweep.runner import collect_results, run_trials
from hf_syntax.workflows.sweep.trial import Job, Trial


def write_stub_model(output_dir, **_):
    checkpoint_directory = Path(output_dir, "checkpoint-2")
    checkpoint_directory.mkdir(parents=True)
    log_history = [{"step": 2, "epoch": 1.0, "eval_loss": 0.5}]
    state = {"global_step": 2, "best_global_step": None, "epoch": 1.0, "log_history": log_history}
    (checkpoint_directory / "trainer_state.json").write_text(json.dumps(state))
    Path(output_dir, "README.md").touch()


def report_process_state(**_):
    print("error: this output is not an error")
    return {"score": 1.0, "pid": os.getpid(), "environment_marker": os.environ.get("SWEEP_TEST_MARKER")}


def set_environment_marker():
    os.environ["SWEEP_TEST_MARKER"] = "initialized"


def raise_error(error, **_):
    raise error


def kill_current_process(**_):
    print("error: this output is not an error", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def make_trial(directory, name="a", train=write_stub_model, **evaluations):
    jobs = {key: Job([key], function) for key, function in evaluations.items()}
    return Trial(directory, {"name": name}, Job(["train-lm"], train), jobs)


def test_job_fingerprint_hashes_content_of_path_arguments_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(["train-encoder", "--task", "ud", "--train=treebank"], write_stub_model)
    fingerprints = []
    for index, contents in enumerate([("a", "a"), ("b", "a"), ("b", "b")]):
        for name, content in zip(("ud", "treebank"), contents, strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            (tmp_path / name / "file").write_text(content)
        fingerprints.append(
            job.compute_fingerprint(tmp_path / f"sweep-{index}")
        )  # Hashes are cached per sweep.
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_job_fingerprint_matches_value_in_existing_records(tmp_path):
    argv = ["train-lm", "--train", "no/such-id", "--seed=1", "--tree_cache=trees", "--text=no/such-text"]
    assert Job(argv, write_stub_model).compute_fingerprint(tmp_path) == "36b7ed78928f24bd"


def test_trial_with_failing_evaluation_runs_the_others_and_keeps_checkpoints(tmp_path):
    trial = make_trial(
        tmp_path, first=partial(raise_error, InputError("no data")), second=report_process_state
    )
    with pytest.raises(InputError, match="no data"):
        trial.run()
    (result,), unfinished_trials = collect_results([trial], {trial.name: "no data"})
    assert (result.training_scores, list(result.evaluation_scores)) == ({"loss": 0.5}, ["second"])
    assert unfinished_trials == {"name=a": "no data"}
    assert (trial.model_directory / "checkpoint-2").is_dir()

    make_trial(tmp_path, second=report_process_state).run()
    assert not (trial.model_directory / "checkpoint-2").exists()


@pytest.mark.slow
def test_run_trials_runs_initializer_and_jobs_in_logged_subprocesses(tmp_path):
    trials = [make_trial(tmp_path, name, state=report_process_state) for name in ("a", "b")]
    assert run_trials(trials, initializer=set_environment_marker) == {}
    states = [trial.read_results()[0].evaluation_scores["state"] for trial in trials]
    assert len({os.getpid(), *(state["pid"] for state in states)}) == 3
    assert [state["environment_marker"] for state in states] == ["initialized"] * 2
    assert (trials[0].directory / "log.txt").read_text() == "error: this output is not an error\n"


@pytest.mark.slow
def test_run_trials_with_failures_reports_each_and_continues(tmp_path):
    training_functions = {
        "input": partial(raise_error, InputError("first line\nsecond line")),
        "exception": partial(raise_error, KeyError("loss")),
        "long": partial(raise_error, InputError("x" * 1_000_000)),
        "crash": kill_current_process,
        "success": write_stub_model,
    }
    trials = [make_trial(tmp_path, name, function) for name, function in training_functions.items()]
    assert run_trials(trials) == {
        "name=input": "first line second line",
        "name=exception": "KeyError: 'loss'",
        "name=long": "x" * 2_000,
        "name=crash": f"exit status {-signal.SIGKILL}",
    }
    assert trials[-1].is_finished()
    input_log, exception_log = ((trial.directory / "log.txt").read_text() for trial in trials[:2])
    assert input_log == "error: first line\nsecond line\n"
    assert "Traceback" in exception_log
