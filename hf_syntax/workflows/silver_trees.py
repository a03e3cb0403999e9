"""Parse plain text with a span parser, block by block, and cache the trees on disk."""

import hashlib
import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch.utils.data import DataLoader, Dataset
from tqdm.auto import tqdm

from ..corpora.parser_input import split_words
from ..corpora.segmentation import load_word_tokenizer
from ..corpora.sentence_splitting import split_sentences
from ..corpora.sources import Source
from ..corpora.text import iter_text_blocks
from ..errors import InputError
from ..inference.span_parser import ChartParser
from ..models.loading import ModelKind, load_model
from ..utils.fingerprints import compute_fingerprint, read_json_if_exists, write_json_atomically

BLOCK_SIZE = 2**17  # characters. An interruption loses at most one block in each process.
# Longer sentences are mostly lists and markup, and might exceed a backbone's context.
MAX_SENTENCE_BYTES = 1_000
# The children of Python's fork server would outlive a killed parent.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_CACHE_VERSION = 4  # Increment it when the same text and parser would give other trees.


@dataclass(frozen=True)
class SilverTrees:
    """Rows with `tree`, `text` and `document`, streamed from disk. Each block is one document."""

    files: list[Path]
    sentence_count: int
    word_count: int

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for block_index, file in enumerate(self.files):
            record = read_json_if_exists(file)
            for tree, text in zip(record["trees"], record["texts"], strict=True):
                yield {"tree": tree, "text": text, "document": f"block {block_index} of the text"}


def parse_text(
    source: Source,
    parser: ChartParser,
    cache_directory: Path,
    *,
    language: str = "en",
    workers: int = 1,
    progress: bool = False,
) -> SilverTrees:
    """Parse the blocks of a text that are not yet cached. The processes of a launch each parse a shard.

    Args:
        source: Plain text.
        parser: Predicts the trees.
        cache_directory: Holds one file per block, named after its text and the parser.
        language: Whose rules split the text.
        workers: The number of subprocesses that parse this process's shard.
        progress: Whether to show a progress bar.

    Returns:
        The trees of all shards.
    """
    state, files = PartialState(), list[Path]()
    directory = cache_directory / compute_fingerprint(
        _CACHE_VERSION, _compute_parser_fingerprint(parser), language
    )
    load_word_tokenizer(language)  # Forked workers inherit it, and an unknown language raises once.

    def iter_local_blocks() -> Iterator[tuple[list[str], Path]]:
        for block_index, block in enumerate(iter_text_blocks(source, BLOCK_SIZE)):
            files.append(directory / f"{compute_fingerprint(block)}.json")
            if block_index % state.num_processes == state.process_index and not files[-1].exists():
                yield block, files[-1]

    # The workers of a DataLoader prefetch only a few blocks, and exit if this process is killed.
    dataloader = DataLoader(
        _BlockParser(parser, language),
        batch_size=None,
        sampler=iter_local_blocks(),
        num_workers=0 if workers == 1 else workers,
        multiprocessing_context=None if workers == 1 else _START_METHOD,
        in_order=False,
    )
    with tqdm(desc="Parsing", unit=" sentences", disable=None if progress else True) as progress_bar:
        for result in dataloader:
            if isinstance(result, OSError):
                raise InputError(f"{cache_directory}: the trees cannot be saved: {result}")
            progress_bar.update(result)
    state.wait_for_everyone()
    return _collect_blocks(source, files)


@dataclass
class _BlockParser(Dataset[int | OSError]):
    parser: ChartParser
    language: str

    def __getstate__(self) -> tuple[str, str, str]:
        """A spawned worker reloads the model by name, because an unpickled one returns no hidden states."""
        model = self.parser.model
        return model.name_or_path, str(model.dtype).removeprefix("torch."), self.language

    def __setstate__(self, state: tuple[str, str, str]) -> None:
        name, dtype, self.language = state
        self.parser = ChartParser(*load_model(name, ModelKind.SPAN_PARSER, "cpu", dtype))

    def __getitem__(self, job: tuple[list[str], Path]) -> int | OSError:
        """Parse a block and write its file. Return the number of trees, or the error from writing."""
        block, file = job
        conventions = self.parser.conventions
        texts = (text for paragraph in block for text in split_sentences(paragraph, self.language))
        all_sentences = [split_words(text, conventions, self.language)[0] for text in texts]
        sentences = [
            words for words in all_sentences if len(" ".join(words.normalized).encode()) < MAX_SENTENCE_BYTES
        ]
        record = {
            "trees": [best.tree for (best,) in self.parser.parse([words.normalized for words in sentences])],
            "texts": ["".join(words.segments) for words in sentences],
            "words": sum(len(words.normalized) for words in sentences),
            "skipped": len(all_sentences) - len(sentences),
        }
        try:
            write_json_atomically(file, record)
        except OSError as error:
            return error  # DataLoader would put the traceback into the message of a raised one.
        return len(sentences)


def _collect_blocks(source: Source, files: list[Path]) -> SilverTrees:
    sentence_count = word_count = skipped_count = 0
    for file in files:
        if (record := read_json_if_exists(file)) is None:
            raise InputError(f"{file} is missing: every process must see the same --tree_cache")
        sentence_count += len(record["trees"])
        word_count += record["words"]
        skipped_count += record["skipped"]
    if skipped_count:
        message = "%s: skipped %d sentences of more than %d bytes"
        logging.getLogger(__name__).warning(message, source, skipped_count, MAX_SENTENCE_BYTES)
    if not sentence_count:
        raise InputError(f"{source}: no text")
    return SilverTrees(files, sentence_count, word_count)


def _compute_parser_fingerprint(parser: ChartParser) -> str:
    """Hash everything that determines the parser's trees, but not the path that it was loaded from."""
    weight_hash = hashlib.sha256()
    for weight in parser.model.state_dict().values():
        weight_hash.update(weight.cpu().flatten().view(torch.uint8).numpy())
    vocabulary = sorted(parser.tokenizer.get_vocab().items())
    labels = parser.model.config.span_labels
    return compute_fingerprint(weight_hash.hexdigest(), labels, repr(parser.conventions), vocabulary)
