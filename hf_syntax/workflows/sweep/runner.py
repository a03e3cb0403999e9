"""Run each trial of a sweep in a separate process, so that a crash affects only that trial."""

import multiprocessing
import os
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from threading import Thread
from typing import Any

from filelock import FileLock, Timeout

from ...errors import InputError
from .results import CheckpointResult
from .trial import Trial

_NON_BLOCKING, _NO_TIMEOUT = 0, -1  # values of `FileLock.timeout`
# The parent reads a message after the trial has exited, so it must fit into the pipe's buffer.
_MAX_MESSAGE_LENGTH = 2_000
_PRELOADED_WORKFLOWS = ("sweep.runner", "encoder", "language_model", "keyphrases")


def run_trials(trials: Sequence[Trial], initializer: Callable[[], None] | None = None) -> dict[str, str]:
    """Run the unfinished trials one after another. The output of each goes to its `log.txt`.

    Concurrent sweeps with the same output directory divide the trials among themselves through lock files.

    Args:
        trials: The trials of the sweep.
        initializer: A picklable function to call in each trial's process before it runs any job.

    Returns:
        The error message of each failed trial, by trial name.
    """
    errors = {}
    queue = deque((trial, _NON_BLOCKING) for trial in trials)
    while queue:
        trial, lock_timeout = queue.popleft()
        trial.directory.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(trial.directory / "lock", timeout=lock_timeout):
                message = _run_trial_in_subprocess(trial, initializer)
        except Timeout:
            # Another sweep is running this trial. Wait for it after the other trials.
            queue.append((trial, _NO_TIMEOUT))
            continue
        if message:
            errors[trial.name] = message
        print(
            f"[{len(trials) - len(queue)}/{len(trials)}] {trial.name}: {message or 'done'}", file=sys.stderr
        )
    return errors


def collect_results(
    trials: Sequence[Trial], errors: Mapping[str, str]
) -> tuple[list[CheckpointResult], dict[str, str]]:
    """Read the records of all trials.

    Args:
        trials: The trials of the sweep.
        errors: The result of `run_trials`.

    Returns:
        The results of all checkpoints, and a message for each unfinished trial by trial name.
    """
    results, unfinished_trials = [], {}
    for trial in trials:
        try:
            results += trial.read_results()
            if not trial.is_finished():
                unfinished_trials[trial.name] = errors.get(trial.name, "not finished")
        except InputError as error:
            unfinished_trials[trial.name] = str(error)
    return results, unfinished_trials


def _run_trial_in_subprocess(trial: Trial, initializer: Callable[[], None] | None) -> str | None:
    """Return `None` if the trial is finished afterward, and otherwise its error message or exit status."""
    try:
        if trial.is_finished():
            return None
    except InputError as error:
        return str(error)

    context = _get_process_context()
    receiver, sender = context.Pipe(duplex=False)
    with receiver, sender:
        process = context.Process(target=_run_trial, args=(trial, initializer, sender))
        process.start()
        process.join()
        message = receiver.recv() if receiver.poll() else None
    return None if trial.is_finished() else message or f"exit status {process.exitcode}"


def _get_process_context() -> Any:
    """Prefer a fork server, which imports the libraries once for all trials."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    # By default, an import that checks for a GPU initializes CUDA, which forked processes then cannot use.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"hf_syntax.workflows.{name}" for name in _PRELOADED_WORKFLOWS])
    return context


def _run_trial(trial: Trial, initializer: Callable[[], None] | None, error_sender: Connection) -> None:
    """Run `trial` as the target of its process, and send a one-line message to the parent if it raises."""
    Thread(target=_exit_with_parent, daemon=True).start()
    with (trial.directory / "log.txt").open("ab") as log_file:
        # Redirect the file descriptors, so that the output of native code is logged too.
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log_file.fileno(), stream.fileno())
    try:
        if initializer:
            initializer()
        trial.run()
    except Exception as error:
        is_input_error = isinstance(error, InputError | OSError)
        message = str(error) if is_input_error else f"{type(error).__name__}: {error}"
        error_sender.send(" ".join(message.splitlines())[:_MAX_MESSAGE_LENGTH])
        if is_input_error:
            sys.exit(f"error: {message}")  # The log needs no traceback for these.
        raise


def _exit_with_parent() -> None:
    """Exit when the sweep does. SIGKILL releases its lock, so the next sweep may write to this directory."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
