import bz2
import gzip
import io
import lzma
import shutil
import subprocess
import sys
import tarfile
import zipfile
from random import Random

import pytest

from hf_syntax import InputError
from hf_syntax.corpora.listing import list_files
from tests.support.tiny import SAMPLE

ARCHIVE_FORMATS = ("zip", "tar", "gztar", "bztar", "xztar")
COMPRESSORS = {"gz": gzip.compress, "GZ": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}


def read_contents(location):
    return {file.path.as_posix(): file.read_text() for file in list_files(str(location))}


def write_tar(path, mode, contents):
    with tarfile.open(path, mode) as archive:
        for name, data in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return path


@pytest.fixture
def corpus_directory(tmp_path):
    """Two data files, among hidden files and documentation."""
    directory = tmp_path / "corpus"
    for name in ("a [1].txt", ".hidden.txt", ".git/config", "__MACOSX/a.txt", "README.md"):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("first")
    (directory / "nested").mkdir()
    (directory / "nested" / "b.txt.gz").write_bytes(gzip.compress(b"second"))
    return directory


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
@pytest.mark.parametrize("stem", ["plain", "with [1] *", "first::second"])
def test_list_files_archive_with_any_name_matches_directory(corpus_directory, tmp_path, archive_format, stem):
    archive = shutil.make_archive(tmp_path / stem, archive_format, corpus_directory)
    expected = {"a [1].txt": "first", "nested/b.txt.gz": "second"}
    assert read_contents(archive) == read_contents(corpus_directory) == expected


@pytest.mark.parametrize("archive_format", ARCHIVE_FORMATS)
def test_list_files_truncated_archive_raises(corpus_directory, tmp_path, archive_format):
    (corpus_directory / "large.txt").write_text(Random(0).randbytes(50_000).hex())
    archive = tmp_path / shutil.make_archive(tmp_path / "truncated", archive_format, corpus_directory)
    archive.write_bytes(archive.read_bytes()[: archive.stat().st_size // 2])
    with pytest.raises(InputError, match=f"{archive.name}.*cannot be read"):
        read_contents(archive)


@pytest.mark.parametrize(("name", "mode"), [("a.tgz", "w:gz"), ("a.tar.gz", "w"), ("a.tar", "w:xz")])
def test_list_files_tar_compression_is_detected_from_content(tmp_path, name, mode):
    assert read_contents(write_tar(tmp_path / name, mode, {"a.txt": b"text"})) == {"a.txt": "text"}


def test_list_files_compressed_tar_is_not_reopened_for_members(tmp_path):
    archive = write_tar(tmp_path / "a.tar.gz", "w:gz", {"b.txt": b"second", "a.txt": b"first"})
    files = list_files(str(archive))
    archive.write_bytes(b"")
    assert [file.read_text() for file in files] == ["first", "second"]


def test_list_files_zip_member_with_leading_slash_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("/", "")
        archive.writestr("/a.txt", "text")
    assert read_contents(tmp_path / "a.zip") == {"/a.txt": "text"}


def test_list_files_linked_directory_is_followed(corpus_directory, tmp_path):
    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "linked").symlink_to(corpus_directory / "nested")
    assert read_contents(tmp_path / "links") == {"linked/b.txt.gz": "second"}


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_file_is_read_unless_truncated(tmp_path, suffix):
    file, data = tmp_path / f"a.txt.{suffix}", COMPRESSORS[suffix](b"text")
    file.write_bytes(data)
    assert read_contents(file) == {file.name: "text"}
    file.write_bytes(data[:-10])
    with pytest.raises(InputError, match=f"{file.name}: cannot be read"):
        read_contents(file)


@pytest.mark.slow
def test_labels_command_zip_source_does_not_import_torch(tmp_path):
    archive = shutil.make_archive(tmp_path / "sample", "zip", SAMPLE)
    script = "import sys; from hf_syntax.cli import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, "labels", archive], text=True)
    assert output.splitlines()[-1] == "0 False"
