import gzip

import datasets
import pytest

from hf_syntax import InputError, load_dependencies
from hf_syntax.corpora.dependency.treebank import read_treebank
from tests.support.tiny import format_conllu_rows, get_shared_path

CONLLU_TEXT = (
    "# sent_id = 1\n#\n"
    + format_conllu_rows(
        ("1-2", "Don't", "_", "_"), (1, "Do", 3, "aux"), (2, "n't", 3, "advmod"), (3, "go", 0, "root")
    )
    + format_conllu_rows(("3.1", "went", "_", "_"), (4, "New  York", 3, "obl:npmod"))
    + "\n"
    + format_conllu_rows((1, "#", 0, "root"), (2, "_", 1, "punct"), (3, "a\u2028b\xa0c", 1, "dep"))
    + "\n"
)
EXPECTED_COLUMNS = {
    "words": [["Do", "n't", "go", "New  York"], ["#", "_", "a\u2028b\xa0c"]],
    "upos": [["NOUN"] * 4, ["NOUN"] * 3],
    "heads": [[3, 3, 0, 3], [0, 1, 1]],
    "deprels": [["aux", "advmod", "root", "obl:npmod"], ["root", "punct", "dep"]],
}


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("clean.conllu", CONLLU_TEXT.encode()),
        ("crlf.conllu", CONLLU_TEXT.replace("\n", "\r\n").encode()),
        ("cr.conllu", CONLLU_TEXT.replace("\n", "\r").encode()),
        ("bom.conllu", CONLLU_TEXT.encode("utf-8-sig")),
        ("no last line.conllu", CONLLU_TEXT.rstrip("\n").encode()),
        ("blank [lines].txt", ("\n\n" + CONLLU_TEXT.replace("\n\n", "\n \n\t\t\n\n")).encode()),
        ("trailing.conllu", CONLLU_TEXT.replace("\n", " \t\n").encode()),
        ("compressed.conllu.gz", gzip.compress(CONLLU_TEXT.encode())),
    ],
)
def test_load_dependencies_file_variant_returns_same_columns(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert load_dependencies(tmp_path / name).to_dict() == EXPECTED_COLUMNS


@pytest.mark.parametrize(
    ("rows", "line_number", "message"),
    [
        ([(1, "a", 0, "root"), (2, "b", 3, "x"), (3, "c", 2, "x")], 3, "cycle: 2 -> 3 -> 2"),
        ([(1, "a", 1, "root")], 2, "cycle"),
        ([(1, "a", 0, "root"), (2, "b", 0, "root")], 3, "several roots"),
        ([(1, "a", 0, "root"), (2, "b", 3, "x")], 3, "head 3 is out of range"),
        ([(1, "a", 0, "root"), (2, "b", -1, "x")], 3, "head -1 is out of range"),
        ([(1, "a", 0, "root"), (3, "b", 1, "x")], 3, "bad id 3: expected 2"),
        ([(1, "a", 0, "root"), (1, "b", 0, "root")], 3, "blank line missing"),
        ([("_", "a", 0, "root")], 2, "bad id '_'"),
        ([("2-1", "ab", "_", "_"), (1, "a", 0, "root")], 2, "'2-1' is not a valid ID"),
        ([("one", "a", 0, "root")], 2, "bad id 'one'"),
        ([("1-3", "ab", "_", "_"), (1, "a", 0, "root"), (2, "b", 1, "x")], 2, "bad id 1-3"),
        ([(1, "a", 0, "root"), ("4.1", "b", "_", "_")], 3, "bad id 4.1"),
        ([(1, "a", "_", "root")], 2, "head must be a number"),
        ([(1, "a", 0, "_")], 2, "relation"),
        ([(1, "", 0, "root")], 2, "form is empty"),
        ([(1, "a\tb", 0, "root")], 2, "found 11"),
        ([(word, "a", word - 1, "x") for word in range(1, 2002)], 2, "limit is 2,000"),
    ],
)
def test_load_dependencies_invalid_sentence_reports_file_and_line(tmp_path, rows, line_number, message):
    file = tmp_path / "bad.conllu"
    file.write_text("# comment\n" + format_conllu_rows(*rows))
    with pytest.raises(InputError, match=f"bad.conllu, line {line_number}: .*{message}"):
        load_dependencies(file)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("latin.conllu", "# a\n# é\n".encode("latin-1"), "line 2: not UTF-8"),
        ("truncated.conllu.gz", gzip.compress(CONLLU_TEXT.encode())[:40], "cannot be read"),
        ("binary.conllu", b"# text\0", "line 1: not UTF-8"),
        ("truncated.zip", b"PK", "cannot be read"),
        ("empty.conllu", b"", "no sentences"),
    ],
)
def test_load_dependencies_unreadable_file_raises(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_dependencies(tmp_path / name)


def test_load_dependencies_edited_file_is_not_cached(tmp_path):
    for word in ("old", "new"):
        (tmp_path / "a.conllu").write_text(format_conllu_rows((1, word, 0, "root")))
        assert load_dependencies(tmp_path / "a.conllu")["words"] == [[word]]


def test_load_dependencies_hub_rows_decode_labels_and_skip_multiword_tokens(monkeypatch):
    columns = {"tokens": ["zum", "zu", "dem"], "upos": [2, 0, 1], "head": ["None", "2", "0"]}
    rows = datasets.Dataset.from_list([columns | {"deprel": ["_", "case", "root"]}])
    rows = rows.cast_column("upos", datasets.List(datasets.ClassLabel(names=["ADP", "DET", "_"])))
    hub = {("owner/ud", "de_gsd"): {"train": rows.select([]), "dev": rows}}
    monkeypatch.setattr("hf_syntax.corpora.hub.load_dataset", lambda *name: hub[name])
    assert load_dependencies("owner/ud:de_gsd", "validation").to_list() == [
        {"words": ["zu", "dem"], "upos": ["ADP", "DET"], "heads": [2, 0], "deprels": ["case", "root"]}
    ]


@pytest.mark.parametrize(
    "feats", [["None", "{'Case': 'Dat', 'Number': 'Sing'}"], [None, "Case=Dat|Number=Sing"]]
)
def test_read_treebank_hub_rows_have_lemmas_and_features(feats, monkeypatch):
    columns = {"tokens": ["zu", "dem"], "upos": ["ADP", "DET"], "head": [2, 0], "deprel": ["case", "root"]}
    rows = datasets.Dataset.from_list([columns | {"lemmas": ["zu", "der"], "feats": feats}])
    monkeypatch.setattr("hf_syntax.corpora.hub.load_dataset", lambda *_: {"train": rows})
    (sentence,) = read_treebank("owner/ud:de_gsd")
    assert (sentence.lemmas, sentence.feats) == (["zu", "der"], ["_", "Case=Dat|Number=Sing"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "sentence_count", "word_count", "filtered_count"),
    [("train", 12_543, 204_578, 10_271), ("dev", 2_001, 25_149, 1_471), ("test", 2_077, 25_094, 1_485)],
)
def test_read_treebank_ewt_matches_paper_counts(split, sentence_count, word_count, filtered_count):
    treebank = read_treebank(get_shared_path("ud-ewt"), split)
    assert (len(treebank), sum(len(sentence.words) for sentence in treebank)) == (sentence_count, word_count)
    assert len(read_treebank(get_shared_path("ud-ewt"), split, paper_filter=True)) == filtered_count


@pytest.mark.slow
def test_read_treebank_german_gsd_round_trips_bytes_and_text():
    file = get_shared_path("ud-german-gsd/de_gsd-ud-dev.conllu.gz")
    treebank = read_treebank(file)
    assert "".join(sentence.to_conllu() for sentence in treebank).encode() == gzip.decompress(
        file.read_bytes()
    )
    assert all(f"# text = {sentence.text}" in sentence.comments for sentence in treebank)


@pytest.mark.slow
def test_conllu_plus_declared_columns_are_read(run_cli, trained_encoder_directory, tmp_path):
    text = "# global.columns = ID FORM HEAD DEPREL PARSEME:MWE\n1\tBoats\t2\tnsubj\t*\n2\tsink\t0\troot\t*\n"
    (file := tmp_path / "a.cupt").write_text(text)
    rows = [
        line.split("\t")
        for line in run_cli("parse", "--model", trained_encoder_directory, file).splitlines()
        if line
    ]
    assert [(row[1], len(row)) for row in rows] == [("Boats", 10), ("sink", 10)]
    assert load_dependencies(file)["heads"] == [[2, 0]]


def test_load_dependencies_without_forms_raises(tmp_path):
    (file := tmp_path / "a.conllu").write_text(format_conllu_rows((1, "_", 2, "nsubj"), (2, "_", 0, "root")))
    with pytest.raises(InputError, match="line 1: every FORM is `_`"):
        load_dependencies(file)
