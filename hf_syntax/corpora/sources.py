"""Resolve a data source into the files or Hub splits that belong to one split."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path, PurePath

from ..errors import InputError
from .hub import HubSplit, is_hub_id, load_hub_splits
from .listing import get_glob_root, list_files
from .splits import find_split, get_stem, infer_splits, is_split_name, select_split
from .text_file import TextFile

ENCODING_HELP = (
    "Encoding of the data files, such as cp1252. Default: UTF-8, or UTF-16 with a byte-order mark."
)


@dataclass(frozen=True)
class DataSource:
    """The location of a dataset, with the options for reading it.

    Attributes:
        location: A file, directory, glob, archive or Hub dataset id, or `-` for standard input.
        encoding: The encoding of its text files.
        evaluation_locations: The locations of evaluation data, whose files are excluded from this source.
    """

    location: str | os.PathLike[str]
    encoding: str | None = None
    evaluation_locations: Sequence[str | None] = ()

    @classmethod
    def from_source(cls, source: Source, encoding: str | None = None) -> DataSource:
        """Wrap a location and its `encoding`. A `DataSource` is returned unchanged."""
        return source if isinstance(source, DataSource) else cls(source, encoding)

    def __str__(self) -> str:
        return os.fspath(self.location)


type Source = str | os.PathLike[str] | DataSource
type SourcePart = TextFile | HubSplit


def resolve_source(
    source: Source,
    split: str | None = None,
    *,
    default_split: str | None = None,
    suffixes: Sequence[str] = (),
    open_archives: bool = False,
) -> list[SourcePart]:
    """List the parts of a source that belong to a split, excluding its evaluation data.

    Args:
        source: The dataset to resolve.
        split: A split that the source must contain.
        default_split: The split to select if `split` is `None` and the source contains several.
        suffixes: If any file has one of these suffixes, the other files are skipped.
        open_archives: Whether to open archives that share a directory with other files.

    Returns:
        At least one file or Hub split.

    Raises:
        InputError: If the source does not exist, lacks the split, or contains only evaluation data.
    """
    source = DataSource.from_source(source)
    parts: list[SourcePart]
    if is_hub_id(source.location):
        hub_splits = load_hub_splits(str(source))
        splits = [find_split(part.path) or part.path.name for part in hub_splits]
        if split and (matches := [part for part in hub_splits if part.path.name == split]):
            parts = [*matches]
        else:
            parts = [*compress(hub_splits, select_split(str(source), splits, split, default_split, None))]
    else:
        parts = [*_select_files(source, split, default_split, suffixes, open_archives)]
    evaluation_identities = {
        part.identity
        for location in filter(None, source.evaluation_locations)
        for part in resolve_source(location, default_split="dev", suffixes=suffixes)
    }
    return exclude_parts(source, parts, evaluation_identities)


def resolve_files(
    source: Source, *, suffixes: Sequence[str] = (), open_archives: bool = False
) -> list[TextFile]:
    """List the files of all splits of a source, for readers that do not accept a Hub id.

    Args:
        source: The local dataset to resolve.
        suffixes: As for `resolve_source`.
        open_archives: As for `resolve_source`.

    Returns:
        At least one file.
    """
    return _select_files(DataSource.from_source(source), None, None, suffixes, open_archives)


def exclude_parts(source: Source, parts: list[SourcePart], identities: set[str]) -> list[SourcePart]:
    """Remove evaluation data from the parts of a training source.

    Args:
        source: The training source, which the error message names.
        parts: Its files or Hub splits.
        identities: The `identity` of each evaluation part.

    Returns:
        The remaining parts.

    Raises:
        InputError: If no part remains.
    """
    if not (remaining_parts := [part for part in parts if part.identity not in identities]):
        raise InputError(
            f"{source}: all of this training data is also the evaluation data; evaluate on another file, or"
            " name the files after their splits, train and dev"
        )
    return remaining_parts


def _select_files(
    source: DataSource,
    split: str | None,
    default_split: str | None,
    suffixes: Sequence[str],
    open_archives: bool,
) -> list[TextFile]:
    files = list_files(str(source), open_archives=open_archives)
    files = [file for file in files if file.has_suffix(*suffixes)] or files
    if not files:
        raise InputError(f"{source}: no such file, or no data files in it")
    files = [replace(file, encoding=source.encoding) for file in files]

    path = Path(source.location).expanduser()
    root = path if path.exists() else get_glob_root(path)
    # Files in the source `gum/dev` have the same split as in the source `gum`.
    prefix = PurePath(root.name if is_split_name(root) and files[0].name != str(root) else "")
    splits = infer_splits([prefix / file.path for file in files])
    if split and not find_split(PurePath(split)):  # A custom split name must equal the file's stem.
        splits = [split if get_stem(file.path) == split.lower() else None for file in files]
    location_split = find_split(PurePath(root.name, path.relative_to(root)))
    is_selected = select_split(str(source), splits, split, default_split, location_split)
    if None in splits:  # Some names have no split, so the others may contain a split word by accident.
        for file in compress(files, [not selected for selected in is_selected]):
            message = "%s: skipped, as its name puts it outside the split %r"
            logging.getLogger(__name__).warning(message, file.name, split or default_split)
    return list(compress(files, is_selected))
