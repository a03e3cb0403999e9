"""All kinds of data source select the same splits, and no command trains on its evaluation data."""

import shutil

import pytest
from datasets import Dataset

from hf_syntax import load_dependencies, load_text, load_trees
from tests.support.commands import assert_mentions, read_card_rows
from tests.support.downstream import write_json_lines
from tests.support.tiny import format_conllu_rows

SENTENCE_TEMPLATES = {
    ".conllu": format_conllu_rows((1, "see", 0, "root"), (2, "{}", 1, "obj")),
    ".ptb": "(S (VP (VB see) (NN {})))",
    ".txt": "See {}.",
}


def write_sentences(file, *nouns):
    """Write one sentence for each noun, in the format that the suffix of `file` names."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(SENTENCE_TEMPLATES[file.suffix].format(noun) + "\n" for noun in nouns))
    return file


@pytest.fixture(params=["train-encoder", "train-parser", "train-lm"])
def command_name(request):
    return request.param


@pytest.fixture
def suffix(command_name):
    return ".conllu" if command_name == "train-encoder" else ".ptb"


@pytest.fixture
def run_training(run_cli, command_name, tiny_bert_directory, tmp_path):
    """A function that runs one step of the training command."""
    default_flags = ("--max_steps", 1, "--bf16", False, "--overwrite", "--output_dir", tmp_path / "out")
    if command_name == "train-lm":
        default_flags += ("--hidden_size", 8)
    else:
        mlm_file = write_sentences(tmp_path / "mlm.txt", *(f"unrelated words {index}" for index in range(9)))
        default_flags += ("--model", tiny_bert_directory, "--mlm_eval", mlm_file)
    return lambda *flags, fails=False: run_cli(command_name, *default_flags, *flags, fails=fails)


@pytest.fixture
def count_training_sentences(run_training, tmp_path):
    def train_and_read_count(*flags):
        run_training(*flags)
        # The card's first table lists the data, and its first row has the training set.
        _header, _separator, training_row, *_ = read_card_rows(tmp_path / "out")
        return int(training_row[2])

    return train_and_read_count


@pytest.mark.slow
def test_splits_from_directory_glob_and_archive_are_equal(count_training_sentences, suffix, tmp_path):
    for split, nouns in {"train": "abc", "dev": "de", "test": "fghi"}.items():
        write_sentences(tmp_path / "data" / split / f"news{suffix}", *nouns)
    archive = shutil.make_archive(tmp_path / "packed", "gztar", tmp_path / "data")
    for source in (tmp_path / "data", tmp_path / f"data/**/*{suffix}", tmp_path / "da*/*/news*", archive):
        assert count_training_sentences("--train", source, "--eval", source) == 3, source


@pytest.mark.parametrize("eval_stem", ["val", "sample"])
def test_eval_file_inside_training_directory_is_excluded(
    count_training_sentences, suffix, eval_stem, tmp_path
):
    write_sentences(tmp_path / "data" / f"news{suffix}", *"abc")
    eval_file = write_sentences(tmp_path / "data" / f"{eval_stem}{suffix}", *"ade")
    assert count_training_sentences("--train", tmp_path / "data", "--eval", eval_file) == 2


@pytest.mark.parametrize("stem", ["news", "x-train", "x-test"])
def test_training_data_equal_to_eval_data_raises(run_training, suffix, stem, tmp_path):
    file = write_sentences(tmp_path / "data" / f"{stem}{suffix}", *"abc")
    copied_file = shutil.copy(file, tmp_path / f"copy{suffix}")
    for train_source, eval_source in ((file.parent, file.parent), (file, file), (file, copied_file)):
        message = run_training("--train", train_source, "--eval", eval_source, fails=True)
        assert_mentions(message, train_source, "evaluation")


def test_training_directory_with_only_test_split_raises(run_training, suffix, tmp_path):
    file = write_sentences(tmp_path / "pud" / f"en_pud-ud-test{suffix}", *"abc")
    assert_mentions(run_training("--train", file.parent, fails=True), file.parent, "['test']")


def test_training_file_named_as_test_split_is_accepted(count_training_sentences, suffix, tmp_path):
    file = write_sentences(tmp_path / "pud" / f"en_pud-ud-test{suffix}", *"abc")
    assert count_training_sentences("--train", file) == 3


@pytest.mark.parametrize(
    ("shared_slice", "expected_count"), [(slice(0, 1), 21), (slice(1, None), 20)], ids=["one", "copied_split"]
)
def test_overlap_with_eval_data_is_dropped_only_if_large(
    count_training_sentences, suffix, shared_slice, expected_count, tmp_path
):
    train_nouns = [f"a{index}" for index in range(20)]
    eval_nouns = ["Thanks", *(f"b{index}" for index in range(20))]
    train_file = write_sentences(tmp_path / f"all{suffix}", *train_nouns, *eval_nouns[shared_slice])
    eval_file = write_sentences(tmp_path / f"dev{suffix}", *eval_nouns)
    assert count_training_sentences("--train", train_file, "--eval", eval_file) == expected_count


def test_replay_text_equal_to_mlm_eval_text_raises(run_cli, tiny_bert_directory, tmp_path):
    text_file = write_sentences(tmp_path / "news.txt", *"bcd")
    flags = ("--model", tiny_bert_directory, "--train", write_sentences(tmp_path / "a.conllu", "a"))
    flags += ("--replay", text_file, "--mlm_eval", text_file, "--output_dir", tmp_path / "out")
    assert_mentions(run_cli("train-encoder", *flags, fails=True), text_file, "evaluation data")


def test_hub_dataset_with_one_split_for_training_and_eval_raises(run_cli, monkeypatch, tmp_path):
    dataset = Dataset.from_dict({"tree": ["(S a b)"]})
    monkeypatch.setattr("hf_syntax.corpora.hub.load_dataset", lambda *_: {"train": dataset})
    flags = ("--train", "me/trees", "--eval", "me/trees", "--max_steps", 1, "--output_dir", tmp_path)
    assert_mentions(run_cli("train-lm", *flags, fails=True), "me/trees", "evaluation data")


def test_evaluate_glue_training_table_equal_to_eval_table_raises(run_cli, tiny_bert_directory, tmp_path):
    file = write_json_lines(tmp_path / "a.jsonl", [{"text": text, "label": text} for text in "ab"])
    for eval_file in (file, shutil.copy(file, tmp_path / "b.jsonl")):
        flags = ("--model", tiny_bert_directory, "--train", file, "--data", eval_file)
        assert_mentions(run_cli("evaluate", "glue", *flags, fails=True), "evaluation data")


def test_load_trees_skips_license_and_readme_but_not_similar_names(tmp_path):
    for name in ("licensed/b.ptb", "copying_task.ptb", "readmes.ptb", "license/c.ptb"):
        write_sentences(tmp_path / name, "a")
    for name in ("LICENSE.txt", "README", "COPYING", "licensed/readme.md"):
        (tmp_path / name).write_text("not a tree")
    assert len(load_trees(tmp_path)) == len(load_trees(tmp_path / "**")) == 4


@pytest.mark.parametrize(
    ("load_dataset", "suffix"), [(load_text, ".txt"), (load_trees, ".ptb"), (load_dependencies, ".conllu")]
)
def test_loaded_dataset_is_memory_mapped(load_dataset, suffix, tmp_path):
    dataset = load_dataset(write_sentences(tmp_path / f"a{suffix}", *"abc"))
    assert len(dataset) == 3
    assert dataset.cache_files  # The list is empty for a dataset in memory.
