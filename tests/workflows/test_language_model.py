"""`hf-syntax train-lm` without a pretrained backbone, and its models under Trainer and peft."""

import math

import pytest
import torch
from huggingface_hub import ModelCard
from peft import LoraConfig, PeftModel, get_peft_model
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from hf_syntax import SETConfig, SETForCausalLM, TreeCollator, encode_trees, load_trees
from hf_syntax.cli.recipes import parse_training_arguments
from hf_syntax.workflows.language_model_arguments import LanguageModelArguments
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.commands import (
    assert_identical_weights,
    assert_mentions,
    load_saved_weights,
    load_trainer_state,
    parse_scores,
    read_card,
    read_card_rows,
    read_card_value,
    save_causal_lm,
)
from tests.support.processes import launch_two_ranks
from tests.support.tiny import ROOT, SAMPLE, TREES
from tests.support.training import truncate_run

SIZE_FLAGS = ("--hidden_size", 16, "--num_hidden_layers", 2, "--batch_tokens", 500)
COMMON_FLAGS = ("--train", TREES, "--eval", TREES, "--bf16", False, "--disable_tqdm", True)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train_lm(run_cli, output_directory):
    """A function that trains into `output_directory`. Its flags override the defaults here."""

    def run_training(*flags, size_flags=SIZE_FLAGS, fails=False):
        default_flags = (*COMMON_FLAGS, *size_flags, "--output_dir", output_directory)
        return run_cli("train-lm", *default_flags, *flags, fails=fails)

    return run_training


def read_card_samples(directory):
    return [line for line in read_card(directory).partition("## Samples")[2].splitlines() if "`(" in line]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("set", ("--documents", "--segment_length", 16, "--unrestricted_heads", 1)),
        ("txl-trees", ("--closed_vocabulary",)),
        ("txl-words", ("--bf16", True)),
        ("txl-words", ("--documents",)),
    ],
)
def test_train_lm_any_architecture_learns_and_generates(
    train_lm, run_cli, architecture, flags, output_directory
):
    schedule_flags = ("--max_steps", 24, "--save_steps", 12, "--learning_rate", 2e-2)
    scores = parse_scores(train_lm("--architecture", architecture, *flags, *schedule_flags))
    config = SETConfig.from_pretrained(output_directory)
    assert (config.architecture, config.trained_on_documents) == (architecture, "--documents" in flags)
    assert scores["loss"] < 0.8 * math.log(config.vocab_size)

    stdout = run_cli("generate", "--model", output_directory, "-n", 3, "--max_new_tokens", 30)
    column_counts = [len(line.split("\t")) for line in stdout.split("\n")[:-1]]
    assert column_counts == [2 if config.has_trees else 1] * 3


@pytest.mark.parametrize("subdirectory", ["", "checkpoint-30"], ids=["final_model", "checkpoint"])
def test_lm_card_scores_match_saved_weights(trained_set_directory, subdirectory):
    directory = trained_set_directory / subdirectory
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    total_loss = token_count = word_count = 0
    for row in load_trees(TREES, "dev"):
        input_ids = torch.tensor(tokenizer.encode_tree(row["tree"]))
        logits = model(input_ids[None]).logits[0, :-1]
        total_loss += cross_entropy(logits, input_ids[1:], reduction="sum").item()
        token_count += len(input_ids) - 1
        word_count += len(row["words"])
    eval_results = ModelCard.load(directory / "README.md").data.eval_results
    actual = {result.metric_type: result.metric_value for result in eval_results}
    expected = {"loss": total_loss / token_count, "nats_per_word": total_loss / word_count}
    assert actual == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("subdirectory", ["", "checkpoint-30"], ids=["final_model", "checkpoint"])
def test_lm_card_lists_training_data_and_learning_curve(trained_set_directory, subdirectory):
    rows = read_card_rows(trained_set_directory / subdirectory)
    assert (TREES.name, "75") in [row[1:3] for row in rows]
    logs = load_trainer_state(trained_set_directory / "checkpoint-30")["log_history"]
    (eval_loss,) = (log["eval_loss"] for log in logs if "eval_loss" in log)
    assert any({"30", f"{eval_loss:.3f}"} <= set(row) for row in rows)


@pytest.mark.parametrize("subdirectory", ["", "checkpoint-30"], ids=["final_model", "checkpoint"])
def test_lm_card_by_default_has_no_samples(trained_set_directory, subdirectory):
    """Samples could quote private training text."""
    assert "## Samples" not in read_card(trained_set_directory / subdirectory)


@pytest.mark.slow
def test_lm_card_with_card_samples_flag_has_that_many_samples(train_lm, output_directory):
    train_lm("--max_steps", 1, "--card_samples", 2)
    assert len(read_card_samples(output_directory)) == 2


@pytest.mark.slow
def test_train_lm_saves_checkpoint_with_lowest_eval_loss(train_lm, output_directory, tmp_path):
    (eval_file := tmp_path / "other.ptb").write_text("(FRAG (PP (PP (PP ζζζζ ξξξξ))))")
    scores = parse_scores(train_lm("--eval", eval_file, "--num_train_epochs", 4, "--learning_rate", 2e-2))
    states = map(load_trainer_state, output_directory.glob("checkpoint-*"))
    last_state = max(states, key=lambda state: state["global_step"])
    eval_losses = [log["eval_loss"] for log in last_state["log_history"] if "eval_loss" in log]
    assert len(eval_losses) == 4
    assert scores["loss"] == round(min(eval_losses), 2) < eval_losses[-1] - 0.1
    assert scores["unseen_labels"] == 1  # The training trees have no FRAG.
    best_checkpoint = output_directory / f"checkpoint-{last_state['best_global_step']}"
    assert_identical_weights(load_saved_weights(output_directory), load_saved_weights(best_checkpoint))


@pytest.mark.slow
def test_train_lm_resume_in_later_epoch_matches_uninterrupted_run(train_lm, output_directory):
    flags = ("--max_steps", 12, "--save_steps", 6)
    expected_stdout = train_lm(*flags)
    expected_weights = load_saved_weights(output_directory)
    assert_mentions(train_lm(*flags, fails=True), output_directory, "--overwrite")

    truncate_run(output_directory, 6)
    assert_mentions(train_lm(*flags, "--dropout", 0.3, fails=True), "checkpoint-6", "dropout")
    assert train_lm(*flags) == expected_stdout
    assert_identical_weights(load_saved_weights(output_directory), expected_weights)


@pytest.mark.slow
def test_train_lm_on_two_ranks_matches_one_process_before_and_after_resume(
    train_lm, output_directory, tmp_path
):
    flags = ("--max_steps", 8, "--save_steps", 5, "--dropout", 0, "--optim", "sgd", "--learning_rate", 0.5)
    flags += ("--batch_tokens", 350)
    train_lm(*flags, "--gradient_accumulation_steps", 2)
    script, directory = ROOT / "trainers" / "train_lm.py", tmp_path / "two_ranks"
    for _ in range(2):  # The second launch resumes from step 5.
        launch_two_ranks(script, *COMMON_FLAGS, *SIZE_FLAGS, *flags, "--output_dir", directory)
        assert_close(load_saved_weights(directory), load_saved_weights(output_directory))
        epoch = load_trainer_state(directory / "checkpoint-5")["epoch"]
        assert epoch > 1 and epoch % 1 != 0, "step 5 must be in the middle of an epoch after the first"
        truncate_run(directory, 5)


@pytest.mark.parametrize("merge_lora", [True, False])
def test_train_lm_lora_changes_only_layer_matrices(
    train_lm, trained_set_directory, merge_lora, output_directory
):
    flags = ("--from_pretrained", trained_set_directory, "--lora_rank", 2, "--merge_lora", merge_lora)
    flags += ("--max_steps", 4, "--learning_rate", 1e-2, "--per_device_train_batch_size", 8)
    scores = parse_scores(train_lm(*flags, size_flags=()))
    if merge_lora:
        model = AutoModelForCausalLM.from_pretrained(output_directory)
    else:
        base_model = AutoModelForCausalLM.from_pretrained(trained_set_directory)
        model = PeftModel.from_pretrained(base_model, output_directory).merge_and_unload()

    old_weights = AutoModelForCausalLM.from_pretrained(trained_set_directory).state_dict()
    changed_names = [name for name, weight in model.named_parameters() if not weight.equal(old_weights[name])]
    assert len(changed_names) == 2 * 6  # 2 layers with 6 linear modules each
    assert all(".layers." in name for name in changed_names)
    assert model.lm_head.weight is model.model.embed_tokens.weight

    tokenizer = AutoTokenizer.from_pretrained(output_directory)
    batch = TreeCollator(tokenizer)(encode_trees(load_trees(TREES, "dev"), tokenizer))
    assert model(**batch).loss.item() == pytest.approx(scores["loss"], abs=0.006)
    assert read_card_value(output_directory, "(?i)examples") == "8"


def test_peft_model_generate_matches_base_model(trained_set_directory):
    model = AutoModelForCausalLM.from_pretrained(trained_set_directory)
    expected = model.generate(num_beams=3, max_new_tokens=20)
    peft_model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    assert torch.equal(
        peft_model.generate(input_ids=expected[:, :1], num_beams=3, max_new_tokens=20), expected
    )
    assert peft_model(input_ids=expected, labels=expected).loss.requires_grad


def test_transformers_trainer_weights_do_not_depend_on_collator_or_accumulation(
    trained_set_directory, tmp_path
):
    tokenizer = AutoTokenizer.from_pretrained(trained_set_directory)
    examples = encode_trees(load_trees(TREES, "dev"), tokenizer)

    def train_with_trainer(collator, accumulation_steps):
        model = SETForCausalLM.from_pretrained(trained_set_directory, dropout=0.0)
        assert model.model_card == read_card(trained_set_directory)
        args = TrainingArguments(
            tmp_path,
            max_steps=2,
            optim="sgd",
            learning_rate=0.1,
            use_cpu=True,
            per_device_train_batch_size=10 // accumulation_steps,
            gradient_accumulation_steps=accumulation_steps,
        )
        trainer = Trainer(model, args, collator, train_dataset=examples, eval_dataset=examples)
        initial_loss = trainer.evaluate()["eval_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_loss"] < initial_loss
        assert model.model_card is None  # The card described the weights before training.
        return model.state_dict()

    assert_close(
        train_with_trainer(DataCollatorForLanguageModeling(tokenizer, mlm=False), accumulation_steps=5),
        train_with_trainer(TreeCollator(tokenizer), accumulation_steps=1),
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(ROOT.glob("trainers/lm/*.yaml")), ids=lambda file: file.name)
def test_lm_recipe_in_repository_trains_and_prints_perplexity(recipe, run_cli, tmp_path):
    size_flags = ("--hidden_size", 16, "--intermediate_size", 16)
    if recipe.stem in ("distilgpt2", "smollm2", "english-set"):
        backbone = make_tiny_causal_lm(hidden_size=24, num_attention_heads=12)
        size_flags = ("--from_pretrained", save_causal_lm(backbone, tmp_path / "backbone"))
        size_flags += ("--backbone_cache", tmp_path / "states") * (recipe.stem == "english-set")
    flags = (*COMMON_FLAGS, *size_flags, "--max_steps", 2, "--output_dir", tmp_path / "out")
    scores = parse_scores(run_cli("train-lm", recipe, *flags))
    assert math.log(scores["perplexity"]) == pytest.approx(scores["nats_per_word"], abs=0.006)


def test_lm_recipe_laptop_equals_defaults():
    required_flags, recipe = ["--train", "a", "--output_dir", "b"], ROOT / "trainers" / "lm" / "laptop.yaml"
    recipe_args = parse_training_arguments("", LanguageModelArguments, [str(recipe), *required_flags])
    defaults = parse_training_arguments("", LanguageModelArguments, required_flags).to_dict()
    # A size flag that is not passed takes its default from `SETConfig`.
    differences = {name: value for name, value in recipe_args.to_dict().items() if value != defaults[name]}
    assert differences == {name: getattr(SETConfig, name) for name in differences}


@pytest.mark.parametrize(
    ("flags", "expected_terms"),
    [
        (("--train", SAMPLE / "held-out.txt"), ("held-out.txt, line 1", "bracket")),
        (("--num_attention_heads", 3), ("hidden_size", "num_attention_heads")),
        (("--vocab_size", 50), ("vocab_size", "at least")),
        (("--per_device_train_batch_size", 4), ("--batch_tokens", "--per_device_train_batch_size")),
        (("--lora_rank", 2), ("--lora_rank", "--from_pretrained")),
        (("--retention", "ewc"), ("--retention", "--from_pretrained")),
        (("--learning_rate", "inf", "--optim", "sgd"), ("loss", "nan")),
    ],
    ids=["plain-text", "head_count", "vocab_size", "two_batch_sizes", "lora", "retention", "divergence"],
)
def test_train_lm_invalid_flags_raise_and_save_no_weights(train_lm, flags, expected_terms, tmp_path):
    assert_mentions(train_lm(*flags, fails=True), *expected_terms)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("flags", "expected_terms"),
    [(("--hidden_size", 16), ("hidden_size", 32, 16)), (("--dropout", 2), ("dropout",))],
    ids=["hidden_size", "dropout"],
)
def test_train_lm_from_trained_set_with_invalid_config_flag_raises(
    train_lm, trained_set_directory, flags, expected_terms, tmp_path
):
    message = train_lm("--from_pretrained", trained_set_directory, *flags, size_flags=(), fails=True)
    assert_mentions(message, *expected_terms)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("options", "expected"), [({}, [20, 250, 500]), ({"warmup_steps": 0.05}, [3, 50, 500])]
)
def test_warmup_from_scratch_has_minimum_unless_set(options, expected, tmp_path):
    args = LanguageModelArguments(output_dir=str(tmp_path), train=str(TREES), bf16=False, **options)
    assert list(map(args.get_warmup_steps, [60, 1000, 10_000])) == expected
