import random
import tarfile

import pytest
from datasets import Dataset, DatasetDict

from hf_syntax import InputError, load_trees
from tests.support.tiny import TREES, get_shared_path

PENN_TREE = """
( (S (NP-SBJ-1 (DT The) (NN cost)
        (PRN (-LRB- -LRB-) (NP=2 (CD 1\xa0000) (SYM -LSB-a-RSB-)) (-RRB- -RRB-)))
\t(VP (VBD was) (VP (VBN cut) (NP (-NONE- *-1))
        (SBAR (-NONE- 0) (S (NNS (-NONE- *T*))))))
     (. .)) )
"""
CLEANED_TREE = "(S (NP The cost (PRN -LRB- (NP 1\xa0000 [a]) -RRB-)) (VP was (VP cut)) .)"


@pytest.fixture
def load_tree_text(tmp_path):
    def write_and_load(text, **options):
        (tmp_path / "a.mrg").write_bytes(text.encode())
        return load_trees(tmp_path / "a.mrg", **options)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        PENN_TREE,
        PENN_TREE.replace("( (S", "(ROOT (S"),
        PENN_TREE.replace("( (S", "(TOP\n(S"),
        PENN_TREE.replace("( (S", "(S").replace(" )\n", ""),
        PENN_TREE.replace("\n", " ").replace(") (", ")("),
        PENN_TREE.replace("  ", "\xa0\xa0").replace(" (", "\xa0("),
        "\ufeff" + PENN_TREE.replace("\n", "\r\n"),
    ],
)
def test_load_trees_any_layout_returns_same_row(load_tree_text, text):
    assert load_tree_text(text).to_list() == [
        {
            "tree": CLEANED_TREE,
            "words": ["The", "cost", "(", "1\xa0000", "[a]", ")", "was", "cut", "."],
            "tags": ["DT", "NN", "-LRB-", "CD", "SYM", "-RRB-", "VBD", "VBN", "."],
            "document": "a.mrg",
        }
    ]


def test_load_trees_tag_detection_applies_to_entire_source(load_tree_text):
    ambiguous_tree = "(S (NP Birds) (VP sing))"
    assert load_tree_text(f"{ambiguous_tree}\n{CLEANED_TREE}")["tree"] == [ambiguous_tree, CLEANED_TREE]
    assert load_tree_text(ambiguous_tree, has_tags=False)[0]["tags"] == ["", ""]
    assert load_tree_text("(S (NP (NNS Birds)) (VP (VBP sing)))")["tree"] == [ambiguous_tree]
    with pytest.raises(InputError, match=r"a\.mrg, line 121: the word 'the' has no part-of-speech tag"):
        load_tree_text(PENN_TREE * 20 + "(NP the end)")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("( (NP (NN a)) (VP (VB b)) )", "(X (NP a) (VP b))"),
        ("(ROOT (UH Oh))", "(X Oh)"),
        ("(S ((NN a) (NN b)) (VB c))", "(S (X a b) c)"),
        ("( (NP (-NONE- *)) (VP (VB go)))", "(VP go)"),
    ],
)
def test_load_trees_unlabeled_root_returns_one_labeled_root(load_tree_text, text, expected):
    assert load_tree_text(text)["tree"] == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(S a b)\n(S\n(NP a b)\n(S c d)", "line 2: the tree that starts here lacks a `\\)`"),
        ("(S a b)\n(S a b))", "line 2: a `\\)` with no `\\(`"),
        ("(S a b\n(NP ))", "line 2: an empty bracket, `\\(NP\\)`"),
        ("(S a b)\n(S\xa0a b)", "line 2: the label .* has a non-printable character"),
        ("(S a b)\n\n()", "line 3: an empty bracket"),
        ("(S a b)\n1\tThe\tthe", "line 2: '1' is outside any bracket"),
    ],
)
def test_load_trees_malformed_tree_reports_file_and_line(load_tree_text, text, message):
    with pytest.raises(InputError, match=f"a.mrg, {message}"):
        load_tree_text(text)


def test_load_trees_tree_with_only_traces_is_skipped(load_tree_text, caplog):
    assert len(load_tree_text(PENN_TREE + "( (S (-NONE- *)))")) == 1
    assert "skipped 1" in caplog.text
    with pytest.raises(InputError, match="no trees"):
        load_tree_text("\n")


def test_load_trees_deep_nesting_round_trips(load_tree_text):
    tree = "(S " * 5000 + "a b" + ")" * 5000
    assert load_tree_text(tree)["tree"] == [tree]


@pytest.mark.slow
def test_load_trees_random_edit_round_trips_or_raises_input_error(load_tree_text):
    rng = random.Random(0)
    for _ in range(150):
        text = list(PENN_TREE)
        for _ in range(2):
            text[rng.randrange(len(text))] = rng.choice(["(", ")", " ", "", "()", "x"])
        try:
            trees = load_tree_text("".join(text))["tree"]
        except InputError as error:
            assert "a.mrg" in str(error)
        else:
            assert load_tree_text("\n".join(trees), has_tags=False)["tree"] == trees


def test_load_trees_directory_of_archives_infers_documents_and_splits(tmp_path):
    names = ["train/a", "train/driving_test", "dev/b", "dev/night_train", "test/c", "test2/d"]
    (tmp_path / "archives").mkdir()
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("(S a b) (S c d)")
    for split in ("train", "dev", "test", "test2"):
        with tarfile.open(tmp_path / "archives" / f"{split}.tar.gz", "w:gz") as archive:
            archive.add(tmp_path / split, split)
    actual = {
        split: load_trees(tmp_path / "archives", split)["document"][::2]
        for split in ("train", "dev", "test", "test2")
    }
    assert actual == {
        "train": ["a", "driving_test"],
        "dev": ["b", "night_train"],
        "test": ["c"],
        "test2": ["d"],
    }
    assert len(set(load_trees(tmp_path / "archives")["document"])) == len(names)


def test_load_trees_pushed_dataset_round_trips(monkeypatch):
    trees = load_trees(TREES, "dev")
    splits = DatasetDict(train=Dataset.from_dict({"text": ["a"]}), validation=trees)
    monkeypatch.setattr("hf_syntax.corpora.hub.load_dataset", lambda *_: splits)
    assert load_trees("me/trees", "dev").to_list() == trees.to_list()
    with pytest.raises(InputError, match="no column 'tree'"):
        load_trees("me/trees", "train")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "split", "expected_counts"),
    [
        ("gum", "train", (177, 10_224, 177_410)),
        ("gum", "dev", (30, 1575, 28_119)),
        ("gum", "test", (30, 1464, 28_397)),
        ("gum", "test2", (26, 1334, 17_799)),
        ("craft/train.tar.gz", None, (60, 18_951, 493_380)),
        ("craft/dev.tar.gz", None, (7, 2780, 67_652)),
        ("craft/test.tar.gz", None, (30, 9099, 232_619)),
        ("masc", None, (52, 4565, 86_382)),  # without 173 markup tokens, such as `(CODE <TURN>)`
    ],
)
def test_load_trees_real_treebank_matches_counts(name, split, expected_counts):
    trees = load_trees(get_shared_path(f"constituency/{name}"), split).to_dict()
    assert (len(set(trees["document"])), len(trees["tree"]), sum(map(len, trees["words"]))) == expected_counts
    assert not [tree for tree in trees["tree"] if "-NONE-" in tree or "(ROOT" in tree or "-SBJ" in tree]
