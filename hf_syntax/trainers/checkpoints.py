"""Lock an output directory, and find and delete the checkpoints in it."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock, Timeout
from transformers.trainer import TRAINER_STATE_NAME

from ..errors import InputError

_LOCK_FILE = ".lock"
_CHECKPOINT_NAME = re.compile(r"checkpoint-([1-9][0-9]*|0)")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and lock it. The lock is reentrant, and is released if the process is killed.

    Raises:
        InputError: The directory is not writable, or another process holds the lock.
    """
    lock_file = directory.resolve() / _LOCK_FILE
    with ExitStack() as stack:
        try:
            directory.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=directory).close()
            lock = stack.enter_context(FileLock(lock_file, timeout=0, is_singleton=True))
        except Timeout:
            raise InputError(
                f"{directory}: another run is writing there; choose another --output_dir"
            ) from None
        except OSError as error:
            message = f"cannot be written ({error.strerror}); choose another --output_dir"
            raise InputError(f"{directory}: {message}") from error
        try:
            yield
        finally:
            if lock.lock_counter == 1:
                with suppress(OSError):  # On Windows, releasing the lock deletes the file.
                    lock_file.unlink()


def list_checkpoints(directory: str | Path) -> list[Path]:
    """List the checkpoints by step. Unlike in transformers, a user's `checkpoint-50-keep` is not one."""
    checkpoints = {
        int(match[1]): path
        for path in Path(directory).glob("checkpoint-*")
        if (match := _CHECKPOINT_NAME.fullmatch(path.name)) and path.is_dir()
    }
    return [checkpoints[step] for step in sorted(checkpoints)]


def find_last_checkpoint(directory: str | Path) -> Path | None:
    """Find the latest complete checkpoint. `Trainer` writes its state last, so that marks completion."""
    return next(filter(read_trainer_state, reversed(list_checkpoints(directory))), None)


def read_trainer_state(checkpoint: Path) -> dict[str, Any] | None:
    """Return the content of `trainer_state.json`, or None if it is missing or truncated."""
    try:
        return json.loads((checkpoint / TRAINER_STATE_NAME).read_bytes())
    except OSError, ValueError:
        return None


def delete_checkpoints(directory: Path) -> None:
    """Delete every checkpoint in `directory`."""
    for checkpoint in list_checkpoints(directory):
        _delete_checkpoint(checkpoint)


def rotate_checkpoints(directory: Path, limit: int, protected_steps: set[int | None]) -> None:
    """Delete the oldest checkpoints.

    Args:
        directory: The output directory.
        limit: The maximum number that remain, unless more are protected.
        protected_steps: Checkpoints of these steps are never deleted.
    """
    checkpoints = sorted(list_checkpoints(directory), key=lambda path: path.stat().st_mtime_ns)
    protected_names = {f"checkpoint-{step}" for step in protected_steps}
    candidates = [path for path in checkpoints if path.name not in protected_names]
    for checkpoint in candidates[: max(len(checkpoints) - limit, 0)]:
        _delete_checkpoint(checkpoint)


def _delete_checkpoint(checkpoint: Path) -> None:
    if checkpoint.is_symlink():
        checkpoint.unlink()
    else:
        shutil.rmtree(checkpoint)
