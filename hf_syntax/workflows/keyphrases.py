"""Train a key-phrase tagger on unlabeled documents."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from transformers import PreTrainedConfig, PrinterCallback, set_seed

from ..corpora.benchmarks.keyphrases import (
    GoldKeyphrases,
    KeyphraseLevel,
    drop_gold_overlap,
    read_gold_keyphrases,
)
from ..corpora.documents import Document, read_documents
from ..corpora.silver_phrases import find_silver_spans, read_stop_words
from ..corpora.sources import Source
from ..errors import InputError
from ..evaluation.keyphrases import compute_keyphrase_outcome, compute_keyphrase_scores
from ..inference.keyphrases import KeyphraseExtractor, SpanCrops
from ..models.keyphrase.model import KeyphraseTagger
from ..models.loading import ModelKind, check_model_kind, load_config, load_model
from ..publishing.cards import get_hub_id
from ..trainers.callbacks import Scores, ScoringCallback, render_run_card
from ..trainers.retention_trainer import RetentionTrainer
from ..utils.distributed import is_distributed_map_enabled
from .keyphrase_arguments import KeyphraseArguments
from .resuming import RunFingerprint, claim_output_directory
from .training import build_command_trainer, infer_card_language, run_training

_MIN_PHRASE_COUNT = 10
_VALIDATION_FRACTION = 0.1


def train_keyphrases(args: KeyphraseArguments) -> Scores:
    """Train a key-phrase tagger, or resume an interrupted run.

    Args:
        args: The same arguments as for `hf-syntax train-keyphrases`. The model is saved to `output_dir`.

    Returns:
        The scores of the saved model on held-out silver spans, and on `args.eval`.
    """
    with claim_output_directory(args):
        language, gold = args.resolve_language(load_config(args.model)), None
        if args.eval:
            level = cast(KeyphraseLevel | None, args.level)
            gold = read_gold_keyphrases(args.get_source(args.eval), level, language=language)
        stop_words = args.get_source(args.stop_words) if args.stop_words else None
        corpus = SilverCorpus.from_source(
            args.get_source(args.train), gold, args.documents, stop_words, language
        )
        card_language = infer_card_language(
            args, language, (" ".join(words) for words, _ in corpus.sentences)
        )
        args.language = language  # The fingerprint and the card record the rules that were used.
        extractor = build_untrained_extractor(args.model, args.layers, str(args.device))
        extractor.model.config.syntax_language = language
        spans = corpus.sample_spans(extractor, args.max_spans)
        return run_training(_build_trainer(args, extractor, corpus, spans, gold, card_language))


def build_untrained_extractor(name: str, layer_count: int, device: str | None = None) -> KeyphraseExtractor:
    """Put a new tagger on the lowest `layer_count` layers of the encoder `name`, or on all that it has."""
    check_model_kind(config := load_config(name), ModelKind.ENCODER)
    config.num_hidden_layers = min(layer_count, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layer_count]
    encoder, tokenizer = load_model(name, ModelKind.ENCODER, device, config=config)
    return KeyphraseExtractor(KeyphraseTagger.from_encoder(encoder).to(encoder.device), tokenizer)


class SilverSpans(NamedTuple):
    """The training examples of a tagger. The encoder is frozen, so their crops are computed once."""

    crops: SpanCrops
    labels: np.ndarray  # (span_count,)

    def collate_spans(self, span_indices: Sequence[int]) -> dict[str, Any]:
        """Build the model inputs for the spans at `span_indices`."""
        crops, order = self.crops.get_crops(span_indices)
        return {"crops": crops, "labels": torch.as_tensor(self.labels[order])}


@dataclass(frozen=True)
class SilverCorpus:
    """The sentences that contain a phrase which recurs in their document.

    Attributes:
        sentences: The words of each, and the (start, end) word indices of its phrases.
        counts: Document counts by their title in the model card.
    """

    sentences: list[tuple[list[str], list[tuple[int, int]]]]
    counts: dict[str, int]

    @classmethod
    def from_source(
        cls, source: Source, gold: GoldKeyphrases | None, unit: Any, stop_words: Source | None, language: str
    ) -> Self:
        """Read documents, and find their silver phrases.

        Args:
            source: Unlabeled documents.
            gold: Documents that share text with these are dropped.
            unit: A `DocumentUnit`, or None to infer it.
            stop_words: A file with one per line. By default spaCy's list for `language`.
            language: Whose rules split the text.
        """
        all_documents = read_documents(source, default_split="train", unit=unit, language=language)
        documents = drop_gold_overlap(all_documents, gold.documents) if gold else all_documents
        if dropped_count := len(all_documents) - len(documents):
            logging.getLogger(__name__).warning(
                "%s: dropped %d documents that share text with the gold data", source, dropped_count
            )
        stop_word_set = read_stop_words(stop_words, language)
        sentences = [
            (words, sorted(spans))
            for document in map(Document.get_words, documents)
            for words, spans in zip(document, find_silver_spans(document, stop_word_set), strict=True)
            if spans
        ]
        if (phrase_count := sum(len(spans) for _, spans in sentences)) < _MIN_PHRASE_COUNT:
            raise InputError(
                f"{source}: {len(documents)} documents give only {phrase_count} examples. An example is a"
                " phrase that recurs within a document, so each must have several sentences; see --documents"
            )
        counts = {
            "Documents": len(documents),
            "Documents dropped for overlap with the gold data": dropped_count,
        }
        return cls(sentences, counts)

    def sample_spans(self, extractor: KeyphraseExtractor, max_spans: int) -> SilverSpans:
        """Sample each sentence's phrases and as many negative spans. The sample is the same for every seed.

        Args:
            extractor: Its encoder computes the attention crops.
            max_spans: The approximate maximum number of spans.
        """
        rng = np.random.default_rng(0)
        order = rng.permutation(len(self.sentences))
        span_counts = np.cumsum([2 * len(self.sentences[index][1]) for index in order])
        sentences = [self.sentences[index] for index in order[: np.searchsorted(span_counts, max_spans) + 1]]
        all_candidates = extractor.find_candidates([words for words, _ in sentences])
        selected, labels = [], []
        for (_, phrases), candidates in zip(sentences, all_candidates, strict=True):
            is_phrase = np.array([tuple(span) in phrases for span in candidates.words.tolist()], dtype=bool)
            negative_indices = rng.permutation(np.flatnonzero(~is_phrase))[: is_phrase.sum()]
            indices = np.concatenate([np.flatnonzero(is_phrase), negative_indices])
            selected.append(candidates.select(indices))
            labels += is_phrase[indices].tolist()
        if sum(labels) < _MIN_PHRASE_COUNT:
            raise InputError(
                f"only {sum(labels)} phrases have at most {extractor.model.config.max_pieces} tokens of this"
                f" tokenizer; training requires {_MIN_PHRASE_COUNT}"
            )
        return SilverSpans(SpanCrops(extractor.model, selected, progress=True), np.array(labels))


@dataclass(frozen=True)
class KeyphraseExperiment:
    """An `Experiment` that scores a tagger, or with a `corpus` trains one on an encoder for each seed.

    Attributes:
        candidates: The mean number of phrases predicted per document, at the document level.
    """

    gold: GoldKeyphrases
    candidates: float
    corpus: SilverCorpus | None = None

    @property
    def requires_training(self) -> bool:
        return self.corpus is not None

    def check_config(self, model: PreTrainedConfig) -> None:
        # Each Trainer would treat the other processes as part of its own run.
        if self.requires_training and is_distributed_map_enabled():
            raise InputError("`evaluate keyphrases --train` runs in one process, without `accelerate launch`")
        check_model_kind(model, ModelKind.ENCODER if self.corpus else ModelKind.KEYPHRASE_TAGGER)

    def run(self, model: str, seeds: Sequence[int], device: str | None = None) -> Iterator[np.ndarray]:
        if self.corpus is None:
            extractor = KeyphraseExtractor(*load_model(model, ModelKind.KEYPHRASE_TAGGER, device))
            yield compute_keyphrase_outcome(extractor, self.gold, self.candidates, progress=True)
            return
        extractor = build_untrained_extractor(model, KeyphraseArguments.layers, device)
        spans = self.corpus.sample_spans(extractor, KeyphraseArguments.max_spans)
        use_cpu = extractor.model.device.type == "cpu"
        for seed in seeds:
            with TemporaryDirectory() as directory:
                args = KeyphraseArguments(
                    directory, train="-", model=model, seed=seed, use_cpu=use_cpu, disable_tqdm=True
                )
                trainer = _build_trainer(args, extractor, self.corpus, spans)
                trainer.remove_callback(PrinterCallback)
                trainer.train()
            yield compute_keyphrase_outcome(extractor, self.gold, self.candidates, progress=True)

    def compute_scores(self, outcome: np.ndarray) -> dict[str, float]:
        return compute_keyphrase_scores(outcome, self.gold.level)


def _build_trainer(
    args: KeyphraseArguments,
    extractor: KeyphraseExtractor,
    corpus: SilverCorpus,
    spans: SilverSpans,
    gold: GoldKeyphrases | None = None,
    card_language: str | None = None,
) -> RetentionTrainer:
    """Held-out silver spans select the checkpoint. `gold` is a test set for the final model."""
    set_seed(args.seed)
    extractor.model.classifier.reset_parameters()
    extractor.model.classifier.dropout.p = args.dropout
    order = np.random.default_rng(args.seed).permutation(len(spans.labels))
    eval_indices, train_indices = np.split(order, [int(np.ceil(_VALIDATION_FRACTION * len(order)))])

    def compute_silver_scores(model: Any) -> Scores:
        probabilities = spans.crops.predict_probabilities(model, eval_indices)
        label_probabilities = np.where(spans.labels[eval_indices], probabilities, 1 - probabilities)
        return {
            "silver_loss": -float(np.log(label_probabilities.clip(1e-12)).mean()),
            "silver_accuracy": 100 * float(np.mean(label_probabilities > 0.5)),
        }

    def compute_gold_scores(model: Any) -> Scores:
        if gold is None:
            return {}
        tagger = KeyphraseExtractor(model, extractor.tokenizer)
        outcome = compute_keyphrase_outcome(tagger, gold, progress=args.shows_progress)
        return {"level": gold.level, **compute_keyphrase_scores(outcome, gold.level)}

    def render_card(trainer: RetentionTrainer, metadata: Mapping[str, Any]) -> str:
        phrase_count = int(spans.labels.sum())
        span_counts = {"Silver phrases": phrase_count, "Negative spans": len(spans.labels) - phrase_count}
        return render_run_card(
            trainer,
            "keyphrases",
            {
                "language": card_language,
                "base_model": get_hub_id(args.model),
                "tags": "keyphrase-extraction",
                **metadata,
            },
            hyperparameter_names=("language",),
            layer_count=extractor.model.encoder.config.num_hidden_layers,
            data_counts=corpus.counts | span_counts,
        )

    return build_command_trainer(
        RunFingerprint.from_arguments(args, train=corpus.sentences, stop_words=None),
        ScoringCallback(compute_silver_scores, compute_gold_scores),
        render_card,
        model=extractor.model,
        args=args,
        processing_class=extractor.tokenizer,
        data_collator=spans.collate_spans,
        train_dataset=train_indices.tolist(),
        eval_dataset=eval_indices,
    )
