"""Decode dependency trees and syntactic labels from an encoder with syntax heads."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched

import numpy as np
import torch
from conllu import Token
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from ..corpora.dependency.labels import MISC_KEYS
from ..corpora.dependency.sentence import Sentence
from ..corpora.dependency.word_labels import decode_word_label
from ..models.encoder.decoding import decode_mst_batch
from ..models.encoder.heads import SyntaxScores
from ..models.encoder.model import SyntacticModel
from ..utils.model_modes import check_finite, use_eval_mode
from ..utils.transfers import HostCopy, iter_prefetched, move_to_device
from .parser_batches import ScoredBatch, iter_scored_batches

_CHUNK_SIZE = 1024  # `annotate` sorts this many sentences into batches by length.
_LEMMA_CANDIDATE_COUNT = 8  # The first of the best edit scripts that applies to the word is used.


@dataclass(frozen=True)
class DependencyParse:
    """The predictions for one sentence.

    Attributes:
        heads: The head of each word, counted from 1. The root has head 0.
        labels: For each task, the label of each word, conditioned on `heads`.
        labels_at_gold_heads: The same, conditioned on the gold heads. Empty if there are none.
        columns: For each of `upos`, `feats` and `lemma` that the model predicts, the value of each word.
    """

    heads: list[int]
    labels: dict[str, list[str]]
    labels_at_gold_heads: dict[str, list[str]]
    columns: dict[str, list[str]] = field(default_factory=dict)

    @property
    def deprels(self) -> list[str]:
        """Valid CoNLL-U relations: the labels of the `ud` task, else those of `deprel`, else `dep`."""
        if "ud" in self.labels:
            return self.labels["ud"]
        labels = self.labels.get("deprel", ["dep"] * len(self.heads))
        # The `deprel` task labels a conjunct of the root as "root", which CoNLL-U reserves for head 0.
        return [
            "root" if head == 0 else "conj" if label == "root" else label
            for head, label in zip(self.heads, labels, strict=True)
        ]


@dataclass(frozen=True)
class DependencyParser:
    """Predicts the maximum spanning tree of a sentence, and the labels of each of the model's tasks.

    Args:
        model: A model of `AutoModelForSyntacticPretraining` with trained syntax heads.
        tokenizer: The model's tokenizer.
    """

    model: SyntacticModel
    tokenizer: PreTrainedTokenizerBase

    def parse(
        self,
        sentences: Sequence[Sequence[str]],
        gold_heads: Sequence[Sequence[int]] | None = None,
        *,
        progress: bool = False,
    ) -> list[DependencyParse]:
        """Parse tokenized sentences.

        Args:
            sentences: The words of each sentence.
            gold_heads: The gold heads of each sentence. They are used only for `labels_at_gold_heads`.
            progress: Whether to show a progress bar.

        Returns:
            The parse of each sentence, in the order of the input.
        """
        parses = {}
        with use_eval_mode(self.model):
            batches = iter_scored_batches(self.model, self.tokenizer, sentences, progress=progress)
            # Each stage runs one batch ahead of the next, so a GPU encodes while the host decodes.
            arc_copies = iter_prefetched((batch, HostCopy(batch.scores.arcs)) for batch in batches)
            for indices, heads, label_copies, column_copy in iter_prefetched(
                self._decode_batch(batch, arcs, sentences, gold_heads) for batch, arcs in arc_copies
            ):
                label_ids = [copy.wait_for_arrays() for copy in label_copies]
                column_ids = column_copy.wait_for_arrays() if column_copy else []
                for row, index in enumerate(indices):
                    words = np.s_[row, : len(sentences[index])]
                    labels = [
                        self._get_label_names([ids[words] for ids in task_ids]) for task_ids in label_ids
                    ]
                    columns = self._decode_columns(sentences[index], [ids[words] for ids in column_ids])
                    parses[index] = DependencyParse(
                        heads[words].tolist(), labels[0], labels[1] if gold_heads else {}, columns
                    )
        return [parses[index] for index in range(len(sentences))]

    def annotate(self, sentences: Iterable[Sentence], *, keep_tags: bool = False) -> Iterator[Sentence]:
        """Parse CoNLL-U sentences lazily.

        Args:
            sentences: Their existing heads and relations are ignored.
            keep_tags: Whether their UPOS, FEATS and LEMMA are kept, even if the model predicts those.

        Yields:
            A copy of each sentence with the predicted columns, and the other tasks' labels in MISC.
        """
        for chunk in batched(sentences, _CHUNK_SIZE, strict=False):
            parses = self.parse([sentence.words for sentence in chunk])
            for sentence, parse in zip(chunk, parses, strict=True):
                yield _annotate_sentence(sentence, parse, keep_tags)

    def _decode_batch(
        self,
        batch: ScoredBatch,
        arcs: HostCopy,
        sentences: Sequence[Sequence[str]],
        gold_heads: Sequence[Sequence[int]] | None,
    ) -> tuple[list[int], np.ndarray, list[HostCopy], HostCopy | None]:
        """Return the sentence indices, heads, label ids at those and any gold heads, and the tagger's ids."""
        word_counts = np.array([len(sentences[index]) for index in batch.indices])
        heads = decode_mst_batch(check_finite(arcs.wait_for_arrays()[0]), word_counts)
        head_sets = [torch.from_numpy(heads)]
        if gold_heads:
            gold_rows = [torch.tensor(gold_heads[index]) for index in batch.indices]
            head_sets.append(pad_sequence(gold_rows, batch_first=True))
        label_ids = [self._predict_label_ids(batch.scores, rows) for rows in head_sets]
        return batch.indices, heads, label_ids, self._rank_column_labels(batch.scores)

    @property
    def _word_labels(self) -> dict[str, list[str]]:
        return getattr(self.model.config, "word_labels", {})

    def _rank_column_labels(self, scores: SyntaxScores) -> HostCopy | None:
        """Start to compute the best label ids of each column, `(batch_size, word_count, candidate_count)`."""
        ranked_ids = [
            logits.topk(min(_LEMMA_CANDIDATE_COUNT if column == "lemma" else 1, logits.shape[1])).indices
            for column, logits in zip(self._word_labels, scores.word_logits, strict=True)
        ]
        return HostCopy(*map(scores.pad_words, ranked_ids)) if ranked_ids else None

    def _decode_columns(self, words: Sequence[str], column_ids: Sequence[np.ndarray]) -> dict[str, list[str]]:
        return {
            column: [
                decode_word_label(word, column, map(names.__getitem__, ranked_ids))
                for word, ranked_ids in zip(words, ids.tolist(), strict=True)
            ]
            for (column, names), ids in zip(self._word_labels.items(), column_ids, strict=True)
        }

    def _predict_label_ids(self, scores: SyntaxScores, heads: Tensor) -> HostCopy:
        """Start to compute the most probable label ids of each task, `(batch_size, word_count)`."""
        heads, label_ids = move_to_device(heads, scores.arcs.device), []
        task_labels = self.model.config.syntax_labels.items()
        for (task, names), logits in zip(task_labels, scores.compute_label_logits(heads), strict=True):
            is_root = torch.tensor([name.lower() == "root" for name in names])
            if task == "ud" and is_root.any():  # UD requires the label "root" exactly where the head is 0.
                is_invalid = move_to_device(is_root, heads.device) != (heads == 0)[..., None]
                logits = logits.masked_fill(is_invalid, -torch.inf)
            label_ids.append(logits.argmax(-1))
        return HostCopy(*label_ids)

    def _get_label_names(self, label_ids: Sequence[np.ndarray]) -> dict[str, list[str]]:
        task_labels = self.model.config.syntax_labels.items()
        return {
            task: [names[label_id] for label_id in ids.tolist()]
            for (task, names), ids in zip(task_labels, label_ids, strict=True)
        }


def _annotate_sentence(sentence: Sentence, parse: DependencyParse, keep_tags: bool) -> Sentence:
    """Write `parse` into a copy of `sentence`, and remove DEPS and MISC labels that describe another tree."""
    deprels, stale_keys = parse.deprels, ("_", *MISC_KEYS.values())
    rows = []
    for row in sentence.rows:
        columns = {"deps": "_"}
        if isinstance(row["id"], int):  # Multiword tokens and empty nodes have no head.
            index = row["id"] - 1
            misc = [item for item in row["misc"].split("|") if item.split("=")[0] not in stale_keys]
            misc += [
                f"{key}={parse.labels[task][index]}"
                for task, key in MISC_KEYS.items()
                if task in parse.labels
            ]
            columns |= {
                "head": str(parse.heads[index]),
                "deprel": deprels[index],
                "misc": "|".join(misc) or "_",
            }
            if not keep_tags:
                columns |= {column: values[index] for column, values in parse.columns.items()}
        rows.append(Token(row | columns))
    return Sentence(sentence.comments, rows)
