"""Two launchers on the loopback interface give the same results as one process."""

import json
import re
import shutil

import pytest
from torch.testing import assert_close

from tests.support.causal_lm import TEXTS, write_suite
from tests.support.commands import TRAINING_COMMANDS, assert_mentions, get_training_flags, load_saved_weights
from tests.support.downstream import write_glue, write_json_lines
from tests.support.processes import launch_two_nodes
from tests.support.tiny import ROOT, SAMPLE, TREES
from tests.support.training import truncate_run

pytestmark = pytest.mark.slow

# Adam and clipping would normalize a wrongly scaled gradient. Under SGD it changes the weights.
SGD_FLAGS = ("--optim", "sgd", "--max_grad_norm", 0, "--learning_rate", 0.01, "--dropout", 0)
SGD_FLAGS += ("--max_steps", 4)


def launch_commands(commands, tmp_path, check=True):
    """Run `commands` in order on two nodes. `{rank}` in an argument is replaced by the process's rank."""
    file = tmp_path / "commands.json"
    file.write_text(json.dumps([list(map(str, command)) for command in commands]))
    return launch_two_nodes(ROOT / "tests" / "support" / "ranks.py", file, check=check)


def extract_numbers(text):
    return list(map(float, re.findall(r"-?\d[\d.e-]*", text)))


def test_training_on_two_nodes_matches_gradient_accumulation(
    run_cli, tiny_bert_directory, tiny_gpt2_directory, abstracts_file, tmp_path
):
    flags = ("--per_device_train_batch_size", 4, *SGD_FLAGS)
    commands = {
        name: [name, *get_training_flags(name, tiny_bert_directory, abstracts_file), *flags]
        for name in TRAINING_COMMANDS
    }
    backbone_flags = ("--from_pretrained", tiny_gpt2_directory, "--train", TREES, "--batch_tokens", 200)
    commands["backbone"] = ["train-lm", *backbone_flags, "--use_cpu", "--bf16", False, *SGD_FLAGS]
    launch_commands(
        [[*command, "--output_dir", tmp_path / "two_nodes" / name] for name, command in commands.items()],
        tmp_path,
    )
    for name, command in commands.items():
        run_cli(*command, "--gradient_accumulation_steps", 2, "--output_dir", tmp_path / "accumulated" / name)
        expected = load_saved_weights(tmp_path / "accumulated" / name)
        assert_close(load_saved_weights(tmp_path / "two_nodes" / name), expected, atol=2e-5, rtol=0)

        # Control: the tolerance above detects a run that lacks the second node's batches.
        run_cli(*command, "--output_dir", tmp_path / "half_batch" / name)
        half_batch = load_saved_weights(tmp_path / "half_batch" / name)
        assert max((half_batch[key] - expected[key]).abs().max() for key in expected) > 1e-4


def test_resume_with_different_checkpoints_per_node_raises(tiny_bert_directory, abstracts_file, tmp_path):
    flags = get_training_flags("train-lm", tiny_bert_directory, abstracts_file)
    command = ["train-lm", *flags, *SGD_FLAGS, "--save_steps", 2, "--output_dir", tmp_path / "disk-{rank}"]
    launch_commands([command], tmp_path)
    assert (tmp_path / "disk-0" / "model.safetensors").exists()
    assert not list(tmp_path.glob("disk-1/**/*.safetensors"))

    truncate_run(tmp_path / "disk-0", 2)
    shutil.rmtree(tmp_path / "disk-1")
    for rank, node in enumerate(launch_commands([command], tmp_path, check=False)):
        assert node.returncode != 0
        assert_mentions(node.stderr, tmp_path / f"disk-{rank}", "same checkpoints")


def test_evaluate_on_two_nodes_shards_items_and_matches_one_process(
    run_cli,
    trained_encoder_directory,
    trained_set_directory,
    trained_parser_directory,
    trained_tagger_directory,
    tiny_gpt2_directory,
    abstracts_file,
    tmp_path,
):
    items = ({"a": [first], "b": [second]} for first, second in zip(TEXTS[:8], TEXTS[8:16], strict=True))
    suite_file = write_suite(tmp_path / "suite.json", ["(1;%a%) < (1;%b%)"], *items)
    pairs = ({"sentence_good": text, "sentence_bad": text[::-1]} for text in TEXTS[:9])
    pairs_file = write_json_lines(tmp_path / "pairs.jsonl", pairs)
    search_flags = ("--beam", 10, "--word_beam", 3, "--limit", 5)
    glue_flags = ("--task", "cola", "--seeds", 2, "--epochs", 1, "--bf16", False)
    commands = [
        ["evaluate", benchmark, "--model", model, "--data", data, *flags, "--device", "cpu", "--json"]
        for benchmark, model, data, *flags in (
            ("attachment", trained_encoder_directory, SAMPLE, "--split", "dev"),
            ("mlm", trained_encoder_directory, SAMPLE, "--split", "train"),
            ("brackets", trained_parser_directory, TREES, "--split", "dev"),
            ("perplexity", trained_set_directory, TREES, "--split", "dev", *search_flags),
            ("perplexity", tiny_gpt2_directory, TREES, "--split", "train", "--context", "document"),
            ("syntaxgym", tiny_gpt2_directory, suite_file, "--start_token"),
            ("blimp", trained_set_directory, pairs_file, *search_flags),
            ("keyphrases", trained_tagger_directory, abstracts_file),
            ("glue", trained_encoder_directory, write_glue(tmp_path / "glue"), *glue_flags),
        )
    ]
    main_node, worker_node = launch_commands(commands, tmp_path)

    assert "{" not in worker_node.stdout
    reports = [line for line in main_node.stdout.splitlines() if line.startswith("{")]
    for command, report in zip(commands, reports, strict=True):
        assert extract_numbers(report) == pytest.approx(extract_numbers(run_cli(*command)), rel=1e-4), command
    for rank, node in enumerate((main_node, worker_node)):
        shard_sizes = map(int, re.findall(rf"(\d+) of rank {rank}", node.stderr))  # Printed by ranks.py.
        assert sum(size > 0 for size in shard_sizes) == len(commands)
