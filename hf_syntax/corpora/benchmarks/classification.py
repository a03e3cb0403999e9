"""Read labeled texts or text pairs, from a GLUE task or from a custom table."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import NamedTuple

from ...errors import InputError
from ..hub import is_hub_id
from ..normalization import normalize_nfc
from ..overlap import drop_leaked_examples
from ..sources import DataSource, Source, SourcePart, exclude_parts, resolve_source
from ..splits import get_stem, normalize_split
from ..tables import Record, find_table, iter_delimited_rows, read_table
from ..text_file import TextFile
from .class_labels import find_classes, get_label, parse_number

GLUE_DATASET_ID = "nyu-mll/glue"
COLA_COLUMNS = ("source", "label", "mark", "sentence")  # The original CoLA files have no header.
_ID_COLUMN = re.compile(r"id|idx|index|column_\d+")


class GlueTask(NamedTuple):
    """The file layout and the metrics of a GLUE task.

    Attributes:
        title: The display name.
        layouts: The accepted column sets, each as the text columns followed by the label column.
        classes: The class names in the Hub's order, or an empty tuple for regression.
        metrics: The names of the reported metrics.
        dev_suffixes: The suffix of each evaluation split, such as `_matched`.
    """

    title: str
    layouts: tuple[tuple[str, ...], ...]
    classes: tuple[str, ...]
    metrics: tuple[str, ...]
    dev_suffixes: tuple[str, ...] = ("",)


_SINGLE_LAYOUT, _PAIR_LAYOUT = ("sentence", "label"), ("sentence1", "sentence2", "label")
_BINARY_CLASSES, _ENTAILMENT_CLASSES = ("0", "1"), ("entailment", "not_entailment")

GLUE_TASKS = {
    "cola": GlueTask("CoLA", (_SINGLE_LAYOUT,), _BINARY_CLASSES, ("matthews_correlation",)),
    "rte": GlueTask("RTE", (_PAIR_LAYOUT,), _ENTAILMENT_CLASSES, ("accuracy",)),
    "mrpc": GlueTask(
        "MRPC", (("#1 string", "#2 string", "quality"), _PAIR_LAYOUT), _BINARY_CLASSES, ("accuracy", "f1")
    ),
    "sst2": GlueTask("SST-2", (_SINGLE_LAYOUT,), _BINARY_CLASSES, ("accuracy",)),
    "qqp": GlueTask(
        "QQP",
        (("question1", "question2", "is_duplicate"), ("question1", "question2", "label")),
        _BINARY_CLASSES,
        ("accuracy", "f1"),
    ),
    "stsb": GlueTask(
        "STS-B", (("sentence1", "sentence2", "score"), _PAIR_LAYOUT), (), ("pearson", "spearmanr")
    ),
    "mnli": GlueTask(
        "MNLI",
        (("sentence1", "sentence2", "gold_label"), ("premise", "hypothesis", "label")),
        ("entailment", "neutral", "contradiction"),
        ("accuracy",),
        ("_matched", "_mismatched"),
    ),
    "qnli": GlueTask("QNLI", (("question", "sentence", "label"),), _ENTAILMENT_CLASSES, ("accuracy",)),
}


def normalize_task_name(name: str) -> str:
    """Convert a `name` such as `STS-B` to a key of `GLUE_TASKS`, or raise `InputError`."""
    if (task_name := _strip_case_and_separators(name)) not in GLUE_TASKS:
        raise InputError(f"unknown task {name!r}; choose from {', '.join(GLUE_TASKS)}")
    return task_name


def _belongs_to_other_task(path: PurePath, task: str) -> bool:
    """Return whether `path` is in the directory of another GLUE task, including WNLI and SNLI."""
    return any(
        _strip_case_and_separators(part) in {*GLUE_TASKS, "wnli", "snli"} - {task}
        for part in path.parent.parts
    )


def _strip_case_and_separators(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")


class LabeledExample(NamedTuple):
    """One text or a pair of texts, with a class index or a regression target as `label`."""

    texts: tuple[str, ...]
    label: float


class ClassificationTask(NamedTuple):
    """The data and the metrics of a classification or regression task.

    Attributes:
        train: The training examples.
        eval_sets: The examples of each evaluation set, by the suffix of its metric names.
        classes: The class names, or an empty tuple for regression.
        metrics: The names of the reported metrics.
    """

    train: list[LabeledExample]
    eval_sets: dict[str, list[LabeledExample]]
    classes: tuple[str, ...]
    metrics: tuple[str, ...]


def read_glue(
    name: str, data: Source = GLUE_DATASET_ID, train: Source | None = None, split: str = "dev"
) -> ClassificationTask:
    """Read a GLUE task.

    Args:
        name: A key of `GLUE_TASKS`.
        data: The source of the evaluation data, and of the training data unless `train` is set.
        train: A separate source of training data.
        split: The evaluation split.

    Returns:
        The task, with leaked evaluation examples removed from its training data.
    """
    task = GLUE_TASKS[name]

    def read_examples(parts: Sequence[SourcePart]) -> list[LabeledExample]:
        records = _require_records(
            [record for part in parts for record in _read_glue_part(part, task)], parts
        )
        fields = records[0].fields.keys()
        layout = next((layout for layout in task.layouts if fields >= set(layout)), task.layouts[0])
        return _make_examples(records, layout, task.classes, accepts_indices=True)

    train_parts, held_out_parts = _resolve_splits(data, train, split, task.dev_suffixes, name)
    train_examples = read_examples(train_parts)
    held_out = {suffix: read_examples(parts) for suffix, parts in held_out_parts.items()}
    return _make_task(train or data, train_examples, held_out, task.classes, task.metrics)


def read_classification(
    data: Source,
    train: Source | None = None,
    split: str = "dev",
    *,
    text_columns: Sequence[str] = (),
    label_column: str = "label",
    regression: bool | None = None,
) -> ClassificationTask:
    """Read a custom classification or regression task from tables.

    Args:
        data: The source of the evaluation data, and of the training data unless `train` is set.
        train: A separate source of training data.
        split: The evaluation split.
        text_columns: The columns that hold the texts. By default, they are inferred from the header.
        label_column: The column that holds the labels.
        regression: Whether the labels are regression targets. By default they are if all of them are numbers
            and at least one is not an integer.

    Returns:
        The task, with leaked evaluation examples removed from its training data.
    """
    label_key = label_column.lower()

    def read_records(parts: Sequence[SourcePart]) -> list[Record]:
        remedy = "name the column of labels with --label_column"
        return _require_records(
            [row for part in parts for row in read_table(part, [label_key], remedy=remedy)], parts
        )

    train_parts, held_out_parts = _resolve_splits(data, train, split)
    records = read_records(train_parts)
    layout = (
        *([name.lower() for name in text_columns] or _find_text_columns(records[0], label_key)),
        label_key,
    )
    classes = find_classes(records, label_key, regression)
    train_examples = _make_examples(records, layout, classes)
    held_out = {"": _make_examples(read_records(held_out_parts[""]), layout, classes)}
    metrics = ("accuracy", "macro_f1") if classes else ("pearson", "spearmanr")
    return _make_task(train or data, train_examples, held_out, classes, metrics)


def _make_task(
    source: Source,
    train: list[LabeledExample],
    eval_sets: dict[str, list[LabeledExample]],
    classes: tuple[str, ...],
    metrics: tuple[str, ...],
) -> ClassificationTask:
    for examples in eval_sets.values():
        train = drop_leaked_examples(source, train, examples, lambda example: " ".join(example.texts))
    return ClassificationTask(train, eval_sets, classes, metrics)


def _resolve_splits(
    data: Source, train: Source | None, split: str, suffixes: Sequence[str] = ("",), task: str | None = None
) -> tuple[list[SourcePart], dict[str, list[SourcePart]]]:
    """Return the training parts and the held-out parts by suffix. Without `train`, `data` has both."""
    held_out = {suffix: _resolve_split(data, split, suffix, task, train is None) for suffix in suffixes}
    identities = {part.identity for parts in held_out.values() for part in parts}
    train_parts = _resolve_split(train or data, "train", "", task, train is None)
    return exclude_parts(train or data, train_parts, identities), held_out


def _resolve_split(
    source: Source, split: str, suffix: str, task: str | None, is_required: bool
) -> list[SourcePart]:
    source = DataSource.from_source(source)
    if task and is_hub_id(source.location) and ":" not in str(source):
        source = replace(source, location=f"{source}:{task}")
    parts = resolve_source(source, split if is_required else None, default_split=split)
    parts = [part for part in parts if not (task and _belongs_to_other_task(part.path, task))]
    # GLUE's directories have other files of the same split, such as `dev_ids.tsv`.
    matches = [
        part
        for part in parts
        if (stem := get_stem(part.path)).endswith(suffix)
        and normalize_split(stem.removesuffix(suffix)) == normalize_split(split)
    ]
    if len(matches) > 1:
        raise InputError(f"{source}: both {matches[0].name} and {matches[1].name} may be the split {split!r}")
    if not matches and (suffix or not parts):
        raise InputError(f"{source}: holds no file named like {split}{suffix}.tsv; see --train and --split")
    return matches or parts


def _read_glue_part(part: SourcePart, task: GlueTask) -> list[Record]:
    label_columns = [layout[-1] for layout in task.layouts]
    if task.title != "CoLA" or not isinstance(part, TextFile):
        return read_table(part, label_columns, has_literal_quotes=True)
    records = find_table(part, label_columns, has_literal_quotes=True)
    return list(_iter_headerless_cola_records(part)) if records is None else records


def _iter_headerless_cola_records(file: TextFile) -> Iterator[Record]:
    lines = (line.rstrip("\t") for line in file.iter_lines())
    for line_number, cells in iter_delimited_rows(file.name, lines, "\t", is_quoted=False):
        if len(cells) != len(COLA_COLUMNS):
            raise InputError.from_location(file.name, line_number, f"{len(cells)} columns, but CoLA has 4")
        yield Record.from_mapping(file.name, "line", line_number, dict(zip(COLA_COLUMNS, cells, strict=True)))


def _require_records(records: list[Record], parts: Sequence[SourcePart]) -> list[Record]:
    if not records:
        raise InputError(f"{parts[0].name}: no examples")
    return records


def _find_text_columns(record: Record, label_column: str) -> list[str]:
    candidates = [name for name in record.fields if name != label_column and not _ID_COLUMN.fullmatch(name)]
    if len(candidates) == 1:
        return candidates
    known_layouts = {("text",), *(layout[:-1] for task in GLUE_TASKS.values() for layout in task.layouts)}
    present_layouts = [layout for layout in known_layouts if set(layout) <= set(candidates)]
    text_names = {name for layout in present_layouts for name in layout}
    # Next to `text`, a column such as `text_b` probably also holds text.
    text_names |= {name for name in candidates if name.startswith(tuple(text_names))}
    if exact_layouts := [layout for layout in present_layouts if set(layout) == text_names]:
        return list(exact_layouts[0])
    raise record.make_error(
        f"which of the columns {list(record.fields)} hold the text? Choose with --text_columns"
    )


def _make_examples(
    records: Sequence[Record], layout: Sequence[str], classes: Sequence[str], *, accepts_indices: bool = False
) -> list[LabeledExample]:
    indices = {name: index for index, name in enumerate(classes)}
    if accepts_indices:
        indices |= {str(index): index for index in range(len(classes))}
    convert_label = indices.get if classes else parse_number
    examples = []
    for record in records:
        if (target := convert_label(label := get_label(record, layout[-1]))) is None:
            expected = f"one of {', '.join(classes[:20])}" if classes else "a number"
            raise record.make_error(f"the label {label!r} is not {expected}")
        texts = tuple(normalize_nfc(record.get_text(column).strip()) for column in layout[:-1])
        # A stray quotation mark pairs with the next one, which merges the rows between them into one cell.
        inner_cells = (cell for text in texts if "\n" in text for cell in re.split(r"[\n,;\t]", text)[1:-1])
        if record.is_delimited and any(convert_label(cell) is not None for cell in inner_cells):
            raise record.make_error(
                "a quotation mark seems to join several rows; if they are one text, use JSON Lines"
            )
        if not any(texts):
            raise record.make_error("the text is empty")
        examples.append(LabeledExample(tuple(" ".join(text.split()) for text in texts), target))
    return examples
