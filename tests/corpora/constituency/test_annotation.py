"""Treebank annotation must not become a word or a phrase."""

import json

import pytest

from hf_syntax import InputError, load_trees


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="a.mrg"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "( (IP-MAT (NP-SBJ;{DOG} *pro*) (PP (NP;* (N 骨)) (P を)) (NP-OB1 *を*)"
            " (VB 埋め) (AXD た)) (ID 7_dog;JP))",
            "(IP (PP (NP 骨) を) 埋め た)",
        ),
        (
            "( (CODE <P_9>))\n( (IP-MAT (CODE {COM:torn}) (NP-SBJ (PRO he)) (VBD saide) (CP-THT (C 0)"
            " (IP-SUB (NP-SBJ *con*) (VB *) (ADV so)))) (ID TALE,9.1))",
            "(IP (NP he) saide (CP (IP so)))",
        ),
        (
            "*x* a notice *x*\n( (S (NP-SBJ-2 Her son) (VP said"
            " (SBAR 0 (S (NP-SBJ *-2) (VP won (NP *T*-1)))) today) .))",
            "(S (NP Her son) (VP said (SBAR (S (VP won))) today) .)",
        ),
        ("(S1 (S (NP (PRP We)) (VP (VBD won))))", "(S (NP We) (VP won))"),
        ("(ROOT ( (NP (DT a) (NN cat))) (VP (VBD sat)))", "(X (X (NP a cat)) (VP sat))"),
        ("(S (NP (CD 1\\/2)) (VP (VBD won) (CODE <pause>)))", "(S (NP 1/2) (VP won))"),
    ],
    ids=["keyaki", "historical", "untagged", "bllip", "nested wrapper", "penn escapes"],
)
def test_load_trees_annotated_tree_removes_annotation(write_file, text, expected):
    assert load_trees(write_file(text))["tree"] == [expected]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("( (S (NP-SBJ (CD 0)) (VP (VBZ is) (JJ *very*) (SYM *))))", ["0", "is", "*very*", "*"]),
        ("(S (NP 0 degrees) (VP is (NP *) cold))", ["0", "degrees", "is", "*", "cold"]),
        ("(S (SYM \\) (NN a))", ["\\", "a"]),
    ],
)
def test_load_trees_words_resembling_traces_are_preserved(write_file, text, words):
    assert load_trees(write_file(text))["words"] == [words]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(S (VP (ADV 0=Gern) (VVINF 3=lesen)) (VMFIN 1=will) (PPER 2=er))", "line 1: .*discbracket"),
        ("(S (NN a))\n(S (SYM ;\\)) (VB go))", "line 2 escapes a bracket with a backslash"),
        ("(S (NP (N giáo viên)) (VP (V viết) (NP (N thư))))", "'giáo viên' may be one word"),
        (
            "(S (NP the old dog) ran)\n(S (NP (DT a) (NN cat)) (VBD sat))",
            "line 2: this tree has part-of-speech",
        ),
    ],
)
def test_load_trees_unsupported_layout_raises_with_layout_name(write_file, text, message):
    with pytest.raises(InputError, match=message):
        load_trees(write_file(text))


def test_load_trees_has_tags_joins_syllables(write_file):
    (row,) = load_trees(write_file("(S (NP (N giáo viên)) (V viết))"), has_tags=True)
    assert (row["words"], row["tags"]) == (["giáo\N{NO-BREAK SPACE}viên", "viết"], ["N", "V"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gold", "proposal", "expected"),
    [
        ("(ROOT (S (NP (PRP We)) (VP (VBD won))))", "(S1 (S (NP (PRP We)) (VP (VBD won))))", 100),
        ("(TOP (NP (PRP We)) (VP (VBD won)))", "(TOP (NP (PRP We)) (ADVP (VBD won)))", 50),
    ],
)
def test_bracket_f1_wrapper_node_is_ignored(
    run_cli, trained_set_directory, write_file, gold, proposal, expected
):
    flags = ("--data", write_file(gold), "--proposals", write_file(proposal, "b.mrg"), "--json")
    assert (
        json.loads(run_cli("evaluate", "brackets", "--model", trained_set_directory, *flags))["f1"]
        == expected
    )
