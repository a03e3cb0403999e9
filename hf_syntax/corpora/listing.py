"""List the data files of a file, directory, glob or archive, or of standard input."""

import glob
import re
import shutil
import sys
import tarfile
import weakref
import zipfile
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from itertools import takewhile
from pathlib import Path, PurePath
from tempfile import SpooledTemporaryFile
from typing import IO, Any, cast

from ..errors import InputError
from .text_file import READ_ERRORS, TextFile

_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_ARCHIVE_SUFFIXES = (".zip", *_TAR_SUFFIXES)
_DOCUMENTATION_NAME = re.compile(
    r"(readme|licen[cs]e(-mit|-apache)?|copying(\.lesser)?)(\.(md|rst|txt))?|~\$.*|thumbs\.db|desktop\.ini",
    re.IGNORECASE,
)
_GLOB_CHARACTER = re.compile(r"[*?[]")
_MAX_SPOOL_MEMORY_BYTES = 2**24

type _StreamFactory = Callable[[], AbstractContextManager[IO[bytes]]]


def list_files(location: str, *, open_archives: bool = False) -> list[TextFile]:
    """List the data files at a location. Hidden files and documentation are skipped.

    Args:
        location: A file, directory, glob or archive, or `-` for standard input. A path that exists is never
            interpreted as a glob.
        open_archives: Whether to list the members of archives that share a directory with other files.
            Archives that match a glob, or that are the only files in a directory, are always opened.

    Returns:
        The files, sorted by path. The list is empty if nothing matches.

    Raises:
        InputError: If a directory or an archive cannot be read.
    """
    if location == "-":
        open_stdin = _make_rereadable(lambda: nullcontext(sys.stdin.buffer))
        return [TextFile("<stdin>", PurePath(), "<stdin>", open_stdin)]
    path = Path(location).expanduser()
    try:
        if path.is_dir():
            return _list_relative_files(path, _walk_directory(path), open_archives=open_archives)
        if not path.exists():
            matches = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 (absolute patterns)
            paths = {
                file for match in matches for file in (_walk_directory(match) if match.is_dir() else [match])
            }
            return _list_relative_files(get_glob_root(path), paths, open_archives=True)
        if path.name.lower().endswith(_ARCHIVE_SUFFIXES):
            return _list_archive(path)
        return [_make_file(path, PurePath(path.name))]
    except READ_ERRORS as error:
        raise InputError(f"{location}: cannot be read: {error}") from error


def get_glob_root(pattern: Path) -> Path:
    """Return the leading components of `pattern` that contain no wildcard."""
    return Path(*takewhile(lambda part: not _GLOB_CHARACTER.search(part), pattern.parts))


def _walk_directory(directory: Path) -> list[Path]:
    """List the files below `directory`. Symbolic links to directories are followed."""
    return [path for path in directory.rglob("*", recurse_symlinks=True) if path.is_file()]


def _list_relative_files(root: Path, paths: Iterable[Path], *, open_archives: bool) -> list[TextFile]:
    files = [_make_file(path, path.relative_to(root)) for path in sorted(paths)]
    files = [file for file in files if _is_data_path(file.path)]
    archives = [file for file in files if file.name.lower().endswith(_ARCHIVE_SUFFIXES)]
    if open_archives or archives == files:
        files = [file for file in files if file not in archives] + [
            replace(member, path=archive.path / member.path)
            for archive in archives
            for member in _list_archive(Path(archive.name))
        ]
    return sorted(files, key=lambda file: file.path)


def _make_file(path: Path, relative_path: PurePath) -> TextFile:
    open_stream = cast(_StreamFactory, partial(path.open, "rb"))
    return TextFile(
        str(path),
        relative_path,
        str(path.resolve()),
        open_stream if path.is_file() else _make_rereadable(open_stream),
    )


def _list_archive(path: Path) -> list[TextFile]:
    stream_factories = _index_zip(path) if path.suffix.lower() == ".zip" else _index_tar(path)
    resolved_path = path.resolve()
    files = (
        TextFile(f"{path}/{name}", PurePath(name), f"{resolved_path}/{name}", open_stream)
        for name, open_stream in stream_factories.items()
    )
    return sorted((file for file in files if _is_data_path(file.path)), key=lambda file: file.path)


def _index_zip(path: Path) -> dict[str, _StreamFactory]:
    """Return a stream factory for each file in a zip archive, by member name."""
    archive = zipfile.ZipFile(path)  # It closes when the last stream factory is collected.
    members = (member for member in archive.infolist() if not member.is_dir())
    return {member.filename: partial(archive.open, member) for member in members}


def _index_tar(path: Path) -> dict[str, _StreamFactory]:
    """Return a stream factory for each regular file in a tar archive, by member name.

    fsspec's `TarFileSystem` is unsuitable: it searches the member list on every `open`, which is quadratic
    for a treebank with thousands of files, and it infers the compression from the name, not the content.
    """
    # Decompress once, because each backward seek in a compressed stream restarts from its beginning.
    with tarfile.open(path) as compressed_archive:
        stream: Any = compressed_archive.fileobj
        stream.seek(0)
        spool = _copy_to_spool(stream)
    archive: Any = tarfile.open(fileobj=spool)  # noqa: SIM115 (the finalizer closes its stream)
    weakref.finalize(archive, spool.close)
    return {member.name: partial(archive.extractfile, member) for member in archive if member.isfile()}


def _is_data_path(path: PurePath) -> bool:
    is_hidden = any((part.startswith(".") and part != "..") or part == "__MACOSX" for part in path.parts)
    return not is_hidden and not _DOCUMENTATION_NAME.fullmatch(path.name)


def _make_rereadable(open_pipe: _StreamFactory) -> _StreamFactory:
    """Buffer a pipe on first use, because format detection and parsing each read from the beginning."""

    @cache
    def read_pipe() -> IO[bytes]:
        with open_pipe() as stream:
            spool = _copy_to_spool(stream)
        weakref.finalize(read_pipe, spool.close)
        return spool

    def rewind_spool() -> AbstractContextManager[IO[bytes]]:
        read_pipe().seek(0)
        return nullcontext(read_pipe())

    return rewind_spool


def _copy_to_spool(stream: IO[bytes]) -> IO[bytes]:
    spool = SpooledTemporaryFile(_MAX_SPOOL_MEMORY_BYTES)  # noqa: SIM115 (the caller closes it)
    shutil.copyfileobj(stream, spool)
    spool.seek(0)
    return spool
