"""`hf-syntax train-encoder`, from flags and recipes to the saved model."""

import json
import shutil

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForMaskedLM

from hf_syntax import RetentionTrainer
from hf_syntax.cli.recipes import parse_training_arguments
from hf_syntax.workflows.encoder_arguments import EncoderArguments
from tests.support.commands import (
    assert_identical_weights,
    assert_mentions,
    load_saved_weights,
    load_trainer_state,
    parse_scores,
    read_card,
    read_card_rows,
)
from tests.support.processes import launch_two_ranks
from tests.support.tiny import MODEL_TYPES, ROOT, SAMPLE, TOKENIZER, format_conllu_rows, make_tiny_config
from tests.support.training import truncate_run


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def train_encoder(run_cli, tiny_bert_directory, output_directory):
    """A function that trains for 4 steps into `output_directory`. Its flags override the defaults here."""
    default_flags = ("--model", tiny_bert_directory, "--train", SAMPLE, "--output_dir", output_directory)
    default_flags += ("--max_steps", 4, "--fisher_samples", 4, "--bf16", False)
    return lambda *flags, fails=False: run_cli("train-encoder", *default_flags, *flags, fails=fails)


def save_masked_lm(config, directory):
    AutoModelForMaskedLM.from_config(config).save_pretrained(directory)
    TOKENIZER.save_pretrained(directory)
    return directory


def read_eval_logs(checkpoint):
    return [entry for entry in load_trainer_state(checkpoint)["log_history"] if "eval_las" in entry]


def read_syntax_labels(directory):
    return json.loads((directory / "config.json").read_text())["syntax_labels"]


def evaluate_attachment(run_cli, model_directory):
    flags = ("--model", model_directory, "--data", SAMPLE, "--split", "dev", "--json")
    return json.loads(run_cli("evaluate", "attachment", *flags))


def test_train_encoder_logs_improving_eval_scores(trained_encoder_directory):
    first_log, last_log = read_eval_logs(trained_encoder_directory / "checkpoint-60")
    assert {"eval_uas", "eval_perplexity", "eval_phrase_reconstructed_paper_f1"} <= first_log.keys()
    assert first_log["eval_upos"] < last_log["eval_upos"]
    assert min(first_log["eval_las"], last_log["eval_las"]) > 20


def test_train_encoder_by_default_trains_on_and_replays_only_train_split(
    train_encoder, output_directory, monkeypatch
):
    trainer_kwargs, initialize_trainer = {}, RetentionTrainer.__init__

    def record_and_initialize(trainer, *args, **kwargs):
        trainer_kwargs.update(kwargs)
        initialize_trainer(trainer, *args, **kwargs)

    monkeypatch.setattr(RetentionTrainer, "__init__", record_and_initialize)
    train_encoder("--eval", SAMPLE, "--max_steps", 1)

    assert len(trainer_kwargs["train_dataset"]) == len(trainer_kwargs["replay_dataset"]) == 80
    assert trainer_kwargs["replay_dataset"][0]["input_ids"] == TOKENIZER("The kettle whistled.").input_ids
    # The card lists the data for syntax, replay, attachment scores and perplexity.
    sentence_counts = [row[2] for row in read_card_rows(output_directory) if row[1] == SAMPLE.name]
    assert sentence_counts == ["80", "80", "20", "20"]


def test_train_encoder_optimizer_uses_head_learning_rate_and_skips_embeddings(
    train_encoder, spy_on_training_step
):
    trainers = spy_on_training_step(lambda trainer: trainer)
    train_encoder("--max_steps", 1, "--learning_rate", 1e-4, "--head_learning_rate", 2e-3)
    (trainer,) = trainers
    names = {weight: name for name, weight in trainer.model.named_parameters()}
    actual = {
        names[weight]: group["initial_lr"]
        for group in trainer.optimizer.param_groups
        for weight in group["params"]
    }
    assert actual == {
        name: 2e-3 if "syntax_head" in name else 1e-4
        for name in names.values()
        if "word_embeddings" not in name
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "expected_dropout"),
    [(("--max_steps", 5), 0), (("--max_steps", 6), 0.1), (("--max_steps", 1, "--dropout", 0.2), 0.2)],
    ids=["one_epoch", "two_epochs", "explicit"],
)
def test_train_encoder_default_dropout_is_zero_up_to_one_epoch(
    train_encoder, spy_on_training_step, flags, expected_dropout, tmp_path
):
    dropout_by_step = spy_on_training_step(
        lambda trainer: {layer.p for layer in trainer.model.modules() if isinstance(layer, torch.nn.Dropout)}
    )
    base_directory = save_masked_lm(make_tiny_config(dropout=0.1), tmp_path / "base")
    train_encoder("--model", base_directory, "--retention", "none", "--save_strategy", "no", *flags)
    assert dropout_by_step == [{expected_dropout}] * flags[1]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.parametrize(
    "flags", [["--bf16"], ["--retention", "ewc", "--lora_rank", 2]], ids=["bf16", "lora"]
)
def test_train_encoder_any_architecture_saves_the_model_it_scored(
    train_encoder, run_cli, model_type, flags, output_directory, tmp_path
):
    base_directory = save_masked_lm(make_tiny_config(model_type), tmp_path / "base")
    scores = parse_scores(train_encoder("--model", base_directory, "--eval", SAMPLE, *flags))
    expected_ratio = scores["perplexity"] / scores["perplexity_before"]
    assert scores["perplexity_ratio"] == pytest.approx(expected_ratio, abs=0.006)
    assert evaluate_attachment(run_cli, output_directory)["las"] == pytest.approx(scores["las"], abs=0.006)
    _, loading_info = AutoModelForMaskedLM.from_pretrained(output_directory, output_loading_info=True)
    assert not loading_info["missing_keys"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", [[], ["--retention", "ewc"], ["--lora_rank", 2]], ids=["pcgrad", "ewc", "lora"]
)
def test_train_encoder_resumes_only_same_command_and_matches_uninterrupted_run(
    train_encoder, flags, output_directory, tmp_path
):
    flags = ["--save_steps", 2, "--eval", SAMPLE, *flags]
    expected_stdout = train_encoder(*flags)
    expected_weights = load_saved_weights(output_directory)
    assert_mentions(train_encoder(*flags, fails=True), output_directory, "--overwrite")

    truncate_run(output_directory, 4)
    (output_directory / "checkpoint-4" / "trainer_state.json").unlink()  # As if killed while saving it.
    checkpoint, other_treebank = output_directory / "checkpoint-2", tmp_path / "other.conllu"
    other_treebank.write_text(format_conllu_rows((1, "Gulls", 2, "nsubj"), (2, "cry", 0, "root")))
    for name, value in {"learning_rate": 0.5, "train": other_treebank}.items():
        assert_mentions(train_encoder(*flags, f"--{name}", value, fails=True), checkpoint, name)

    modification_time = (checkpoint / "README.md").stat().st_mtime_ns
    assert train_encoder(*flags) == expected_stdout
    assert (checkpoint / "README.md").stat().st_mtime_ns == modification_time
    assert_identical_weights(load_saved_weights(output_directory), expected_weights)


@pytest.mark.slow
def test_train_encoder_overwrite_deletes_old_adapter_and_checkpoints(train_encoder, output_directory):
    train_encoder("--lora_rank", 2, "--merge_lora", False)
    assert (output_directory / "adapter_config.json").exists()
    train_encoder("--overwrite", "--max_steps", 2)
    assert not list(output_directory.rglob("adapter*"))
    assert [checkpoint.name for checkpoint in output_directory.glob("checkpoint-*")] == ["checkpoint-2"]


@pytest.mark.slow
def test_train_encoder_load_best_model_at_end_saves_best_weights_and_step(train_encoder, output_directory):
    # The lowest UAS counts as best, so that the best checkpoint is not the last one.
    flags = ("--metric_for_best_model", "uas", "--greater_is_better", False, "--save_steps", 1)
    train_encoder("--eval", SAMPLE, "--load_best_model_at_end", *flags)
    best_step = min(read_eval_logs(output_directory / "checkpoint-4"), key=lambda log: log["eval_uas"])[
        "step"
    ]
    assert best_step < 4
    assert_mentions(read_card(output_directory), f"step {best_step}")
    expected = load_saved_weights(output_directory / f"checkpoint-{best_step}")
    assert_identical_weights(load_saved_weights(output_directory), expected)


def test_train_encoder_from_trained_model_keeps_label_order(
    train_encoder, trained_encoder_directory, output_directory, tmp_path
):
    treebank = tmp_path / "new.conllu"
    treebank.write_text(format_conllu_rows((1, "a", 0, "root"), (2, "b", 1, "aaa")))
    flags = ("--train", treebank, "--task", "ud", "main_sub", "coord")
    train_encoder("--model", trained_encoder_directory, *flags)
    old_labels = read_syntax_labels(trained_encoder_directory)
    expected = {"coord": ["other"], "main_sub": old_labels["main_sub"], "ud": [*old_labels["ud"], "aaa"]}
    assert read_syntax_labels(output_directory) == expected


@pytest.mark.slow
def test_train_encoder_on_two_ranks_matches_one_process(train_encoder, output_directory, tmp_path):
    base_directory = save_masked_lm(make_tiny_config(dropout=0.0), tmp_path / "base")
    flags = ("--model", base_directory, "--train", SAMPLE, "--eval", SAMPLE, "--max_steps", 4)
    flags += ("--optim", "sgd", "--head_learning_rate", 0.3)
    expected_stdout = train_encoder(*flags)
    flags += ("--per_device_train_batch_size", 8, "--output_dir", tmp_path / "two_ranks")
    result = launch_two_ranks(ROOT / "trainers" / "train_encoder.py", *flags)
    assert expected_stdout.splitlines()[0] in result.stdout
    assert_close(load_saved_weights(tmp_path / "two_ranks"), load_saved_weights(output_directory))


def test_train_encoder_nan_loss_raises_and_saves_no_weights(train_encoder, tmp_path):
    assert_mentions(train_encoder("--learning_rate", "inf", "--optim", "sgd", fails=True), "loss", "nan")
    assert not list(tmp_path.rglob("*.safetensors"))


def test_train_encoder_missing_replay_file_raises(train_encoder, tmp_path):
    file = tmp_path / "missing.txt"
    assert_mentions(train_encoder("--replay", file, fails=True), file, "no such file")


def test_train_encoder_base_model_without_mlm_head_raises(train_encoder, tiny_bert_directory, tmp_path):
    base_directory = shutil.copytree(tiny_bert_directory, tmp_path / "base")
    AutoModel.from_pretrained(tiny_bert_directory).save_pretrained(base_directory)
    assert_mentions(train_encoder("--model", base_directory, fails=True), base_directory, "masked", "head")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(ROOT.glob("trainers/*.yaml")), ids=lambda file: file.name)
def test_recipe_in_repository_trains_and_prints_scores_of_saved_model(
    recipe, run_cli, tiny_bert_directory, tmp_path
):
    flags = ("--model", tiny_bert_directory, "--train", SAMPLE, "--eval", SAMPLE, "--replay", SAMPLE)
    flags += ("--max_steps", 2, "--fisher_samples", 2, "--output_dir", tmp_path)
    scores = parse_scores(run_cli("train-encoder", recipe, *flags))
    assert evaluate_attachment(run_cli, tmp_path)["uas"] == pytest.approx(scores["uas"], abs=0.006)


def test_recipe_values_get_the_types_of_their_flags(tmp_path):
    """YAML itself would read `1e-5` as a string and `no` as a boolean."""
    lines = ["train: a", "output_dir: b", "learning_rate: 1e-5", "save_strategy: no", "task: [coord, ud]"]
    lines += ["bf16: false", "replay:", "lr_scheduler_kwargs: {power: 2}"]
    (recipe := tmp_path / "a.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    args = parse_training_arguments("", EncoderArguments, [str(recipe)])
    assert (args.learning_rate, args.save_strategy, args.task) == (1e-5, "no", ["coord", "ud"])
    assert (args.bf16, args.replay, args.lr_scheduler_kwargs) == (False, None, {"power": 2})


def test_recipe_value_is_overridden_by_flag(tmp_path):
    (recipe := tmp_path / "a.yaml").write_text("train: a\noutput_dir: b\nseed: 1")
    assert parse_training_arguments("", EncoderArguments, [str(recipe), "--seed", "2"]).seed == 2


@pytest.mark.parametrize(
    ("text", "expected_term"),
    [
        ("seed: 1\nlearning_rat: 1", "learning_rat"),
        ("seed: 1\nseed: 2", "seed"),
        ("seed: 1\n\ttask: ud", "YAML"),
    ],
    ids=["unknown_key", "duplicate_key", "syntax_error"],
)
def test_recipe_invalid_line_raises_with_file_and_line(run_cli, text, expected_term, tmp_path):
    (recipe := tmp_path / "a.yaml").write_text(text)
    assert_mentions(run_cli("train-encoder", recipe, fails=True), "a.yaml, line 2", expected_term)
