"""`hf-syntax sweep`, from the recipe to the report."""

import csv
import os
import pickle
import shlex
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest

from hf_syntax import InputError
from hf_syntax.cli import main
from hf_syntax.cli.recipes import parse_training_arguments
from hf_syntax.cli.sweep_recipe import SweepRecipe, get_training_argv
from hf_syntax.workflows.encoder_arguments import EncoderArguments
from hf_syntax.workflows.sweep.report import write_report
from hf_syntax.workflows.sweep.runner import collect_results
from tests.support.downstream import write_glue
from tests.support.tiny import ROOT, SAMPLE, TREES

RECIPE = """
variables: {model: none, data: none, glue: none}
settings: {model: $model, train: $data, eval: $data, max_steps: 4, save_steps: 2, bf16: false}
checkpoints: all
grid:
  task: [coord]
  method:
    diverging: {retention: none, optim: sgd, learning_rate: 1e30, max_grad_norm: 0}
    PCGrad: {retention: pcgrad}
evaluations:
  cola: glue --task cola --data $glue --epochs 1 --bf16 false
"""


def write_recipe(directory, text=RECIPE):
    file = directory / "grid.yaml"
    file.write_text(text, encoding="utf-8")
    return str(file)


def get_modification_times(directory, pattern):
    return {file: file.stat().st_mtime_ns for file in directory.rglob(pattern)}


@pytest.fixture
def recipe_variables(tiny_bert_directory, tmp_path):
    return {
        "model": str(tiny_bert_directory),
        "data": str(SAMPLE),
        "glue": str(write_glue(tmp_path / "my glue")),
    }


@pytest.mark.slow
def test_sweep_after_sigkill_resumes_and_reports_failed_trial(recipe_variables, tmp_path, capsys):
    output_directory = tmp_path / "output"
    recipe_file = write_recipe(tmp_path, RECIPE.replace("    diverging", "    # diverging"))
    assignments = [f"{name}={value}" for name, value in recipe_variables.items()]
    command = ["sweep", recipe_file, *assignments, "--output_dir", str(output_directory)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen([sys.executable, "-m", "hf_syntax.cli", *command], env=environment) as process:
        while not (score_times := get_modification_times(output_directory, "2-cola-*.json")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    weight_times = get_modification_times(output_directory, "model.safetensors")
    assert len(weight_times) == 3  # two checkpoints and the final model
    assert not (output_directory / "results.md").exists()

    write_recipe(tmp_path)
    assert main(command) == 1
    assert "1 of 2 trials failed" in capsys.readouterr().err
    assert (score_times | weight_times).items() <= get_modification_times(output_directory, "*").items()
    assert len(list(output_directory.glob("downstream/*.json"))) == 3  # two checkpoints and one baseline

    report = (output_directory / "results.md").read_text(encoding="utf-8")
    assert "| `task=coord,method=diverging` | `the loss is nan" in report
    assert [number for number in range(3, 11) if f"Table {number}:" in report] == [3, 4, 5, 6]
    assert (output_directory / "figure-2.png").stat().st_size > 10_000
    rows = list(csv.DictReader((output_directory / "results.csv").read_text().splitlines()))
    assert [(row["method"], row["step"], row["final"]) for row in rows] == [
        ("PCGrad", "2", "False"),
        ("PCGrad", "4", "True"),
    ]
    assert float(rows[0]["cola.low"]) <= float(rows[0]["cola.score"]) <= float(rows[0]["cola.high"])
    assert rows[0]["cola.difference.low"] == ""  # With one seed, a difference has no interval.


@pytest.mark.slow
def test_trial_with_edited_recipe_runs_only_changed_jobs(recipe_variables, tmp_path):
    job_names = []

    def record_calls(job):
        def run_job(**overrides):
            job_names.append(job.argv[0])
            return job.function(**overrides)

        return job._replace(function=run_job)

    def build_trial(recipe_text):
        job_names.clear()
        trial = SweepRecipe(write_recipe(tmp_path, recipe_text), recipe_variables).build_trials(
            tmp_path / "out"
        )[-1]
        evaluations = {name: record_calls(job) for name, job in trial.evaluations.items()}
        return replace(trial, training=record_calls(trial.training), evaluations=evaluations)

    build_trial(RECIPE).run()
    assert job_names == ["train-encoder", "glue", "glue"]
    build_trial(RECIPE).run()
    assert job_names == []

    trial = build_trial(
        RECIPE + "  missing: mlm --data none.txt\n  parsing: attachment --data $data --split dev\n"
    )
    with pytest.raises(InputError, match=r"none\.txt"):
        trial.run()
    assert job_names == ["mlm", "attachment"] * 2
    assert not trial.is_finished()
    result = trial.read_results()[0]
    assert result.evaluation_scores["parsing"]["uas"] == result.training_scores["uas"]

    deleting_recipe = RECIPE.replace(": all", ": all, then delete")
    trial = build_trial(deleting_recipe.replace("--epochs 1", "--epochs 2"))
    trial.run()
    assert job_names == ["glue", "glue"]
    assert list(trial.model_directory.glob("checkpoint-*")) == []
    assert [list(result.evaluation_scores) for result in trial.read_results()] == [["cola"], ["cola"]]

    recipe_variables["glue"] = str(Path(recipe_variables["glue"]).rename(tmp_path / "moved"))
    build_trial(deleting_recipe).run()
    assert job_names == []
    with pytest.raises(InputError, match="trained with other settings or data"):
        build_trial(RECIPE.replace("max_steps: 4", "max_steps: 6")).run()


@pytest.mark.slow
def test_sweep_of_language_models_reports_mean_over_seeds(tmp_path):
    recipe_text = f"""
command: train-lm
settings:
  train: {TREES}
  eval: {TREES}
  hidden_size: 8
  num_hidden_layers: 1
  max_steps: 2
grid: {{architecture: [txl-words, set], seed: [0, 1]}}
evaluations:
  words: perplexity --data '{TREES}' --split dev --limit 1 --beam 4 --word_beam 2 --fast_track 1
"""
    trials = SweepRecipe(write_recipe(tmp_path, recipe_text), {}).build_trials(tmp_path)
    for trial in trials:
        trial.run()
    first, second = (trial.read_results()[0].evaluation_scores["words"]["perplexity"] for trial in trials[2:])
    report = write_report(*collect_results(trials, {}), tmp_path).read_text(encoding="utf-8")
    assert f"{(first + second) / 2:.2f} ± {abs(first - second) / 2**0.5:.2f} |\n" in report
    assert "| `txl-words` | 2 |" in report
    assert "Table" not in report


@pytest.mark.parametrize(
    ("name", "expected_trial_count"),
    [
        pytest.param("paper-encoder", 144, marks=pytest.mark.slow),
        pytest.param("paper-lm", 300, marks=pytest.mark.slow),
        ("small", 4),
        ("small-lm", 6),
    ],
)
def test_bundled_recipe_builds_valid_picklable_trials(name, expected_trial_count, tmp_path):
    recipe = SweepRecipe(str(ROOT / "trainers" / "sweeps" / f"{name}.yaml"), {})
    trials = pickle.loads(pickle.dumps(recipe.build_trials(tmp_path)))
    assert len({trial.directory for trial in trials}) == expected_trial_count
    for trial in trials[:: max(expected_trial_count // 16, 1)]:
        command, *flags = get_training_argv(trial)
        args = parse_training_arguments(command, recipe.workflow.arguments_class, flags)
        assert args.output_dir == str(trial.model_directory)


def test_sweep_dry_run_prints_training_commands(run_cli, tmp_path):
    output_directory = tmp_path / "my output"
    output = run_cli(
        "sweep", write_recipe(tmp_path), "data=ewt", "--output_dir", output_directory, "--dry_run"
    )
    _, command = map(shlex.split, output.splitlines())
    assert command == [
        *("hf-syntax", "train-encoder", "--model=none", "--train=ewt", "--eval=ewt", "--max_steps=4"),
        *("--save_steps=2", "--bf16=false", "--task=coord", "--retention=pcgrad", "--save_total_limit=0"),
        f"--output_dir={output_directory / 'cells' / 'task=coord,method=PCGrad' / 'model'}",
    ]
    assert not output_directory.exists()


def test_sweep_report_only_lists_unfinished_trials(run_cli, tmp_path):
    output = run_cli("sweep", write_recipe(tmp_path), "--output_dir", tmp_path / "output", "--report_only")
    assert "| `task=coord,method=PCGrad` | `not finished` |" in Path(output.strip()).read_text("utf-8")


def test_recipe_evaluation_flags_override_baseline_defaults(tmp_path):
    recipe_file = write_recipe(tmp_path, RECIPE + "  rte: glue --task rte --seeds 3 --baseline other\n")
    evaluations = SweepRecipe(recipe_file, {"model": "bert"}).build_trials(tmp_path)[0].evaluations
    actual = {
        name: [job.function.keywords[key] for key in ("baseline", "seed_count", "output_dir")]
        for name, job in evaluations.items()
    }
    cache_directory = str(tmp_path / "downstream")
    assert actual == {"cola": ["bert", 1, cache_directory], "rte": ["other", 3, cache_directory]}


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("grid:", "gird:", "line 5: unknown setting 'gird'"),
        ("task:", "tusk:", "line 6: unknown setting 'tusk'"),
        ("{retention: pcgrad}", "{output_dir: here}", "line 9: unknown setting 'output_dir'"),
        ("PCGrad", "diverging", "line 9: 'diverging' is set twice"),
        ("{retention: pcgrad}", "{retention: pgcrad}", "method=PCGrad: argument --retention: invalid choice"),
        ("[coord]", "[]", "line 6: the grid has 0 trials"),
        ("$glue", "$gleu", "line 11: undefined variable: 'gleu'"),
        ("--epochs", "--epox", "line 11: unrecognized arguments: --epox"),
        ("--epochs 1", "--help", "line 11: unrecognized arguments: --help"),
        ("--epochs 1", "--epochs 0", "line 11: argument --num_train_epochs/--epochs: expected a positive"),
        ("glue --task cola --data $glue --epochs 1 --bf16 false", "mlm", "line 11: the following arguments"),
        (": all", ": some", "line 4: checkpoints must be one of"),
        ("bf16: false}", "save_strategy: no}", "save_strategy=no is not supported"),
    ],
)
def test_sweep_with_invalid_recipe_fails_before_any_trial(
    old_text, new_text, expected_message, run_cli, tmp_path
):
    recipe_file = write_recipe(tmp_path, RECIPE.replace(old_text, new_text))
    assert expected_message in run_cli("sweep", recipe_file, "--output_dir", tmp_path / "output", fails=True)
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize("null", ["null", "~", "''"])
def test_recipe_with_null_model_uses_default_model_as_baseline(null, tmp_path):
    recipe_file = write_recipe(tmp_path, RECIPE.replace("model: $model", f"model: {null}"))
    trial = SweepRecipe(recipe_file, {}).build_trials(tmp_path)[0]
    assert trial.evaluations["cola"].function.keywords["baseline"] == EncoderArguments.model
