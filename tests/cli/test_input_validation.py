"""Every command, with every kind of model and input file, either succeeds or prints a one-line error."""

import json
import shutil
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from hf_syntax import BertForSyntacticPretraining, SETModel
from hf_syntax.cli import main
from tests.support.causal_lm import TEXTS, write_suite
from tests.support.downstream import write_json_lines
from tests.support.tiny import SAMPLE, TREES


class ValidInputs(NamedTuple):
    """The kinds that a command accepts as `{model}` and `{file}`. The first of each is the default."""

    models: tuple[str, ...] = ()
    files: tuple[str, ...] = ()


SMALL_BEAM = " --beam 4 --word_beam 2 --fast_track 1"
ONE_STEP = " --max_steps 1 --save_strategy no --bf16 false --output_dir {output}"
ENCODERS = ("bert", "encoder", "parser")
TREE_LMS = ("set", "backbone")
CAUSAL_LMS = ("gpt2", *TREE_LMS)
SENTENCE_FILES = ("text", "conllu", "trees")
TREEBANK_FILES = ("trees", "conllu")
DOCUMENT_FILES = ("text", "table", "documents")
VALID_INPUTS = {
    "labels {file}": ValidInputs(files=("conllu",)),
    "parse --model {model} {file}" + SMALL_BEAM: ValidInputs(
        ("encoder", "parser", *TREE_LMS), (*SENTENCE_FILES, "documents", "table")
    ),
    "surprisal --model {model} {file}" + SMALL_BEAM: ValidInputs(CAUSAL_LMS, DOCUMENT_FILES),
    "generate --model {model} -n 1 --max_new_tokens 9": ValidInputs(TREE_LMS),
    "keyphrases --model {model} {file}": ValidInputs(("tagger",), DOCUMENT_FILES),
    "evaluate attachment --model {model} --data {file}": ValidInputs(("encoder",), ("conllu",)),
    "evaluate mlm --model {model} --data {file}": ValidInputs(ENCODERS, SENTENCE_FILES),
    "evaluate perplexity --model {model} --data {file} --limit 1" + SMALL_BEAM: ValidInputs(
        CAUSAL_LMS, SENTENCE_FILES
    ),
    "evaluate brackets --model {model} --data {file} --limit 1" + SMALL_BEAM: ValidInputs(
        ("parser", *TREE_LMS), TREEBANK_FILES
    ),
    "evaluate perplexity --model {set} --data {trees} --limit 1 --num_proposals 2 --proposals {model}": (
        ValidInputs(("parser",))
    ),
    "evaluate syntaxgym --model {model} --data {file}" + SMALL_BEAM: ValidInputs(CAUSAL_LMS, ("suite",)),
    "evaluate blimp --model {model} --data {file}" + SMALL_BEAM: ValidInputs(
        (*CAUSAL_LMS, *ENCODERS), ("pairs",)
    ),
    "evaluate glue --model {model} --train {file} --data {dev_table} --epochs 1": ValidInputs(
        ENCODERS, ("table",)
    ),
    "evaluate keyphrases --model {model} --data {file}": ValidInputs(("tagger",), ("documents",)),
    "train-encoder --model {model} --train {file}" + ONE_STEP: ValidInputs(ENCODERS, ("conllu",)),
    "train-encoder --model {bert} --train {conllu} --replay {file}" + ONE_STEP: ValidInputs(
        files=SENTENCE_FILES
    ),
    "train-parser --model {model} --train {file}" + ONE_STEP: ValidInputs(ENCODERS, TREEBANK_FILES),
    "train-lm --from_pretrained {model} --train {file}" + ONE_STEP: ValidInputs(
        (*TREE_LMS, "gpt2"), TREEBANK_FILES
    ),
    "train-lm --from_pretrained {set} --parser {model} --text {file} --tree_cache {output}-trees"
    + ONE_STEP: (ValidInputs(("parser",), ("text",))),
    "train-keyphrases --model {model} --train {file}" + ONE_STEP: ValidInputs(ENCODERS, ("documents",)),
    "train-lm {file}": ValidInputs(files=("recipe",)),
    "sweep {file} --dry_run": ValidInputs(files=("sweep",)),
}
INFERENCE_COMMANDS = {
    "encoder": "parse",
    "parser": "parse",
    "set": "parse",
    "gpt2": "surprisal",
    "tagger": "keyphrases",
}


def parametrize_commands(placeholder):
    commands = [command for command in VALID_INPUTS if placeholder in command]
    return pytest.mark.parametrize("command", commands, ids=lambda command: command[:60])


def get_inference_command(model_kind):
    return next(command for command in VALID_INPUTS if command.startswith(INFERENCE_COMMANDS[model_kind]))


def copy_model(source, destination):
    return shutil.copytree(source, destination, ignore=shutil.ignore_patterns("checkpoint-*"))


def assert_only_valid_kinds_succeed(errors, paths, valid_kinds):
    assert {kind for kind, message in errors.items() if message is None} == set(valid_kinds)
    for kind in errors.keys() - set(valid_kinds):
        assert str(paths[kind]) in errors[kind]


@pytest.fixture(scope="module")
def model_directories(
    tiny_bert_directory,
    trained_encoder_directory,
    trained_parser_directory,
    trained_set_directory,
    trained_backbone_set_directory,
    trained_tagger_directory,
    tiny_gpt2_directory,
):
    return {
        "bert": tiny_bert_directory,
        "encoder": trained_encoder_directory,
        "parser": trained_parser_directory,
        "tagger": trained_tagger_directory,
        "set": trained_set_directory,
        "backbone": trained_backbone_set_directory,
        "gpt2": tiny_gpt2_directory,
    }


@pytest.fixture
def input_paths(abstracts_file, tmp_path):
    settings = {"train": str(TREES), "max_steps": 1, "hidden_size": 8, "num_hidden_layers": 1}
    contents = {
        "text.txt": "\n".join(TEXTS[:3]).encode(),
        "table.csv": b"text,label\nThe dog barks,yes\nDog the barks,no\n",
        "recipe.yaml": json.dumps(settings | {"output_dir": str(tmp_path / "recipe")}).encode(),
        "sweep.yaml": json.dumps({"command": "train-lm", "settings": settings}).encode(),
        "image.png": b"\x89PNG\r\n\x1a\n\0\0",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "empty").mkdir()
    pair = {"sentence_good": "Dogs bark", "sentence_bad": "Dogs barks"}
    return {name.partition(".")[0]: tmp_path / name for name in contents} | {
        "empty_directory": tmp_path / "empty",
        "missing": tmp_path / "missing.txt",
        "conllu": SAMPLE / "sample-dev.conllu",
        "trees": TREES / "dev" / "river.ptb",
        "documents": abstracts_file,
        "suite": write_suite(tmp_path / "suite.json", ["1 < 2"], {"a": ["Dogs bark"]}),
        "pairs": write_json_lines(tmp_path / "pairs.jsonl", [pair]),
    }


@pytest.fixture
def capture_error(model_directories, input_paths, capsys, tmp_path):
    """A function that runs a command of `VALID_INPUTS`, and returns its error line or `None` on success."""
    output_directory, dev_table = tmp_path / "output", tmp_path / "dev.csv"
    dev_table.write_text("text,label\nA cat sleeps,yes\nSleeps a cat,no\n")
    paths = model_directories | input_paths | {"output": output_directory, "dev_table": dev_table}

    def capture(command, **overrides):
        defaults = {
            placeholder: paths[kinds[0]]
            for placeholder, kinds in zip(("model", "file"), VALID_INPUTS[command], strict=True)
            if kinds
        }
        shutil.rmtree(output_directory, ignore_errors=True)
        capsys.readouterr()
        status = main([argument.format_map(paths | defaults | overrides) for argument in command.split()])
        stdout, stderr = capsys.readouterr()
        if status == 0:
            return None
        *progress_lines, message = stderr.splitlines()
        assert (status, stdout) == (1, "")
        assert message.startswith("hf-syntax: error: ")
        assert [line for line in progress_lines if line and "Loading weights" not in line] == []
        return message

    return capture


@pytest.mark.slow
@parametrize_commands("{model}")
def test_command_with_each_model_kind_accepts_only_valid_ones(
    command, model_directories, input_paths, capture_error
):
    paths = model_directories | {kind: input_paths[kind] for kind in ("empty_directory", "missing", "image")}
    errors = {kind: capture_error(command, model=path) for kind, path in paths.items()}
    assert_only_valid_kinds_succeed(errors, paths, VALID_INPUTS[command].models)


@pytest.mark.slow
@parametrize_commands("{file}")
def test_command_with_each_file_kind_accepts_only_valid_ones(command, input_paths, capture_error):
    errors = {kind: capture_error(command, file=path) for kind, path in input_paths.items()}
    assert_only_valid_kinds_succeed(errors, input_paths, VALID_INPUTS[command].files)


@pytest.mark.slow
@pytest.mark.parametrize("model_kind", INFERENCE_COMMANDS)
@pytest.mark.parametrize("file_name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_inference_with_corrupt_or_missing_model_file_names_directory(
    model_kind, file_name, model_directories, capture_error, tmp_path
):
    directory = copy_model(model_directories[model_kind], tmp_path / "model")
    command, file = get_inference_command(model_kind), directory / file_name
    for content in (file.read_bytes()[:100], b"[]"):
        file.write_bytes(content)
        assert str(directory) in capture_error(command, model=directory)
    file.unlink()
    assert str(directory) in capture_error(command, model=directory)


@pytest.mark.slow
@pytest.mark.parametrize("model_kind", INFERENCE_COMMANDS)
def test_inference_with_nan_weights_fails(model_kind, model_directories, input_paths, capsys, tmp_path):
    directory = copy_model(model_directories[model_kind], tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    save_file({name: weight * torch.nan for name, weight in weights.items()}, directory / "model.safetensors")
    command = get_inference_command(model_kind)
    assert (
        main([argument.format(model=directory, file=input_paths["text"]) for argument in command.split()])
        == 1
    )
    assert "scores are not finite" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("model_kind", INFERENCE_COMMANDS)
def test_inference_with_pickled_weights_fails_without_unpickling(
    model_kind, model_directories, capture_error, monkeypatch, tmp_path
):
    directory = copy_model(model_directories[model_kind], tmp_path / "model")
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load was called"))

    assert "its weights are a pickle" in capture_error(get_inference_command(model_kind), model=directory)
    if model_class := {"encoder": BertForSyntacticPretraining, "set": SETModel}.get(model_kind):
        with pytest.raises(OSError, match="safetensors"):
            model_class.from_pretrained(directory)


def test_push_without_model_fails(run_cli, tmp_path):
    assert f"{tmp_path}: not a model directory" in run_cli("push", tmp_path, "me/model", fails=True)
