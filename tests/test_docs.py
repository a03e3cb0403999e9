"""Run the manual's shell and Python examples on tiny stand-ins, and check its links and API reference."""

import doctest
import gzip
import inspect
import io
import math
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from configparser import ConfigParser
from functools import partialmethod
from itertools import pairwise, takewhile
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import pandas as pd
import pytest

import hf_syntax
from hf_syntax.workflows.keyphrase_arguments import KeyphraseArguments
from scripts.benchmarks.__main__ import main as run_benchmark
from tests.support.hub import get_hub_environment, serve_mock_hub
from tests.support.processes import LAUNCH, LOOPBACK_ENVIRONMENT, find_free_port, run_python
from tests.support.stand_ins import write_stand_ins
from tests.support.tiny import ROOT, get_shared_path

PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for pattern in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*.md")
    for path in sorted(ROOT.glob(pattern))
}
API_NAMES = re.findall(r"^::: (\S+)", PAGES["docs/api.md"], re.MULTILINE)
# The pages ask the reader to set these.
SHELL_VARIABLES = {"EWT": "UD_English-EWT", "FIRST_MACHINE": "127.0.0.1"}
# Replaces each program, so that bash expands variables, loops and pipes, and only records the calls.
RECORDER_SCRIPT = """#!/bin/sh
call=calls/$(ls calls | wc -l | tr -d ' ')
mkdir "$call" && printf '%s\\0' "${0##*/}" "$@" > "$call/argv" && cat > "$call/stdin"
"""
# Flags that are appended to each command line that matches the pattern, to reduce its run time.
FAST_FLAGS = {
    r"train[-_]\w+(\.py)? ": "--max_steps 2 --bf16 false --fisher_samples 2",
    r"^(?!.*(from_pretrained|distilgpt2\.yaml|english-set)).*train[-_]lm": (
        "--hidden_size 8 --num_hidden_layers 1 --intermediate_size 8"
    ),
    r"--freeze_backbone|english-set": "--hidden_size 8 --num_hidden_layers 1 --backbone_cache states",
    r"--text ": "--tree_cache trees --parse_workers 1",
    r"^(parse|surprisal) |evaluate (perplexity|brackets|syntaxgym|blimp|reading-times)": (
        "--beam 5 --word_beam 2 --fast_track 1"
    ),
    r"--proposals": "--num_proposals 3",
    r"^generate": "--max_new_tokens 20",
}
BENCHMARK_FLAGS = (
    "--treebank UD_English-EWT --text news.txt --trees gum --suites suites --glue glue --abstracts abstracts"
    " --other_trees gum --other_documents abstracts --batches 1 --width 8 --sample_batch 2 --jobs labels"
    " --frozen_set runs/english-set"
)
# Models that one page trains and other pages use: the directory in runs/, and the fixture that provides it.
MODEL_FIXTURES = {
    "encoder": "trained_encoder_directory",
    "set": "trained_set_directory",
    "parser": "trained_parser_directory",
    "keyphrases": "trained_tagger_directory",
    "gum-set": "trained_set_directory",
    "gum-parser": "trained_parser_directory",
    "english-set": "trained_frozen_set_directory",
    "distilgpt2-set": "trained_backbone_set_directory",
    "smollm2-set": "trained_backbone_set_directory",
}


class RecordedCall(NamedTuple):
    program: str
    arguments: list[str]
    stdin: bytes


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.fixture(scope="module")
def stand_in_directory(tiny_bert_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(directory, tiny_bert_directory)
    return directory


@pytest.fixture
def workspace(stand_in_directory, packaged_backbone_stand_in, request, tmp_path, monkeypatch):
    """The working directory, with a copy of the stand-ins and of the trained models."""
    directory = shutil.copytree(stand_in_directory, tmp_path / "workspace")
    for name, fixture_name in MODEL_FIXTURES.items():
        shutil.copytree(
            request.getfixturevalue(fixture_name),
            directory / "runs" / name,
            ignore=shutil.ignore_patterns("checkpoint-*"),
        )
    monkeypatch.chdir(directory)
    # Otherwise a subprocess imports the workspace's hf_syntax/, which holds only sample data.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        pytest.param(code, id=f"{page}-{number}")
        for page in PAGES
        for number, code in enumerate(find_code_blocks(page, "python"), 1)
    ],
)
def test_python_example_on_stand_ins_succeeds(code, workspace):
    namespace = {}
    exec(code.replace("max_steps=100", "max_steps=3"), namespace)
    if trainer := namespace.get("trainer"):
        output_directory = workspace / trainer.args.output_dir
        assert trainer.state.global_step == 3
        assert math.isfinite(trainer.state.log_history[-1]["train_loss"])
        assert (output_directory / "model.safetensors").is_file()
        if isinstance(trainer, hf_syntax.RetentionMixin):
            card = (output_directory / "README.md").read_text("utf-8")
            assert re.search(r"\| `retention` \| (pcgrad|replay) \|", card)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if find_code_blocks(page, "sh")])
def test_shell_examples_on_stand_ins_succeed(page, workspace, run_cli, monkeypatch, capsys):
    # `evaluate keyphrases --train` has no --max_steps flag.
    monkeypatch.setattr(
        KeyphraseArguments, "__init__", partialmethod(KeyphraseArguments.__init__, max_steps=2)
    )
    calls = record_calls("".join(find_code_blocks(page, "sh")), workspace)
    seen_output_directories = set()
    while calls:
        program, arguments, stdin = calls.pop(0)
        output_directory = dict(pairwise(arguments)).get("--output_dir")
        if output_directory and output_directory not in seen_output_directories:
            shutil.rmtree(output_directory, ignore_errors=True)  # The page trains this model itself.
            seen_output_directories.add(output_directory)

        if program == "benchmark":
            run_benchmark([*arguments, *BENCHMARK_FLAGS.split()])
            names = takewhile(lambda argument: not argument.startswith("--"), arguments)
            assert set(names) <= set(capsys.readouterr().out.splitlines())
        elif program == "accelerate":
            is_multi_machine = "--machine_rank" in arguments
            launch_machines([arguments, calls.pop(0).arguments] if is_multi_machine else [arguments])
        elif program == "test":  # Running it would recurse.
            assert os.access(ROOT / "scripts" / "test", os.X_OK)
        elif program == "pip":  # tests/test_install.py tests the installation itself.
            assert re.search(r"\[(\w+)\]", arguments[-1])[1] in read_extras()
        elif arguments[0] == "push":
            with serve_mock_hub() as hub:
                run_python("-m", "hf_syntax.cli", *arguments, **get_hub_environment(hub, workspace))
            assert "model.safetensors" in hub.repos[arguments[2]]
        else:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
            stdout = run_cli(*add_fast_flags(arguments))
            assert stdout or is_training_command(arguments)

        if is_training_command(arguments):
            assert Path(output_directory, "model.safetensors").is_file()


@pytest.mark.slow
def test_tutorial_on_sample_of_published_files_draws_figure_and_fits(workspace, run_cli):
    directory = get_shared_path("reading-times")
    items = pd.read_csv(directory / "items_ClassicGP.pivot.csv")
    items[items["item"] == 1].to_csv("items_ClassicGP.pivot.csv", index=False)
    header, *lines = (directory / "processed_wordinfo.tsv").read_text("utf-8").splitlines()
    # The first two sentences of the first story have 57 words.
    lines = [line for line in lines if line.split("\t")[2] == "1" and int(line.split("\t")[1]) <= 57]
    Path("processed_wordinfo.tsv").write_text("\n".join([header, *lines]), "utf-8")
    Path("all-parses.txt.penn").write_bytes(
        gzip.decompress((directory / "all-parses.txt.penn.gz").read_bytes())
    )

    namespace = {}
    exec(*find_code_blocks("docs/reading-times.md", "python"), namespace)
    assert len(namespace["means"]) == 2 * 3 * 2 * 4  # measures, constructions, conditions, offsets
    assert ">MVRR<" in Path("garden-path-effects.svg").read_text("utf-8")
    scoring_call, *_, fitting_call = record_calls(*find_code_blocks("docs/reading-times.md", "sh"), workspace)
    rows = run_cli(*add_fast_flags(scoring_call.arguments)).splitlines()[1:]
    assert all(row.startswith(f"{line}\t") for row, line in zip(rows, lines, strict=True))
    assert "[added]" in run_cli(*fitting_call.arguments, "--spillover", 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", API_NAMES)
def test_docstring_examples_on_stand_ins_succeed(name, workspace):
    runner, report = doctest.DocTestRunner(), io.StringIO()
    # The reference also shows inherited methods.
    for owner in getattr(resolve_name(name), "__mro__", [resolve_name(name)]):
        if owner.__module__.startswith("hf_syntax."):
            for example in doctest.DocTestFinder().find(owner, name, globs={}):
                runner.run(example, out=report.write)
    assert runner.failures == 0, report.getvalue()
    assert runner.tries > 0, "the docstring has no example"


@pytest.mark.parametrize("name", [name for name in API_NAMES if inspect.isfunction(resolve_name(name))])
def test_docstring_of_public_function_documents_arguments_and_result(name):
    function = resolve_name(name)
    documented_names = re.findall(
        r"^    \**(\w+): ", inspect.getdoc(function).partition("Returns:")[0], re.MULTILINE
    )
    assert documented_names == list(inspect.signature(function).parameters)
    assert "Returns:" in function.__doc__


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_in_page_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = ((ROOT / page).parent / path).resolve() if path else ROOT / page
        if not target.exists() or (anchor and anchor not in find_anchors(target.read_text("utf-8"))):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


@pytest.mark.parametrize("index_file", ["README.md", "mkdocs.yml"])
def test_page_index_lists_every_page(index_file):
    listed_pages = set(re.findall(r"[\w-]+\.md", (ROOT / index_file).read_text("utf-8")))
    assert {path.name for path in ROOT.glob("docs/*.md")} <= listed_pages


def test_api_reference_lists_every_public_name():
    documented_names = re.findall(r"^::: hf_syntax\.(\w+)$", PAGES["docs/api.md"], re.MULTILINE)
    assert sorted(documented_names) == sorted(hf_syntax.__all__)


def test_install_page_lists_every_feature_extra():
    documented_extras = re.findall(r"^\| `([\w-]+)` \|", PAGES["docs/index.md"], re.MULTILINE)
    assert set(documented_extras) == read_extras() - {"all", "dev", "docs"}


def read_extras():
    config = ConfigParser()
    config.read(ROOT / "setup.cfg", "utf-8")
    return set(config["options.extras_require"])


def find_anchors(markdown):
    """Return the anchors that GitHub generates for the headings."""
    headings = re.findall(r"^#+ (.*)", markdown, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def record_calls(script, workspace):
    """Run `script` in bash, and return its calls to the programs that `RECORDER_SCRIPT` replaces."""
    bin_directory, calls_directory = workspace / ".venv" / "bin", workspace / "calls"
    for directory in (bin_directory, calls_directory):
        directory.mkdir(parents=True)
    programs = [bin_directory / name for name in ("hf-syntax", "accelerate", "pip")]
    for path in (*programs, workspace / "scripts" / "benchmark", workspace / "scripts" / "test"):
        path.write_text(RECORDER_SCRIPT)
        path.chmod(0o755)
    for name in ("setup.cfg", ".venv/installed-dev"):  # scripts/setup exits early if these are equal.
        shutil.copy(ROOT / "setup.cfg", workspace / name)

    environment = os.environ | SHELL_VARIABLES | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    subprocess.run(["bash", "-euc", script], env=environment, stdin=subprocess.DEVNULL, check=True)
    calls = []
    for directory in sorted(calls_directory.iterdir(), key=lambda path: int(path.name)):
        program, *arguments = (directory / "argv").read_text().split("\0")[:-1]
        calls.append(RecordedCall(program, arguments, (directory / "stdin").read_bytes()))
    assert calls
    return calls


def is_training_command(arguments):
    return any(re.fullmatch(r"train-\w+|trainers/train_\w+\.py", argument) for argument in arguments)


def add_fast_flags(arguments):
    command_line = " ".join(arguments)
    matching_flags = [flags for pattern, flags in FAST_FLAGS.items() if re.search(pattern, command_line)]
    return [*arguments, *" ".join(matching_flags).split()]


def launch_machines(arguments_by_machine):
    """Run one launcher per machine, concurrently and on loopback. Each argument list starts with `launch`."""
    launcher = (*LAUNCH, "--main_process_port", find_free_port())
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(run_python, *launcher, *add_fast_flags(arguments[1:]), **LOOPBACK_ENVIRONMENT)
            for arguments in arguments_by_machine
        ]
    for future in futures:
        future.result()
