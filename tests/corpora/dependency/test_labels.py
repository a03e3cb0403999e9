from collections import Counter
from random import Random

import pytest

from hf_syntax import InputError, syntax_labels
from hf_syntax.corpora.dependency.labels import SYNTAX_TASKS, UNIVERSAL_RELATIONS
from hf_syntax.corpora.dependency.treebank import read_treebank
from tests.support.tiny import get_shared_path, sample_heads

# Table 1 of Iwamoto et al. (2023), with the relations that UD English EWT gives its words.
TABLE_1 = """
    word     head ud        deprel phrase main_sub coord
    We       3    nsubj     nsubj  nsubj  main     other
    still    3    advmod    advmod advmod main     other
    have     0    root      root   root   main     other
    the      5    det       det    obj    main     child
    traders  3    obj       obj    obj    main     conj
    and      7    cc        cc     obj    main     cc
    books    5    conj      obj    obj    main     conj
    that     10   obj       obj    obj    sub      other
    you      10   nsubj     nsubj  nsubj  sub      other
    provided 5    acl:relcl acl    acl    sub      other
    last     12   amod      amod   obl    sub      other
    week     10   obl:tmod  obl    obl    sub      other
    .        3    punct     punct  punct  main     other
"""


@pytest.mark.parametrize("task", SYNTAX_TASKS)
def test_syntax_labels_paper_example_matches_table_1(task):
    columns = {name: cells for name, *cells in zip(*map(str.split, TABLE_1.strip().split("\n")), strict=True)}
    assert syntax_labels(list(map(int, columns["head"])), columns["ud"], task) == columns[task]


def test_deprel_labels_conjunct_of_root_is_root():
    assert syntax_labels([0, 3, 1], ["root", "cc", "conj"], "deprel") == ["root", "cc", "root"]


def test_coord_labels_fixed_conjunction_is_cc():
    labels = syntax_labels([0, 5, 2, 2, 1], ["root", "cc", "fixed", "fixed", "conj"], "coord")
    assert labels == ["conj", "cc", "cc", "cc", "conj"]


@pytest.mark.parametrize("seed", range(20))
def test_syntax_labels_random_tree_propagates_sub_to_dependents(seed):
    rng = Random(seed)
    heads = sample_heads(rng, rng.randint(1, 30))
    deprels = [rng.choice(UNIVERSAL_RELATIONS) for _ in heads]
    labels = {task: syntax_labels(heads, deprels, task) for task in SYNTAX_TASKS}
    assert {len(column) for column in labels.values()} == {len(heads)}
    for head, label in zip(heads, labels["main_sub"], strict=True):
        assert not head or labels["main_sub"][head - 1] == "main" or label == "sub"


@pytest.mark.parametrize(
    ("heads", "task", "message"),
    [([2, 1], "phrase", "cycle"), ([0], "ud", "1 heads but 2"), ([0, 1], "main/sub", "unknown task")],
)
def test_syntax_labels_invalid_arguments_raise(heads, task, message):
    with pytest.raises(InputError, match=message):
        syntax_labels(heads, ["conj", "conj"], task)


@pytest.mark.slow
def test_syntax_labels_ewt_matches_label_counts():
    treebank = read_treebank(get_shared_path("ud-ewt"), "dev")
    counts = {
        task: Counter(
            label for sentence in treebank for label in syntax_labels(sentence.heads, sentence.deprels, task)
        )
        for task in ("main_sub", "coord")
    }
    assert counts["main_sub"] == {"main": 16_906, "sub": 8_243}
    assert counts["coord"] == {"other": 19_450, "child": 3_244, "conj": 1_647, "cc": 808}
