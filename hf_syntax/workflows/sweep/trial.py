"""One trial of a sweep: a training run and the evaluations of its checkpoints.

Each job writes a record when it finishes, so an interrupted trial resumes without repeating work:

    cells/NAME/model/                               the output directory of the training run
    cells/NAME/training.json                        its fingerprint and, once finished, its scores by step
    cells/NAME/scores/STEP-EVALUATION-HASH.json     the scores of one evaluation of one checkpoint
"""

import glob
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from ...errors import InputError
from ...trainers.checkpoints import delete_checkpoints, list_checkpoints, read_trainer_state
from ...utils.fingerprints import (
    compute_files_fingerprint,
    compute_fingerprint,
    read_json_if_exists,
    write_json_atomically,
)
from ..resuming import has_finished_model
from .results import CheckpointResult

_TRAINING_RECORD_FILE = "training.json"
_PATH_FLAGS = (
    *("--train", "--eval", "--data", "--replay", "--mlm_eval", "--text", "--stop_words"),
    *("--model", "--from_pretrained", "--baseline", "--parser", "--proposals"),
)
_FLAGS_WITHOUT_EFFECT_ON_RESULTS = ("--tree_cache",)

type TrainingRecord = dict[str, Any]


class Job(NamedTuple):
    """A training run or an evaluation, with its settings bound.

    Attributes:
        argv: The name of the command or benchmark, followed by the settings as flags. It identifies the job
            in the records, and is never executed.
        function: A picklable callable that runs the job. A training job receives the keyword arguments
            `Trial.training_overrides`. An evaluation receives `model`, and returns its scores.
    """

    argv: list[str]
    function: Callable[..., Any]

    def compute_fingerprint(self, excluded_directory: Path) -> str:
        """Hash the settings. Input files are hashed by content, so moving them changes nothing.

        Args:
            excluded_directory: Files in it are not hashed. A sweep may write inside an input directory.

        Returns:
            A hexadecimal digest.
        """
        name, *arguments = self.argv
        parts, current_flag = [], ""
        for argument in arguments:
            flag, value, has_value = "", argument, True
            if argument.startswith("--"):
                flag, separator, value = argument.partition("=")
                current_flag, has_value = flag, bool(separator)
            if flag in _FLAGS_WITHOUT_EFFECT_ON_RESULTS:
                continue
            if has_value and current_flag in _PATH_FLAGS:
                value = _compute_source_fingerprint(value, excluded_directory)
            parts.append((flag, value))
        return compute_fingerprint(name, *parts)


@dataclass(frozen=True)
class Trial:
    """One point of a sweep's grid.

    Attributes:
        sweep_directory: The output directory of the sweep.
        labels: The label of this point on each axis of the grid.
        training: The job that trains the model.
        evaluations: The jobs that evaluate it, by their column names in the report.
        evaluate_checkpoints: Whether to evaluate every checkpoint, in addition to the final model.
        keep_checkpoints: Whether to keep the checkpoints after all evaluations have finished.
    """

    sweep_directory: Path
    labels: dict[str, str]
    training: Job
    evaluations: dict[str, Job]
    evaluate_checkpoints: bool = False
    keep_checkpoints: bool = False

    @property
    def name(self) -> str:
        """The labels in a form that is valid as a directory name."""
        return format_trial_name(self.labels)

    @property
    def directory(self) -> Path:
        """The directory of the trial's records, log and model."""
        return self.sweep_directory / "cells" / self.name

    @property
    def model_directory(self) -> Path:
        """The output directory of the training run."""
        return self.directory / "model"

    @property
    def training_overrides(self) -> dict[str, Any]:
        """The training settings that the trial determines. They are not part of the fingerprint."""
        limit = {"save_total_limit": 0} if self.evaluate_checkpoints else {}  # 0 disables the limit.
        return {**limit, "output_dir": str(self.model_directory)}

    def is_finished(self) -> bool:
        """Return whether the training run and all evaluations have a record.

        Raises:
            InputError: If `model_directory` has a finished model that other settings or data produced.
        """
        record = self._read_training_record()
        return record is not None and all(file.exists() for _, _, file in self._iter_evaluations(record))

    def run(self) -> None:
        """Run every job that has no record, in this process.

        Raises:
            InputError: If training fails because of its input, or an evaluation fails with an `InputError`
                or `OSError`. The remaining evaluations run first, and the last error is reported.
        """
        record = self._read_training_record() or self._train_model()
        # Only the message is stored, because a traceback would keep the evaluated model in memory.
        error_message = None
        for step, name, scores_file in self._iter_evaluations(record):
            if scores_file.exists():
                continue
            model = self.model_directory if step == record["final_step"] else self._get_checkpoint_path(step)
            try:
                write_json_atomically(scores_file, self.evaluations[name].function(model=str(model)))
            except (InputError, OSError) as error:
                error_message = str(error)
                print(f"evaluation {name!r} failed at step {step}: {error_message}", file=sys.stderr)
        if error_message is not None:
            raise InputError(error_message)
        if not self.keep_checkpoints:
            delete_checkpoints(self.model_directory)

    def read_results(self) -> list[CheckpointResult]:
        """Return the recorded scores of each saved or evaluated step. Empty until training has finished.

        Raises:
            InputError: If `model_directory` has a finished model that other settings or data produced.
        """
        if (record := self._read_training_record()) is None:
            return []
        results = {
            entry["step"]: CheckpointResult(
                labels=self.labels,
                step=entry["step"],
                epoch=entry["epoch"],
                is_final=entry["step"] == record["final_step"],
                training_scores=entry["scores"],
                evaluation_scores={},
            )
            for entry in record["steps"]
        }
        for step, name, scores_file in self._iter_evaluations(record):
            if scores := read_json_if_exists(scores_file):
                results[step].evaluation_scores[name] = scores
        return list(results.values())

    def _train_model(self) -> TrainingRecord:
        record_file = self.directory / _TRAINING_RECORD_FILE
        record = {"inputs": self.training.compute_fingerprint(self.sweep_directory)}
        if not has_finished_model(self.model_directory):
            # Written first, so that the model is recognized if the process dies right after saving it.
            write_json_atomically(record_file, record)
            self.training.function(**self.training_overrides)
        record |= _read_training_history(self.model_directory)
        write_json_atomically(record_file, record)
        return record

    def _read_training_record(self) -> TrainingRecord | None:
        """Return the record of a finished training run with the current fingerprint, if there is one."""
        record = read_json_if_exists(self.directory / _TRAINING_RECORD_FILE) or {}
        if record.get("inputs") == self.training.compute_fingerprint(self.sweep_directory):
            return record if "steps" in record else None
        if has_finished_model(self.model_directory):
            raise InputError(
                f"{self.directory} was trained with other settings or data; move or delete it to retrain"
            )
        return None

    def _iter_evaluations(self, record: TrainingRecord) -> Iterator[tuple[int, str, Path]]:
        """Yield the step, name and scores file of every evaluation that is recorded or can still run."""
        for entry in record["steps"]:
            step = entry["step"]
            has_weights = step == record["final_step"] or (
                self.evaluate_checkpoints and self._get_checkpoint_path(step).is_dir()
            )
            for name, job in self.evaluations.items():
                fingerprint = compute_fingerprint(
                    record["inputs"], job.compute_fingerprint(self.sweep_directory)
                )
                scores_file = self.directory / "scores" / f"{step}-{_quote_label(name)}-{fingerprint}.json"
                if has_weights or scores_file.exists():
                    yield step, name, scores_file

    def _get_checkpoint_path(self, step: int) -> Path:
        return self.model_directory / f"checkpoint-{step}"


def format_trial_name(labels: Mapping[str, str]) -> str:
    """Join a trial's labels as in `task=coord,seed=0`. The single trial of an empty grid is named `only`."""
    return ",".join(f"{_quote_label(axis)}={_quote_label(label)}" for axis, label in labels.items()) or "only"


def _quote_label(label: str) -> str:
    """Percent-encode `label` for use in a file name. A space becomes `+`."""
    return quote(label, safe="+").replace("%20", "+")


def _read_training_history(model_directory: Path) -> dict[str, Any]:
    """Read the saved or evaluated steps, and the step of the final weights, from the trainer states."""
    states = [state for state in map(read_trainer_state, list_checkpoints(model_directory)) if state]
    if not states:
        raise InputError(f"{model_directory}: no checkpoint to read the training scores from")
    entries_by_step = {state["global_step"]: {"epoch": state["epoch"], "scores": {}} for state in states}
    last_state = max(states, key=lambda state: state["global_step"])
    for log in last_state["log_history"]:
        scores = {
            name.removeprefix("eval_"): value for name, value in log.items() if name.startswith("eval_")
        }
        if scores:
            entries_by_step[log["step"]] = {"epoch": log["epoch"], "scores": scores}
    return {
        "steps": [{"step": step} | entries_by_step[step] for step in sorted(entries_by_step)],
        "final_step": last_state["best_global_step"] or last_state["global_step"],
    }


@cache
def _compute_source_fingerprint(location: str, excluded_directory: Path) -> str:
    """Hash the files at a path or glob. A location that matches none, such as a Hub id, is returned as is."""
    pattern = os.path.expanduser(location)  # noqa: PTH111 (`location` need not be a path.)
    paths = glob.glob(glob.escape(pattern)) or glob.glob(pattern, recursive=True)  # noqa: PTH207
    files = {
        file
        for path in map(Path, paths)
        for file in (path, *path.rglob("*"))
        if file.is_file() and not file.resolve().is_relative_to(excluded_directory.resolve())
    }
    return compute_files_fingerprint(files) if files else location
