"""Time each command and pipeline in a new process, on a minimal, a typical and a tenfold input."""

import json
import shlex
import subprocess
import sys
from argparse import Namespace
from fnmatch import fnmatch
from itertools import cycle, islice
from pathlib import Path
from random import Random
from statistics import median
from string import Formatter
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from pandas import DataFrame

from hf_syntax.corpora.constituency.treebank import read_trees
from hf_syntax.corpora.dependency.treebank import read_treebank
from hf_syntax.corpora.documents import read_documents

from .trained_models import resolve_flag

_PIPELINE_SCRIPT = """\
import sys, hf_syntax, transformers
task, model, file = sys.argv[1:]
transformers.pipeline(task, model=model)(open(file, encoding="utf-8").read().splitlines())
"""
# A child's peak memory starts at its parent's, so a small intermediate process starts the command.
_MEASUREMENT_SCRIPT = """\
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
# Runs a command with one function of `cli.process` disabled.
_UNTUNED_SCRIPT = """\
import sys
from hf_syntax.cli import process, run_program
setattr(process, sys.argv.pop(1), lambda: None)
run_program()
"""
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class Job(NamedTuple):
    """A command or pipeline to time.

    Attributes:
        typical_count: The number of input items, such as sentences, in a typical run.
        template: The command line. A placeholder is `{count}`, a generated input file with that many items,
            the `{output}` or `{cache}` directory, or a flag of `scripts/benchmark`.
        min_count: The smallest number of items that the command accepts.
    """

    typical_count: int
    template: str
    min_count: int = 1

    @property
    def item_counts(self) -> list[int]:
        """The input sizes to time."""
        return sorted({self.min_count, self.typical_count, 10 * self.typical_count})


_ONE_EPOCH = "--num_train_epochs 1 --output_dir {output}"
_TRAIN_FROM_PRETRAINED = "train-lm --from_pretrained {stock} --train {trees} --has_tags false " + _ONE_EPOCH
_WORD_COLUMNS = "--word_column word --sentence_column item"
JOBS = {
    "labels": Job(2000, "labels {conllu}"),
    "parse-dependencies": Job(100, "parse --model {encoder} {text}"),
    "parse-documents": Job(10, "parse --model {encoder} --json {records}"),
    "parse-spans": Job(100, "parse --model {parser} {text}"),
    "parse-set": Job(4, "parse --model {set} {text}"),
    "parse-packaged": Job(10, "parse --model {frozen_set} {text}"),
    "surprisal-packaged": Job(10, "surprisal --model {frozen_set} {text}"),
    "surprisal-set": Job(4, "surprisal --model {set} {text}"),
    "surprisal-backbone": Job(1, "surprisal --model {backbone_set} {text}"),
    "surprisal-stock": Job(100, "surprisal --model {stock} {text}"),
    "surprisal-table": Job(100, "surprisal --model {stock} {words} " + _WORD_COLUMNS),
    "surprisal-masked": Job(4, "surprisal --model {model} {text} --measures pseudo_log_likelihood"),
    "generate": Job(100, "generate --model {set} --seed 0 -n {count}"),
    "generate-packaged": Job(10, "generate --model {frozen_set} --seed 0 -n {count}"),
    "keyphrases": Job(30, "keyphrases --model {tagger} {documents}"),
    "evaluate-attachment": Job(100, "evaluate attachment --model {encoder} --data {conllu}"),
    "evaluate-mlm": Job(100, "evaluate mlm --model {encoder} --data {text}"),
    "evaluate-brackets": Job(100, "evaluate brackets --model {parser} --data {trees} --has_tags false"),
    "evaluate-perplexity": Job(3, "evaluate perplexity --model {set} --data {trees} --proposals {parser}"),
    "evaluate-syntaxgym": Job(2, "evaluate syntaxgym --model {stock} --data {suites} --limit {count}"),
    "evaluate-blimp": Job(2, "evaluate blimp --model {stock} --data {pairs} --limit {count}"),
    "evaluate-reading-times": Job(
        100, "evaluate reading-times --model {stock} --data {words} --time_column time " + _WORD_COLUMNS, 20
    ),
    "evaluate-glue": Job(32, "evaluate glue --model {model} --task {task} --data {glue} --limit {count}"),
    "evaluate-keyphrases": Job(20, "evaluate keyphrases --model {tagger} --data {gold} --limit {count}"),
    "train-encoder": Job(32, "train-encoder --model {model} --train {conllu} " + _ONE_EPOCH),
    "train-parser": Job(32, "train-parser --model {model} --train {trees} --has_tags false " + _ONE_EPOCH),
    "train-lm": Job(200, "train-lm --train {trees} --has_tags false " + _ONE_EPOCH),
    "train-lm-backbone": Job(32, _TRAIN_FROM_PRETRAINED),
    "train-lm-frozen": Job(100, _TRAIN_FROM_PRETRAINED + " --freeze_backbone --backbone_cache {cache}"),
    "train-keyphrases": Job(30, "train-keyphrases --model {model} --train {documents} " + _ONE_EPOCH, 10),
    "sweep": Job(1, "sweep {sweep} --output_dir {output}"),
    "pipeline-dependencies": Job(100, "dependency-parsing {encoder} {text}"),
    "pipeline-spans": Job(100, "constituency-parsing {parser} {text}"),
    "pipeline-surprisal": Job(10, "surprisal {frozen_set} {text}"),
    "pipeline-keyphrases": Job(30, "keyphrase-extraction {tagger} {documents}"),
}
# For each function of `cli.process`, the job and the input size that it is measured on.
TUNING_JOBS = {
    "defer_garbage_collection": ("parse-dependencies", 10),
    "skip_finalization": ("parse-dependencies", 10),
    "reduce_page_faults": ("surprisal-stock", 400),
}


class CommandBenchmark:
    """Measures the wall time and the peak memory of each job, start-up included."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        trees = read_trees(args.other_trees)
        sentences = read_treebank(args.treebank, default_split="test")
        documents = read_documents(args.other_documents)
        items_by_format = {
            "trees": [tree.tree for tree in trees],
            "text": [" ".join(tree.words) for tree in trees],
            "conllu": [sentence.to_conllu() for sentence in sentences],
            "documents": [" ".join(document.text.split()) for document in documents],
            "records": [json.dumps({"text": document.text}) for document in documents],
        }
        rng = Random(args.seed)
        self.items_by_format = {
            name: rng.sample(items, len(items)) for name, items in items_by_format.items()
        }

    def measure_commands(self) -> dict[str, float]:
        """Run each job that `--jobs` selects, at each of its input sizes."""
        metrics: dict[str, float] = {}
        for name, job in JOBS.items():
            if any(fnmatch(name, pattern) for pattern in self.args.jobs):
                for count in job.item_counts:
                    seconds, gigabytes = self._measure_job(name, job, count)
                    metrics |= {f"{name}_{count}_seconds": seconds, f"{name}_{count}_gigabytes": gigabytes}
                    print(f"{name}, {count}: {seconds:.1f} s, {gigabytes:.2f} GB")
        return metrics

    def measure_process_tuning(self) -> dict[str, float]:
        """For each process setting, divide a job's median time without it by the median time with it."""
        metrics = {}
        for function_name, (name, count) in TUNING_JOBS.items():
            tuned_seconds, untuned_seconds = [], []
            for _ in range(self.args.batches):
                tuned_seconds.append(self._measure_job(name, JOBS[name], count)[0])
                untuned_seconds.append(self._measure_job(name, JOBS[name], count, function_name)[0])
            metrics[f"{function_name}_ratio"] = median(untuned_seconds) / median(tuned_seconds)
        return metrics

    def _measure_job(
        self, name: str, job: Job, item_count: int, disabled_function: str | None = None
    ) -> tuple[float, float]:
        with TemporaryDirectory() as directory:
            values = self._write_inputs(Path(directory), item_count)
            # Resolving a flag may train a model, so only the flags in the template are resolved.
            for _, placeholder, _, _ in Formatter().parse(job.template):
                if placeholder and placeholder not in values:
                    values[placeholder] = resolve_flag(self.args, placeholder)
            program = ["-c", _PIPELINE_SCRIPT] if name.startswith("pipeline") else ["-m", "hf_syntax.cli"]
            if disabled_function:
                program = ["-c", _UNTUNED_SCRIPT, disabled_function]
            arguments = [argument.format_map(values) for argument in shlex.split(job.template)]
            return measure_process([*program, *arguments])

    def _write_inputs(self, directory: Path, item_count: int) -> dict[str, Any]:
        """Write the input files, and return the values of their placeholders."""
        paths = {
            name: directory / name for name in (*self.items_by_format, "words", "sweep", "output", "cache")
        }
        for name, items in self.items_by_format.items():
            paths[name].write_text("\n".join(islice(cycle(items), item_count)) + "\n", encoding="utf-8")
        self._write_word_table(paths["words"], item_count)
        # Each trial is one step of a small model, so that the sweep's overhead dominates the time.
        settings = {"train": str(paths["trees"]), "has_tags": False, "hidden_size": 16, "max_steps": 1}
        sweep = {"command": "train-lm", "settings": settings, "grid": {"seed": list(range(item_count))}}
        paths["sweep"].write_text(json.dumps(sweep), encoding="utf-8")
        return {**paths, "count": item_count}

    def _write_word_table(self, file: Path, sentence_count: int) -> None:
        """Write one row per word. Its reading time is random, since the values do not affect the run time."""
        rng, sentences = Random(self.args.seed), islice(cycle(self.items_by_format["text"]), sentence_count)
        rows = [
            (number, word, rng.randint(200, 500))
            for number, sentence in enumerate(sentences, 1)
            for word in sentence.split()
        ]
        DataFrame(rows, columns=["item", "word", "time"]).to_csv(file, index=False)


def measure_process(arguments: list[str]) -> tuple[float, float]:
    """Run the Python interpreter in a new process.

    Args:
        arguments: The interpreter's arguments.

    Returns:
        The wall time in seconds, and the peak resident memory in gigabytes.

    Raises:
        RuntimeError: If the exit status is not 0.
    """
    command = [sys.executable, "-c", _MEASUREMENT_SCRIPT, sys.executable, *arguments]
    result = subprocess.run(command, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise RuntimeError(f"{shlex.join(arguments)} failed:\n{result.stderr}")
    seconds, max_rss = map(float, result.stdout.split())
    return seconds, max_rss * _MAXRSS_UNIT_BYTES / 1e9
