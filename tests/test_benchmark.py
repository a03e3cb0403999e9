"""`scripts/benchmark` on tiny models. A fake clock makes every ratio independent of the machine."""

import json
import math
import os
import sys

import pytest
import torch
from transformers import GPT2LMHeadModel, Trainer

from hf_syntax import RetentionTrainer, Scorer, SETForCausalLM
from hf_syntax.cli import process
from hf_syntax.inference.keyphrases import KeyphraseExtractor
from hf_syntax.inference.tree_scorer import TreeWordScorer
from hf_syntax.models.encoder.heads import SyntaxHead, WordTagger
from hf_syntax.trainers.fine_tuning import FineTuner
from hf_syntax.trainers.methods.replay import ReplayMethod
from scripts.benchmarks import commands, language_model, measuring, scoring, word_measures
from scripts.benchmarks.__main__ import CLASS_BY_BENCHMARK, main
from scripts.benchmarks.baseline_search import BaselineSearch
from scripts.benchmarks.baseline_tagger import BaselineTagger
from scripts.benchmarks.encoder_steps import PaddedModel
from scripts.benchmarks.measuring import TensorMemoryTracker
from scripts.benchmarks.segmented_set import SegmentedBaseline
from tests.support.causal_lm import write_suite
from tests.support.commands import run_command
from tests.support.downstream import write_glue, write_json_lines
from tests.support.processes import run_python
from tests.support.tiny import ROOT, SAMPLE, TREES
from tests.support.training import make_trainer

# The fake duration of one call to a baseline. One call to hf-syntax takes 1 second.
BASELINE_SECONDS = 3
SMALL_WORKLOAD_FLAGS = ("--batches", 1, "--width", 8, "--sample_batch", 2, "--trees", TREES)


class FakeClock:
    """Advances only when a method with a duration is called, and by a negligible amount when it is read."""

    def __init__(self, monkeypatch):
        self.monkeypatch, self.seconds = monkeypatch, 0.0

    def get_time(self):
        self.seconds += 1e-9  # The benchmarks divide by durations, so none may be 0.
        return self.seconds

    def set_duration(self, owner, method_name, seconds):
        """Make each call of the method take `seconds`, a number or a function of the call's arguments."""
        method = getattr(owner, method_name)

        def advance_and_call(*args, **kwargs):
            self.seconds += seconds(*args) if callable(seconds) else seconds
            return method(*args, **kwargs)

        self.monkeypatch.setattr(owner, method_name, advance_and_call)


@pytest.fixture
def clock(monkeypatch):
    fake_clock = FakeClock(monkeypatch)
    monkeypatch.setattr(measuring, "perf_counter", fake_clock.get_time)
    return fake_clock


@pytest.fixture
def run_benchmark(capsys):
    """A function that runs one benchmark in this process and returns its metrics."""

    def run_and_parse(name, **flags):
        capsys.readouterr()
        flag_strings = [f"--{flag}={value}" for flag, value in flags.items()]
        main([name, "--json", *map(str, SMALL_WORKLOAD_FLAGS), *flag_strings])
        return json.loads(capsys.readouterr().out)[name]

    return run_and_parse


@pytest.fixture
def suite_file(tmp_path):
    """One item with two sentences of three words."""
    item = {"a": ["The dog", "barks"], "b": ["The dog", "bark"]}
    return write_suite(tmp_path / "suite.json", ["1 < 2"], item)


def test_benchmark_names_are_stable():
    """The docs and saved results refer to these names."""
    assert list(CLASS_BY_BENCHMARK) == [
        *("pcgrad-step", "ewc-step", "plain-step", "set-train", "set-generate", "set-document"),
        *("set-train-large", "beam-search", "search-corpus", "backbone-search", "frozen-search", "rerank"),
        *("word-measures", "word-table", "pseudo-log-likelihood", "sft-step", "tagger-cost"),
        *("glue-finetune", "keyphrase-tagging", "commands", "process-tuning"),
    ]


def test_benchmark_unknown_name_exits_with_choices(capsys):
    with pytest.raises(SystemExit):
        main(["rerank", "re-rank"])
    assert "['re-rank']; choose from pcgrad-step" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "forward_passes"),
    [
        ("plain-step", {"ratio_to_padded": 1}),
        ("ewc-step", {"ratio_to_padded": 1}),
        ("pcgrad-step", {"ratio_to_padded": 2, "ratio_to_torchjd": 2}),
    ],
)
def test_benchmark_encoder_step_matches_baseline_loss_and_reports_time_ratio(
    run_benchmark, clock, name, forward_passes, tiny_bert_directory
):
    clock.set_duration(RetentionTrainer, "training_step", 1)
    clock.set_duration(PaddedModel, "forward", BASELINE_SECONDS)
    metrics = run_benchmark(name, model=tiny_bert_directory, treebank=SAMPLE, text=SAMPLE)
    assert metrics["loss_difference"] < 1e-4
    assert metrics["ours_seconds"] == pytest.approx(1)
    for metric, pass_count in forward_passes.items():
        assert metrics[metric] == pytest.approx(pass_count * BASELINE_SECONDS)
    assert metrics["ratio"] == min(metrics[metric] for metric in ("ratio_to_length_grouped", *forward_passes))


@pytest.mark.slow
def test_benchmark_set_train_matches_baseline_loss_and_reports_throughput_ratio(run_benchmark, clock):
    clock.set_duration(SETForCausalLM, "forward", lambda model, *_: model.config.num_hidden_layers)
    clock.set_duration(SegmentedBaseline, "compute_logits", BASELINE_SECONDS)
    metrics = run_benchmark("set-train")
    assert metrics["ratio"] == metrics["ratio_16_layers"] == pytest.approx(metrics["ratio_4_layers"] / 4)
    for suffix in ("4_layers", "16_layers"):
        assert metrics[f"loss_difference_{suffix}"] < 1e-4
        assert metrics[f"ratio_with_our_dropout_{suffix}"] == pytest.approx(metrics[f"ratio_{suffix}"])
        baseline_trees_per_second = metrics[f"trees_per_second_{suffix}"] / metrics[f"ratio_{suffix}"]
        segments_per_second = language_model.BASELINE_BATCH_SIZE / BASELINE_SECONDS
        assert 0.999 < segments_per_second / baseline_trees_per_second < 2  # A tree has one or two segments.


@pytest.mark.slow
def test_benchmark_set_train_large_reports_time_ratio_per_position(run_benchmark, clock):
    clock.set_duration(SETForCausalLM, "forward", 1)
    clock.set_duration(GPT2LMHeadModel, "forward", BASELINE_SECONDS)
    metrics = run_benchmark("set-train-large")
    position_count = metrics["positions_per_step"]
    assert metrics["ratio"] == pytest.approx(
        BASELINE_SECONDS * position_count / (round(position_count / 256) * 256)
    )
    assert metrics["plain_parameters"] == pytest.approx(metrics["parameters"], rel=0.1)


@pytest.mark.slow
def test_benchmark_search_corpus_reports_throughput_and_python_calls(
    run_benchmark, clock, trained_set_directory
):
    clock.set_duration(TreeWordScorer, "score_documents", 1)
    metrics = run_benchmark("search-corpus", set=trained_set_directory)
    assert metrics["words_per_second"] == pytest.approx(metrics["words"])
    assert 10 < metrics["python_calls_per_word"] < 3000


@pytest.mark.slow
def test_benchmark_frozen_search_reports_time_ratio_and_cold_process(
    run_benchmark, clock, trained_frozen_set_directory, trained_backbone_set_directory
):
    clock.set_duration(
        Scorer, "surprisal", lambda scorer, _: BASELINE_SECONDS if scorer.model.config.backbone else 1
    )
    clock.set_duration(scoring.subprocess, "run", 7)
    metrics = run_benchmark(
        "frozen-search",
        frozen_set=trained_frozen_set_directory,
        fine_tuned_set=trained_backbone_set_directory,
    )
    assert metrics["ratio"] == pytest.approx(BASELINE_SECONDS)
    assert metrics["words_per_second"] == pytest.approx(metrics["words"])
    assert metrics["cold_process_seconds"] == pytest.approx(7)


@pytest.mark.slow
def test_benchmark_word_measures_and_word_table_report_relative_times(
    run_benchmark, clock, trained_frozen_set_directory, tiny_gpt2_directory
):
    clock.set_duration(Scorer, "stream", lambda scorer, *_: len(scorer.measures.names))
    metrics = run_benchmark(
        "word-measures", frozen_set=trained_frozen_set_directory, stock=tiny_gpt2_directory
    )
    assert [metrics["set_relative_time"], metrics["stock_relative_time"]] == pytest.approx([10, 3])
    clock.set_duration(Scorer, "score_table", lambda _, table: 1000 * len(table))
    assert run_benchmark("word-table", stock=tiny_gpt2_directory)["relative_time"] == pytest.approx(
        10, rel=1e-3
    )


@pytest.mark.slow
def test_benchmark_pseudo_log_likelihood_matches_baseline_and_reports_time_ratio(
    run_benchmark, clock, tiny_bert_directory
):
    clock.set_duration(Scorer, "surprisal", 1)
    clock.set_duration(word_measures, "_compute_pseudo_log_likelihoods", BASELINE_SECONDS)
    metrics = run_benchmark("pseudo-log-likelihood", model=tiny_bert_directory)
    assert metrics["score_difference"] < 1e-3
    assert metrics["ratio"] == pytest.approx(BASELINE_SECONDS)


@pytest.mark.slow
def test_benchmark_sft_step_reports_time_relative_to_trl(run_benchmark, clock, tiny_gpt2_directory):
    clock.set_duration(Trainer, "training_step", 2)
    clock.set_duration(ReplayMethod, "set_gradients", 1)
    metrics = run_benchmark("sft-step", causal_lm=tiny_gpt2_directory, sequence_length=8)
    relative_times = [metrics[f"{name}_relative_time"] for name in ("lora", "replay", "pcgrad", "ewc")]
    assert relative_times == pytest.approx([1, 1.5, 1.5, 1])


@pytest.mark.slow
def test_benchmark_tagger_cost_reports_time_relative_to_model_without_tagger(
    run_benchmark, clock, trained_encoder_directory
):
    clock.set_duration(SyntaxHead, "forward", 4)
    clock.set_duration(WordTagger, "forward", 1)
    metrics = run_benchmark(
        "tagger-cost", encoder=trained_encoder_directory, treebank=SAMPLE / "sample-dev.conllu"
    )
    assert metrics["relative_time"] == pytest.approx(1.25)


@pytest.mark.slow
def test_benchmark_set_generate_reports_throughput_ratio(run_benchmark, clock):
    clock.set_duration(SETForCausalLM, "generate", 1)
    clock.set_duration(SegmentedBaseline, "compute_logits", BASELINE_SECONDS)
    metrics = run_benchmark("set-generate")
    for suffix, batch_size in {"": 1, "_batch_2": 2}.items():
        baseline_actions_per_second = batch_size / BASELINE_SECONDS
        expected = metrics[f"actions_per_second{suffix}"] / baseline_actions_per_second
        assert metrics[f"ratio{suffix}"] == pytest.approx(expected)


@pytest.mark.slow
def test_benchmark_set_document_as_module_prints_table_for_tenfold_document():
    arguments = ("-m", "benchmarks", "set-document", *SMALL_WORKLOAD_FLAGS)
    python_path = os.pathsep.join(map(str, (ROOT / "scripts", ROOT)))
    device, title, *lines = run_python(*arguments, PYTHONPATH=python_path).stdout.splitlines()
    metrics = {name: float(value) for name, value in map(str.split, lines)}
    assert (device.partition(",")[0], title) == (
        f"Device: {measuring.get_device_name().partition(',')[0]}",
        "set-document",
    )
    assert metrics["set_10x_tokens"] > 8 * metrics["set_1x_tokens"]


@pytest.fixture
def search_durations(clock):
    clock.set_duration(
        TreeWordScorer, "score_documents", 1
    )  # One call scores both sentences of `suite_file`.
    clock.set_duration(BaselineSearch, "compute_log_probs", BASELINE_SECONDS)


@pytest.mark.slow
@pytest.mark.usefixtures("search_durations")
def test_benchmark_beam_search_matches_baseline_surprisal_and_reports_time_ratio(
    run_benchmark, trained_set_directory, suite_file
):
    metrics = run_benchmark("beam-search", set=trained_set_directory, suites=suite_file)
    assert metrics["surprisal_difference"] < 1e-3
    assert (metrics["ratio"], metrics["words_per_second"]) == pytest.approx((2 * BASELINE_SECONDS, 6))


@pytest.mark.slow
@pytest.mark.usefixtures("search_durations")
def test_benchmark_backbone_search_matches_baseline_surprisal_and_reports_time_ratio(
    run_benchmark, trained_backbone_set_directory, suite_file
):
    metrics = run_benchmark("backbone-search", backbone_set=trained_backbone_set_directory, suites=suite_file)
    assert metrics["surprisal_difference"] < 1e-3
    assert (metrics["ratio"], metrics["ratio_to_whole_vocabulary"]) == pytest.approx(
        (2 * BASELINE_SECONDS, 1)
    )


@pytest.mark.slow
def test_benchmark_rerank_matches_baseline_scores_and_reports_time_ratio(
    run_benchmark, clock, trained_set_directory, trained_parser_directory, monkeypatch
):
    rerank = TreeWordScorer.rerank

    def rerank_in_one_second(scorer, *arguments):
        clock.seconds += 1  # As in `rerank` itself, this happens only when the iterator is consumed.
        yield from rerank(scorer, *arguments)

    monkeypatch.setattr(TreeWordScorer, "rerank", rerank_in_one_second)
    clock.set_duration(SegmentedBaseline, "compute_logits", BASELINE_SECONDS)
    metrics = run_benchmark("rerank", set=trained_set_directory, parser=trained_parser_directory)
    assert metrics["score_difference"] < 1e-3
    assert metrics["trees_per_second"] == pytest.approx(scoring.PROPOSAL_COUNT)
    batch_count = math.ceil(scoring.PROPOSAL_COUNT / scoring.BASELINE_BATCH_SIZE)
    assert metrics["ratio"] == pytest.approx(batch_count * BASELINE_SECONDS)


@pytest.mark.slow
def test_benchmark_glue_finetune_reports_time_ratio_per_padding_strategy(
    run_benchmark, clock, tiny_bert_directory, tmp_path
):
    clock.set_duration(FineTuner, "backward", 1)
    clock.set_duration(Trainer, "training_step", lambda trainer, model, batch: batch["input_ids"].shape[1])
    metrics = run_benchmark("glue-finetune", model=tiny_bert_directory, glue=write_glue(tmp_path))
    max_length = json.loads((tiny_bert_directory / "config.json").read_text())["max_position_embeddings"]
    assert metrics["ratio"] == metrics["ratio_cola"]
    for task in ("cola", "rte", "mrpc"):
        assert metrics[f"ratio_to_fixed_padding_{task}"] == pytest.approx(max_length)
        assert metrics[f"ratio_{task}"] == min(
            metrics[f"ratio_to_{name}_{task}"] for name in ("dynamic_padding", "length_grouped")
        )
        assert 3 < metrics[f"ratio_to_dynamic_padding_{task}"] < max_length / 2


def test_benchmark_keyphrase_tagging_matches_baseline_probabilities_and_reports_time_ratio(
    run_benchmark, clock, tiny_bert_directory, trained_tagger_directory, abstracts_file
):
    clock.set_duration(KeyphraseExtractor, "score_documents", 1)
    clock.set_duration(BaselineTagger, "score_sentences", BASELINE_SECONDS)
    metrics = run_benchmark(
        "keyphrase-tagging",
        model=tiny_bert_directory,
        tagger=trained_tagger_directory,
        abstracts=abstracts_file,
    )
    assert metrics["probability_difference"] < 1e-4
    assert metrics["ratio"] == pytest.approx(BASELINE_SECONDS)


@pytest.mark.slow
def test_benchmark_commands_runs_every_job(
    run_benchmark,
    tiny_bert_directory,
    trained_encoder_directory,
    trained_set_directory,
    trained_backbone_set_directory,
    trained_frozen_set_directory,
    trained_parser_directory,
    trained_tagger_directory,
    tiny_gpt2_directory,
    abstracts_file,
    suite_file,
    monkeypatch,
    tmp_path,
):
    def run_in_this_process(arguments):
        interpreter_flag, program, *program_arguments = arguments
        if interpreter_flag == "-m":
            run_command(*program_arguments)
        else:
            monkeypatch.setattr(sys, "argv", ["-c", *program_arguments])
            exec(program)
        return 2.0, 0.5

    monkeypatch.setattr(commands, "measure_process", run_in_this_process)
    monkeypatch.setattr(commands.Job, "item_counts", property(lambda job: [job.min_count]))
    pair = {"sentence_good": "Dogs bark", "sentence_bad": "Dogs barks"}
    metrics = run_benchmark(
        "commands",
        model=tiny_bert_directory,
        encoder=trained_encoder_directory,
        parser=trained_parser_directory,
        tagger=trained_tagger_directory,
        set=trained_set_directory,
        backbone_set=trained_backbone_set_directory,
        frozen_set=trained_frozen_set_directory,
        stock=tiny_gpt2_directory,
        treebank=SAMPLE / "sample-dev.conllu",
        other_trees=TREES,
        other_documents=abstracts_file,
        glue=write_glue(tmp_path / "glue"),
        task="cola",
        gold=abstracts_file,
        suites=suite_file,
        pairs=write_json_lines(tmp_path / "pairs.jsonl", [pair]),
    )
    assert metrics == {
        f"{name}_{job.min_count}_{unit}": value
        for name, job in commands.JOBS.items()
        for unit, value in {"seconds": 2.0, "gigabytes": 0.5}.items()
    }


def test_benchmark_process_tuning_reports_time_ratio(run_benchmark, abstracts_file, monkeypatch, tmp_path):
    disabled_functions = set()

    def get_fake_measurement(arguments):
        if arguments[0] == "-m":
            return 2.0, 0.5
        disabled_functions.add(getattr(process, arguments[2]))
        return 3.0, 0.5

    monkeypatch.setattr(commands, "measure_process", get_fake_measurement)
    (tmp_path / "config.json").touch()  # So the benchmark trains no encoder.
    flags = {
        "treebank": SAMPLE / "sample-dev.conllu",
        "other_trees": TREES,
        "other_documents": abstracts_file,
    }
    metrics = run_benchmark("process-tuning", encoder=tmp_path, **flags)
    assert metrics == {f"{name}_ratio": 1.5 for name in commands.TUNING_JOBS}
    assert len(disabled_functions) == len(commands.TUNING_JOBS)


@pytest.mark.slow
def test_measure_process_reports_wall_time_and_peak_memory():
    script = "import time; data = b'x' * 200_000_000; time.sleep(0.1)"
    seconds, gigabytes = commands.measure_process(["-c", script])
    assert seconds > 0.1
    assert 0.2 < gigabytes < 0.3


def test_tensor_memory_peak_excludes_views_and_freed_tensors():
    with TensorMemoryTracker() as memory:
        total = torch.zeros(100)
        for _ in range(3):
            total[:10] += torch.ones(1000)[:10]
    assert memory.peak == (100 + 1000) * total.element_size()


@pytest.mark.slow
def test_pcgrad_peak_memory_adds_at_most_one_gradient_copy(tmp_path):
    peak_bytes = {}
    for retention in ("none", "pcgrad"):
        trainer = make_trainer(tmp_path, retention=retention, replay_batch_size=2)
        with TensorMemoryTracker() as memory:
            trainer.train()
        peak_bytes[retention] = memory.peak
    gradient_bytes = sum(weight.nbytes for weight in trainer.model.parameters())
    assert 0 < peak_bytes["pcgrad"] - peak_bytes["none"] <= gradient_bytes
