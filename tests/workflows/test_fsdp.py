"""Under FSDP2, the training commands give the same results as in one process."""

import json
import re

import pytest
from accelerate import FullyShardedDataParallelPlugin
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from hf_syntax.errors import InputError
from hf_syntax.models.set import packing
from hf_syntax.trainers.sharding import check_fsdp_plugin
from tests.support import sharded_set
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.commands import (
    assert_identical_weights,
    assert_mentions,
    load_saved_weights,
    load_trainer_state,
    read_card,
    save_causal_lm,
)
from tests.support.processes import LAUNCH, find_free_port, launch_two_ranks, run_python
from tests.support.set_models import collate_rows, compute_gradients, make_tiny_set
from tests.support.tiny import ROOT, SAMPLE, TREES, requires_cuda

pytestmark = pytest.mark.slow

COMMAND = ("train-lm", "--train", TREES, "--eval", TREES, "--card_samples", 2)
RUN_FLAGS = ("--max_steps", 4, "--save_strategy", "steps", "--save_steps", 2, "--logging_steps", 2)
RUN_FLAGS += ("--per_device_train_batch_size", 4, "--bf16", False, "--disable_tqdm", True)
COMMAND += RUN_FLAGS
SCRATCH_FLAGS = ("--hidden_size", 16, "--num_hidden_layers", 2)
# Adam and clipping would normalize a wrongly scaled gradient. Under SGD it changes the weights.
SGD_FLAGS = ("--optim", "sgd", "--max_grad_norm", 0, "--learning_rate", 0.01, "--dropout", 0)
ADAM_COMMAND = (*COMMAND, *SCRATCH_FLAGS, "--dropout", 0.1, "--bf16", True, "--use_cpu")


@pytest.fixture(scope="module")
def sgd_commands(tiny_gpt2_directory, tmp_path_factory):
    llama = make_tiny_causal_lm("llama", tie_word_embeddings=False)
    llama_directory = save_causal_lm(llama, tmp_path_factory.mktemp("tiny-llama"))
    model_flags = {
        "scratch": (*SCRATCH_FLAGS, "--load_best_model_at_end", "--greater_is_better", True),
        "tied-lora": ("--from_pretrained", tiny_gpt2_directory, "--lora_rank", 2),
        "ewc": ("--from_pretrained", tiny_gpt2_directory, "--retention", "ewc", "--fisher_samples", 4),
        "untied": ("--from_pretrained", llama_directory, "--train_embeddings", True),
        "frozen": (
            *SCRATCH_FLAGS,
            "--from_pretrained",
            tiny_gpt2_directory,
            "--freeze_backbone",
            "--feature_dropout",
            0,
            "--backbone_cache",
            tmp_path_factory.mktemp("states"),
        ),
    }
    return {name: (*COMMAND, *SGD_FLAGS, "--use_cpu", *flags) for name, flags in model_flags.items()}


@pytest.fixture(scope="module")
def encoder_commands(tiny_bert_directory, abstracts_file):
    common = ("--model", tiny_bert_directory, *RUN_FLAGS, *SGD_FLAGS, "--use_cpu")
    encoder = ("train-encoder", "--train", SAMPLE, "--eval", SAMPLE, *common)
    return {
        "encoder": encoder,
        "encoder-ewc-lora": (*encoder, "--retention", "ewc", "--fisher_samples", 4, "--lora_rank", 2),
        "parser": ("train-parser", "--train", TREES, "--eval", TREES, "--retention", "replay", *common),
        "keyphrases": ("train-keyphrases", "--train", abstracts_file, *common),
    }


@pytest.fixture(scope="module")
def sharded_runs_directory(sgd_commands, encoder_commands, tmp_path_factory):
    """The outputs of all commands, from one launch of two CPU ranks."""
    directory = tmp_path_factory.mktemp("sharded")
    commands = {
        name: (*command, "--gradient_accumulation_steps", 2)
        for name, command in (sgd_commands | encoder_commands).items()
    }
    commands["encoder-bf16"] = (
        *encoder_commands["encoder"],
        "--gradient_accumulation_steps",
        2,
        "--bf16",
        True,
    )
    commands["tied-lora-bf16"] = (*commands["tied-lora"], "--bf16", True)
    encoder_command = (*encoder_commands["encoder"], "--optim", "adamw_torch", "--dropout", 0.1)
    for prefix, command in {"": ADAM_COMMAND, "encoder-": encoder_command}.items():
        commands[f"{prefix}uninterrupted"] = command
        checkpoint = directory / f"{prefix}uninterrupted" / "checkpoint-2"
        commands[f"{prefix}resumed"] = (*command, "--resume_from_checkpoint", checkpoint)
    arguments = [[*command, "--output_dir", directory / name] for name, command in commands.items()]
    (file := directory / "commands.json").write_text(json.dumps([list(map(str, row)) for row in arguments]))
    launch_two_ranks(ROOT / "tests" / "support" / "sharded_ranks.py", file, config_name="fsdp.yaml")
    return directory


def list_losses(directory):
    history = load_trainer_state(directory / "checkpoint-4")["log_history"]
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


def list_card_samples(directory):
    return [line for line in read_card(directory).splitlines() if re.match(r"- `+ ?\(", line)]


def list_card_scores(directory):
    return [result.metric_value for result in ModelCard(read_card(directory)).data.eval_results]


def assert_equivalent_runs(sharded_directory, unsharded_directory, tolerance):
    assert (sharded_directory / "checkpoint-4" / "pytorch_model_fsdp.bin").exists()
    assert len(losses := list_losses(unsharded_directory)) == 4
    assert list_losses(sharded_directory) == pytest.approx(losses, abs=10 * tolerance)
    actual, expected = map(load_saved_weights, (sharded_directory, unsharded_directory))
    assert_close(actual, expected, atol=tolerance, rtol=0)
    _, loading_info = AutoModelForCausalLM.from_pretrained(sharded_directory, output_loading_info=True)
    assert not any(loading_info.values())


def test_sharded_set_with_unequal_pass_counts_matches_unsharded_loss_and_gradients(monkeypatch, tmp_path):
    monkeypatch.setitem(packing.MAX_PASS_LENGTHS, "cpu", sharded_set.PASS_LENGTH)
    model = make_tiny_set(**sharded_set.CONFIG_OVERRIDES)
    long_rows, short_rows = sharded_set.RANK_ROWS
    assert len(collate_rows(model, long_rows)["packed_batch"].passes) > 1
    assert len(collate_rows(model, short_rows)["packed_batch"].passes) == 1

    launch_two_ranks(sharded_set.__file__, file := tmp_path / "results.safetensors")
    loss = model(**collate_rows(model, long_rows + short_rows)).loss
    assert_close(load_file(file), compute_gradients(model, loss) | {"loss": loss})


@pytest.mark.parametrize("name", ["scratch", "tied-lora", "ewc", "untied", "frozen"])
def test_train_lm_sharded_matches_unsharded_run(
    name, sgd_commands, sharded_runs_directory, run_cli, tmp_path
):
    sharded_directory, unsharded_directory = sharded_runs_directory / name, tmp_path / name
    run_cli(*sgd_commands[name], "--gradient_accumulation_steps", 4, "--output_dir", unsharded_directory)
    assert_equivalent_runs(sharded_directory, unsharded_directory, tolerance=2e-6)
    assert len(samples := list_card_samples(sharded_directory)) == 2
    assert samples == list_card_samples(unsharded_directory)
    assert list_card_scores(sharded_directory) == pytest.approx(
        list_card_scores(unsharded_directory), abs=2e-3
    )
    for file_name in ("config.json", "generation_config.json"):
        assert (sharded_directory / file_name).read_text() == (unsharded_directory / file_name).read_text()


@pytest.mark.parametrize("name", ["encoder", "encoder-ewc-lora", "parser", "keyphrases"])
def test_encoder_command_sharded_matches_unsharded_run(
    name, encoder_commands, sharded_runs_directory, run_cli, tmp_path
):
    run_cli(*encoder_commands[name], "--gradient_accumulation_steps", 4, "--output_dir", tmp_path)
    assert (sharded_runs_directory / name / "checkpoint-4" / "pytorch_model_fsdp.bin").exists()
    actual, expected = map(load_saved_weights, (sharded_runs_directory / name, tmp_path))
    assert_close(actual, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["encoder", "tied-lora"])
def test_sharded_bfloat16_approximates_float32_losses(name, sharded_runs_directory):
    actual, expected = (list_losses(sharded_runs_directory / item) for item in (f"{name}-bf16", name))
    assert actual != expected
    assert actual == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize("prefix", ["", "encoder-"])
def test_resume_sharded_matches_uninterrupted_run(prefix, sharded_runs_directory):
    assert not (sharded_runs_directory / f"{prefix}resumed" / "checkpoint-2").exists()
    actual, expected = (
        load_saved_weights(sharded_runs_directory / f"{prefix}{name}")
        for name in ("resumed", "uninterrupted")
    )
    assert_identical_weights(actual, expected)


def test_resume_sharded_checkpoint_without_fsdp_raises(sharded_runs_directory, run_cli, tmp_path):
    (sharded_runs_directory / "uninterrupted" / "checkpoint-2").copy_into(tmp_path)
    assert_mentions(run_cli(*ADAM_COMMAND, "--output_dir", tmp_path, fails=True), "fsdp")


@pytest.mark.parametrize(("name", "value"), [("fsdp_version", 1), ("activation_checkpointing", True)])
def test_check_fsdp_plugin_unsupported_setting_raises(name, value):
    check_fsdp_plugin(plugin := FullyShardedDataParallelPlugin(fsdp_version=2))
    setattr(plugin, name, value)
    with pytest.raises(InputError, match=name):
        check_fsdp_plugin(plugin)


@requires_cuda
def test_train_lm_with_fsdp_on_cuda_matches_unsharded_run(run_cli, tmp_path):
    _, *flags = command = (*COMMAND, *SCRATCH_FLAGS, *SGD_FLAGS)
    launcher = (*LAUNCH, "--config_file", ROOT / "trainers" / "accelerate" / "fsdp.yaml")
    launcher += ("--num_processes", 1, "--main_process_port", find_free_port())
    run_python(*launcher, ROOT / "trainers" / "train_lm.py", *flags, "--output_dir", tmp_path / "sharded")
    run_cli(*command, "--output_dir", tmp_path / "unsharded")
    assert_equivalent_runs(tmp_path / "sharded", tmp_path / "unsharded", tolerance=1e-4)
    assert len(list_card_samples(tmp_path / "sharded")) == 2
