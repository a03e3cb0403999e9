"""Decide whether a training command starts, resumes or replaces the run in its `--output_dir`."""

import json
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from accelerate.utils import gather_object, parse_flag_from_env

from ..errors import InputError
from ..models.files import CARD_FILE, STAGING_DIRECTORY, ModelFiles
from ..trainers.checkpoints import (
    delete_checkpoints,
    find_last_checkpoint,
    lock_directory,
    read_trainer_state,
)
from ..utils.fingerprints import compute_fingerprint, read_json_if_exists

_FINGERPRINT_FILE = "run.json"
# Prefixes of the arguments that do not affect the weights, and may differ when a run is resumed.
_IGNORED_PREFIXES = (
    *("dataloader_", "ddp_", "disable_tqdm", "do_", "eval", "hub_", "local_rank", "log"),
    *("output_dir", "overwrite", "push_", "report_to", "resume_", "run_name", "save_"),
    *("parse_workers", "tree_cache", "backbone_cache", "encoding", "card_samples"),
)
# These define the metric by which the best checkpoint is selected.
_SELECTION_ARGUMENTS = {"eval", "mlm_eval", "metric_for_best_model", "greater_is_better"}


@dataclass(frozen=True)
class RunFingerprint:
    """The arguments and data that must be unchanged for a run to resume automatically."""

    values: dict[str, Any]

    @classmethod
    def from_arguments(cls, args: Any, **data: Any) -> Self:
        """Compute the fingerprint of a run.

        Args:
            args: The command's arguments.
            **data: For each argument that names a source, its content or a hash, so that files may move.
        """
        values = {
            name: value for name, value in args.to_dict().items() if not name.startswith(_IGNORED_PREFIXES)
        }
        values |= {name: compute_fingerprint(content) for name, content in data.items()}
        if parse_flag_from_env("ACCELERATE_USE_FSDP"):  # Its checkpoints have another format.
            values["fsdp"] = True
        return cls(json.loads(json.dumps(values | {"world_size": args.world_size}, default=str)))

    def save(self, checkpoint: Path) -> None:
        """Write the fingerprint to the directory `checkpoint`."""
        (checkpoint / _FINGERPRINT_FILE).write_text(json.dumps(self.values, indent=2), encoding="utf-8")

    def find_differences(self, checkpoint: Path) -> list[str]:
        """Return the names of the arguments whose values differ from those of `checkpoint`."""
        if (saved_values := read_json_if_exists(checkpoint / _FINGERPRINT_FILE)) is None:
            return ["settings"]
        return [name for name, value in saved_values.items() if value != self.values.get(name, value)]

    def has_same_selection(self, checkpoint: Path) -> bool:
        """Whether the best metric that `checkpoint` records is comparable with this run's metrics."""
        return _SELECTION_ARGUMENTS.isdisjoint(self.find_differences(checkpoint))


@contextmanager
def claim_output_directory(args: Any, code_files: Collection[str] = ()) -> Iterator[None]:
    """Lock `args.output_dir` for a whole run, after checking that the run would destroy nothing there.

    Args:
        args: The command's arguments.
        code_files: Python files that are saved with the model. A user's file may have the same name.
    """
    directory, error_message = Path(args.output_dir), None
    with ExitStack() as stack:
        try:
            if args.should_save:
                if not directory.exists():
                    stack.callback(_remove_if_empty, directory)
                stack.enter_context(lock_directory(directory))
                _check_overwrite(directory, args.overwrite, code_files)
        except InputError as error:
            error_message = str(error)
        # Every process raises, or the others would wait for the one that did.
        if messages := list(filter(None, gather_object([error_message]))):
            raise InputError(messages[0])
        yield


def resolve_checkpoint(args: Any, fingerprint: RunFingerprint) -> Path | None:
    """Return the checkpoint to resume from, or None. With `--overwrite`, another run's are deleted."""
    with args.main_process_first(local=args.save_on_each_node):
        checkpoint = _resolve_local_checkpoint(args, fingerprint)
    if len(set(gather_object([checkpoint and checkpoint.name]))) > 1:
        raise InputError(f"{args.output_dir}: to resume, every machine must see the same checkpoints there")
    return checkpoint


def has_finished_model(directory: Path) -> bool:
    """Whether a run has completed in `directory`. The card is the last file that it writes."""
    return (directory / CARD_FILE).exists()


def _is_being_replaced(directory: Path) -> bool:
    return (directory / STAGING_DIRECTORY).is_dir()


def _resolve_local_checkpoint(args: Any, fingerprint: RunFingerprint) -> Path | None:
    directory, requested = Path(args.output_dir), args.resume_from_checkpoint
    last_checkpoint = find_last_checkpoint(directory)
    if requested:
        if not (checkpoint := last_checkpoint if str(requested).lower() == "true" else Path(requested)):
            raise InputError(f"{directory}: no complete checkpoint to resume from")
        if not read_trainer_state(checkpoint):
            raise InputError(f"{checkpoint}: no such checkpoint, or an incomplete one")
        return checkpoint
    differences = fingerprint.find_differences(last_checkpoint) if last_checkpoint else []
    if args.overwrite and (differences or not _is_being_replaced(directory)):
        if args.should_save:  # A finished model stays until the new one is written.
            delete_checkpoints(directory)
            (directory / STAGING_DIRECTORY).mkdir(parents=True, exist_ok=True)
        return None
    if differences:
        raise InputError(
            f"{last_checkpoint} is from a run with other {', '.join(differences)}. Choose another"
            " --output_dir, restart with --overwrite, or resume anyway with --resume_from_checkpoint"
        )
    return last_checkpoint


def _check_overwrite(directory: Path, overwrite: bool, code_files: Collection[str]) -> None:
    if _is_being_replaced(directory) and not has_finished_model(directory):
        return
    files = ModelFiles.from_directory(directory)
    for name in code_files:
        if (directory / name).exists() and name not in files.network:
            raise InputError(
                f"{directory / name} is not part of a model, and the model's code would replace it; move it,"
                " or choose another --output_dir"
            )
    has_weights = bool(files.weights or files.pickles - {"training_args.bin"})
    if not overwrite and (has_weights or files.published):
        content = "a finished model" if has_weights else f"a {min(files.published)}"
        raise InputError(f"{directory} holds {content}; choose another --output_dir, or pass --overwrite")


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
