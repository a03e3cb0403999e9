"""Load Hub datasets, which are identified as `owner/name` or `owner/name:config`."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath
from typing import Any, NamedTuple

lazy from datasets import get_dataset_config_names, load_dataset
lazy from datasets.exceptions import DatasetsError

from ..errors import InputError

_DATASET_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")
_FILE_SUFFIXES = (
    *(".conllu", ".conllup", ".conll", ".ptb", ".mrg", ".psd", ".txt", ".raw"),
    *(".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xls", ".ods"),
    *(".gz", ".tgz", ".zip", ".tar", ".bz2", ".xz"),
)


class HubSplit(NamedTuple):
    """One split of a Hub dataset. `name`, `path` and `identity` have the same meaning as in `TextFile`."""

    name: str
    path: PurePath
    identity: str
    rows: Any  # A `datasets.Dataset`. `NamedTuple` evaluates annotations, which would import `datasets`.

    def find_column(self, *candidates: str) -> str:
        """Return the first of `candidates` that is a column, or raise `InputError`."""
        for name in candidates:
            if name in self.rows.column_names:
                return name
        raise InputError(f"{self.name}: no column {candidates[0]!r}; found {self.rows.column_names}")


def is_hub_id(location: str | os.PathLike[str]) -> bool:
    """Return whether `location` is a Hub dataset id.

    A mistyped path resembles an id, but should be reported as a missing file without a network request. So a
    location with a data file suffix, or whose parent directory exists, is treated as a path.
    """
    return (
        isinstance(location, str)
        and _DATASET_ID.fullmatch(location) is not None
        and not location.lower().endswith(_FILE_SUFFIXES)
        and not Path(location).parent.exists()
    )


def load_hub_splits(dataset_id: str) -> list[HubSplit]:
    """Load every split of the dataset `dataset_id`. A failure is raised as `InputError`."""
    repository, _, config = dataset_id.partition(":")
    with _convert_errors(dataset_id):
        splits = load_dataset(repository, config or None)
    return [
        HubSplit(f"{dataset_id} ({name})", PurePath(name), f"{repository}:{rows.config_name}/{name}", rows)
        for name, rows in splits.items()
    ]


def list_config_ids(dataset_id: str) -> list[str]:
    """Return `owner/name:config` for every config of `dataset_id`, or only for the one that it names."""
    if ":" in dataset_id:
        return [dataset_id]
    with _convert_errors(dataset_id):
        return [f"{dataset_id}:{name}" for name in get_dataset_config_names(dataset_id)]


@contextmanager
def _convert_errors(dataset_id: str) -> Iterator[None]:
    # `datasets` raises `RuntimeError` for a repository that has a loading script.
    try:
        yield
    except (OSError, ValueError, RuntimeError, DatasetsError) as error:
        raise InputError(f"{dataset_id}: neither a file nor a Hub data set that loads: {error}") from error
