import sys
from itertools import product

import pytest

from hf_syntax.workflows.sweep.report import write_report
from hf_syntax.workflows.sweep.results import BestCheckpoint, CheckpointResult, select_best_checkpoints

BASELINE_SCORE = 50


def make_comparison(score, *metrics, **identifiers):
    """Scores as `run_experiment` returns them. `identifiers` is `task` or `level`."""
    gain = score - BASELINE_SCORE
    return {
        **identifiers,
        **dict.fromkeys(("score", *metrics), score),
        "baseline": dict.fromkeys(("score", *metrics), BASELINE_SCORE),
        "difference": {"score": gain, "interval": [gain - 2, gain + 2]},
    }


def make_result(task, method, learning_rate, seed, step):
    """GLUE peaks at step 10 with the higher rate; key phrases and syntax peak at step 20 with the lower."""
    base_score = {"phrase": 60, "coord": 70}[task] + {"GS": 4, "=1|2": 0}[method] + 2 * seed
    glue_score = base_score + (learning_rate == "1e-4" and step == 10)
    f1 = base_score + (learning_rate == "1e-5" and step == 20)
    return CheckpointResult(
        labels={"task": task, "method": method, "learning_rate": learning_rate, "seed": str(seed)},
        step=step,
        epoch=step / 10,
        is_final=step == 20,
        training_scores={f"{task}_reconstructed_paper_f1": f1, "perplexity": step, "perplexity_before": 5},
        evaluation_scores={
            "a": make_comparison(glue_score, "matthews_correlation", task="cola"),
            "b": make_comparison(glue_score + 10, "accuracy", "f1", task="mrpc"),
            "c": make_comparison(glue_score, "accuracy_matched", "accuracy_mismatched", task="mnli"),
            "d": make_comparison(f1, "precision", "recall", "f1", level="sentence"),
        },
    )


RESULTS = [
    make_result(*point)
    for point in product(("phrase", "coord"), ("GS", "=1|2"), ("1e-4", "1e-5"), (0, 1), (10, 20))
]


def read_section(report_directory, title):
    report = (report_directory / "results.md").read_text(encoding="utf-8")
    return report.partition(f"# {title}")[2].partition("\n#")[0]


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory):
    return write_report(RESULTS, {}, tmp_path_factory.mktemp("sweep")).parent


@pytest.mark.parametrize(
    ("title", "expected_row"),
    [
        ("Table 3", "| none |  |  | 5.00 |  |  |  |"),
        ("Table 3", "| `coord` | `GS` | 76.00 | 20.00 | `1e-5` | 2 | 4 |"),
        ("Table 4", "| none |  | 50.00 | 50.00 / 50.00 | 50.00 |  |  |  |  |  |"),
        (
            "Table 4",
            "| `phrase` | `GS` | 66.00 | 76.00 / 76.00 | 71.00 | +15.00 [+13.00, +17.00]<br>+17.00 [",
        ),
        ("Table 4", "+29.00] | `1e-4` | 1 | 4 |"),
        ("Table 5", r"| `=1\|2` | 67.00 | 77.00 / 77.00 |"),
        ("Table 6", "| `coord` | 74.00 | 84.00 / 84.00 |"),
        ("Table 7", "| `coord` | `GS` | 76.00 | 76.00 | 76.00 | +25.00 [+23.00, +27.00]<br>"),
        ("Table 9", "| `phrase` | 64.00 | 64.00 | 64.00 |"),
        ("Table 10", "| `phrase` | `GS` | 66.00 / 66.00 | +15.00"),
        ("Final models", "| `phrase` | `GS` | `1e-5` | 2 | 20.00 ± 0.00 | 65.00 ± 1.41 |"),
    ],
)
def test_report_table_contains_expected_row(report_directory, title, expected_row):
    assert expected_row in read_section(report_directory, title)


def test_report_with_syntax_scores_links_figure(report_directory):
    assert "(figure-2.png)" in read_section(report_directory, "Figure 2")
    assert (report_directory / "figure-2.png").read_bytes().startswith(b"\x89PNG")


def test_report_without_matplotlib_writes_tables_and_names_extra(
    report_directory, tmp_path, monkeypatch, capsys
):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_report(RESULTS, {}, tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["results.csv", "results.md"]
    assert "| `coord` | `GS` | 76.00 |" in read_section(tmp_path, "Table 3")
    assert (tmp_path / "results.csv").read_bytes() == (report_directory / "results.csv").read_bytes()
    assert "`plot` extra" in read_section(tmp_path, "Figure 2")
    assert "figure-2.png" not in read_section(tmp_path, "Figure 2")
    assert "`plot` extra" in capsys.readouterr().err


def test_csv_with_formula_like_label_escapes_it(report_directory):
    lines = (report_directory / "results.csv").read_text().splitlines()
    assert len(lines) == 1 + len(RESULTS)
    assert lines[-1].startswith("coord,'=1|2,1e-5,1,20,")


def test_select_best_checkpoints_ignores_configuration_with_missing_seeds():
    highest_result = make_result("phrase", "GS", "1e-6", seed=9, step=10)
    actual = select_best_checkpoints([*RESULTS[:8], highest_result], lambda result: result.syntax_f1)
    assert actual == [BestCheckpoint([RESULTS[5], RESULTS[7]], candidate_count=4)]
