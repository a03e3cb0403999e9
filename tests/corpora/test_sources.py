import shutil

import pytest

from hf_syntax import InputError, load_dependencies
from hf_syntax.corpora.dependency.treebank import read_treebank
from tests.support.tiny import format_conllu_rows


@pytest.mark.parametrize("source_type", ["directory", "glob", "zip", "gztar"])
def test_source_of_any_type_selects_split(tmp_path, source_type):
    directory = tmp_path / "test-data"
    directory.mkdir()
    for split in ("train", "dev"):
        (directory / f"xx-ud-{split}.conllu").write_text(format_conllu_rows((1, split, 0, "root")))
    for name in ("README.md", "LICENSE.txt", "._xx-ud-dev.conllu", "stats.xml"):
        (directory / name).write_text("not a treebank")
    sources = {"directory": directory, "glob": f"{directory}/**"}
    source = sources.get(source_type) or shutil.make_archive(tmp_path / "all", source_type, directory)

    assert load_dependencies(source)["words"] == [["dev"], ["train"]]
    assert load_dependencies(source, "validation")["words"] == [["dev"]]
    assert [sentence.words for sentence in read_treebank(source, default_split="train")] == [["train"]]
    with pytest.raises(InputError, match="no split 'test'"):
        load_dependencies(source, "test")


def test_training_split_includes_unnamed_and_skips_held_out_files(tmp_path, caplog):
    for name in ("news", "test"):
        (tmp_path / f"{name}.conllu").write_text(format_conllu_rows((1, name, 0, "root")))
    assert [sentence.words for sentence in read_treebank(tmp_path, default_split="train")] == [["news"]]
    assert "test.conllu: skipped" in caplog.text
    assert [sentence.words for sentence in read_treebank(tmp_path, default_split="test")] == [["test"]]


def test_source_mistyped_path_is_not_hub_id():
    with pytest.raises(InputError, match="no such file"):
        load_dependencies("nowhere/train.conllu")
