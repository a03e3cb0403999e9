"""Word-level perplexity, which is exact only for a model that does not generate trees."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..corpora.parser_input import SentenceWords
from ..inference.scorer import Scorer
from ..inference.search.proposals import Proposals
from ..inference.tree_scorer import TreeWordScorer
from ..models.language_model import SETForCausalLM
from ..tokenization.tree_actions import TreeActionTokenizer
from ..tokenization.trees import TreeCollator
from ..utils.batching import iter_batch_indices
from ..utils.bootstrap import compute_bootstrap_interval
from ..utils.distributed import distributed_map
from ..utils.model_modes import use_eval_mode
from ..utils.progress import track_progress


def evaluate_perplexity(
    scorer: Scorer,
    documents: Sequence[Sequence[SentenceWords]],
    proposals: Proposals | None = None,
    *,
    baseline: tuple[Scorer, Sequence[Sequence[SentenceWords]]] | None = None,
    progress: bool = False,
) -> dict[str, Any]:
    """Compute the perplexity per input word.

    Args:
        scorer: The language model to evaluate.
        documents: The sentences of each document. To score sentences independently, pass one per document.
        proposals: If set, a model that generates trees sums over these trees instead of running beam search.
        baseline: A second model, and the same documents as it splits them. If only one of the two models
            predicts the end of a sentence, that is not scored, unless there are `proposals`.
        progress: Whether to show a progress bar.

    Returns:
        The `perplexity` and its 95% `interval`, a description of the `method`, the numbers of `sentences`
        and `words`, and the scoring `protocol`. With a baseline, `baseline` and `ratio` each hold a
        `perplexity` and its `interval`, which for the ratio is paired.
    """
    word_counts = [words.word_count for document in documents for words in document]
    scores_end = baseline is None or bool(proposals) or baseline[0].is_set_model == scorer.is_set_model
    column = 0 if scores_end else 1

    def summarize(losses: np.ndarray) -> dict[str, Any]:
        rows = np.column_stack([losses, word_counts])
        return {
            "perplexity": compute_perplexity(*rows.sum(axis=0)),
            "interval": compute_bootstrap_interval([rows], lambda means: compute_perplexity(*means[0])),
        }

    losses = _compute_losses(scorer, documents, proposals, progress)
    end_protocol = "scored" if scorer.is_set_model and scores_end else "not scored"
    scores = summarize(losses[:, column]) | {
        "method": _describe_method(scorer, proposals),
        "sentences": len(word_counts),
        "words": sum(word_counts),
        "protocol": scorer.protocol | {"end_of_sentence": end_protocol},
    }
    if not scores_end:
        scores["perplexity_with_end"] = compute_perplexity(losses[:, 0].sum(), sum(word_counts))
    if baseline:
        baseline_losses = _compute_losses(*baseline, proposals, progress)[:, column]
        scores |= {
            "baseline": summarize(baseline_losses),
            "ratio": summarize(losses[:, column] - baseline_losses),
        }
    return scores


def evaluate_likelihood(
    model: SETForCausalLM,
    tokenizer: TreeActionTokenizer,
    examples: Sequence[Mapping[str, Any]],
    word_count: int,
) -> dict[str, Any]:
    """Compute the loss on gold trees, without search.

    For a model that generates trees this is the joint loss of words and trees, so the word-level perplexity
    is an upper bound.

    Args:
        model: The language model to evaluate.
        tokenizer: The model's tokenizer.
        examples: The output of `encode_trees`.
        word_count: The total number of words in `examples`.

    Returns:
        The `loss` in nats per token, `nats_per_word`, the word-level `perplexity`, and the number of
        `unseen_labels`.
    """
    collator, total_loss = TreeCollator(tokenizer, True, model.config, model.device.type), 0.0
    with use_eval_mode(model):
        for indices in iter_batch_indices(examples, model.device.type):
            batch = collator([examples[index] for index in indices])
            total_loss += model(**batch, num_items_in_batch=1).loss.item()  # A divisor of 1 gives the sum.
    return {
        "loss": total_loss / sum(len(example["input_ids"]) - 1 for example in examples),
        "nats_per_word": total_loss / word_count,
        "perplexity": compute_perplexity(total_loss, word_count),
        "unseen_labels": sum(tokenizer.count_unseen_labels(example["input_ids"]) for example in examples),
    }


def compute_perplexity(total_loss: float, item_count: float) -> float:
    """Return `exp(total_loss / item_count)`, or infinity if it overflows, as for a diverged model."""
    with np.errstate(over="ignore"):
        return float(np.exp(total_loss / item_count))


def _compute_losses(
    scorer: Scorer, documents: Sequence[Sequence[SentenceWords]], proposals: Proposals | None, progress: bool
) -> np.ndarray:
    """Return `(sentence_count, 2)`: the loss of each sentence with its end, and without it."""

    def score_shard(shard: Sequence[Sequence[SentenceWords]]) -> Iterator[list[tuple[float, float]]]:
        log_probs = _iter_sentence_log_probs(scorer, shard, proposals)
        log_probs = iter(track_progress(log_probs, sum(map(len, shard)), progress))
        return (list(islice(log_probs, len(document))) for document in shard)

    return -np.concatenate(distributed_map(score_shard, documents))


def _iter_sentence_log_probs(
    scorer: Scorer, documents: Sequence[Sequence[SentenceWords]], proposals: Proposals | None
) -> Iterator[tuple[float, float]]:
    inputs = [list(map(scorer.get_model_input, document)) for document in documents]
    if proposals is None or not isinstance(scorer.word_scorer, TreeWordScorer):
        outputs = scorer.score_model_inputs(inputs)
        return ((scores.sentence_log_prob, sum(scores.word_log_probs)) for scores in outputs)
    sentences = [words.normalized for document in documents for words in document]
    rankings = scorer.word_scorer.rerank(inputs, proposals.propose_trees(sentences))
    return ((float(np.logaddexp.reduce([tree.score for tree in trees])), np.nan) for trees in rankings)


def _describe_method(scorer: Scorer, proposals: Proposals | None) -> str:
    notes = []
    if isinstance(scorer.word_scorer, TreeWordScorer):
        tree_source = proposals.description if proposals else scorer.word_scorer.settings
        is_bound = proposals or not scorer.model.config.frozen_backbone
        notes.append(f"{'upper bound' if is_bound else 'estimate'}, from {tree_source}")
    if scorer.is_set_model and scorer.tokenizer.has_closed_vocabulary:
        notes.append("closed vocabulary: rare words are classes, so not comparable with other vocabularies")
    return "; ".join(notes) or "exact"
