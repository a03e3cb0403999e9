"""Stream rows into a memory-mapped `datasets.Dataset`."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

lazy import pyarrow
lazy from datasets import Dataset, config

_WRITE_BATCH_SIZE = 1_000


def write_dataset(
    rows: Iterable[Mapping[str, Any]], cache_directory: Path | None = None, cache_key: str | None = None
) -> Dataset:
    """Write rows to an Arrow file, and memory-map it.

    Args:
        rows: At least one row.
        cache_directory: The directory of the file. The default is inside the `datasets` cache.
        cache_key: The stem of the file name. If that file exists, `rows` is not consumed. The default is a
            hash of the content, so that a cached file is never stale.

    Returns:
        The memory-mapped dataset.
    """
    directory = cache_directory or Path(config.HF_DATASETS_CACHE, "hf-syntax")
    if not (cache_key and (directory / f"{cache_key}.arrow").exists()):
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory) as temporary_directory:
            temporary_file = Path(temporary_directory, "rows.arrow")
            content_hash = _write_rows(rows, temporary_file)
            cache_key = cache_key or content_hash
            if not (
                file := directory / f"{cache_key}.arrow"
            ).exists():  # An existing file may be memory-mapped.
                temporary_file.replace(file)
    return Dataset.from_file(str(directory / f"{cache_key}.arrow"))


def get_content_hash(dataset: Dataset | None) -> str | None:
    """Return the cache key of a `dataset` from `write_dataset`, or `None` if there is no dataset."""
    return None if dataset is None else Path(dataset.cache_files[0]["filename"]).stem


def _write_rows(rows: Iterable[Mapping[str, Any]], file: Path) -> str:
    """Write `rows` to `file` as an Arrow stream, and return a hash of the content."""
    content_hash, writer = hashlib.sha256(), None
    with file.open("wb") as stream:
        for batch_rows in batched(rows, _WRITE_BATCH_SIZE, strict=False):
            batch = pyarrow.RecordBatch.from_pylist(list(batch_rows))
            if writer is None:
                writer = pyarrow.ipc.new_stream(stream, batch.schema)
                content_hash.update(batch.schema.serialize())
            writer.write_batch(batch)
            content_hash.update(batch.serialize())
        if writer is None:
            raise ValueError("`rows` is empty")
        writer.close()
    return content_hash.hexdigest()[:32]


@dataclass(frozen=True)
class EncodedDataset:
    """A map-style dataset that encodes its rows on access.

    Attributes:
        rows: A `datasets.Dataset`.
        encode: Converts a batch of rows to model inputs.
    """

    rows: Any
    encode: Callable[[list[Mapping[str, Any]]], list[dict[str, Any]]]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return self.encode(self.rows.__getitems__(list(indices)))
