"""Memory does not grow with the training data, and stays bounded for long inputs."""

import os
import tracemalloc

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from transformers import BertForSequenceClassification

from hf_syntax import AutoModelForConstituencyParsing, ChartParser, RetentionTrainer
from hf_syntax.trainers.fine_tuning import FineTuner, FineTuningConfig
from tests.support.causal_lm import TEXTS
from tests.support.downstream import write_glue
from tests.support.tiny import SAMPLE, TOKENIZER, make_tiny_config


def measure_largest_allocation(function):
    """Return the most bytes that any one PyTorch operator allocates while `function` runs."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    return max(event.cpu_memory_usage for event in profiler.events())


@pytest.mark.slow
@pytest.mark.parametrize(("flag", "copy_count"), [("--train", 30), ("--replay", 150)])
def test_train_encoder_python_heap_does_not_grow_with_data(
    flag, copy_count, run_cli, tiny_bert_directory, monkeypatch, tmp_path
):
    treebank, data_file = SAMPLE / "sample-train.conllu", tmp_path / "data"
    text = treebank.read_text() if flag == "--train" else ". ".join(TEXTS).replace(" .", "") + ".\n"
    flags = ("--model", tiny_bert_directory, "--train", treebank, flag, data_file)

    def interrupt_training(*args, **kwargs):
        raise SystemExit

    monkeypatch.setattr(RetentionTrainer, "train", interrupt_training)

    def measure_peak_before_training(content):
        data_file.write_text(content)
        tracemalloc.start()
        try:
            with pytest.raises(SystemExit, check=lambda error: error.code is None):
                run_cli("train-encoder", *flags, "--output_dir", tmp_path / "out")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    measure_peak_before_training(text)  # The first run includes lazy imports.
    small_peak = measure_peak_before_training(text * copy_count)
    assert measure_peak_before_training(text * copy_count * 4) < 1.5 * small_peak


@pytest.mark.slow
def test_span_parser_long_sentence_has_bounded_activations():
    model = AutoModelForConstituencyParsing.from_config(make_tiny_config(), span_labels=["S"])
    parser = ChartParser(model, TOKENIZER)
    assert measure_largest_allocation(lambda: list(parser.parse([["a"] * 400]))) < 2**27


@pytest.mark.slow
def test_fine_tuning_activations_do_not_grow_with_batch_size():
    model = BertForSequenceClassification(make_tiny_config())
    tuner = FineTuner(model, TOKENIZER, [("a " * 50,)] * 120, FineTuningConfig())

    def measure_backward(batch_size):
        labels = torch.zeros(batch_size, dtype=torch.long)
        return measure_largest_allocation(lambda: tuner.backward(range(batch_size), labels))

    assert measure_backward(120) < 1.5 * measure_backward(30)


def test_evaluate_glue_limits_kernel_caches_unless_already_set(
    run_cli, tiny_bert_directory, monkeypatch, tmp_path
):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    flags = ("--task", "rte", "--data", write_glue(tmp_path), "--epochs", 1)
    run_cli("evaluate", "glue", "--model", tiny_bert_directory, *flags)
    assert (os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"], os.environ["LRU_CACHE_CAPACITY"]) == ("64", "7")
