"""`hf-syntax train-lm --freeze_backbone`, and the commands that use its output."""

import json
import math
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, TokenizersBackend, pipeline

from hf_syntax import Scorer
from hf_syntax.corpora.constituency.brackets import get_words, parse_tree
from hf_syntax.models.set.frozen import FrozenBackbone
from hf_syntax.workflows import backbone_cache
from tests.support.causal_lm import TEXTS, make_tiny_causal_lm, write_suite
from tests.support.commands import (
    assert_identical_weights,
    assert_mentions,
    load_saved_weights,
    parse_scores,
    read_card,
)
from tests.support.scoring import NARROW_BEAM, NARROW_BEAM_FLAGS, run_evaluation
from tests.support.tiny import TREES
from tests.support.training import truncate_run

pytestmark = pytest.mark.slow
SENTENCE = "The ferry didn't leave, she said."


@pytest.fixture
def train_lm(run_cli, tiny_gpt2_directory, tmp_path):
    """A function that trains into `tmp_path / "out"`. Its flags override the defaults here."""
    flags = ("--train", TREES, "--from_pretrained", tiny_gpt2_directory, "--freeze_backbone", "--bf16", False)
    flags += ("--hidden_size", 8, "--num_hidden_layers", 1, "--batch_tokens", 300, "--max_steps", 4)
    flags += (
        "--backbone_cache",
        tmp_path / "states",
        "--output_dir",
        tmp_path / "out",
        "--disable_tqdm",
        True,
    )
    return lambda *overrides, fails=False: run_cli("train-lm", *flags, *overrides, fails=fails)


@pytest.fixture
def computed_sequences(monkeypatch):
    """The sequences whose states are written to the cache."""
    sequences, iter_states = [], FrozenBackbone.iter_states

    def record_sequences(backbone, block, *arguments):
        if isinstance(block, list) and len(block) > 1:
            sequences.extend(block)
        return iter_states(backbone, block, *arguments)

    monkeypatch.setattr(FrozenBackbone, "iter_states", record_sequences)
    return sequences


def test_frozen_training_lowers_loss_and_records_backbone(
    train_lm, trained_frozen_set_directory, tiny_gpt2_directory
):
    untrained_loss = parse_scores(train_lm("--eval", TREES, "--learning_rate", 1e-9))["loss"]
    state = json.loads((trained_frozen_set_directory / "checkpoint-60/trainer_state.json").read_bytes())
    assert state["best_metric"] < untrained_loss - 1
    config = json.loads((trained_frozen_set_directory / "config.json").read_bytes())
    assert config["action_order"] == "left-corner"
    assert config["frozen_backbone"]["name"] == str(tiny_gpt2_directory)
    card = read_card(trained_frozen_set_directory)
    assert_mentions(card, "frozen", "left-corner", tiny_gpt2_directory.name)
    assert str(tiny_gpt2_directory.parent) not in card


def test_backbone_cache_is_reused_across_orders_and_added_text(
    train_lm, computed_sequences, tmp_path, monkeypatch
):
    monkeypatch.setattr(backbone_cache, "MEAN_BLOCK_SENTENCES", 8)
    train_lm()
    sentence_count = len(computed_sequences)
    assert sentence_count > 60
    train_lm("--action_order", "top-down", "--output_dir", tmp_path / "top-down")
    assert len(computed_sequences) == sentence_count
    shutil.copytree(TREES / "train", tmp_path / "trees")
    (tmp_path / "trees/added.ptb").write_text("(S (NP It) (VP sank) .)")
    train_lm("--train", tmp_path / "trees", "--output_dir", tmp_path / "more")
    assert 0 < len(computed_sequences) - sentence_count < sentence_count / 2


def test_frozen_training_resumes_to_identical_weights(train_lm, tmp_path):
    train_lm("--save_steps", 2)
    expected = load_saved_weights(tmp_path / "out")
    truncate_run(tmp_path / "out", 2)
    train_lm("--save_steps", 2)
    assert_identical_weights(load_saved_weights(tmp_path / "out"), expected)


def test_frozen_training_in_mixed_precision_approximates_float32(train_lm, tmp_path):
    expected = parse_scores(train_lm("--eval", TREES))["loss"]
    flags = ("--eval", TREES, "--bf16", True, "--use_cpu", "--output_dir", tmp_path / "bf16")
    assert parse_scores(train_lm(*flags))["loss"] == pytest.approx(expected, abs=0.05)


def test_frozen_training_continues_from_frozen_set(run_cli, trained_frozen_set_directory, tmp_path):
    flags = ("--from_pretrained", trained_frozen_set_directory, "--train", TREES, "--max_steps", 2)
    run_cli(
        "train-lm",
        *flags,
        "--bf16",
        False,
        "--backbone_cache",
        tmp_path / "states",
        "--output_dir",
        tmp_path / "out",
    )
    before, after = map(load_saved_weights, (trained_frozen_set_directory, tmp_path / "out"))
    assert torch.equal(before["model.conditioner.feature_stds"], after["model.conditioner.feature_stds"])
    assert not torch.equal(before["lm_head.classes.weight"], after["lm_head.classes.weight"])


def test_frozen_training_on_text_reads_original_spacing(
    train_lm, trained_parser_directory, computed_sequences, tmp_path
):
    (tmp_path / "text.txt").write_text(text := "The ferry left , and/or it “sank”.\n", encoding="utf-8")
    train_lm(
        "--text",
        tmp_path / "text.txt",
        "--parser",
        trained_parser_directory,
        "--tree_cache",
        tmp_path / "trees",
        "--parse_workers",
        1,
    )
    tokenizer = Scorer.from_pretrained(tmp_path / "out").tokenizer
    assert text.strip() in [tokenizer.decode_text(ids) for ids in computed_sequences]


def test_frozen_training_accepts_unigram_tokenizer_and_recurrent_backbone(train_lm, tmp_path):
    backend = Tokenizer(models.Unigram())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.UnigramTrainer(
        vocab_size=200, special_tokens=["<s>", "<unk>"], unk_token="<unk>", show_progress=False
    )
    backend.train_from_iterator([*TEXTS, *(file.read_text() for file in TREES.rglob("*.ptb"))], trainer)
    tokenizer = TokenizersBackend(tokenizer_object=backend, bos_token="<s>", unk_token="<unk>")
    make_tiny_causal_lm("mamba", tokenizer).save_pretrained(tmp_path / "mamba")
    tokenizer.save_pretrained(tmp_path / "mamba")
    train_lm("--from_pretrained", tmp_path / "mamba")
    scorer = Scorer.from_pretrained(tmp_path / "out", **NARROW_BEAM)
    (output,) = scorer.surprisal("The ferry left.")
    assert get_words(parse_tree(output.trees[0].tree)) == ["The", "ferry", "left", "."]
    with pytest.raises(ValueError, match="cannot represent '鳥'"):
        scorer.surprisal("The 鳥 left.")


@pytest.mark.parametrize(
    ("flags", "terms"),
    [
        (("--documents",), ("--documents", "frozen")),
        (("--lora_rank", 4), ("--lora_rank", "frozen")),
        (("--retention", "ewc"), ("--retention", "frozen")),
        (("--architecture", "txl-words"), ("txl-words", "frozen")),
        (("--feature_dropout", 1), ("feature_dropout",)),
        (("--freeze_backbone", False), ("--backbone_cache", "--freeze_backbone")),
        (("--from_pretrained", ""), ("--freeze_backbone", "--from_pretrained")),
    ],
)
def test_frozen_training_with_incompatible_flag_raises(train_lm, flags, terms):
    assert_mentions(train_lm(*flags, fails=True), *terms)


def test_frozen_training_with_unwritable_cache_raises(train_lm, tmp_path):
    (tmp_path / "states").touch()
    assert "cannot be saved" in train_lm(fails=True)


def test_commands_accept_frozen_set(
    run_cli, trained_frozen_set_directory, trained_parser_directory, tmp_path
):
    model = ("--model", trained_frozen_set_directory)
    (text_file := tmp_path / "text.txt").write_text(f"{SENTENCE}\nIt sank.\n")
    outputs = {
        context: list(
            map(
                json.loads,
                run_cli(
                    "surprisal", text_file, *model, "--json", "--context", context, *NARROW_BEAM_FLAGS
                ).splitlines(),
            )
        )
        for context in ("sentence", "document")
    }
    assert outputs["sentence"][0]["surprisals"] == pytest.approx(
        outputs["document"][0]["surprisals"], abs=1e-3
    )
    assert outputs["sentence"][1]["total"] != pytest.approx(outputs["document"][1]["total"], abs=0.01)
    tree = run_cli("parse", text_file, *model, *NARROW_BEAM_FLAGS).splitlines()[0]
    assert tree == outputs["sentence"][0]["tree"]
    assert get_words(parse_tree(tree)) == ["The", "ferry", "did", "n't", "leave", ",", "she", "said", "."]
    assert pipeline("constituency-parsing", model=str(model[1]), **NARROW_BEAM)(SENTENCE) == tree

    flags = (*model, "--data", TREES / "dev", "--limit", 3, *NARROW_BEAM_FLAGS)
    for proposals in ((), ("--proposals", trained_parser_directory, "--num_proposals", 5)):
        assert run_evaluation(run_cli, "brackets", *flags, *proposals)["f1"] > 0
        assert (
            1
            < run_evaluation(run_cli, "perplexity", *flags, *proposals, "--context", "document")["perplexity"]
            < math.inf
        )
    suite = write_suite(
        tmp_path / "a.json",
        ["(2;%long%) > (2;%short%)"],
        {"long": ["It", "sank and sank ."], "short": ["It", "."]},
    )
    assert run_evaluation(run_cli, "syntaxgym", *model, "--data", suite, *NARROW_BEAM_FLAGS)["score"] == 100


@pytest.mark.parametrize("flags", [("--count", 4), ("--beams", 3, "--count", 2)])
@pytest.mark.parametrize("prompt", ["(S (NP The ferry)", "The ferry", "The ferry didn't"])
def test_generate_with_frozen_set_continues_prompt(run_cli, trained_frozen_set_directory, prompt, flags):
    arguments = (
        "--model",
        trained_frozen_set_directory,
        "--prompt",
        prompt,
        "--max_new_tokens",
        30,
        "--json",
    )
    samples = list(map(json.loads, run_cli("generate", *arguments, *flags, "--seed", 0).splitlines()))
    assert len(samples) == flags[-1]
    for sample in samples:
        assert sample["text"].startswith(prompt.removeprefix("(S (NP ").removesuffix(")"))
        assert "".join(get_words(parse_tree(sample["tree"]))) == sample["text"].replace(" ", "")


def test_frozen_set_in_bfloat16_approximates_float32(trained_frozen_set_directory):
    totals = [
        Scorer.from_pretrained(trained_frozen_set_directory, dtype=dtype).surprisal(SENTENCE)[0].total
        for dtype in ("float32", "bfloat16")
    ]
    assert totals[1] == pytest.approx(totals[0], rel=0.03)
    assert (
        AutoModelForCausalLM.from_pretrained(trained_frozen_set_directory, dtype=torch.bfloat16)
        .generate(max_new_tokens=5)
        .shape[1]
        >= 4
    )


@pytest.mark.parametrize("source", ["scratch", "backbone"])
@pytest.mark.parametrize("documents", [False, True])
def test_left_corner_training_gives_model_that_parses_and_generates(
    run_cli, tiny_gpt2_directory, tmp_path, source, documents
):
    flags = ("--from_pretrained", tiny_gpt2_directory) if source == "backbone" else ("--hidden_size", 8)
    flags += ("--train", TREES, "--action_order", "left-corner", "--documents", documents, "--max_steps", 2)
    run_cli("train-lm", *flags, "--bf16", False, "--output_dir", tmp_path)
    scorer = Scorer.from_pretrained(tmp_path, **NARROW_BEAM)
    outputs = scorer.surprisal(["It sank.", "The ferry left."], "document" if documents else "sentence")
    assert get_words(parse_tree(outputs[1].trees[0].tree)) == ["The", "ferry", "left", "."]
    proposals = [[tree.tree for tree in output.trees] for output in outputs]
    words = [["It", "sank", "."], ["The", "ferry", "left", "."]]
    _, ranking = scorer.word_scorer.rerank(
        [words] if documents else [[sentence] for sentence in words], proposals
    )
    assert dict(ranking) == pytest.approx(dict(outputs[1].trees), abs=1e-3)
    sample = json.loads(
        run_cli("generate", "--model", tmp_path, "--count", 1, "--max_new_tokens", 12, "--json", "--seed", 0)
    )
    assert parse_tree(sample["tree"])
