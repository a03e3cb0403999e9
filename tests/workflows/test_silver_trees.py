"""`hf-syntax train-lm --text --parser`, which parses plain text in blocks and caches the trees."""

import gzip
import json
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc

import pytest
from torch.testing import assert_close

from hf_syntax import InputError
from hf_syntax.corpora.text import iter_text_blocks
from hf_syntax.inference.span_parser import ChartParser
from hf_syntax.models.loading import ModelKind, load_model
from hf_syntax.workflows import silver_trees
from tests.support.causal_lm import TEXTS
from tests.support.commands import assert_mentions, load_saved_weights, read_card_rows
from tests.support.processes import launch_two_ranks
from tests.support.tiny import ROOT, SAMPLE, TREES

LINES = [" ".join(TEXTS[start : start + 2]) for start in range(0, 30, 2)]
TRAINING_FLAGS = ("--hidden_size", 16, "--num_hidden_layers", 1, "--max_steps", 2)
TRAINING_FLAGS += ("--bf16", False, "--disable_tqdm", True)
parametrize_workers = pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])


@pytest.fixture
def text_file(tmp_path):
    (file := tmp_path / "my text.txt").write_text("\n".join(LINES) + "\n", encoding="utf-8")
    return file


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def parser_flags(trained_parser_directory, cache_directory):
    return "--parser", trained_parser_directory, "--tree_cache", cache_directory


@pytest.fixture
def chart_parser(trained_parser_directory):
    return ChartParser(*load_model(str(trained_parser_directory), ModelKind.SPAN_PARSER, "cpu"))


@pytest.fixture
def parsed_sentences():
    """The sentences that the last call of `parse_source` parsed in this process."""
    return []


@pytest.fixture
def parse_source(chart_parser, parsed_sentences, cache_directory, monkeypatch):
    """A function that returns the trees of a text source. Blocks are small, so `text_file` has several."""
    monkeypatch.setattr(silver_trees, "BLOCK_SIZE", 200)
    parse_sentences = ChartParser.parse

    def record_and_parse(parser, sentences):
        parsed_sentences.extend(sentences)
        return parse_sentences(parser, sentences)

    def parse_to_trees(source, **options):
        parsed_sentences.clear()
        with monkeypatch.context() as patch:
            patch.setattr(ChartParser, "parse", record_and_parse)
            rows = silver_trees.parse_text(str(source), chart_parser, cache_directory, **options)
            return [row["tree"] for row in rows]

    return parse_to_trees


def write_text_files(directory, texts):
    directory.mkdir()
    for index, text in enumerate(texts):
        (directory / f"{index}.txt").write_text(text, encoding="utf-8")
    return directory


def read_silver_data_row(model_directory, parser_directory):
    """Return the source and the sentence count that the card lists for the parser's trees."""
    (row,) = (row for row in read_card_rows(model_directory) if parser_directory.name in row[1])
    return row[1], int(row[2])


@pytest.mark.parametrize(
    ("workers", "start_method"),
    [
        (1, None),
        pytest.param(2, None, marks=pytest.mark.slow),
        pytest.param(2, "spawn", marks=pytest.mark.slow),
    ],
)
def test_parse_text_matches_parse_command(
    parse_source,
    parsed_sentences,
    run_cli,
    text_file,
    trained_parser_directory,
    workers,
    start_method,
    monkeypatch,
):
    if start_method:
        monkeypatch.setattr(silver_trees, "_START_METHOD", start_method)
    trees = parse_source(text_file, workers=workers)
    assert trees == run_cli("parse", "--model", trained_parser_directory, text_file).splitlines()
    assert len(parsed_sentences) == (len(trees) if workers == 1 else 0)


def test_parse_text_renamed_file_uses_cache(parse_source, parsed_sentences, text_file):
    expected = parse_source(text_file)
    assert parse_source(shutil.copy(text_file, text_file.with_name("renamed.txt"))) == expected
    assert parsed_sentences == []


def test_parse_text_edited_file_reparses_only_changed_block(parse_source, parsed_sentences, text_file):
    tree_count = len(parse_source(text_file))
    text_file.write_text("\n".join([*LINES[:-1], "Zebras sleep."]), encoding="utf-8")
    assert "Zebras" in parse_source(text_file)[-1]
    assert 0 < len(parsed_sentences) < tree_count / 3


def test_parse_text_changed_parser_weights_invalidate_cache(
    parse_source, parsed_sentences, chart_parser, text_file
):
    tree_count = len(parse_source(text_file))
    next(chart_parser.model.parameters()).data[5] += 1
    assert len(parse_source(text_file)) == len(parsed_sentences) == tree_count


def test_parse_text_gzip_bom_and_crlf_give_same_trees(parse_source, text_file, tmp_path):
    windows_file = tmp_path / "windows.txt.gz"
    windows_file.write_bytes(gzip.compress("\r\n\r\n".join(LINES).encode("utf-8-sig")))
    assert parse_source(windows_file) == parse_source(text_file)


def test_parse_text_overlong_sentence_is_skipped_with_warning(parse_source, text_file, caplog):
    text_file.write_text("It rained.\n" + "la " * 5000 + "\nIt stopped.")
    assert len(parse_source(text_file)) == 2
    assert_mentions(caplog.text, "skipped 1")


@parametrize_workers
@pytest.mark.parametrize("treebank", [SAMPLE, TREES], ids=["conllu", "brackets"])
def test_parse_text_treebank_input_raises(parse_source, treebank, workers):
    with pytest.raises(InputError, match=r"looks like .*plain text"):
        parse_source(treebank, workers=workers)


@parametrize_workers
def test_parse_text_unwritable_cache_raises(parse_source, text_file, cache_directory, workers):
    cache_directory.touch()
    with pytest.raises(InputError) as error_info:
        parse_source(text_file, workers=workers)
    assert_mentions(str(error_info.value), cache_directory, "trees")


@parametrize_workers
def test_parse_text_unknown_language_raises(parse_source, text_file, workers):
    with pytest.raises(InputError, match=r"^spaCy .*'qq'"):
        parse_source(text_file, language="qq", workers=workers)


@parametrize_workers
def test_parse_text_invalid_utf8_raises_with_line(parse_source, text_file, workers):
    text_file.write_bytes(text_file.read_bytes() + "café".encode("latin-1"))
    with pytest.raises(InputError, match=f"line {len(LINES) + 1}: .*UTF-8"):
        parse_source(text_file, workers=workers)


@parametrize_workers
def test_parse_text_blank_file_raises(parse_source, text_file, workers):
    text_file.write_text("\n \n")
    with pytest.raises(InputError, match="no text"):
        parse_source(text_file, workers=workers)


@pytest.mark.slow
def test_iter_text_blocks_large_file_has_bounded_memory(tmp_path):
    (file := tmp_path / "large.txt.gz").write_bytes(gzip.compress(b"Some words on a line.\n" * 400_000))
    tracemalloc.start()
    line_count = sum(len(block) for block in iter_text_blocks(file, 2**14))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert line_count == 400_000
    assert peak_bytes < 1e6


@pytest.mark.slow
def test_train_lm_on_text_matches_training_on_parsed_trees(
    run_cli, text_file, parser_flags, trained_parser_directory, tmp_path
):
    tree_file = tmp_path / "trees.ptb"
    tree_file.write_text(run_cli("parse", "--model", trained_parser_directory, text_file), encoding="utf-8")
    command = ("train-lm", *TRAINING_FLAGS)
    run_cli(*command, "--train", tree_file, "--has_tags", False, "--output_dir", tmp_path / "expected")
    run_cli(*command, "--text", text_file, *parser_flags, "--output_dir", tmp_path / "actual")
    assert_close(load_saved_weights(tmp_path / "actual"), load_saved_weights(tmp_path / "expected"))
    source, _ = read_silver_data_row(tmp_path / "actual", trained_parser_directory)
    assert_mentions(source, text_file.name, "model")  # The card must say that a model made the labels.


@pytest.mark.slow
def test_train_lm_on_text_with_two_ranks_uses_every_cached_tree(
    parser_flags, cache_directory, trained_parser_directory, tiny_gpt2_directory, tmp_path
):
    flags = ("--text", write_text_files(tmp_path / "texts", LINES[:4]), *parser_flags, "--train", TREES)
    flags += ("--from_pretrained", tiny_gpt2_directory, "--max_steps", 2, "--output_dir", tmp_path / "out")
    launch_two_ranks(ROOT / "trainers" / "train_lm.py", *flags)
    blocks = [json.loads(file.read_bytes()) for file in cache_directory.glob("*/*.json")]
    assert len(blocks) == 4
    _, sentence_count = read_silver_data_row(tmp_path / "out", trained_parser_directory)
    assert sentence_count == sum(len(block["trees"]) for block in blocks)


@pytest.mark.slow
def test_train_lm_on_text_after_sigkill_reuses_cached_blocks(
    run_cli, parser_flags, cache_directory, tmp_path
):
    file_count = 60
    texts = ["\n".join([*LINES, f"Part {index} ends."]) for index in range(file_count)]
    command = ("train-lm", "--text", write_text_files(tmp_path / "texts", texts), *parser_flags)
    command += (*TRAINING_FLAGS, "--parse_workers", 1, "--output_dir", tmp_path / "out")

    def get_modification_times():
        return {file: file.stat().st_mtime_ns for file in cache_directory.glob("*/*.json")}

    with subprocess.Popen([sys.executable, "-m", "hf_syntax.cli", *map(str, command)]) as process:
        while not get_modification_times() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    times_after_kill = get_modification_times()
    assert 0 < len(times_after_kill) < file_count

    run_cli(*command)
    assert len(get_modification_times()) == file_count
    assert times_after_kill.items() <= get_modification_times().items()


def test_train_lm_on_text_invalid_config_raises_before_parsing(
    run_cli, text_file, parser_flags, cache_directory, tiny_gpt2_directory, tmp_path
):
    flags = ("--text", text_file, *parser_flags, "--from_pretrained", tiny_gpt2_directory)
    flags += ("--unrestricted_heads", 2, "--output_dir", tmp_path / "out")
    assert_mentions(run_cli("train-lm", *flags, fails=True), "unrestricted_heads")
    assert not cache_directory.exists()


def test_train_lm_on_text_without_parser_raises(run_cli, text_file, tmp_path):
    message = run_cli("train-lm", "--text", text_file, "--output_dir", tmp_path / "out", fails=True)
    assert_mentions(message, "--text", "--parser")


def test_train_lm_on_text_with_language_model_as_parser_raises(
    run_cli, text_file, trained_set_directory, tmp_path
):
    flags = ("--text", text_file, "--parser", trained_set_directory, "--output_dir", tmp_path / "out")
    assert_mentions(run_cli("train-lm", *flags, fails=True), "hf-syntax train-parser")
