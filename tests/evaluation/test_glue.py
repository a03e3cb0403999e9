import shutil

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics

from hf_syntax.corpora.benchmarks.classification import ClassificationTask
from hf_syntax.evaluation.glue import METRICS, ClassificationExperiment
from hf_syntax.trainers.fine_tuning import FineTuningConfig
from tests.support.downstream import write_glue, write_json_lines
from tests.support.scoring import run_evaluation

TRAINING_FLAGS = ("--learning_rate", 5e-3, "--batch_size", 8, "--bf16", "false")


@pytest.fixture
def mrpc_comparison_arguments(tiny_bert_directory, trained_encoder_directory, tmp_path):
    models = ("--model", trained_encoder_directory, "--baseline", tiny_bert_directory)
    return ("glue", *models, "--task", "mrpc", "--data", write_glue(tmp_path), "--epochs", 1)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_match_sklearn_and_scipy(seed):
    rng = np.random.default_rng(seed)
    binary, multiclass = rng.integers(2, size=(2, 40)), rng.integers(5, size=(2, 40))
    cases = {
        "accuracy": (multiclass, metrics.accuracy_score(*multiclass)),
        "f1": (binary, metrics.f1_score(*binary)),
        "macro_f1": (multiclass, metrics.f1_score(*multiclass, average="macro")),
        "matthews_correlation": (binary, metrics.matthews_corrcoef(*binary)),
        "pearson": (multiclass, stats.pearsonr(*multiclass)[0]),
        "spearmanr": (multiclass, stats.spearmanr(*multiclass)[0]),
    }
    actual = {name: METRICS[name](*inputs) for name, (inputs, _) in cases.items()}
    assert actual == pytest.approx({name: 100 * expected for name, (_, expected) in cases.items()})
    assert METRICS["matthews_correlation"](np.ones(40), binary[0]) == 0


def test_compute_scores_several_eval_sets_are_scored_separately():
    task = ClassificationTask([], {"_matched": [], "_mismatched": []}, ("a", "b", "c"), ("accuracy",))
    outcome = np.array([[0, 2, 2], [0, 1, 1], [0, 0, 0], [1, 2, 2], [1, 0, 1]])
    scores = ClassificationExperiment(task, FineTuningConfig()).compute_scores(outcome)
    assert scores == {"score": 75, "accuracy_matched": 100, "accuracy_mismatched": 50}


@pytest.mark.slow
def test_glue_command_one_seed_gives_difference_no_interval(run_cli, mrpc_comparison_arguments):
    arguments = (*mrpc_comparison_arguments, "--seeds", 1)
    assert run_evaluation(run_cli, *arguments)["difference"]["interval"] is None
    assert "at least 2 --seeds" in run_cli("evaluate", *arguments).partition("[difference]")[2]


@pytest.mark.slow
def test_glue_command_text_report_lists_counts_and_differences(run_cli, mrpc_comparison_arguments):
    report = run_cli("evaluate", *mrpc_comparison_arguments, "--limit", 8)
    rows = [line.split() for line in report.splitlines()]
    assert ["seeds", "3"] in rows
    assert ["items", "8"] in rows
    difference_names = [row[0] for row in rows[rows.index(["[difference]"]) + 1 :]]
    assert difference_names == ["score", "95%", "by_seed", "accuracy", "f1"]


@pytest.mark.slow
def test_glue_command_output_dir_caches_runs_by_weights_and_data(
    run_cli, tiny_bert_directory, trained_encoder_directory, tmp_path, monkeypatch
):
    baseline_directory = shutil.copytree(tiny_bert_directory, tmp_path / "baseline")
    flags = ("--task", "CoLA", "--data", write_glue(tmp_path / "glue", 48), "--epochs", 8, *TRAINING_FLAGS)
    flags += ("--baseline", baseline_directory, "--output_dir", tmp_path / "cache")

    def compare_with_baseline(model_directory, seed_count):
        return run_evaluation(run_cli, "glue", *flags, "--model", model_directory, "--seeds", seed_count)

    scores = compare_with_baseline(trained_encoder_directory, 2)
    assert scores["baseline"]["matthews_correlation"] > 90
    assert (scores["seeds"], scores["items"]) == (2, 48)
    assert scores["difference"]["score"] == pytest.approx(scores["score"] - scores["baseline"]["score"])

    calls, original_run = [], ClassificationExperiment.run

    def record_run(experiment, model, seeds, device):
        calls.append((model, seeds))
        return original_run(experiment, model, seeds, device)

    monkeypatch.setattr(ClassificationExperiment, "run", record_run)
    assert compare_with_baseline(trained_encoder_directory, 2) == scores
    assert calls == []

    # The baseline is a copy of this model, so only the new seed runs, and it runs once.
    assert compare_with_baseline(tiny_bert_directory, 3)["difference"]["interval"] == [0, 0]
    assert calls == [(str(tiny_bert_directory), [2])]

    # New weights and new data each invalidate the cache.
    shutil.copy(trained_encoder_directory / "model.safetensors", baseline_directory)
    assert compare_with_baseline(trained_encoder_directory, 1)["difference"]["score"] == 0
    with (tmp_path / "glue" / "CoLA" / "dev.tsv").open("a") as file:
        file.write("x\t1\t\tthe end\n")
    assert compare_with_baseline(trained_encoder_directory, 1)["items"] == 49


@pytest.mark.slow
def test_glue_command_custom_regression_pairs_are_learned(run_cli, tiny_bert_directory, tmp_path):
    rows = [{"a": "the " * (index % 4 + 1), "b": "a", "stars": index % 4 / 2} for index in range(32)]
    train_file = write_json_lines(tmp_path / "my data.jsonl", rows)
    eval_file = write_json_lines(tmp_path / "dev.jsonl", [row | {"b": "of"} for row in rows])
    flags = (
        "--train",
        train_file,
        "--data",
        eval_file,
        "--text_columns",
        "a",
        "b",
        "--label_column",
        "stars",
    )
    scores = run_evaluation(
        run_cli, "glue", "--model", tiny_bert_directory, *flags, *TRAINING_FLAGS, "--epochs", 20
    )
    assert scores["task"] == "own"
    assert min(scores["pearson"], scores["spearmanr"]) > 80


def test_glue_command_invalid_arguments_report_errors(
    run_cli, tiny_bert_directory, tiny_gpt2_directory, tmp_path
):
    command = ("evaluate", "glue", "--model", tiny_bert_directory)
    task_flags = ("--task", "rte", "--data", write_glue(tmp_path))
    assert "not an encoder" in run_cli(*command, *task_flags, "--baseline", tiny_gpt2_directory, fails=True)
    assert "not a model directory" in run_cli(*command, *task_flags, "--baseline", tmp_path, fails=True)
    assert "--task=rte cannot be combined with" in run_cli(*command, *task_flags, "--regression", fails=True)
    assert "--task or --data is required" in run_cli(*command, fails=True)
