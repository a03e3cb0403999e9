"""The training data of a language model: a treebank, parsed text, or both."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from datasets import Dataset, concatenate_datasets
from huggingface_hub import cached_assets_path

from .. import __version__
from ..corpora.constituency.brackets import get_words, parse_tree
from ..corpora.constituency.treebank import iter_part_trees
from ..corpora.memory_mapping import EncodedDataset, get_content_hash, write_dataset
from ..corpora.overlap import build_training_dataset
from ..corpora.sources import Source, resolve_source
from ..corpora.text import build_replay_dataset, is_plain_text, iter_flat_trees
from ..inference.span_parser import ChartParser
from ..models.loading import ModelKind, load_config, load_model
from ..models.set.configuration_set import SETConfig
from ..publishing.cards import DataUsage
from ..tokenization.tree_actions import TreeActionTokenizer
from ..tokenization.trees import iter_examples
from ..utils.fingerprints import compute_fingerprint
from .language_model_arguments import LanguageModelArguments
from .resuming import RunFingerprint
from .silver_trees import parse_text

_MAX_VOCABULARY_TREES = 200_000  # from each source
_READ_BATCH_SIZE = 1_000


class EncodedExamples(NamedTuple):
    """The data sets of a run, as examples with `input_ids`."""

    train: Dataset
    train_lengths: np.ndarray  # (example_count,)
    eval: list[dict[str, Any]]
    replay: EncodedDataset | None


class LanguageModelData:
    """Reads the sources in `args`. Training and replay data are memory-mapped, and evaluation data is not.

    Attributes:
        treebank: The trees of `--train`, or None.
        silver: The trees that `--parser` predicts for `--text`, flat ones without a parser, or None.
        training_sets: Those of the two that exist.
        usages: The sources, for the model card.
    """

    def __init__(self, args: LanguageModelArguments) -> None:
        self.args = args
        model_name = args.parser or args.from_pretrained
        self.language = args.resolve_language(model_name and load_config(model_name))
        self.eval_rows = []
        if args.eval:
            self.eval_rows = list(self._iter_rows(args.get_source(args.eval), "dev"))
        self.eval_word_count = sum(len(row["words"]) for row in self.eval_rows)
        self._evaluation_sets = [[row["text"] for row in self.eval_rows]]
        self.treebank = self._read_treebank(args.train) if args.train else None
        self.replay = self._read_replay(args.replay) if args.replay else None
        read_text = self._parse_text if args.parser else self._read_treebank
        self.silver = read_text(args.text) if args.text else None
        self.training_sets = [dataset for dataset in (self.treebank, self.silver) if dataset is not None]
        if self.replay is None and args.retention != "none":
            self.replay = concatenate_datasets([rows.select_columns("text") for rows in self.training_sets])
        self.usages = self._summarize_sources()

    def compute_run_fingerprint(self) -> RunFingerprint:
        """Compute the fingerprint of the arguments and the data."""
        return RunFingerprint.from_arguments(
            self.args,
            train=get_content_hash(self.treebank),
            text=get_content_hash(self.silver),
            parser=get_content_hash(self.silver),
            replay=self.args.replay and get_content_hash(self.replay),
            eval=[row["tree"] for row in self.eval_rows],
        )

    def iter_vocabulary_trees(self) -> Iterator[str]:
        """Yield an evenly spaced sample of the training trees, to train the tokenizer on."""
        for dataset in self.training_sets:
            yield from islice(dataset["tree"], 0, None, 1 + len(dataset) // _MAX_VOCABULARY_TREES)

    def encode_examples(self, tokenizer: TreeActionTokenizer, config: SETConfig) -> EncodedExamples:
        """Tokenize all data for the architecture and the maximum length of `config`."""
        encoding_kwargs: dict[str, Any] = {
            "architecture": config.architecture,
            "documents": self.args.documents,
            "max_pieces": config.max_pieces,
        }
        rows = chain.from_iterable(
            rows.select_columns(["tree", "text", "document"]) for rows in self.training_sets
        )
        content_hashes = list(map(get_content_hash, self.training_sets))
        train = write_dataset(
            iter_examples(rows, tokenizer, **encoding_kwargs),
            self._get_cache_directory() / "examples" if self.silver else None,
            compute_fingerprint(
                __version__,
                content_hashes,
                tokenizer.backend_tokenizer.to_str(),
                encoding_kwargs,
                config.action_order,
                tokenizer.has_natural_spacing,
            ),
        ).with_format("numpy")
        lengths = (len(ids) for batch in train.iter(_READ_BATCH_SIZE) for ids in batch["input_ids"])
        encode_replay = partial(_encode_replay, tokenizer, config.max_pieces or 0)
        return EncodedExamples(
            train,
            np.fromiter(lengths, np.int32),
            list(iter_examples(self.eval_rows, tokenizer, **encoding_kwargs)),
            self.replay and EncodedDataset(self.replay, encode_replay),
        )

    def _get_cache_directory(self) -> Path:
        return Path(self.args.tree_cache or cached_assets_path("hf-syntax", subfolder="silver-trees"))

    def _read_treebank(self, location: str) -> Dataset:
        source = self.args.get_training_source(location)
        return build_training_dataset(source, self._iter_rows(source, "train"), self._evaluation_sets)

    def _iter_rows(self, source: Source, default_split: str) -> Iterator[dict[str, Any]]:
        """Read trees. A model that does not generate them also takes plain text."""
        parts = resolve_source(source, default_split=default_split)
        if not self.args.has_trees and all(map(is_plain_text, parts)):
            trees = iter_flat_trees(str(source), parts, self.language)
        else:
            trees = iter_part_trees(str(source), parts, has_tags=self.args.has_tags)
        return (tree.to_row() for tree in trees)

    def _read_replay(self, location: str) -> Dataset:
        source = self.args.get_training_source(location)
        return build_replay_dataset(source, self.language, self._evaluation_sets)

    def _parse_text(self, location: str) -> Dataset:
        args, source, cache_directory = (
            self.args,
            self.args.get_training_source(location),
            self._get_cache_directory(),
        )
        dtype = "bfloat16" if args.bf16 else "float32"
        parser = ChartParser(*load_model(str(args.parser), ModelKind.SPAN_PARSER, str(args.device), dtype))
        worker_count = (args.parse_workers or torch.get_num_threads()) if args.device.type == "cpu" else 1
        trees = parse_text(
            source,
            parser,
            cache_directory,
            language=self.language,
            workers=worker_count,
            progress=args.shows_progress,
        )
        return build_training_dataset(
            source, map(_add_words, trees), self._evaluation_sets, cache_directory / "trees"
        )

    def _summarize_sources(self) -> list[DataUsage]:
        args = self.args
        usages = [
            DataUsage("Training", source, len(rows), sum(map(len, rows["words"])), parser)
            for source, rows, parser in (
                (args.train, self.treebank, None),
                (args.text, self.silver, args.parser),
            )
            if rows is not None
        ]
        if self.replay is not None:
            word_count = sum(len(text.split()) for text in self.replay["text"])
            usages.append(
                DataUsage("Replay", args.replay or args.train or args.text, len(self.replay), word_count)
            )
        if self.eval_rows:
            usages.append(DataUsage("Evaluation", args.eval, len(self.eval_rows), self.eval_word_count))
        return usages


def _add_words(row: Mapping[str, Any]) -> dict[str, Any]:
    return {**row, "words": get_words(parse_tree(row["tree"]))}


def _encode_replay(
    tokenizer: TreeActionTokenizer, max_token_count: int, rows: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    input_ids = tokenizer([row["text"] for row in rows])["input_ids"]
    return [{"input_ids": ids[: 1 + max_token_count]} for ids in input_ids]
