"""Benchmarks as complete jobs: each function reads its data, loads a model and returns the scores.

The keyword arguments correspond to the options of `hf-syntax evaluate`. These are common to all functions:

    model: A model directory or Hub model id.
    data: The evaluation data: a file, directory, glob, archive or Hub dataset id.
    encoding: The encoding of the data files. Defaults to UTF-8.
    limit: The size of a deterministic random sample to evaluate on. Defaults to all items.
    device: A PyTorch device. Defaults to an accelerator, if one is available.

Where present, `split` selects a split of `data`, `dtype` is the data type of the weights, and `language`
overrides the model's language for segmenting plain text.

Modules that need PyTorch are imported lazily, so that invalid data is reported without waiting for it.
"""

import io
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any, Literal

from ..corpora.benchmarks.classification import (
    GLUE_DATASET_ID,
    normalize_task_name,
    read_classification,
    read_glue,
)
from ..corpora.benchmarks.keyphrases import GoldKeyphrases, KeyphraseLevel, read_gold_keyphrases
from ..corpora.benchmarks.minimal_pairs import read_paradigms
from ..corpora.benchmarks.syntaxgym import read_suites
from ..corpora.constituency.treebank import read_trees
from ..corpora.dependency.conllu_reader import CONLLU_SUFFIXES
from ..corpora.dependency.treebank import read_treebank
from ..corpora.documents import DocumentUnit
from ..corpora.languages import get_model_language
from ..corpora.parser_input import InputFormat, SentenceWords, read_word_documents
from ..corpora.sources import DataSource, resolve_source
from ..corpora.text import read_text
from ..errors import InputError
from ..utils.fingerprints import atomic_output_file
lazy from ..evaluation.attachment import evaluate_attachment
lazy from ..evaluation.blimp import PAIR_HEADER_PREFIX, evaluate_blimp
lazy from ..evaluation.brackets import evaluate_brackets
lazy from ..evaluation.glue import ClassificationExperiment
lazy from ..evaluation.keyphrases import CANDIDATES_PER_DOCUMENT
lazy from ..evaluation.mlm import evaluate_mlm
lazy from ..evaluation.perplexity import evaluate_perplexity
lazy from ..evaluation.syntaxgym import evaluate_syntaxgym
lazy from ..inference.dependency_parser import DependencyParser
lazy from ..inference.scorer import Scorer, list_supported_measures
lazy from ..inference.search.proposals import resolve_proposals
lazy from ..inference.search.settings import BeamSettings
lazy from ..inference.tree_scorer import TreeWordScorer, build_constituency_parser
lazy from ..models.loading import ModelKind, load_config, load_model
lazy from ..trainers.fine_tuning import FineTuningConfig
lazy from ..utils.model_modes import has_fast_bfloat16
lazy from .comparison import run_experiment
lazy from .keyphrases import KeyphraseExperiment, SilverCorpus

DEFAULT_PROPOSAL_COUNT = 300
COMPARISON_SEED_COUNT = 3  # the default with a baseline, since one seed gives a difference no interval
_CUSTOM_TASK_NAME = "own"  # the value of `task` in the scores of a dataset that is not part of GLUE


def run_attachment_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    dtype: str = "float32",
    paper_filter: bool = False,
) -> dict[str, Any]:
    """Evaluate a dependency parser on a treebank. The module docstring has the common arguments.

    Args:
        paper_filter: Whether to keep only the sentences that Iwamoto et al. (2023) use.

    Returns:
        UAS, LAS and the per-label scores of each syntactic task.
    """
    source = DataSource(data, encoding)
    treebank = read_treebank(source, split, default_split="test", paper_filter=paper_filter)
    parser = DependencyParser(*load_model(model, ModelKind.DEPENDENCY_PARSER, device, dtype))
    return evaluate_attachment(parser, sample_items(treebank, limit), progress=True)


def run_mlm_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    dtype: str = "float32",
    language: str | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Evaluate a masked language model on text. The module docstring has the common arguments.

    Args:
        seed: The random seed that selects the masked tokens.

    Returns:
        The perplexity of the masked tokens, and related statistics.
    """
    language = _resolve_language(model, language)
    sentences = read_text(DataSource(data, encoding), split, default_split="test", language=language)
    masked_lm, tokenizer = load_model(model, ModelKind.MASKED_LM, device, dtype)
    return evaluate_mlm(masked_lm, tokenizer, sample_items(sentences, limit), seed=seed, progress=True)


def run_perplexity_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    dtype: str = "float32",
    language: str | None = None,
    input_format: InputFormat = "auto",
    context: Literal["sentence", "document"] = "sentence",
    baseline: str | None = None,
    proposals: str | None = None,
    proposal_count: int = DEFAULT_PROPOSAL_COUNT,
    sample_seed: int | None = None,
    **search_options: int,
) -> dict[str, Any]:
    """Evaluate a causal language model on text. The module docstring has the common arguments.

    Args:
        input_format: The format of `data`.
        context: With `"document"`, each sentence is conditioned on the preceding ones in its document.
        baseline: A second model to compare `model` with, on the same sentences.
        proposals: A span parser or a source of trees, whose candidates replace the beam search. A model
            that generates no trees ignores it.
        proposal_count: The number of candidate trees per sentence.
        sample_seed: If set, the parser samples its candidates with this seed instead of taking the best.
        **search_options: Fields of `BeamSettings`.

    Returns:
        The per-word perplexity, and related statistics.
    """
    parts = resolve_source(DataSource(data, encoding), split, default_split="test", suffixes=CONLLU_SUFFIXES)

    def load_with_documents(name: str, language: str | None) -> tuple[Scorer, list[list[SentenceWords]]]:
        scorer = _load_scorer(name, device, dtype, language=language, **search_options)
        documents = [
            document
            for part in parts
            for document in read_word_documents(part, scorer.conventions, input_format, scorer.language)
        ]
        if not any(documents):
            raise InputError(f"{data}: no sentences")
        if context == "document":
            scorer.check_supports_documents()
            return scorer, sample_documents(documents, limit)
        sentences = [sentence for document in documents for sentence in document]
        return scorer, [[sentence] for sentence in sample_items(sentences, limit)]

    scorer, documents = load_with_documents(model, language)
    baseline_job = load_with_documents(baseline, scorer.language) if baseline else None
    proposer = None
    scorers = [scorer, baseline_job[0]] if baseline_job else [scorer]
    if proposals and any(isinstance(scorer.word_scorer, TreeWordScorer) for scorer in scorers):
        proposer = resolve_proposals(
            DataSource(proposals, encoding), proposal_count, device, dtype, sample_seed
        )
    return evaluate_perplexity(scorer, documents, proposer, baseline=baseline_job, progress=True) | {
        "context": context
    }


def run_brackets_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    dtype: str = "float32",
    has_tags: bool | None = None,
    proposals: str | None = None,
    proposal_count: int = DEFAULT_PROPOSAL_COUNT,
    sample_seed: int | None = None,
    **search_options: int,
) -> dict[str, Any]:
    """Evaluate constituency parses against a treebank. The module docstring has the common arguments.

    Args:
        has_tags: Whether the gold trees contain part-of-speech tags. Detected by default.
        proposals: A span parser or a source of trees, whose candidates `model` reranks.
        proposal_count: The number of candidate trees per sentence.
        sample_seed: If set, the parser samples its candidates with this seed instead of taking the best.
        **search_options: Fields of `BeamSettings`.

    Returns:
        Labeled bracket precision, recall and F1, and the exact match rate.
    """
    trees = read_trees(DataSource(data, encoding), split, default_split="test", has_tags=has_tags)
    gold = [tree._asdict() for tree in sample_items(trees, limit)]
    parsing_model, tokenizer = load_model(model, ModelKind.CONSTITUENCY_PARSER, device, dtype)
    parser = build_constituency_parser(parsing_model, tokenizer, BeamSettings(**search_options))

    proposer = None
    if proposals:
        if not isinstance(parser, TreeWordScorer):
            raise InputError(f"--proposals requires a language model, but --model={model} is a span parser")
        proposer = resolve_proposals(
            DataSource(proposals, encoding), proposal_count, device, dtype, sample_seed
        )
    return evaluate_brackets(parser, gold, proposer, progress=True)


def run_syntaxgym_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    dtype: str = "float32",
    baseline: str | None = None,
    start_token: Literal["always", "published"] = "always",
    **search_options: int,
) -> dict[str, Any]:
    """Evaluate a causal language model on SyntaxGym suites. The module docstring has the common arguments.

    Args:
        limit: The sample size for each suite.
        baseline: A second model to compare `model` with, item by item.
        start_token: `"published"` omits the start token for GPT-2, as in Hu et al. (2020).
        **search_options: Fields of `BeamSettings`.

    Returns:
        The mean accuracy, and the accuracy of each suite and circuit.
    """
    suites = read_suites(DataSource(data, encoding))
    suites = [suite._replace(items=sample_items(suite.items, limit)) for suite in suites]
    scorer = _load_scorer(model, device, dtype, **search_options)
    baseline_scorer = _load_scorer(baseline, device, dtype, **search_options) if baseline else None
    return evaluate_syntaxgym(
        scorer, suites, baseline=baseline_scorer, start_token=start_token == "always", progress=True
    )


def run_blimp_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    dtype: str = "float32",
    baseline: str | None = None,
    good_column: str | None = None,
    bad_column: str | None = None,
    output_file: str | None = None,
    **search_options: int,
) -> dict[str, Any]:
    """Evaluate a language model on minimal pairs. The module docstring has the common arguments.

    A masked language model is scored by its pseudo-log-likelihood.

    Args:
        limit: The sample size for each paradigm.
        baseline: A second model to compare `model` with, pair by pair.
        good_column: The column of the acceptable sentences. Detected by default.
        bad_column: The column of the unacceptable sentences. Detected by default.
        output_file: A TSV file for the scores of each pair. It may replace only an earlier such file.
        **search_options: Fields of `BeamSettings`.

    Returns:
        The mean accuracy, and the accuracy of each paradigm and phenomenon.
    """
    paradigms = read_paradigms(DataSource(data, encoding), good_column, bad_column)
    paradigms = {name: sample_items(pairs, limit) for name, pairs in paradigms.items()}
    if output_file:
        _check_pair_file(Path(output_file))

    def load_scorer(name: str) -> Scorer:
        measures = list_supported_measures(load_config(name))[:1]
        return _load_scorer(name, device, dtype, measures=measures, **search_options)

    scorer, baseline_scorer = load_scorer(model), load_scorer(baseline) if baseline else None
    pair_stream = io.StringIO() if output_file else None
    scores = evaluate_blimp(
        scorer, paradigms, baseline=baseline_scorer, pair_stream=pair_stream, progress=True
    )
    if output_file and pair_stream and int(os.environ.get("RANK", 0)) == 0:
        with atomic_output_file(Path(output_file)) as temporary_file:
            temporary_file.write_text(pair_stream.getvalue(), encoding="utf-8", newline="")
    return scores


def run_glue_benchmark(
    *,
    model: str,
    data: str | None = None,
    encoding: str | None = None,
    split: str = "dev",
    limit: int | None = None,
    device: str | None = None,
    task: str | None = None,
    train: str | None = None,
    text_columns: Sequence[str] = (),
    label_column: str | None = None,
    regression: bool | None = None,
    baseline: str | None = None,
    seed_count: int | None = None,
    output_dir: str | None = None,
    bf16: bool | None = None,
    **fine_tuning_options: Any,
) -> dict[str, Any]:
    """Fine-tune and evaluate an encoder on labeled texts. The module docstring has the common arguments.

    Args:
        data: The dataset. With `task`, it defaults to GLUE on the Hub.
        limit: The sample size for each split.
        task: The name of a GLUE task, or `None` for a custom dataset.
        train: The training data. Defaults to the training split of `data`.
        text_columns: One or two input columns of a custom dataset. Detected by default.
        label_column: The label column of a custom dataset. Defaults to `label`.
        regression: Whether the labels of a custom dataset are real values. Detected by default.
        baseline: A second encoder to compare `model` with.
        seed_count: The number of runs per model. Defaults to 1, or `COMPARISON_SEED_COUNT` with `baseline`.
        output_dir: A directory that caches finished runs.
        bf16: Whether to use bfloat16 mixed precision. Defaults to whether the hardware supports it.
        **fine_tuning_options: Other fields of `FineTuningConfig`.

    Returns:
        The task name, and the result of `run_experiment`.
    """
    train_source = DataSource(train, encoding) if train else None
    if task:
        if text_columns or label_column or regression is not None:
            raise InputError(
                f"--task={task} cannot be combined with --text_columns, --label_column, --regression or"
                " --classification, which describe a custom dataset"
            )
        task_name = normalize_task_name(task)
        dataset = read_glue(task_name, DataSource(data or GLUE_DATASET_ID, encoding), train_source, split)
    else:
        if not data:
            raise InputError("--task or --data is required")
        if len(text_columns) > 2:
            raise InputError(f"--text_columns takes one or two columns, got {len(text_columns)}")
        task_name = _CUSTOM_TASK_NAME
        dataset = read_classification(
            DataSource(data, encoding),
            train_source,
            split,
            text_columns=text_columns,
            label_column=label_column or "label",
            regression=regression,
        )
    dataset = dataset._replace(
        train=sample_items(dataset.train, limit),
        eval_sets={suffix: sample_items(examples, limit) for suffix, examples in dataset.eval_sets.items()},
    )

    if bf16 is None:
        bf16 = has_fast_bfloat16(device == "cpu")
    experiment = ClassificationExperiment(dataset, FineTuningConfig(**fine_tuning_options, bf16=bf16))
    seed_count = _resolve_seed_count(seed_count, baseline)
    scores = run_experiment(experiment, model, baseline, seed_count, device=device, output_dir=output_dir)
    return {"task": task_name} | scores


def run_keyphrases_benchmark(
    *,
    model: str,
    data: str,
    encoding: str | None = None,
    split: str | None = None,
    limit: int | None = None,
    device: str | None = None,
    language: str | None = None,
    level: KeyphraseLevel | None = None,
    candidates_per_document: float | None = None,
    train: str | None = None,
    stop_words: str | None = None,
    document_unit: DocumentUnit | None = None,
    baseline: str | None = None,
    seed_count: int | None = None,
    output_dir: str | None = None,
) -> dict[str, Any]:
    """Evaluate key-phrase extraction. The module docstring has the common arguments.

    Args:
        model: A key-phrase tagger, or with `train` an encoder.
        level: The evaluation level. Defaults to `"sentence"` if the gold data has spans.
        candidates_per_document: The mean number of phrases to predict, at the document level.
        train: Unlabeled documents, on which each seed trains a tagger.
        stop_words: A file with one stop word per line. Requires `train`.
        document_unit: The unit of plain text in `train` that forms a document.
        baseline: A second model to compare `model` with.
        seed_count: The number of runs per model. Defaults to 1, or `COMPARISON_SEED_COUNT` with both
            `baseline` and `train`. More than one requires `train`.
        output_dir: A directory that caches finished runs.

    Returns:
        The evaluation level, and the result of `run_experiment`.
    """
    language = _resolve_language(model, language)
    gold = read_gold_keyphrases(DataSource(data, encoding), level, split, language)
    if train:
        stop_word_source = DataSource(stop_words, encoding) if stop_words else None
        corpus = SilverCorpus.from_source(
            DataSource(train, encoding), gold, document_unit, stop_word_source, language
        )
        seed_count = _resolve_seed_count(seed_count, baseline)
    elif (seed_count or 1) > 1 or stop_words:
        raise InputError("--seeds and --stop_words require --train")
    else:
        corpus, seed_count = None, 1

    # The sampled indices depend only on the item count, so documents and phrases stay aligned.
    gold_sample = GoldKeyphrases(
        gold.level, sample_items(gold.documents, limit), sample_items(gold.phrases, limit)
    )
    experiment = KeyphraseExperiment(gold_sample, candidates_per_document or CANDIDATES_PER_DOCUMENT, corpus)
    scores = run_experiment(experiment, model, baseline, seed_count, device=device, output_dir=output_dir)
    return {"level": gold.level} | scores


def sample_items[Item](items: list[Item], limit: int | None) -> list[Item]:
    """Return a deterministic random sample of `limit` items, or `items` itself if it is not longer."""
    return items if limit is None or limit >= len(items) else Random(0).sample(items, limit)


def sample_documents[Sentence](documents: list[list[Sentence]], limit: int | None) -> list[list[Sentence]]:
    """Shuffle documents deterministically, and truncate the sequence after `limit` sentences.

    Args:
        documents: The sentences of each document.
        limit: The total number of sentences to return, or `None` for all.

    Returns:
        Nonempty documents. All but the last are complete, so every sentence keeps its context.
    """
    sample, remaining_count = [], limit or sum(map(len, documents))
    for document in Random(0).sample(documents, len(documents)):
        if sentences := document[:remaining_count]:
            sample.append(sentences)
            remaining_count -= len(sentences)
    return sample


def _check_pair_file(file: Path) -> None:
    """Only the output of an earlier run may be replaced, so that a mistyped flag cannot destroy the data."""
    if file.exists() and not (file.is_file() and file.read_bytes().startswith(PAIR_HEADER_PREFIX.encode())):
        raise InputError(
            f"--output_file={file} exists, and is not the output of `evaluate blimp`; choose another"
        )


def _resolve_language(model: str, language: str | None) -> str:
    return language or get_model_language(load_config(model))


def _resolve_seed_count(seed_count: int | None, baseline: str | None) -> int:
    return seed_count or (COMPARISON_SEED_COUNT if baseline else 1)


def _load_scorer(model: str, device: str | None, dtype: str, **scorer_options: Any) -> Scorer:
    # Published results sum subword surprisals without the word-boundary correction, at the narrow beam.
    options = asdict(BeamSettings()) | scorer_options
    return Scorer.from_pretrained(model, device, dtype, word_boundaries=False, **options)
