"""Cache the results of long jobs in JSON files that are named by a fingerprint of their inputs."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4


def compute_fingerprint(*values: object) -> str:
    """Hash JSON-serializable `values` to 16 hexadecimal digits."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


def compute_files_fingerprint(files: Iterable[Path]) -> str:
    """Hash the contents of `files`, in the order of their paths, to 16 hexadecimal digits."""
    return compute_fingerprint(*map(_compute_file_digest, sorted(files)))


@contextmanager
def atomic_output_file(file: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `file`, so that a killed process leaves no partial file."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary_file = file.with_name(f"{file.name}.{uuid4().hex}.part")
    try:
        yield temporary_file
        temporary_file.replace(file)
    finally:
        temporary_file.unlink(missing_ok=True)


def write_json_atomically(file: Path, content: Any) -> None:
    """Write a JSON file that is either complete or absent, even if the process is killed.

    Args:
        file: The destination. Missing parent directories are created.
        content: A JSON-serializable value.

    Raises:
        OSError: The write failed. Its `filename` is `file`.
    """
    try:
        with atomic_output_file(file) as temporary_file:
            temporary_file.write_text(json.dumps(content), encoding="utf-8")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from error  # ENOSPC has no file name.


def read_json_if_exists(file: Path) -> Any:
    """Return the parsed content of `file`, or `None` if it does not exist."""
    return json.loads(file.read_bytes()) if file.exists() else None


def _compute_file_digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
