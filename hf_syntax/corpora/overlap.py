"""Remove evaluation sentences from training data, regardless of the file that contains them."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

lazy from datasets import Dataset

from ..errors import InputError
from .memory_mapping import write_dataset
from .normalization import compute_comparison_key

# Real splits share short, formulaic sentences: under 0.5% of the characters in EWT, GSD, GUM and CRAFT.
MAX_SHARED_FRACTION = 0.1


class OverlapDetector:
    """Detects evaluation sentences that have leaked into training data.

    Call `observe_sentence` for every training sentence, and then `find_leaked_keys`.

    Args:
        evaluation_sets: The sentences of each evaluation set.
    """

    def __init__(self, evaluation_sets: Iterable[Iterable[str]]) -> None:
        self._key_sets = [set(map(compute_comparison_key, sentences)) for sentences in evaluation_sets]
        self._evaluation_keys = set[str]().union(*self._key_sets)
        self._shared_keys: set[str] = set()

    def observe_sentence(self, text: str) -> None:
        """Record whether the training sentence `text` occurs in an evaluation set."""
        if self._evaluation_keys and (key := compute_comparison_key(text)) in self._evaluation_keys:
            self._shared_keys.add(key)

    def find_leaked_keys(self) -> set[str]:
        """Return the shared sentence keys of each evaluation set that exceeds `MAX_SHARED_FRACTION`."""
        leaked_keys: set[str] = set()
        for keys in self._key_sets:
            shared_keys = keys & self._shared_keys
            if sum(map(len, shared_keys)) > MAX_SHARED_FRACTION * sum(map(len, keys)):
                leaked_keys |= shared_keys
        return leaked_keys


def build_training_dataset(
    source: object,
    rows: Iterable[Mapping[str, Any]],
    evaluation_sets: Iterable[Iterable[str]],
    cache_directory: Path | None = None,
) -> Dataset:
    """Write training rows to a memory-mapped dataset, without leaked evaluation sentences.

    Args:
        source: The training source, which messages name.
        rows: The training rows, each with the key `text`.
        evaluation_sets: The sentences of each evaluation set.
        cache_directory: As for `write_dataset`.

    Returns:
        The dataset of the remaining rows.

    Raises:
        InputError: If no row remains.
    """
    detector = OverlapDetector(evaluation_sets)

    def observe_rows() -> Iterator[Mapping[str, Any]]:
        for row in rows:
            detector.observe_sentence(row["text"])
            yield row

    dataset = write_dataset(observe_rows(), cache_directory)
    if leaked_keys := detector.find_leaked_keys():
        return write_dataset(
            _iter_unleaked_rows(source, dataset, itemgetter("text"), leaked_keys), cache_directory
        )
    return dataset


def drop_leaked_examples[Example](
    source: object,
    examples: list[Example],
    evaluation_examples: list[Example],
    get_text: Callable[[Example], str],
) -> list[Example]:
    """Remove leaked evaluation examples from training examples in memory.

    Args:
        source: The training source, which messages name.
        examples: The training examples.
        evaluation_examples: The examples of one evaluation set.
        get_text: Returns the text of an example.

    Returns:
        The remaining training examples.

    Raises:
        InputError: If no example remains.
    """
    detector = OverlapDetector([map(get_text, evaluation_examples)])
    for example in examples:
        detector.observe_sentence(get_text(example))
    leaked_keys = detector.find_leaked_keys()
    return list(_iter_unleaked_rows(source, examples, get_text, leaked_keys)) if leaked_keys else examples


def _iter_unleaked_rows[Row](
    source: object, rows: Iterable[Row], get_text: Callable[[Row], str], leaked_keys: set[str]
) -> Iterator[Row]:
    retained_count = dropped_count = 0
    for row in rows:
        if compute_comparison_key(get_text(row)) in leaked_keys:
            dropped_count += 1
        else:
            retained_count += 1
            yield row
    if not retained_count:
        raise InputError(f"{source}: every training example is also in the evaluation data; use other data")
    message = "%s: dropped %d training examples that are also in the evaluation data"
    logging.getLogger(__name__).warning(message, source, dropped_count)
