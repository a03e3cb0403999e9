"""A data file whose lines are decoded as a stream."""

import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import IO

lazy from fsspec.compression import compr
lazy from fsspec.utils import infer_compression

from ..errors import InputError

READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile)
# fsspec also infers a compression from `.zip`, and would then read only the first member of the archive.
_COMPRESSION_SUFFIXES = (".gz", ".bz2", ".xz")
_BLOCK_SIZE = 2**16  # in characters
_MAX_HEAD_LINES = 1_000
_MAX_HEAD_CHARACTERS = 2**18
_CARRIAGE_RETURN_LINE_END = re.compile(r"\r(?:\r*\n)?")  # A literal first character makes the search fast.
_INVALID_CHARACTER = re.compile("[\0\udc80-\udcff]")  # NUL, or a byte that "surrogateescape" preserved


@dataclass(frozen=True)
class TextFile:
    """A local file, an archive member or a pipe that can be read repeatedly.

    Attributes:
        name: The name that error messages show.
        path: The path relative to the source that contains the file. It determines the split.
        identity: A key that is equal for all paths that resolve to the same file.
        open_raw: Opens the stored bytes, which may be compressed.
        encoding: The text encoding. The default is UTF-8, or UTF-16 or UTF-32 if the first bytes indicate it.
    """

    name: str
    path: PurePath
    identity: str
    open_raw: Callable[[], AbstractContextManager[IO[bytes]]]
    encoding: str | None = None

    @classmethod
    def from_text(cls, name: str, text: str) -> TextFile:
        """Create an in-memory file that is called `name` and contains `text`."""
        data = text.encode("utf-8", "surrogatepass")
        return cls(name, PurePath(name), name, lambda: io.BytesIO(data), "utf-8")

    def has_suffix(self, *suffixes: str) -> bool:
        """Return whether the name ends with one of `suffixes`, ignoring case and a compression suffix."""
        path = PurePath(self.path.name.lower())
        return (path.stem if path.suffix in _COMPRESSION_SUFFIXES else path.name).endswith(suffixes)

    @contextmanager
    def open_bytes(self) -> Iterator[IO[bytes]]:
        """Open the decompressed content. I/O and decompression errors are raised as `InputError`."""
        try:
            with self.open_raw() as stream:
                is_compressed = self.path.suffix.lower() in _COMPRESSION_SUFFIXES
                yield compr[infer_compression(self.path.name)](stream, mode="rb") if is_compressed else stream
        except READ_ERRORS as error:
            raise InputError(f"{self.name}: cannot be read: {error}") from error

    def iter_lines(self) -> Iterator[str]:
        """Yield each line without its line terminator, in bounded memory."""
        line_count = 0
        with self._open_text() as stream:
            while block := stream.read(_BLOCK_SIZE) + stream.readline():
                lines = _split_lines(block)
                if match := _INVALID_CHARACTER.search(block):
                    line_number = line_count + len(_split_lines(block[: match.start()]))
                    raise self._make_decoding_error(line_number)
                if not lines[-1]:
                    lines.pop()
                line_count += len(lines)
                # Concatenated files have a byte-order mark at the start of each original file.
                yield from (line.removeprefix("\ufeff") for line in lines)

    def read_text(self) -> str:
        """Return the decoded content, with its lines joined by line feeds."""
        return "\n".join(self.iter_lines())

    @cached_property
    def head(self) -> list[str]:
        """The first lines, from which the format is detected."""
        lines, character_count = [], 0
        for line in self.iter_lines():
            lines.append(line[:_MAX_HEAD_CHARACTERS])
            character_count += len(line)
            if len(lines) == _MAX_HEAD_LINES or character_count > _MAX_HEAD_CHARACTERS:
                break
        return lines

    @contextmanager
    def _open_text(self) -> Iterator[IO[str]]:
        with self.open_bytes() as stream:
            encoding = self.encoding or json.detect_encoding(stream.read(4))
            stream.seek(0)
            try:
                text_stream = io.TextIOWrapper(stream, encoding, "surrogateescape", newline="\n")
            except LookupError as error:
                raise InputError(f"{self.name}: unknown encoding {encoding!r}") from error
            try:
                yield text_stream
            except UnicodeError as error:
                raise InputError(f"{self.name}: not {encoding} text: {error}") from error
            finally:
                text_stream.detach()  # A spooled stream is reused, so it must stay open.

    def _make_decoding_error(self, line_number: int) -> InputError:
        return InputError.from_location(
            self.name,
            line_number,
            f"not {self.encoding or 'UTF-8'} text; save the file as UTF-8, or name its encoding with"
            " --encoding, such as --encoding cp1252",
        )


def _split_lines(text: str) -> list[str]:
    """`str.splitlines` would also split at characters that may occur inside a word, such as U+2028."""
    return _CARRIAGE_RETURN_LINE_END.sub("\n", text).split("\n")
