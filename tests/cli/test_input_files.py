"""File variants must give the result of the canonical file, and structured data must not be read as prose."""

import json
import os
import threading
from xml.etree import ElementTree

import openpyxl
import pytest

from hf_syntax import InputError, load_text
from tests.support.downstream import write_json_lines

ROWS = [["item", "sentence"], ["1", "The crêpe, alas, isn’t warm."], ["2", "Gulls cry."]]
CSV_TEXT = 'item,sentence\n1,"The crêpe, alas, isn’t warm."\n2,Gulls cry.\n'
TSV_TEXT = "".join("\t".join(row) + "\n" for row in ROWS)
WRAPPED_TEXT = (
    "The keeper climbed the stairs and asked\nMr. Hale to light the lamp. It was\nlate.\n\n"
    "No ship passed the point before\ndawn.\n"
)
STRUCTURED_FILES = {
    "word table": "word\tzone\nGulls\t1\ncry.\t2\n",
    "spaced word table": "word zone item\nGulls 1 1\ncry. 2 1\nWe 3 1\n",
    "tab table": "item\tstimulus\n1\tGulls cry.\n2\tWe left.\n",
    "comma table": "id,stimulus\na,Gulls cry.\nb,We left.\n",
    "headerless table": "1;Gulls cry.\n2;We left.\n",
    "tag columns": "Gulls NNS B-NP O\ncry VBP B-VP O\nin IN B-PP O\nRome NNP B-NP B-LOC\n",
    "word list": "Gulls\ncry\nat\nthe\npier.\n",
    "numbered lines": "1. Gulls cry.\n2. We left the pier.\n3. It rained.\n",
    "tagged words": "Gulls/NNS cry/VBP ./.\n",
    "square brackets": "[S [NP Gulls] [VP cry]]\n",
    "xml": '<s id="1">\n<t word="Gulls" pos="NNS"/>\n</s>\n',
    "html": "<p>Gulls cry.</p>\n<p>We left.</p>\n",
    "json strings": '["Gulls cry.", "We left."]',
}


@pytest.fixture
def write_file(tmp_path):
    def write(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def run_surprisal(run_cli, tiny_gpt2_directory):
    return lambda *arguments, **options: run_cli(
        "surprisal", "--model", tiny_gpt2_directory, *arguments, **options
    )


def write_workbook(file, **sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append([int(cell) if cell.isdigit() else cell for cell in row])
    workbook.save(file)
    return file


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("a.csv", f"Study 2,\n{CSV_TEXT}", "utf-8"),
        ("a.csv", f"Exported,Monday\nBy,a script\n\n{CSV_TEXT}", "utf-8"),
        ("a.csv", f"Text\n{CSV_TEXT}", "utf-8"),
        ("a.csv", "sep=;\n" + TSV_TEXT.replace("\t", ";"), "utf-8-sig"),
        ("a.txt", TSV_TEXT.replace("\n", "\r\n"), "utf-16"),
        ("a.csv", CSV_TEXT.replace("2,", "item,sentence\n2,"), "utf-8"),
        ("a.json", json.dumps([dict(zip(ROWS[0], row, strict=True)) for row in ROWS[1:]]), "utf-8"),
    ],
    ids=["title", "metadata", "title like a column", "sep line", "utf-16", "repeated header", "json array"],
)
def test_surprisal_table_variant_matches_canonical_csv(run_surprisal, write_file, name, text, encoding):
    assert run_surprisal(write_file(name, text, encoding)) == run_surprisal(write_file("clean.csv", CSV_TEXT))


def test_surprisal_workbook_matches_csv_unless_sheets_are_ambiguous(run_surprisal, write_file, tmp_path):
    file = write_workbook(tmp_path / "a.xlsx", notes=[["By me"]], items=[["Study 2"], [], *ROWS])
    assert run_surprisal(file) == run_surprisal(write_file("clean.csv", CSV_TEXT))
    assert "['first', 'second'] all match" in run_surprisal(
        write_workbook(file, first=ROWS, second=ROWS), fails=True
    )


def test_surprisal_8_bit_file_requires_encoding_flag(run_surprisal, write_file):
    file = write_file("a.csv", CSV_TEXT, "cp1252")
    assert "line 2: not UTF-8" in (message := run_surprisal(file, fails=True)) and "--encoding" in message
    assert run_surprisal(file, "--encoding", "cp1252") == run_surprisal(write_file("clean.csv", CSV_TEXT))
    assert "unknown encoding" in run_surprisal(file, "--encoding", "none", fails=True)


def test_surprisal_named_pipe_matches_file(run_surprisal, write_file, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_text, args=(CSV_TEXT, "utf-8"), daemon=True).start()
    assert run_surprisal(pipe) == run_surprisal(write_file("clean.csv", CSV_TEXT))


@pytest.mark.slow
@pytest.mark.parametrize("text", STRUCTURED_FILES.values(), ids=STRUCTURED_FILES)
def test_format_detection_structured_data_is_rejected(
    run_cli, run_surprisal, trained_encoder_directory, write_file, text
):
    file = write_file("data.txt", text)
    assert "data.txt" in run_surprisal(file, fails=True)
    message = run_cli("parse", "--model", trained_encoder_directory, file, fails=True)
    assert ("must be one JSON object" if text.startswith('["') else "this looks like") in message
    with pytest.raises(InputError, match="this looks like"):
        load_text(file)
    records = map(json.loads, run_surprisal(file, "--input_format", "lines", "--json").splitlines())
    assert [record["words"] for record in records] == [line.split() for line in text.splitlines()]


@pytest.mark.parametrize(
    "text",
    [
        "(1) First, we left (at dawn).",
        "(AP Photo) A dog.\nIt ran (fast)\nNobody saw it.",
        "In 1947, on May 3, they left.\nOn June 17, 1950, they came.",
        "1,500 people came.\n2,500 stayed away.",
        "I saw 3 dogs\nI saw 4 dogs\nI saw 5 cats",
        "Go!\nStop.\nWhy?\nNo.",
        "the pilot laughs\nthe pilots laugh\nthe pilot near the boats laughs",
        "A short heading\nThe keeper climbed the stairs before dawn.\nIt was late.",
        "<unk> shares rose (Bangla / b) today.",
    ],
)
def test_format_detection_prose_is_accepted(run_surprisal, write_file, text):
    records = map(json.loads, run_surprisal(write_file("a.txt", text), "--json").splitlines())
    assert [" ".join(record["words"]) for record in records] == text.splitlines()


@pytest.mark.parametrize(
    ("flags", "message"), [((), "has numbers"), (("--column", "word"), "one word a row")]
)
def test_surprisal_word_per_row_table_is_rejected(run_surprisal, write_file, flags, message):
    assert message in run_surprisal(
        write_file("a.csv", "sentence,word\n1,Gulls\n1,cry.\n2,Go.\n"), *flags, fails=True
    )


@pytest.mark.slow
def test_text_input_hard_wrapped_lines_are_joined(
    run_cli, run_surprisal, trained_encoder_directory, trained_parser_directory, write_file, tmp_path
):
    file = write_file("a.txt", WRAPPED_TEXT)
    expected = ["The keeper climbed the stairs and asked Mr. Hale to light the lamp.", "It was late."]
    assert list(load_text(file)["text"]) == [*expected, "No ship passed the point before dawn."]
    assert run_cli("parse", "--model", trained_encoder_directory, file).count("# text") == 3
    assert (
        run_cli("parse", "--model", trained_encoder_directory, file, "--input_format", "lines").count(
            "# text"
        )
        == 6
    )
    assert "hard-wrapped" in run_surprisal(file, fails=True)
    flags = ("--parser", trained_parser_directory, "--tree_cache", tmp_path / "cache", "--parse_workers", 1)
    run_cli(
        "train-lm",
        "--text",
        file,
        *flags,
        "--hidden_size",
        8,
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "lm",
    )
    assert "` | 3 | " in (tmp_path / "lm" / "README.md").read_text()


@pytest.mark.slow
def test_parse_words_resembling_contractions_are_not_split(run_cli, trained_encoder_directory, write_file):
    output = run_cli(
        "parse",
        "--model",
        trained_encoder_directory,
        write_file("a.txt", "They wed, as is their wont; I cannot find my id."),
    )
    words = [line.split("\t")[1] for line in output.splitlines() if "\t" in line]
    assert words == "They wed , as is their wont ; I can not find my id .".split()  # noqa: SIM905


@pytest.mark.slow
@pytest.mark.parametrize("command", ["surprisal", "parse"])
def test_plot_control_characters_produce_well_formed_svg(
    run_cli, trained_set_directory, write_file, command, tmp_path
):
    file = write_file("a.txt", "go \x02on \x1b[0m")
    run_cli(
        command,
        "--model",
        trained_set_directory,
        file,
        "--pretokenized",
        "--beam",
        5,
        "--plot",
        tmp_path / "a.svg",
    )
    assert "\N{REPLACEMENT CHARACTER}on" in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()


@pytest.mark.parametrize(
    ("name", "text", "flags"),
    [
        ("a.csv", "sentence_bad,sentence_good\n{bad},{good}\n", ()),
        ("a.tsv", "sen\twrong_sen\tphenomenon\n{good}\t{bad}\tSV\n", ()),
        ("a.csv", "Grammatical;Ungrammatical\n{good};{bad}\n", ()),
        ("a.txt", "True\t{good}\nFalse\t{bad}\n", ()),
        ("a.csv", "no,yes\n{bad},{good}\n", ("--good_column", "yes", "--bad_column", "no")),
    ],
)
def test_minimal_pairs_any_layout_is_scored(run_cli, tiny_gpt2_directory, write_file, name, text, flags):
    for good, bad, expected in (("Go.", "Go zzzz qqqq.", 100), ("Go zzzz qqqq.", "Go.", 0)):
        file = write_file(name, text.format(good=good, bad=bad))
        result = json.loads(
            run_cli("evaluate", "blimp", "--model", tiny_gpt2_directory, "--data", file, "--json", *flags)
        )
        assert (result["accuracy"], result["pairs"]) == (expected, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("first,second\na b,b a\n", "--good_column"),
        ("True\ta b\nTrue\tc d\nFalse\td c\n", "line 1: no False sentence"),
        ("False\tb a\nTrue\ta b\n", "line 1: a False sentence must follow"),
    ],
)
def test_minimal_pairs_unknown_layout_raises(run_cli, tiny_gpt2_directory, write_file, text, message):
    assert message in run_cli(
        "evaluate", "blimp", "--model", tiny_gpt2_directory, "--data", write_file("a.txt", text), fails=True
    )


@pytest.fixture
def run_label_evaluation(run_cli, tiny_bert_directory, write_file, tmp_path):
    def run(labels, *flags, fails=False):
        train = write_file(
            "a.csv", "text;label\n" + "".join(f"a {index};{label}\n" for index, label in enumerate(labels))
        )
        dev = write_json_lines(
            tmp_path / "b.jsonl", [{"text": "the", "label": label} for label in labels[:2]]
        )
        data = ("--train", train, "--data", dev, "--epochs", 1, "--json")
        output = run_cli("evaluate", "glue", "--model", tiny_bert_directory, *data, *flags, fails=fails)
        return output if fails else json.loads(output)

    return run


@pytest.mark.slow
def test_labels_with_decimal_commas_select_regression(run_label_evaluation):
    assert "pearson" in run_label_evaluation(["1,5", "2", "3,25"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1.5", "2.5", "NA"], "line 4: the label 'NA' is not a number"),
        (["1", "2", "n/a"], "line 4: the label 'n/a' is not a number"),
        (["1,250", "2,500"], "line 2: the comma"),
        ([f"{number} ms" for number in range(20)], "20 different labels"),
    ],
)
def test_labels_ambiguous_numbers_require_classification_flag(run_label_evaluation, labels, message):
    assert message in run_label_evaluation(labels, fails=True)
    assert "macro_f1" in run_label_evaluation(labels, "--classification")


def test_labels_total_row_is_rejected(run_cli, tiny_bert_directory, write_file):
    train = write_file("train.csv", "text,label\nFine.,4.5\nDull.,1.25\nTotal,5.75\n")
    flags = ("--train", train, "--data", write_file("dev.csv", "text,label\nSlow.,2.5\nFun.,3.5\n"))
    message = run_cli("evaluate", "glue", "--model", tiny_bert_directory, *flags, fails=True)
    assert "train.csv, line 4: this row is the total" in message


def test_surprisal_irregular_whitespace_matches_single_spaces(run_surprisal, write_file):
    irregular_file = write_file("spaced.txt", " Gulls\N{NO-BREAK SPACE}cry at  dawn. \n")
    assert run_surprisal(irregular_file) == run_surprisal(write_file("clean.txt", "Gulls cry at dawn.\n"))
