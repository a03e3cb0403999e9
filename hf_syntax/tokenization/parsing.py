"""Encode and collate treebanks for the dependency parser and the span parser."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
lazy from transformers import PreTrainedTokenizerBase

from ..corpora.constituency.brackets import collapse_unary_chains
from ..corpora.dependency.labels import syntax_labels
from ..corpora.dependency.word_labels import get_word_labels
from ..utils.batching import IGNORE_INDEX
from .packing import add_packing
from .subwords import encode_words

Rows = Iterable[Mapping[str, Any]]  # the rows of `load_dependencies` or `load_trees`


def label_vocabularies(treebank: Rows, tasks: Sequence[str]) -> dict[str, list[str]]:
    """Collect the labels that occur in a dependency treebank.

    Args:
        treebank: Rows with `heads` and `deprels`, as from `load_dependencies`.
        tasks: The names of the labeling tasks, as for `syntax_labels`.

    Returns:
        The sorted labels of each task, to pass as `syntax_labels` to a new model.

    Examples:
        >>> from hf_syntax import label_vocabularies
        >>> label_vocabularies([{"heads": [2, 0], "deprels": ["nsubj", "root"]}], ["ud"])
        {'ud': ['nsubj', 'root']}
    """
    task_labels: dict[str, set[str]] = {task: set() for task in tasks}
    for row in treebank:
        for task, labels in task_labels.items():
            labels.update(syntax_labels(row["heads"], row["deprels"], task))
    return {task: sorted(labels) for task, labels in task_labels.items()}


def encode_dependencies(
    treebank: Rows,
    tokenizer: PreTrainedTokenizerBase,
    vocabularies: Mapping[str, Sequence[str]],
    word_labels: Mapping[str, Sequence[str]] | None = None,
) -> list[dict[str, Any]]:
    """Encode a dependency treebank as examples for `DependencyCollator`.

    Args:
        treebank: Rows with `words`, `heads` and `deprels`, as from `load_dependencies`.
        tokenizer: The encoder's tokenizer.
        vocabularies: The labels of each task, as from `label_vocabularies`. Any other label is encoded as
            -100, which the loss ignores.
        word_labels: A model's `config.word_labels`, to train its tagger on the rows' `upos`, `feats` and
            `lemmas`. A column that the rows lack is ignored.

    Returns:
        For each sentence, `input_ids`, `word_starts` and `labels`. A word's `labels` are its head, then its
        label id for each task in alphabetical order, then likewise for each key of `word_labels`.

    Examples:
        >>> from transformers import AutoTokenizer
        >>> from hf_syntax import encode_dependencies
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
        >>> row = {"words": ["Dogs", "bark"], "heads": [2, 0], "deprels": ["nsubj", "root"]}
        >>> encode_dependencies([row], tokenizer, {"ud": ["nsubj", "root"]})[0]["labels"]
        [(2, 0), (0, 1)]
    """
    rows = list(treebank)
    task_label_ids, column_label_ids = map(_index_labels, (vocabularies, word_labels or {}))
    examples: list[dict[str, Any]] = encode_words(tokenizer, [row["words"] for row in rows])
    for row, example in zip(rows, examples, strict=True):
        label_columns = [
            [ids.get(label, IGNORE_INDEX) for label in syntax_labels(row["heads"], row["deprels"], task)]
            for task, ids in task_label_ids.items()
        ] + [
            [ids.get(label, IGNORE_INDEX) for label in get_word_labels(row, column)]
            for column, ids in column_label_ids.items()
        ]
        example["labels"] = list(zip(row["heads"], *label_columns, strict=True))
    return examples


def _index_labels(vocabularies: Mapping[str, Sequence[str]]) -> dict[str, dict[str | None, int]]:
    return {
        name: {label: index for index, label in enumerate(vocabularies[name])}
        for name in sorted(vocabularies)
    }


def collect_span_labels(trees: Rows) -> list[str]:
    """Return the sorted labels and unary chains in `trees`, to pass as `span_labels` to a new parser."""
    return sorted({span.label for row in trees for span in collapse_unary_chains(row["tree"])})


def encode_spans(
    trees: Rows, tokenizer: PreTrainedTokenizerBase, labels: Sequence[str]
) -> list[dict[str, Any]]:
    """Encode a constituency treebank as examples for `DependencyCollator`.

    Args:
        trees: Rows with `words` and `tree`, as from `load_trees`.
        tokenizer: The encoder's tokenizer.
        labels: The parser's `span_labels`. Any other label is encoded as -100, which the loss ignores.

    Returns:
        For each sentence, `input_ids`, `word_starts` and `labels`. A constituent's `labels` are its first
        word, its last word and its label id. The ids start at 1.
    """
    rows = list(trees)
    label_ids = {label: index for index, label in enumerate(labels, 1)}
    examples: list[dict[str, Any]] = encode_words(tokenizer, [row["words"] for row in rows])
    for row, example in zip(rows, examples, strict=True):
        example["labels"] = [
            (start, end - 1, label_ids.get(label, IGNORE_INDEX))
            for start, end, label in collapse_unary_chains(row["tree"])
        ]
    return examples


@dataclass
class DependencyCollator:
    """Pads encoded sentences to a batch, and adds the indices with which the models skip the padding.

    After changing the batch's `attention_mask`, `word_starts` or masked positions, collate it again.

    Args:
        tokenizer: The tokenizer that provides `pad_token_id`.

    Examples:
        >>> from transformers import AutoTokenizer
        >>> from hf_syntax import DependencyCollator, encode_dependencies, load_dependencies
        >>> tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-cased")
        >>> treebank = load_dependencies("en_ewt-ud-train.conllu")
        >>> examples = encode_dependencies(treebank, tokenizer, {"ud": ["nsubj", "root"]})
        >>> batch = DependencyCollator(tokenizer)(examples[:8])
        >>> list(batch)[:4]
        ['input_ids', 'word_starts', 'labels', 'attention_mask']
    """

    tokenizer: PreTrainedTokenizerBase

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Return the result of `pad_examples`, with its `packing`."""
        return add_packing(self.pad_examples(examples))

    def pad_examples(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Pad `input_ids`, and `word_starts` and `labels` if present, and add an `attention_mask`."""
        # 0 can pad `word_starts`, because token 0 is [CLS] and starts no word.
        padding_values = {"input_ids": self.tokenizer.pad_token_id, "word_starts": 0, "labels": IGNORE_INDEX}
        batch = {
            name: pad_sequence(
                [torch.tensor(example[name]) for example in examples], batch_first=True, padding_value=value
            )
            for name, value in padding_values.items()
            if name in examples[0]
        }
        lengths = torch.tensor([len(example["input_ids"]) for example in examples])
        batch["attention_mask"] = (torch.arange(batch["input_ids"].shape[1]) < lengths[:, None]).long()
        return batch
