"""Checkpoints of earlier releases load completely, and produce the outputs that they produced then.

Each archive in `released/` is a tiny model from the release in its name, with weights rounded to compress
well. The JSON file next to it has the output of that release. Add a pair for each new format, and never
regenerate one.
"""

import json
import re
import shutil

import pytest
from transformers import AutoModelForCausalLM

import hf_syntax
from tests.support.tiny import ROOT

RELEASED_DIRECTORY = ROOT / "tests" / "released"
CHECKPOINTS = {  # The class that loads each checkpoint, and its format version.
    "encoder-0.1.0": (hf_syntax.AutoModelForSyntacticPretraining, 1),
    "set-0.2.0": (AutoModelForCausalLM, 1),
    "closed-txl-words-0.2.0": (AutoModelForCausalLM, 1),
    "span-parser-0.2.0": (hf_syntax.AutoModelForConstituencyParsing, 1),
    "tagger-0.3.0": (hf_syntax.KeyphraseTagger, 1),
    "backbone-set-0.4.0": (AutoModelForCausalLM, 2),
    "left-corner-set-0.6.0": (AutoModelForCausalLM, 3),
    "frozen-set-0.6.0": (AutoModelForCausalLM, 3),
    "encoder-0.6.0": (hf_syntax.AutoModelForSyntacticPretraining, 2),
}
FLOAT_PATTERN = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")
pytestmark = pytest.mark.parametrize("name", CHECKPOINTS)


@pytest.fixture
def checkpoint_directory(name, tmp_path, monkeypatch):
    shutil.unpack_archive(RELEASED_DIRECTORY / f"{name}.tar.xz", tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)  # The path of a frozen backbone is relative to the checkpoint.
    return tmp_path


def iter_recorded_outputs(name):
    """Yield the arguments and the recorded stdout of each command."""
    for command, lines in json.loads((RELEASED_DIRECTORY / f"{name}.json").read_bytes()).items():
        arguments = [argument.format(input=RELEASED_DIRECTORY / "input.txt") for argument in command.split()]
        yield arguments, "\n".join([*lines, ""])


def parse_floats(text):
    return list(map(float, FLOAT_PATTERN.findall(text)))


@pytest.mark.slow
def test_released_checkpoint_matches_recorded_output(name, checkpoint_directory, run_cli):
    for arguments, expected in iter_recorded_outputs(name):
        # The recorded outputs have no word-boundary correction, and no `protocol` key.
        flags = ["--raw"] if arguments[0] == "surprisal" else []
        actual = run_cli(*arguments, *flags, "--model", checkpoint_directory, "--device", "cpu")
        actual = re.sub(r', "protocol": \{.*?\}', "", actual)
        assert FLOAT_PATTERN.split(actual) == FLOAT_PATTERN.split(expected)
        assert parse_floats(actual) == pytest.approx(parse_floats(expected), rel=1e-4, abs=1e-4)


def test_released_checkpoint_loads_without_missing_or_unexpected_keys(name, checkpoint_directory):
    model_class, format_version = CHECKPOINTS[name]
    model, loading_info = model_class.from_pretrained(checkpoint_directory, output_loading_info=True)
    assert model.config.syntax_format_version == format_version
    assert not any(loading_info.values())


def test_checkpoint_with_newer_format_version_raises(name, checkpoint_directory, run_cli):
    config_path = checkpoint_directory / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_bytes()) | {"syntax_format_version": 99}))
    arguments, _ = next(iter_recorded_outputs(name))
    assert "newer hf-syntax" in run_cli(*arguments, "--model", checkpoint_directory, fails=True)
