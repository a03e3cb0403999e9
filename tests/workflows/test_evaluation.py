"""The benchmark functions, called from Python."""

import json
import sys

import pytest

from hf_syntax import InputError
from hf_syntax.workflows.evaluation import (
    run_attachment_benchmark,
    run_glue_benchmark,
    sample_documents,
    sample_items,
)
from tests.support.downstream import write_glue
from tests.support.tiny import SAMPLE


def test_attachment_benchmark_returns_scores_that_cli_prints(run_cli, trained_encoder_directory):
    actual = run_attachment_benchmark(
        model=str(trained_encoder_directory), data=str(SAMPLE), split="dev", limit=3
    )
    flags = ("--model", trained_encoder_directory, "--data", SAMPLE, "--split", "dev", "--limit", 3, "--json")
    assert actual == json.loads(run_cli("evaluate", "attachment", *flags))
    assert actual["sentences"] == 3


def test_glue_benchmark_without_scipy_rejects_several_seeds_before_training(
    tiny_bert_directory, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "scipy", None)
    options = {"model": str(tiny_bert_directory), "task": "cola", "data": str(write_glue(tmp_path / "glue"))}
    with pytest.raises(InputError, match=r"--seeds=2\) requires scipy.*`downstream` extra"):
        run_glue_benchmark(**options, seed_count=2, output_dir=str(tmp_path / "cache"))
    assert not (tmp_path / "cache").exists()


@pytest.mark.slow
def test_glue_benchmark_without_scipy_accepts_one_seed(tiny_bert_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy", None)
    data = str(write_glue(tmp_path))
    scores = run_glue_benchmark(model=str(tiny_bert_directory), task="cola", data=data, limit=4, epochs=1)
    assert (scores["task"], scores["seeds"], scores["items"]) == ("cola", 1, 4)


@pytest.mark.parametrize(
    ("limit", "expected"),
    [(None, [*range(10)]), (10, [*range(10)]), (3, [6, 9, 0])],
    ids=["none", "all", "part"],
)
def test_sample_items_returns_deterministic_sample(limit, expected):
    assert sample_items(list(range(10)), limit) == expected


def test_sample_documents_with_limit_truncates_only_last_document():
    documents = [[f"{name}{index}" for index in range(3)] for name in "abcd"]
    shuffled = sample_documents(documents, None)
    assert sorted(shuffled) == documents
    assert sample_documents(documents, 4) == [shuffled[0], shuffled[1][:1]]
