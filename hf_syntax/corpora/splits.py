"""Infer the split of a file from its path, and select the files of one split."""

import re
import string
from collections.abc import Sequence
from pathlib import PurePath

from ..errors import InputError

_SPLIT_WORDS = {"train": "train", "test": "test"} | dict.fromkeys(
    ("dev", "val", "valid", "validation"), "dev"
)
# These also occur in the titles of documents, so they match only a complete file or directory name.
_SPLIT_NAMES = (
    _SPLIT_WORDS
    | {"training": "train", "testing": "test"}
    | dict.fromkeys(("devel", "development", "eval", "evaluation", "heldout", "held-out", "held_out"), "dev")
)


def normalize_split(split: str) -> str:
    """Map a synonym such as `validation` to `train`, `dev` or `test`. Other names are unchanged."""
    return _SPLIT_NAMES.get(split.lower(), split)


def get_stem(path: PurePath) -> str:
    """Return the lowercase name of `path` without any of its suffixes."""
    return path.name.lower().partition(".")[0]


def find_split(path: PurePath) -> str | None:
    """Return the last split that `path` names, as in `en_ewt-ud-dev.conllu` or `test2/news.ptb`."""
    for part in reversed(path.parts):
        if (stem := get_stem(PurePath(part))) in _SPLIT_NAMES:
            return _SPLIT_NAMES[stem]
        for word, number in reversed(re.findall(r"([a-z]+)(\d*)", part.lower())):
            if word in _SPLIT_WORDS:
                return _SPLIT_WORDS[word] + number
    return None


def is_split_name(path: PurePath) -> bool:
    """Return whether the stem of `path` is a split name, optionally followed by a number."""
    return get_stem(path).rstrip(string.digits) in _SPLIT_NAMES


def infer_splits(paths: Sequence[PurePath]) -> list[str | None]:
    """Return the split of each of the `paths` of one source, or `None` for a path that names none."""
    # Where files are named after documents, as in `dev/night_train.ptb`, the directory decides.
    document_directories = {
        path.parent for path in paths if not find_split(PurePath(path.name)) and is_split_name(path.parent)
    }
    return [
        find_split(path.parent if path.parent in document_directories and not is_split_name(path) else path)
        for path in paths
    ]


def select_split(
    location: str,
    splits: Sequence[str | None],
    split: str | None,
    default_split: str | None,
    location_split: str | None,
) -> list[bool]:
    """Decide which parts of a source belong to the requested split.

    Args:
        location: The source, which error messages name.
        splits: The split of each part, or `None` if it is unknown.
        split: A split that the source must contain.
        default_split: The split to select if `split` is `None` and the source contains several.
        location_split: The split that `location` itself names, which the user has thereby selected.

    Returns:
        For each part, whether it is selected.

    Raises:
        InputError: If the split is missing, or training would implicitly use an evaluation split.
    """
    base_splits = [name and name.rstrip(string.digits) for name in splits]
    is_training = split is None and default_split == "train"
    is_held_out = set(base_splits) <= {"dev", "test"}
    if (
        is_training
        and is_held_out
        and set(base_splits) != {location_split and location_split.rstrip(string.digits)}
    ):
        raise InputError(
            f"{location}: contains only the evaluation splits {sorted(set(filter(None, splits)))}, which are"
            " not trained on; to train on such a file, name the file itself"
        )
    requested_split = split or (default_split if len(set(base_splits)) > 1 else None)
    if requested_split is None or list(splits) == [None]:
        return [True] * len(splits)
    # Numbered files are shards of their split, but next to a plain `test`, `test2` is another test set.
    names = splits if normalize_split(requested_split) in set(splits) - {"train"} else base_splits
    accepted_splits = {"train", None} if is_training else {normalize_split(requested_split)}
    if not accepted_splits.intersection(names):
        raise InputError(
            f"{location}: no split {requested_split!r}; found {sorted(set(filter(None, splits)))}"
        )
    return [name in accepted_splits for name in names]
