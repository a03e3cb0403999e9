"""Time hf-syntax and its baselines. Each ratio is a baseline's time divided by the time of hf-syntax."""

import json
import os
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from hf_syntax.cli import prepare_process
from hf_syntax.errors import InputError
from hf_syntax.packaged import PACKAGED_MODEL

# Each class has a method `measure_<benchmark name>`. It is imported on first use, to keep `--help` fast.
_BENCHMARKS_BY_CLASS = {
    "encoder.EncoderBenchmark": ("pcgrad-step", "ewc-step", "plain-step"),
    "language_model.LanguageModelBenchmark": ("set-train", "set-generate", "set-document"),
    "large_model.LargeModelBenchmark": ("set-train-large",),
    "scoring.ScoringBenchmark": (
        "beam-search",
        "search-corpus",
        "backbone-search",
        "frozen-search",
        "rerank",
    ),
    "word_measures.WordMeasureBenchmark": ("word-measures", "word-table", "pseudo-log-likelihood"),
    "fine_tuning.FineTuningBenchmark": ("sft-step",),
    "parsing.ParsingBenchmark": ("tagger-cost",),
    "downstream.DownstreamBenchmark": ("glue-finetune", "keyphrase-tagging"),
    "commands.CommandBenchmark": ("commands", "process-tuning"),
}
CLASS_BY_BENCHMARK = {name: path for path, names in _BENCHMARKS_BY_CLASS.items() for name in names}


def build_parser() -> ArgumentParser:
    """Build the argument parser. The default data paths are under `$HF_SYNTAX_SHARED/data`."""
    data_directory = Path(os.environ.get("HF_SYNTAX_SHARED", "../shared"), "data")
    parser = ArgumentParser("scripts/benchmark", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"{', '.join(CLASS_BY_BENCHMARK)} (default: all)"
    )
    parser.add_argument("--json", action="store_true", help="print the results as one JSON object")
    parser.add_argument("--width", type=int, default=256, help="hidden size of the untrained language models")
    parser.add_argument("--sample_batch", type=int, default=64, help="the larger batch size of set-generate")
    parser.add_argument(
        "--batches", type=int, default=4, choices=range(1, 41), metavar="1..40", help="scales the workload"
    )
    parser.add_argument("--sequence_length", type=int, default=128, help="tokens in an example of sft-step")
    parser.add_argument("--seed", type=int, default=0, help="seed for sampling the sentences")
    parser.add_argument("--bf16", action="store_true", help="use mixed precision in every implementation")

    data = parser.add_argument_group("data")
    for flag, relative_path, description in (
        ("--treebank", "ud-ewt", "dependency treebank"),
        ("--text", "wikitext-2", "replay text"),
        ("--trees", "constituency/gum", "constituency treebank"),
        ("--suites", "syntaxgym", "SyntaxGym suites"),
        ("--glue", "glue", "GLUE tasks"),
        ("--abstracts", "keyphrase/abstracts/kdd.jsonl.gz", "documents for keyphrase tagging"),
        ("--other_trees", "constituency/masc", "input trees and text for `commands`"),
        ("--other_documents", "keyphrase/abstracts/www.jsonl.gz", "input documents for `commands`"),
        ("--pairs", "blimp", "BLiMP minimal pairs for `commands`"),
        ("--gold", "keyphrase/kp20k-small", "gold keyphrases for `commands`"),
    ):
        data.add_argument(flag, default=str(data_directory / relative_path), help=description)

    models = parser.add_argument_group("models")
    for flag, default, description in (
        ("--model", "google-bert/bert-base-cased", "pretrained encoder"),
        ("--stock", "distilbert/distilgpt2", "pretrained causal language model"),
        ("--causal_lm", "HuggingFaceTB/SmolLM2-135M", "pretrained causal language model of sft-step"),
        ("--encoder", "runs/ewt-300-steps", "dependency parser; trained on --treebank if missing"),
        ("--tagger", "runs/keyphrases", "keyphrase tagger on --model; trained on --abstracts if missing"),
        ("--set", "runs/gum-set", "SET; trained on --trees if missing"),
        ("--backbone_set", "runs/distilgpt2-set", "SET with a backbone; trained on --trees if missing"),
        ("--frozen_set", PACKAGED_MODEL, "SET on a frozen backbone"),
        ("--fine_tuned_set", "runs/smollm2-set", "the same backbone, fine-tuned on --trees if missing"),
        ("--parser", "runs/gum-parser", "span parser; trained on --trees if missing"),
    ):
        models.add_argument(flag, default=default, help=description)

    commands = parser.add_argument_group("options of `commands`")
    commands.add_argument(
        "--jobs", nargs="+", default=["*"], metavar="GLOB", help="jobs to run, as 'parse-*'"
    )
    commands.add_argument("--task", default="sst2", help="GLUE task of the job evaluate-glue")
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run the benchmarks that `argv` names. Results go to stdout, and progress to stderr."""
    parser = build_parser()
    args = parser.parse_intermixed_args(argv)
    if unknown_names := set(args.names) - set(CLASS_BY_BENCHMARK):
        parser.error(
            f"unknown benchmarks {sorted(unknown_names)}; choose from {', '.join(CLASS_BY_BENCHMARK)}"
        )

    prepare_process()  # The process settings of `hf-syntax` apply to the baselines too.

    @cache
    def get_benchmark_instance(class_path: str) -> Any:
        module_name, class_name = class_path.split(".")
        return getattr(import_module(f"{__package__}.{module_name}"), class_name)(args)

    results = {}
    device_name = import_module(f"{__package__}.measuring").get_device_name()
    print(f"Device: {device_name}", file=sys.stderr if args.json else sys.stdout)
    with redirect_stdout(sys.stderr):
        for name in args.names or CLASS_BY_BENCHMARK:
            try:
                benchmark = get_benchmark_instance(CLASS_BY_BENCHMARK[name])
                print(f"Timing {name} ...")
                results[name] = getattr(benchmark, f"measure_{name.replace('-', '_')}")()
            except InputError as error:
                parser.error(f"{error} (see --help for the flags that set the data and model paths)")
    if args.json:
        print(json.dumps(results))
        return
    for name, metrics in results.items():
        print(name, *(f"  {metric:40}{value:.4g}" for metric, value in metrics.items()), sep="\n")


if __name__ == "__main__":
    main()
