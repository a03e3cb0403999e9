"""`hf-syntax train-lm --from_pretrained` on a causal language model, and the commands that use its output."""

import json
import math

import pytest
import torch
from transformers import AutoModelForCausalLM, pipeline

from tests.support.causal_lm import BYTE_TOKENIZER, TEXTS, make_tiny_causal_lm, write_suite
from tests.support.commands import (
    assert_identical_weights,
    assert_mentions,
    load_saved_weights,
    parse_scores,
    read_card,
    read_card_rows,
    run_command,
    save_causal_lm,
)
from tests.support.downstream import write_json_lines
from tests.support.tiny import TREES
from tests.support.training import truncate_run

SENTENCE = "The old ferry left ."
REPLAY_TEXTS = TEXTS[:12]
COMMON_FLAGS = ("--train", TREES, "--bf16", False, "--disable_tqdm", True, "--batch_tokens", 300)
BEAM_FLAGS = ("--beam", 8, "--word_beam", 2)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train_lm(run_cli, tiny_gpt2_directory, output_directory):
    """A function that trains into `output_directory`. Its flags override the defaults here."""
    default_flags = (
        *COMMON_FLAGS,
        "--from_pretrained",
        tiny_gpt2_directory,
        "--output_dir",
        output_directory,
    )
    return lambda *flags, fails=False: run_cli("train-lm", *default_flags, *flags, fails=fails)


@pytest.fixture
def run_with_backbone_set(run_cli, trained_backbone_set_directory):
    return lambda *arguments: run_cli(*arguments, "--model", trained_backbone_set_directory)


@pytest.fixture
def evaluate_backbone_set(run_with_backbone_set):
    return lambda *flags: json.loads(run_with_backbone_set("evaluate", *flags, *BEAM_FLAGS, "--json"))


@pytest.fixture
def sentence_file(tmp_path):
    (file := tmp_path / "sentence.txt").write_text(SENTENCE)
    return file


@pytest.fixture
def replay_file(tmp_path):
    (file := tmp_path / "text.txt").write_text("\n".join(REPLAY_TEXTS), encoding="utf-8")
    return file


@pytest.mark.slow
def test_surprisal_with_backbone_set_scores_every_word(run_with_backbone_set, sentence_file):
    _header, *lines = run_with_backbone_set("surprisal", sentence_file, *BEAM_FLAGS).splitlines()
    rows = [line.split("\t") for line in lines]
    assert [row[2] for row in rows] == SENTENCE.split()
    assert all(0 < float(row[3]) < math.inf for row in rows)


def test_parse_with_backbone_set_keeps_words(run_with_backbone_set, sentence_file):
    tree = run_with_backbone_set("parse", sentence_file, *BEAM_FLAGS)
    assert [token.rstrip(")") for token in tree.split() if not token.startswith("(")] == SENTENCE.split()


@pytest.mark.slow
def test_generate_with_backbone_set_prints_trees(run_with_backbone_set):
    trees = [line.split("\t")[1] for line in run_with_backbone_set("generate", "-n", 2).split("\n")[:-1]]
    assert [(tree[0], tree[-1]) for tree in trees] == [("(", ")")] * 2


def test_text_generation_pipeline_with_backbone_set_closes_tree(trained_backbone_set_directory):
    (output,) = pipeline("text-generation", str(trained_backbone_set_directory))("", max_new_tokens=9)
    assert output["generated_text"].endswith(")")


@pytest.mark.slow
def test_evaluate_perplexity_with_backbone_set_falls_with_more_proposals(
    evaluate_backbone_set, trained_parser_directory
):
    flags = ("perplexity", "--data", TREES / "dev", "--limit", 3, "--proposals", trained_parser_directory)
    few, many = (evaluate_backbone_set(*flags, "--num_proposals", count)["perplexity"] for count in (1, 5))
    assert many < few


def test_evaluate_brackets_with_backbone_set_finds_gold_brackets(
    evaluate_backbone_set, trained_parser_directory
):
    flags = ("--data", TREES / "dev", "--limit", 3, "--proposals", trained_parser_directory)
    assert evaluate_backbone_set("brackets", *flags, "--num_proposals", 5)["f1"] > 20


def test_evaluate_syntaxgym_with_backbone_set_prefers_shorter_region(evaluate_backbone_set, tmp_path):
    item = {"a": ["The"], "b": ["The old ferry"]}
    suite_file = write_suite(tmp_path / "suite.json", ["(1;%a%) < (1;%b%)"], item)
    assert evaluate_backbone_set("syntaxgym", "--data", suite_file)["score"] == 100


@pytest.mark.slow
def test_evaluate_blimp_with_backbone_set_prefers_shorter_sentence(evaluate_backbone_set, tmp_path):
    pair = {"sentence_good": SENTENCE, "sentence_bad": SENTENCE * 3}
    pairs_file = write_json_lines(tmp_path / "pairs.jsonl", [pair])
    assert evaluate_backbone_set("blimp", "--data", pairs_file)["accuracy"] == 100


def test_backbone_by_default_has_half_of_heads_unrestricted(trained_backbone_set_directory):
    config = json.loads((trained_backbone_set_directory / "config.json").read_text())
    assert (config["unrestricted_heads"], config["num_attention_heads"]) == (1, 2)


def test_backbone_by_default_replays_training_sentences(trained_backbone_set_directory):
    rows = read_card_rows(trained_backbone_set_directory)
    assert {("retention", "replay"), ("replay_targets", "original")} <= set(rows)
    assert [row[1:3] for row in rows].count((TREES.name, "75")) == 2  # For training and for replay.


def test_backbone_card_names_base_model_and_max_length(trained_backbone_set_directory, tiny_gpt2_directory):
    assert_mentions(read_card(trained_backbone_set_directory), tiny_gpt2_directory.name, "1,023")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--architecture", "txl-trees", "--bf16", True),
        ("--architecture", "txl-words", "--documents"),
        ("--unrestricted_heads", 1, "--documents", "--dropout", 0.1),
    ],
    ids=["txl-trees", "txl-words", "set"],
)
def test_backbone_any_architecture_continues_training_from_output(
    train_lm, flags, output_directory, tmp_path
):
    flags = (*flags, "--eval", TREES, "--learning_rate", 1e-2)
    initial_loss = parse_scores(train_lm(*flags, "--max_steps", 1))["loss"]
    flags += ("--from_pretrained", output_directory, "--output_dir", tmp_path / "continued")
    assert parse_scores(train_lm(*flags, "--max_steps", 10))["loss"] < initial_loss - 0.3


@pytest.mark.parametrize("train_embeddings", [False, True])
def test_backbone_embeddings_change_only_with_train_embeddings(train_lm, train_embeddings, output_directory):
    train_lm("--max_steps", 2, "--train_embeddings", train_embeddings)
    embeddings = AutoModelForCausalLM.from_pretrained(output_directory).get_input_embeddings().weight
    has_changed = not embeddings.equal(make_tiny_causal_lm().get_input_embeddings().weight)
    assert has_changed == train_embeddings


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_backbone_lora_trains_only_layer_matrices_and_action_head(
    train_lm, model_type, replay_file, output_directory, tmp_path
):
    backbone = make_tiny_causal_lm(model_type)
    flags = ("--from_pretrained", save_causal_lm(backbone, tmp_path / "backbone"), "--lora_rank", 2)
    train_lm(*flags, "--max_steps", 3, "--retention", "ewc", "--replay", replay_file, "--fisher_samples", 2)
    model = AutoModelForCausalLM.from_pretrained(output_directory)
    old_weights, new_weights = backbone.base_model.state_dict(), model.model.backbone.transformer.state_dict()
    changed_names = {name for name, weight in new_weights.items() if not weight.equal(old_weights[name])}
    assert changed_names == {
        name
        for name, weight in old_weights.items()
        if weight.ndim == 2 and name.startswith(("h.", "layers."))
    }
    assert model.lm_head.kinds.weight.any()  # It is initialized to zero.


@pytest.fixture(scope="module")
def measure_forgetting(tmp_path_factory):
    """A function that trains a SET on a backbone that has memorized `REPLAY_TEXTS`.

    It returns the resulting increase of the loss on those texts.
    """
    backbone = make_tiny_causal_lm()
    batches = [torch.tensor([[0, *BYTE_TOKENIZER.encode(text)]]) for text in REPLAY_TEXTS]
    optimizer = torch.optim.Adam(backbone.parameters(), lr=2e-2)
    for input_ids in batches * 15:
        backbone(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    default_flags = ("--from_pretrained", save_causal_lm(backbone, tmp_path_factory.mktemp("backbone")))
    default_flags += (*COMMON_FLAGS, "--max_steps", 20, "--learning_rate", 1e-2)

    def compute_total_loss(model, **kwargs):
        return sum(model(input_ids, labels=input_ids, **kwargs).loss.item() for input_ids in batches)

    def train_and_compare_loss(*flags):
        directory = tmp_path_factory.mktemp("out")
        run_command("train-lm", *default_flags, *flags, "--output_dir", directory)
        model = AutoModelForCausalLM.from_pretrained(directory)
        return compute_total_loss(model, as_backbone=True) - compute_total_loss(backbone)

    return train_and_compare_loss


@pytest.fixture(scope="module")
def forgetting_without_retention(measure_forgetting):
    return measure_forgetting("--retention", "none")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("retention", "flags"),
    [
        ("replay", ("--replay_targets", "labels")),
        ("pcgrad", ("--replay_targets", "original")),
        ("ewc", ("--ewc_lambda", 1e5, "--fisher_samples", 12)),
    ],
)
def test_backbone_retention_halves_forgetting(
    measure_forgetting, forgetting_without_retention, retention, flags, replay_file
):
    forgetting = measure_forgetting("--retention", retention, "--replay", replay_file, *flags)
    assert forgetting < 0.5 * forgetting_without_retention


@pytest.mark.slow
def test_backbone_resume_requires_same_replay_text_and_matches_uninterrupted_run(
    train_lm, replay_file, output_directory
):
    flags = ("--max_steps", 4, "--save_steps", 2, "--retention", "replay", "--replay", replay_file)
    train_lm(*flags)
    expected = load_saved_weights(output_directory)
    truncate_run(output_directory, 2)
    train_lm(*flags)
    assert_identical_weights(load_saved_weights(output_directory), expected)

    truncate_run(output_directory, 2)
    replay_file.write_text("Other words.")
    assert_mentions(train_lm(*flags, fails=True), "checkpoint-2", "replay")


def test_backbone_training_sentence_over_max_length_raises(train_lm, tmp_path):
    backbone_directory = save_causal_lm(make_tiny_causal_lm(n_positions=8), tmp_path / "short")
    assert_mentions(train_lm("--from_pretrained", backbone_directory, fails=True), "sentence", "backbone", 7)


@pytest.mark.slow
def test_backbone_max_length_splits_training_documents_and_limits_parse_input(
    train_lm, run_cli, output_directory, tmp_path
):
    backbone_directory = save_causal_lm(make_tiny_causal_lm(n_positions=100), tmp_path / "short")
    train_lm("--from_pretrained", backbone_directory, "--documents")
    (file := tmp_path / "long.txt").write_text("a " * 100)
    assert_mentions(run_cli("parse", "--model", output_directory, file, fails=True), "sentence", 99)


@pytest.mark.parametrize(
    ("flags", "expected_terms"),
    [
        (("--replay", "a.txt", "--retention", "none"), ("--replay", "--retention")),
        (("--num_hidden_layers", 5), ("num_hidden_layers", 2, 5)),
        (("--segment_length", 64), ("backbone", "segment_length")),
        (("--vocab_size", 500), ("--from_pretrained", "vocabulary")),
        (("--lora_rank", 2, "--merge_lora", False), ("adapter",)),
    ],
    ids=["replay", "num_hidden_layers", "segment_length", "vocab_size", "merge_lora"],
)
def test_backbone_incompatible_flags_raise(train_lm, flags, expected_terms):
    assert_mentions(train_lm(*flags, fails=True), *expected_terms)


@pytest.mark.parametrize("flags", [(), ("--hidden_size", 16)], ids=["default_size", "explicit_size"])
def test_backbone_encoder_model_raises(train_lm, flags, tiny_bert_directory, tmp_path):
    message = train_lm("--from_pretrained", tiny_bert_directory, *flags, fails=True)
    assert_mentions(message, "bert", "causal language model")
    assert not list(tmp_path.rglob("*.safetensors"))
