import csv
import io
import json
import sys
from xml.etree import ElementTree

import pytest

from hf_syntax import Scorer

SMALL_BEAM_FLAGS = ("--beam", 10, "--word_beam", 3, "--fast_track", 1)


def parse_tsv(output):
    return list(csv.reader(io.StringIO(output), delimiter="\t"))


@pytest.fixture
def input_file(tmp_path):
    return tmp_path / "input.txt"


@pytest.mark.slow
def test_surprisal_of_text_prints_one_row_per_input_word(run_cli, trained_set_directory, input_file):
    input_file.write_text('"Don\'t go," she said.\n\n=SUM(A1) - -5\n')
    command = ("surprisal", "--model", trained_set_directory, input_file, *SMALL_BEAM_FLAGS)
    header, *rows = parse_tsv(run_cli(*command))
    assert header == ["sentence_id", "word_id", "word", "surprisal"]
    assert [row[2] for row in rows] == ["\"Don't", 'go,"', "she", "said.", "'=SUM(A1)", "-", "-5"]
    assert [row[:2] for row in rows[3:5]] == [["1", "4"], ["2", "1"]]

    first, second = map(json.loads, run_cli(*command, "--json").splitlines())
    assert [float(row[3]) for row in rows] == pytest.approx(first["surprisals"] + second["surprisals"])
    assert second["words"][0] == "=SUM(A1)"
    assert first["tree"].startswith("(")


def test_surprisal_of_table_copies_columns_and_separates_documents(run_cli, tiny_gpt2_directory, tmp_path):
    table_file = tmp_path / "input.csv"
    table_file.write_text('word,text,document\n"a\tb",Go on,1\nc,Go,1\nd,Go,2\n')
    output = run_cli(
        "surprisal", "--model", tiny_gpt2_directory, table_file, "--context", "document", "--raw"
    )
    header, *rows = parse_tsv(output)
    assert header[4:] == ["input_word", "document"]
    assert [row[4] for row in rows] == ["a\tb", "a\tb", "c", "d"]

    scorer = Scorer.from_pretrained(str(tiny_gpt2_directory), word_boundaries=False)
    expected = scorer.surprisal("Go on Go")[0].surprisals
    assert [float(row[3]) for row in rows] == pytest.approx([*expected, expected[0]], abs=1e-4)


def test_surprisal_with_encoder_fails(run_cli, trained_encoder_directory, input_file):
    input_file.write_text("Go on\n")
    message = run_cli("surprisal", input_file, "--model", trained_encoder_directory, fails=True)
    assert "not a causal language model" in message


def test_surprisal_with_negative_fast_track_fails(run_cli, trained_set_directory, input_file):
    input_file.write_text("Go on\n")
    flags = ("--model", trained_set_directory, "--fast_track", -1)
    assert "at least 0" in run_cli("surprisal", input_file, *flags, fails=True)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["surprisal", "parse"])
def test_plot_with_markup_in_words_keeps_literal_text(run_cli, trained_set_directory, input_file, command):
    input_file.write_text("$\\frac$ <b>&amp; barked\n")
    plot_file = input_file.with_name("plot.svg")
    flags = ("--model", trained_set_directory, "--pretokenized", "--plot", plot_file, *SMALL_BEAM_FLAGS)
    run_cli(command, input_file, *flags)
    texts = {node.text for node in ElementTree.parse(plot_file).findall(".//{*}text")}
    assert {"$\\frac$", "<b>&amp;", "barked"} < texts


@pytest.mark.parametrize(
    ("text", "plot_name", "expected_message"),
    [
        ("Go on\n" * 21, "plot.svg", "1 to 20 sentences, got 21"),
        ("go " * 401, "plot.svg", "at most 400 words per sentence, got 401"),
        ("Go on\n", "plot.doc", "must be one of .svg, .png, .pdf"),
        ("Go on\n", "missing/plot.svg", "missing does not exist"),
    ],
    ids=["sentence_count", "word_count", "suffix", "directory"],
)
def test_plot_with_invalid_request_fails(
    run_cli, trained_set_directory, input_file, text, plot_name, expected_message
):
    input_file.write_text(text)
    flags = ("--model", trained_set_directory, "--plot", input_file.parent / plot_name)
    assert expected_message in run_cli("surprisal", input_file, *flags, fails=True)


@pytest.mark.parametrize("command", ["surprisal", "parse"])
def test_plot_without_matplotlib_fails_before_any_output(
    run_cli, trained_set_directory, input_file, monkeypatch, command
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    input_file.write_text("Go on\n")
    flags = ("--model", trained_set_directory, "--plot", input_file.with_name("plot.svg"))
    message = run_cli(command, input_file, *flags, fails=True)  # This also asserts that stdout is empty.
    assert "--plot requires matplotlib" in message
    assert "`plot` extra" in message
