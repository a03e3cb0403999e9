"""A plain word-synchronous beam search, which runs the model on complete sequences, as the reference."""

from typing import NamedTuple

import torch

from .set_models import pad_rows


class Hypothesis(NamedTuple):
    score: float
    token_ids: list
    closing_ids: list  # Of the open constituents, outermost first.


@torch.no_grad()
def compute_next_log_probs(model, hypotheses):
    input_ids = [[model.config.pad_token_id, *hypothesis.token_ids] for hypothesis in hypotheses]
    width = max(map(len, input_ids))
    padded_ids = pad_rows([row[:1] * (width - len(row)) + row for row in input_ids], device=model.device)
    return model(padded_ids, logits_to_keep=1).logits[:, 0].log_softmax(1).tolist()


def append_action(config, hypothesis, log_probs, token_id):
    closing_ids = hypothesis.closing_ids[:-1] if token_id in config.closing_ids else hypothesis.closing_ids
    if token_id in config.opening_ids:
        closing_ids = [*closing_ids, token_id + config.num_phrase_labels]
    return Hypothesis(hypothesis.score + log_probs[token_id], [*hypothesis.token_ids, token_id], closing_ids)


def select_best(hypotheses, count):
    return sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)[:count]


def search_word(model, settings, beam, word, banned_ids):
    """Return the beam after `word`. No hypothesis is pruned early."""
    config, completed, live = model.config, [], [(hypothesis, 0) for hypothesis in beam]
    while live:
        candidates = []
        for (hypothesis, opening_count), log_probs in zip(
            live, compute_next_log_probs(model, [hypothesis for hypothesis, _ in live]), strict=True
        ):
            legal_ids = [word[0]] if hypothesis.closing_ids else []
            if opening_count < settings.max_openings:
                legal_ids += [token_id for token_id in config.opening_ids if token_id not in banned_ids]
            if not opening_count and len(hypothesis.closing_ids) > 1:
                legal_ids.append(hypothesis.closing_ids[-1])
            candidates += [
                (
                    append_action(config, hypothesis, log_probs, token_id),
                    opening_count + (token_id in config.opening_ids),
                )
                for token_id in legal_ids
            ]
        candidates.sort(key=lambda candidate: -candidate[0].score)
        shifted = [
            (rank, hypothesis)
            for rank, (hypothesis, _) in enumerate(candidates)
            if hypothesis.token_ids[-1] == word[0]
        ]
        completed += [
            hypothesis
            for index, (rank, hypothesis) in enumerate(shifted)
            if rank < settings.beam or index < settings.fast_track
        ]
        live = [
            candidate for candidate in candidates[: settings.beam] if candidate[0].token_ids[-1] != word[0]
        ]
    beam = select_best(completed, settings.word_beam)
    for token_id in word[1:]:
        pairs = zip(beam, compute_next_log_probs(model, beam), strict=True)
        beam = [append_action(config, hypothesis, log_probs, token_id) for hypothesis, log_probs in pairs]
    return select_best(beam, len(beam))


def close_constituents(model, hypothesis):
    while hypothesis.closing_ids:
        (log_probs,) = compute_next_log_probs(model, [hypothesis])
        hypothesis = append_action(model.config, hypothesis, log_probs, hypothesis.closing_ids[-1])
    return hypothesis


def search_sentence(model, settings, words, banned_ids=()):
    """Return the beam after each of `words`, which are lists of ids, and then the complete trees."""
    beams = [[Hypothesis(0.0, [model.config.bos_token_id], [])]]
    for word in words:
        beams.append(search_word(model, settings, beams[-1], word, banned_ids))
    trees = [close_constituents(model, hypothesis) for hypothesis in beams[-1]]
    return [*beams[1:], select_best(trees, len(trees))]
