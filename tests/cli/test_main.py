"""The entry point: imports, exit status, error reporting and `--help`."""

import re
from dataclasses import asdict

import pytest

from hf_syntax.evaluation.keyphrases import CANDIDATES_PER_DOCUMENT
from hf_syntax.inference.search.settings import BeamSettings
from hf_syntax.trainers.fine_tuning import FineTuningConfig
from tests.support.processes import run_python
from tests.support.tiny import SAMPLE, format_conllu_rows

DEV_FILE = SAMPLE / "sample-dev.conllu"
TRAINING_COMMANDS = ("train-encoder", "train-lm", "train-parser", "train-keyphrases")
OTHER_COMMANDS = ("labels", "generate", "surprisal", "parse", "keyphrases", "evaluate", "sweep", "push")
BENCHMARKS = ("attachment", "mlm", "perplexity", "brackets", "syntaxgym", "blimp", "glue", "keyphrases")


def find_slow_imports(import_log):
    """Return the slow packages in the output of `python -X importtime`."""
    modules = {line.rpartition("|")[2].strip() for line in import_log.splitlines()}
    assert "hf_syntax.cli" in modules
    return {module.partition(".")[0] for module in modules} & {"torch", "transformers", "datasets"}


@pytest.fixture
def get_help(run_cli, capsys):
    def get(*command):
        with pytest.raises(SystemExit) as exit_info:
            run_cli(*command, "--help")
        assert exit_info.value.code == 0
        return " ".join(capsys.readouterr().out.split())

    return get


@pytest.mark.slow
def test_labels_from_stdin_prints_utf8_without_importing_torch():
    sentences = [
        format_conllu_rows((1, "é", 2, "det"), (2, "b", 0, "root")),
        format_conllu_rows((1, "c", 0, "root")),
    ]
    command = ("-X", "importtime", "-m", "hf_syntax.cli", "labels", "-", "--task", "phrase")
    result = run_python(*command, input="\n".join(sentences), PYTHONIOENCODING="ascii")
    assert result.stdout == "é\t2\troot\nb\t0\troot\n\nc\t0\troot\n\n"
    assert find_slow_imports(result.stderr) == set()


@pytest.mark.slow
@pytest.mark.parametrize("command", [(), *((name,) for name in OTHER_COMMANDS)], ids=" ".join)
def test_help_of_non_training_command_does_not_import_torch(command):
    result = run_python("-X", "importtime", "-m", "hf_syntax.cli", *command, "--help")
    assert result.stdout.startswith("usage: hf-syntax")
    assert find_slow_imports(result.stderr) == set()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "expected_status", "expected_stderr_line_count"), [(DEV_FILE, 0, 0), ("missing.conllu", 1, 1)]
)
def test_program_exit_returns_status_without_extra_stderr(
    trained_encoder_directory, data, expected_status, expected_stderr_line_count
):
    flags = ("--model", trained_encoder_directory, "--data", data)
    result = run_python("-m", "hf_syntax.cli", "evaluate", "attachment", *flags, check=False)
    assert result.returncode == expected_status
    assert len(result.stderr.splitlines()) == expected_stderr_line_count
    assert ("uas" in result.stdout) == (expected_status == 0)


@pytest.mark.parametrize(
    "command", ["labels", "parse --model {model}", "evaluate mlm --model {model} --data"]
)
def test_main_with_invalid_conllu_prints_file_and_line(run_cli, trained_encoder_directory, tmp_path, command):
    file = tmp_path / "invalid.conllu"
    file.write_text(format_conllu_rows((1, "a", 0, "root"), (3, "b", 1, "obj")))
    arguments = [argument.format(model=trained_encoder_directory) for argument in command.split()]
    assert run_cli(*arguments, file, fails=True) == f"hf-syntax: error: {file}, line 2: bad id 3: expected 2"


@pytest.mark.parametrize(
    "command", [*TRAINING_COMMANDS, *OTHER_COMMANDS, *(f"evaluate {name}" for name in BENCHMARKS)]
)
def test_help_of_each_command_prints_usage(get_help, command):
    assert get_help(*command.split()).startswith(f"usage: hf-syntax {command} ")


@pytest.mark.parametrize(
    ("command", "expected_defaults"),
    [
        ("parse", asdict(BeamSettings())),
        (
            "evaluate glue",
            {name: value for name, value in asdict(FineTuningConfig()).items() if name != "bf16"},
        ),
        ("evaluate keyphrases", {"candidates": CANDIDATES_PER_DOCUMENT}),
    ],
)
def test_help_defaults_match_library_defaults(get_help, command, expected_defaults):
    """These texts repeat the values, because importing them would import torch."""
    options = get_help(*command.split()).partition("options:")[2]
    actual_defaults = {
        name: float(re.search(rf"--{name} [A-Z].*?\(default: (.*?)\)", options)[1])
        for name in expected_defaults
    }
    assert actual_defaults == expected_defaults


@pytest.mark.parametrize(
    ("command", "expected_message"),
    [
        ("evaluate glue --model m --limit 0", "--limit: expected a positive integer, got '0'"),
        ("evaluate glue --model m --learning_rate inf", "expected a finite positive number, got 'inf'"),
        ("evaluate glue --model m --learning_rate low", "expected a number, got 'low'"),
        ("evaluate glue --model m --bf16 yes", "--bf16: expected true or false, got 'yes'"),
        ("generate --model m --beams 2 -n 3", "--count (3) must not exceed --beams (2)"),
        ("generate --model m --beams 2 --top_k 3", "--beams cannot be combined with"),
        ("sweep grid.yaml seed", "expected NAME=VALUE, got 'seed'"),
    ],
)
def test_main_with_invalid_option_exits_with_usage_error(run_cli, capsys, command, expected_message):
    with pytest.raises(SystemExit) as exit_info:
        run_cli(*command.split())
    assert exit_info.value.code == 2
    assert expected_message in capsys.readouterr().err
