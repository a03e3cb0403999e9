import csv
import json
import shutil
from random import Random

import datasets
import pytest

from hf_syntax import InputError
from hf_syntax.corpora.benchmarks.classification import (
    GLUE_TASKS,
    LabeledExample,
    normalize_task_name,
    read_classification,
    read_glue,
)
from tests.support.downstream import read_training_table, write_glue, write_json_lines
from tests.support.tiny import get_shared_path

TRAIN_TEXT, DEV_TEXT, SECOND_TEXT = '"An open quote', '"Another one', 'and "its" end"'
MNLI_TABLE = (
    "index\tpromptID\tpairID\tgenre\tsentence1_binary_parse\tsentence2_binary_parse\tsentence1_parse"
    "\tsentence2_parse\tsentence1\tsentence2\tlabel1\tgold_label\n"
    f"0\t1\t1n\tfiction\t(\t(\t(\t(\t{TRAIN_TEXT}\t{SECOND_TEXT}\tneutral"
)
# For each task: its directory name, its original file, its text columns on the Hub, and the expected label.
LAYOUTS = {
    "cola": ("CoLA", f"gj04\t1\t\t{TRAIN_TEXT}", ["sentence"], 1),
    "sst2": ("SST-2", f"sentence\tlabel\n{TRAIN_TEXT} \t1", ["sentence"], 1),
    "mrpc": (
        "MRPC",
        f"\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t7\t8\t{TRAIN_TEXT}\t{SECOND_TEXT}",
        ["sentence1", "sentence2"],
        1,
    ),
    "qqp": (
        "QQP",
        f"id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate\n1\t2\t3\t{TRAIN_TEXT}\t{SECOND_TEXT}\t0",
        ["question1", "question2"],
        0,
    ),
    "stsb": (
        "STS-B",
        f"index\tgenre\tsentence1\tsentence2\tscore\n0\tnews\t{TRAIN_TEXT}\t{SECOND_TEXT}\t3.800",
        ["sentence1", "sentence2"],
        3.8,
    ),
    "mnli": ("MNLI", f"{MNLI_TABLE}\tcontradiction", ["premise", "hypothesis"], 2),
    "qnli": (
        "QNLI",
        f"index\tquestion\tsentence\tlabel\n0\t{TRAIN_TEXT}\t{SECOND_TEXT}\tnot_entailment",
        ["question", "sentence"],
        1,
    ),
    "rte": (
        "RTE",
        f"index\tsentence1\tsentence2\tlabel\n0\t{TRAIN_TEXT}\t{SECOND_TEXT}\tentailment",
        ["sentence1", "sentence2"],
        0,
    ),
}


@pytest.fixture(scope="module")
def glue_directory(tmp_path_factory):
    """The directories of the GLUE download, including the files that the reader must ignore."""
    root = tmp_path_factory.mktemp("glue_data")
    for name, (directory_name, text, *_) in (LAYOUTS | {"wnli": ("WNLI", "other")}).items():
        (root / directory_name / "original").mkdir(parents=True)
        for split in ("train", *(("dev_matched", "dev_mismatched") if name == "mnli" else ["dev"])):
            rows = f"{text}\n{text.splitlines()[-1]}\n"
            file = root / directory_name / f"{split}.tsv"
            file.write_text(
                rows if split == "train" else rows.replace(TRAIN_TEXT, DEV_TEXT), encoding="utf-8"
            )
        for file_name in ("test.tsv", "dev_ids.tsv", "original/in_domain_train.tsv"):
            (root / directory_name / file_name).write_bytes(b"\xff")
    return root


@pytest.mark.parametrize("name", GLUE_TASKS)
def test_read_glue_files_and_hub_return_same_task(name, glue_directory, tmp_path, monkeypatch):
    directory_name, _, columns, label = LAYOUTS[name]
    task = read_glue(name, str(glue_directory))
    expected = [LabeledExample((TRAIN_TEXT, SECOND_TEXT)[: len(columns)], label)] * 2
    assert task.train == expected and normalize_task_name(directory_name) == name
    held_out = [LabeledExample((DEV_TEXT, SECOND_TEXT)[: len(columns)], label)] * 2
    assert task.eval_sets == dict.fromkeys(["_matched", "_mismatched"] if name == "mnli" else [""], held_out)
    assert read_glue(name, str(glue_directory / directory_name)) == task
    assert (
        read_glue(name, shutil.make_archive(tmp_path / "task", "zip", glue_directory, directory_name)) == task
    )

    train_rows, dev_rows = (
        datasets.Dataset.from_list(
            [dict(zip(columns, (text, SECOND_TEXT), strict=False), label=label, idx=0)] * 2
        )
        for text in (TRAIN_TEXT, DEV_TEXT)
    )
    splits = {"train": train_rows} | {f"validation{suffix}": dev_rows for suffix in task.eval_sets}
    monkeypatch.setattr(
        "hf_syntax.corpora.hub.load_dataset", lambda *arguments: {("nyu-mll/glue", name): splits}[arguments]
    )
    assert read_glue(name) == task


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "train_count", "dev_count"),
    [
        ("cola", 8551, 1043),
        ("rte", 2490, 277),
        ("mrpc", 3668, 408),
        ("stsb", 5749, 1500),
        ("sst2", 67349, 872),
    ],
)
def test_read_glue_real_files_match_row_counts(name, train_count, dev_count):
    task = read_glue(name, str(get_shared_path("glue")))
    assert (len(task.train), len(task.eval_sets[""])) == (train_count, dev_count)


def test_read_glue_invalid_directory_raises(tmp_path):
    write_glue(tmp_path)
    (tmp_path / "CoLA" / "train.tsv").write_text("index\tsentence1\tsentence2\tgold\n")
    with pytest.raises(InputError, match=r"train.tsv, line 1: the label 'sentence1' is not one of 0, 1"):
        read_glue("cola", str(tmp_path))
    with pytest.raises(InputError, match="line 1: the header has no column 'label'"):
        read_glue("sst2", str(tmp_path / "MRPC"))
    with pytest.raises(InputError, match="holds no file named like dev"):
        read_glue("qnli", str(tmp_path))
    shutil.copy(tmp_path / "RTE" / "dev.tsv", tmp_path / "RTE" / "validation.tsv")
    with pytest.raises(InputError, match=r"both .*dev.tsv and .*validation.tsv"):
        read_glue("rte", str(tmp_path))
    with pytest.raises(InputError, match="unknown task 'wnli'"):
        normalize_task_name("wnli")


def write_and_read_table(tmp_path, text, name="all.csv", **options):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_training_table(tmp_path / name, **options)


@pytest.mark.parametrize("seed", range(10))
def test_read_classification_any_format_returns_same_examples(seed, tmp_path):
    rng = Random(seed)
    rows = [
        {"id": number, "Review": "x" + "".join(rng.choices("ab é\"',;", k=8)) + '"', "label": label}
        for number, label in enumerate(["good", "bad", "so so"] * 3)
    ]
    expected = [
        LabeledExample((" ".join(row["Review"].split()),), ["bad", "good", "so so"].index(row["label"]))
        for row in rows
    ]
    for name, delimiter in (("comma.csv", ","), ("semicolon.csv", ";"), ("excel.tsv", "\t")):
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])
    write_json_lines(tmp_path / "rows.jsonl", rows)
    (tmp_path / "plain.tsv").write_text(
        "".join("\t".join(map(str, row)) + "\n" for row in [rows[0], *(row.values() for row in rows)]),
        encoding="utf-8",
    )
    for file in list(tmp_path.iterdir()):
        assert read_training_table(file, "good").train == expected


def test_read_classification_directory_selects_split(tmp_path):
    for split, text in (("train", "a"), ("validation", "b"), ("test", "c")):
        write_json_lines(
            tmp_path / f"{split}.jsonl",
            [{"hypothesis": "h", "premise": text, "label": label} for label in (0, 1)],
        )
    assert read_classification(str(tmp_path)).eval_sets[""][1] == LabeledExample(("b", "h"), 1)
    assert read_classification(str(tmp_path), split="test").eval_sets[""][0] == LabeledExample(("c", "h"), 0)


def test_read_classification_label_values_determine_task_type(tmp_path):
    assert write_and_read_table(tmp_path, "note,text,label\nx,a\u00a0b,1\ny,c,2\n").train[0].texts == ("a b",)
    assert write_and_read_table(tmp_path, "text,label\na,1.0\nb,2\n").classes == ("1", "2")
    assert write_and_read_table(tmp_path, "text,label\na,1\nb,2\n", regression=True).train[1].label == 2.0
    regression_task = write_and_read_table(
        tmp_path, "x,y,stars\na,b,1\nc,d,2.5\n", text_columns=["Y"], label_column="stars"
    )
    assert (regression_task.train[1], regression_task.metrics) == (
        LabeledExample(("d",), 2.5),
        ("pearson", "spearmanr"),
    )
    assert write_and_read_table(tmp_path, 'text,label\n"two, real\nlines",1\nb,0\n').train[0].texts == (
        "two, real lines",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('text,label\nok,0\n"He left,1\nsix inches",0\nok,1\n', "line 3: a quotation mark seems to join"),
        ('label,text\n1,ok\n1,"He left\n0,six inches"\n0,ok\n', "line 3: a quotation mark seems to join"),
        ('text,label\n"He left,1\nok,0\n', "line 2: check this row's quotation marks"),
        ("text,label\na,1\nb,\n", "line 3: no label"),
        ("text,label\na, b,1\n", "line 2: 3 columns"),
        ("text,class\na,1\n", "line 1: the header has no column 'label'"),
        ("title,body,label\na,b,1\n", "Choose with --text_columns"),
        ("text,label\na,1\nb,1\n", "every example has the label '1'"),
        ("text,text_b,label\na,b,1\n", "Choose with --text_columns"),
        ("text,label\na,pos\nb,Pos.\n", "line 3: is the label 'Pos.' meant to be 'pos'"),
        ("text,label\na,1\n ,0\n", "line 3: the text is empty"),
        ('[{"text": "a",\n"label": 1}, 2]', "record 2: each record must be one JSON object"),
        ("text,label\n", "no examples"),
        ('{"text": "a", "label": 1}\n{"text": null, "label": 0}\n', "line 2: no text"),
        ('{"text": "a", "label": 1}\n{"text": "b", "label": NaN}\n', "line 2: no label"),
        ('{"text": "a", "label": 1}\n[1]\n', "line 2: each line must be one JSON object"),
    ],
)
def test_read_classification_invalid_table_raises(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_and_read_table(tmp_path, text)


def test_read_classification_unseen_evaluation_label_raises(tmp_path):
    for split, labels in (("train", "ab"), ("dev", "aB")):
        (tmp_path / f"{split}.jsonl").write_text(
            "\n".join(json.dumps({"text": split, "label": label}) for label in labels)
        )
    with pytest.raises(InputError, match=r"dev.jsonl, line 2: the label 'B' is not one of a, b"):
        read_classification(str(tmp_path))
