import math
from copy import deepcopy

import numpy as np
import pytest
import torch

from hf_syntax import Scorer
from hf_syntax.corpora.constituency.brackets import get_words, parse_tree
from hf_syntax.corpora.parser_input import SentenceWords
from hf_syntax.inference.search.settings import BeamSettings
from hf_syntax.inference.tree_scorer import TreeWordScorer
from tests.support.causal_lm import BYTE_TOKENIZER
from tests.support.frozen import (
    ORDERS,
    compute_reference_log_probs,
    enumerate_derivations,
    get_backbone,
    make_tiny_frozen_set,
    save_tiny_backbone,
    score_uncached,
)
from tests.support.scoring import NARROW_BEAM, SENTENCES
from tests.support.tiny import requires_cuda


@pytest.mark.parametrize("word_boundaries", [False, True])
@pytest.mark.parametrize("action_order", ORDERS)
def test_frozen_wide_beam_matches_exhaustive_enumeration(action_order, word_boundaries):
    model, tokenizer = make_tiny_frozen_set(action_order)
    scorer = Scorer(
        model, tokenizer, word_boundaries=word_boundaries, beam=9000, word_beam=9000, max_openings=1
    )
    (output,) = scorer.surprisal("Go, she")
    words = tokenizer.encode_segments(["Go", ",", " she"])
    opening_ids = [
        token_id for token_id in model.config.opening_ids if tokenizer.brackets[token_id].text in ("S", "NP")
    ]
    shiftable, ends = enumerate_derivations(model.config, words, opening_ids, 1)
    space_ids = [
        index
        for index in range(len(BYTE_TOKENIZER))
        if not index or tokenizer.decode([index])[0] in " \t\n\r\f\v"
    ]

    def compute_prefix_bits(word_count):
        prefixes = [prefix + words[word_count - 1] for prefix in shiftable[word_count - 1]]
        log_probs, _ = score_uncached(model, prefixes)
        if (
            word_boundaries
        ):  # With every action but "subword" disabled, the next token is that of the drawn class.
            shifting_model = deepcopy(model)
            shifting_model.lm_head.kinds.bias.data[0] = 50
            log_probs += score_uncached(shifting_model, prefixes)[1][:, space_ids].logsumexp(1)
        return -log_probs.logsumexp(0).item() / math.log(2)

    assert output.words == ["Go,", "she"]
    assert [output.surprisals[0], sum(output.surprisals)] == pytest.approx(
        [compute_prefix_bits(2), compute_prefix_bits(3)], abs=1e-3
    )
    tree_log_probs, _ = score_uncached(model, ends[-1])
    assert output.total == pytest.approx(-tree_log_probs.logsumexp(0).item() / math.log(2), abs=1e-3)
    assert len({tree.tree for tree in output.trees}) == len(ends[-1])
    assert tokenizer.encode_tree(output.trees[0].tree) == ends[-1][tree_log_probs.argmax()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("action_order", ORDERS)
def test_frozen_sentence_scores_are_independent_of_batch(action_order, device):
    model, tokenizer = make_tiny_frozen_set(action_order)
    scorer = Scorer(model.to(device), tokenizer, **NARROW_BEAM)
    for text, output in zip(SENTENCES, scorer.surprisal(SENTENCES), strict=True):
        (expected,) = scorer.surprisal(text)
        assert output.surprisals == pytest.approx(expected.surprisals, abs=1e-3)
        assert "".join(get_words(parse_tree(output.trees[0].tree))) == text.replace(" ", "")
        assert min(output.surprisals) > 0


def test_frozen_narrow_beam_without_reweighting_recovers_backbone_surprisals():
    model, tokenizer = make_tiny_frozen_set()
    with torch.no_grad():  # Nonterminals are so rare that few runs of them are illegal.
        model.lm_head.classes.weight.zero_()
        model.lm_head.kinds.bias[0] += 9
        model.lm_head.interaction_out.weight.zero_()
    scorer = Scorer(model, tokenizer, beam=1, word_beam=1, fast_track=0)
    (actual,), (expected,) = (
        model_scorer.surprisal("The old ferry left")
        for model_scorer in (scorer, Scorer(get_backbone(model), BYTE_TOKENIZER))
    )
    # The second word must follow an opening nonterminal, and only the first has another correction.
    assert actual.surprisals[2:] == pytest.approx(expected.surprisals[2:], abs=0.05)
    bound = -np.logaddexp.reduce([tree.score for tree in actual.trees]) / math.log(2)
    assert expected.total < actual.total < bound - 0.1


@pytest.mark.slow
def test_frozen_corrected_surprisal_is_independent_of_next_word(trained_frozen_set_directory):
    texts = ["The old ferry", "The old ferry left.", "The old ferry of", "The old ferry Größe"]
    outputs = Scorer.from_pretrained(trained_frozen_set_directory).surprisal(texts)
    raw_outputs = Scorer.from_pretrained(trained_frozen_set_directory, word_boundaries=False).surprisal(texts)
    for output, raw_output in zip(outputs, raw_outputs, strict=True):
        assert output.surprisals[:3] == pytest.approx(outputs[0].surprisals, abs=1e-4)
        assert output.surprisals[:3] != pytest.approx(raw_output.surprisals[:3], abs=1e-3)
        assert output.total == pytest.approx(raw_output.total, abs=1e-3)


@pytest.mark.parametrize("action_order", ORDERS)
def test_frozen_document_conditions_backbone_and_restarts_stack(action_order):
    model, tokenizer = make_tiny_frozen_set(action_order)
    scorer = TreeWordScorer(model, tokenizer, BeamSettings(**NARROW_BEAM))
    documents = [[["The", "old", "ferry", "."], ["It", "left", "."]], [["No", "."], ["It", "left", "."]]]
    scores = list(scorer.score_documents(documents))
    rankings = list(scorer.rerank(documents, ([tree.tree for tree in sentence.trees] for sentence in scores)))
    for document, sentence, ranking in zip(documents, scores[1::2], rankings[1::2], strict=True):
        context_ids = tokenizer.encode_words(document[0])[1:-1]
        input_ids = tokenizer.encode_tree(sentence.trees[0].tree, " It left.")
        log_probs = compute_reference_log_probs(model, tokenizer, input_ids, context_ids)
        expected = log_probs[range(len(input_ids) - 1), input_ids[1:]].sum().item()
        assert sentence.trees[0].score == pytest.approx(expected, abs=1e-3)
        assert dict(ranking) == pytest.approx(dict(sentence.trees), abs=1e-3)


@pytest.mark.parametrize("window_size", [8, 9])
def test_frozen_long_document_uses_windows_of_backbone(window_size):
    model, tokenizer = make_tiny_frozen_set(backbone_directory=save_tiny_backbone(n_positions=window_size))
    with (
        torch.no_grad()
    ):  # Without reweighting or input, the trees of a sentence do not depend on its context.
        for layer in (
            model.lm_head.classes,
            model.model.conditioner.projection,
            model.model.conditioner.mass_projection,
        ):
            layer.weight.zero_()
        for weight in model.lm_head.interaction_out.parameters():
            weight.zero_()
    document = ["The old ferry left the harbour at dawn.", "She said that it did.", "The old ferry left."]
    differences = []
    for scorer in (Scorer(model, tokenizer, **NARROW_BEAM), Scorer(get_backbone(model), BYTE_TOKENIZER)):
        totals = [
            [output.total for output in scorer.surprisal([first, *document], "document")[1:]]
            for first in ("No.", "It is not so.")
        ]
        differences.append([first - second for first, second in zip(*totals, strict=True)])
    assert differences[0] == pytest.approx(differences[1], abs=1e-3)
    assert abs(differences[0][0]) > 0.01


def test_frozen_word_without_token_shares_probability_and_remains_leaf():
    model, tokenizer = make_tiny_frozen_set()
    words = SentenceWords.from_tokens(["I", "th", "e", "ferry"], ["I", " th", "e", " ferry"])
    assert tokenizer.encode_segments(words.segments)[2] == []
    scorer = TreeWordScorer(model, tokenizer, BeamSettings(**NARROW_BEAM))
    (scores,) = scorer.score_documents([[scorer.get_model_input(words)]])
    assert scores.word_log_probs[1] == pytest.approx(3 * scores.word_log_probs[2])
    assert get_words(parse_tree(scores.trees[0].tree)) == ["I", "th", "e", "ferry"]
