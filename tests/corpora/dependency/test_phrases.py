from random import Random

import networkx as nx
import pytest

from hf_syntax import InputError, Scorer, load_trees
from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.corpora.conventions import WordConventions
from hf_syntax.corpora.dependency.phrases import lift_nonprojective_arcs
from hf_syntax.corpora.dependency.treebank import read_treebank
from tests.support.commands import read_card_rows
from tests.support.scoring import NARROW_BEAM
from tests.support.tiny import SAMPLE, TREES

TINY_FLAGS = ("--hidden_size", 8, "--num_hidden_layers", 1, "--max_steps", 2, "--bf16", False)


def write_conllu(path, *sentences):
    """Each sentence is rows of `id form upos head`, separated by semicolons. `~` marks `SpaceAfter=No`."""
    blocks = []
    for sentence in sentences:
        rows = (row.split() for row in sentence.split(";"))
        blocks += [
            f"{index}\t{form.strip('~').replace('+', ' ')}\t_\t{upos}\t_\t_\t{head}\tdep\t_\t"
            + ("SpaceAfter=No" if "~" in form else "_")
            for index, form, upos, head in rows
        ] + [""]
    path.write_text("\n".join(blocks), encoding="utf-8")
    return path


@pytest.mark.parametrize(
    ("rows", "expected_tree", "expected_text"),
    [
        (
            "1 Er PRON 2; 2 ist VERB 0; 3-4 im _ _; 3 in ADP 5; 4 dem DET 5; 5 Haus~ NOUN 2; 6 . PUNCT 2",
            "(VERB Er ist (NOUN im Haus) .)",
            "Er ist im Haus.",
        ),
        (
            "1 A DET 2; 2 man NOUN 3; 3 came VERB 0; 4 who PRON 5; 5 sang VERB 2",
            "(VERB (NOUN A man) came (VERB who sang))",
            "A man came who sang",
        ),
        ("1-2 Dame _ _; 1 Da VERB 0; 2 me PRON 1; 3 (eso) PRON 1", "(VERB Dame -LRB-eso-RRB-)", "Dame (eso)"),
        ("1 học+sinh _ 0", "(dep học sinh)", "học sinh"),
        ("1 猫~ NOUN 3; 2 が~ ADP 1; 3 寝た VERB 0", "(VERB (NOUN 猫 が) 寝た)", "猫が寝た"),
    ],
)
def test_read_trees_converts_dependencies(rows, expected_tree, expected_text, tmp_path):
    (tree,) = read_trees(write_conllu(tmp_path / "a.conllu", rows))
    assert (tree.tree, tree.text) == (expected_tree, expected_text)


def lift_one_arc_at_a_time(heads):
    heads = list(heads)
    while True:
        graph = nx.DiGraph([(head, word) for word, head in enumerate(heads)])
        arcs = [
            (abs(head - word), word)
            for word, head in enumerate(heads)
            if head >= 0
            and not set(range(min(head, word) + 1, max(head, word))) <= nx.descendants(graph, head)
        ]
        if not arcs:
            return heads
        _, word = min(arcs)
        heads[word] = heads[heads[word]]


@pytest.mark.parametrize("seed", range(40))
def test_lift_nonprojective_arcs_on_random_tree_gives_projective_tree_of_ancestors(seed):
    rng = Random(seed)
    order = rng.sample(range(size := rng.randint(1, 9)), size)
    heads = [-1] * size
    for rank, word in enumerate(order[1:], 1):
        heads[word] = rng.choice(order[:rank])
    lifted = lift_nonprojective_arcs(heads)
    graph = nx.DiGraph([(head, word) for word, head in enumerate(heads)])
    assert lift_one_arc_at_a_time(lifted) == lifted
    assert lifted.count(-1) == 1
    assert all(head in nx.ancestors(graph, word) for word, head in enumerate(lifted))
    assert (lifted == heads) == (lift_one_arc_at_a_time(heads) == heads)


def test_converted_treebank_has_every_sentence_and_keeps_contractions_whole():
    trees = read_trees(SAMPLE, "train")
    assert [tree.text for tree in trees] == [sentence.text for sentence in read_treebank(SAMPLE, "train")]
    conventions = WordConventions.from_sentences(tree.words for tree in trees)
    assert [conventions.split_chunk(chunk) for chunk in ("don't,", "cannot")] == [["don't", ","], ["cannot"]]


def test_load_trees_with_both_formats_raises(tmp_path):
    write_conllu(tmp_path / "a.conllu", "1 Go VERB 0")
    (tmp_path / "stats.xml").write_text("<treebank></treebank>")
    assert list(load_trees(tmp_path)["tree"]) == ["(VERB Go)"]
    (tmp_path / "b.ptb").write_text("(S (VP Go))")
    with pytest.raises(InputError, match=r"b\.ptb, line 1: .*select one format"):
        load_trees(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("is_frozen", [False, True])
def test_train_lm_on_unspaced_conllu_scores_plain_text(is_frozen, tiny_gpt2_directory, run_cli, tmp_path):
    rows = [
        "1 猫~ NOUN 3; 2 が~ ADP 1; 3 寝た~ VERB 0; 4 。 PUNCT 3",
        "1 犬~ NOUN 3; 2 も~ ADP 1; 3 来た VERB 0",
    ]
    flags = (
        "--from_pretrained",
        tiny_gpt2_directory,
        "--freeze_backbone",
        "--backbone_cache",
        tmp_path / "states",
    )
    flags = (*flags * is_frozen, "--train", write_conllu(tmp_path / "ja.conllu", *rows), "--language", "ja")
    run_cli("train-lm", *flags, *TINY_FLAGS, "--output_dir", tmp_path / "run")
    assert any(row[0] == "Training" and row[-2:] == ("2", "7") for row in read_card_rows(tmp_path / "run"))
    (output,) = Scorer.from_pretrained(tmp_path / "run", **NARROW_BEAM).surprisal("犬が寝た。")
    assert "".join(output.words) == "犬が寝た。"
    assert len(output.surprisals) > 1
    assert output.trees[0].tree.startswith(("(VERB", "(NOUN"))


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--text", "--train"])
def test_train_lm_txl_words_on_plain_text_needs_no_parser(flag, run_cli, tmp_path):
    for split in ("train", "dev"):
        (tmp_path / f"{split}.txt").write_text(" ".join(tree.text for tree in read_trees(TREES, split)))
    flags = (flag, tmp_path / "train.txt", "--eval", tmp_path / "dev.txt", "--tree_cache", tmp_path / "trees")
    flags += (*TINY_FLAGS, "--output_dir", tmp_path / "run")
    assert run_cli("train-lm", *flags, fails=True)
    assert "perplexity" in run_cli("train-lm", *flags, "--architecture", "txl-words")
    sentence_count = str(len(read_trees(TREES, "train")))
    assert any(row[0] == "Training" and sentence_count in row for row in read_card_rows(tmp_path / "run"))
    assert len(Scorer.from_pretrained(tmp_path / "run").surprisal("It didn't rain.")[0].surprisals) == 3
