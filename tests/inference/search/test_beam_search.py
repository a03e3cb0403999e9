from itertools import chain, product
from random import Random

import numpy as np
import pytest
import torch

from hf_syntax import InputError
from hf_syntax.inference.search import prefixes as prefixes_module
from hf_syntax.inference.search.beam_search import BeamSearch
from hf_syntax.inference.search.settings import BeamSettings
from hf_syntax.inference.tree_scorer import TreeWordScorer
from hf_syntax.models.loading import ModelKind, load_model
from hf_syntax.models.set import heads
from hf_syntax.models.set.transitions import TransitionSystem
from tests.support.backbone import TOKENIZER, make_tiny_backbone_set
from tests.support.scoring import NARROW_BEAM
from tests.support.search import search_sentence
from tests.support.set_models import (
    BOS_ID,
    CONTINUATION_IDS,
    LABEL_COUNT,
    OPENING_IDS,
    TREE_VARIANTS,
    VARIANTS,
    WORD_IDS,
    make_tiny_set,
    pad_rows,
)
from tests.support.tiny import requires_cuda


def run_beam_search(model, documents, start_ids=(BOS_ID,), banned_ids=(), **settings):
    return list(BeamSearch(model, BeamSettings(**settings), documents, start_ids, banned_ids))


@torch.no_grad()
def compute_uncached_log_probs(model, sequences):
    """Return the log-probability of each sequence, from one forward pass without a cache."""
    input_ids = pad_rows(sequences)
    log_probs = model(input_ids).logits.log_softmax(-1)[:, :-1].gather(2, input_ids[:, 1:, None])[..., 0]
    return (log_probs * (input_ids[:, 1:] != 0)).sum(1).numpy()


def sample_sentence(rng, word_count):
    """Return the token ids of each word."""
    return [
        (rng.choice(WORD_IDS), *rng.choices(CONTINUATION_IDS, k=rng.choice([0, 0, 1, 2])))
        for _ in range(word_count)
    ]


def get_closing_ids(stack):
    return [opening_id + LABEL_COUNT for opening_id in reversed(stack)]


def enumerate_prefixes(words, opening_ids, max_openings):
    """Return, for each word, every action sequence that ends in it, with its stack of open nonterminals."""
    prefixes, prefixes_by_word = [([BOS_ID], [])], []
    for word in words:
        prefixes = [
            (
                [*action_ids, *get_closing_ids(stack)[:closing_count], *openings, *word],
                [*stack[: len(stack) - closing_count], *openings],
            )
            for action_ids, stack in prefixes
            for closing_count in range(max(len(stack), 1))
            for opening_count in range(0 if stack else 1, max_openings + 1)
            for openings in product(opening_ids, repeat=opening_count)
        ]
        prefixes_by_word.append(prefixes)
    return prefixes_by_word


def assert_matches_reference_search(model, settings, sentences, banned_ids=()):
    """Compare the hypotheses and their scores after each word and at the end."""
    search = BeamSearch(
        model, settings, [[words] for words in sentences], [model.config.bos_token_id], banned_ids
    )
    for words, beams in zip(sentences, search, strict=True):
        expected_beams = search_sentence(model, settings, words, banned_ids)
        for word_index, expected in zip([*range(len(words)), None], expected_beams, strict=True):
            actions, scores = zip(*beams.get_hypotheses(word_index), strict=True)
            assert list(actions) == [hypothesis.token_ids[1:] for hypothesis in expected]
            assert scores == pytest.approx([hypothesis.score for hypothesis in expected], abs=1e-4)


def encode_sentences(tokenizer):
    return [
        list(map(tokenizer.pieces, text.split())) for text in ("The dog barked .", "The dog left", "Größe")
    ]


@pytest.mark.parametrize(
    ("name", "minimum"), [("beam", 1), ("word_beam", 1), ("fast_track", 0), ("max_openings", 1)]
)
def test_beam_settings_below_minimum_raises_with_name_and_value(name, minimum):
    BeamSettings(**{name: minimum})
    with pytest.raises(InputError, match=rf"`{name}` \({minimum - 1}\) must be at least {minimum}"):
        BeamSettings(**{name: minimum - 1})


@pytest.mark.slow
@pytest.mark.parametrize("variant", TREE_VARIANTS)
def test_beam_search_wide_beam_matches_exhaustive_enumeration(variant):
    model, words = make_tiny_set(**VARIANTS[variant]), [(8,), (9, 4), (10,)]
    (output,) = run_beam_search(
        model, [[words]], banned_ids=OPENING_IDS[2:], beam=9000, word_beam=9000, max_openings=2
    )
    prefixes_by_word = enumerate_prefixes(words, OPENING_IDS[:2], 2)
    marginal_log_probs = [
        np.logaddexp.reduce(compute_uncached_log_probs(model, [action_ids for action_ids, _ in prefixes]))
        for prefixes in prefixes_by_word
    ]
    assert np.cumsum(output.compute_word_log_probs()) == pytest.approx(marginal_log_probs, abs=1e-4)
    trees = [[*action_ids, *get_closing_ids(stack)] for action_ids, stack in prefixes_by_word[-1]]
    joint_log_probs = compute_uncached_log_probs(model, trees)
    assert output.compute_log_prob() == pytest.approx(np.logaddexp.reduce(joint_log_probs), abs=1e-4)
    assert sorted([BOS_ID, *parse.actions] for parse in output.get_hypotheses()) == sorted(trees)
    assert [BOS_ID, *output.get_hypotheses()[0].actions] == trees[joint_log_probs.argmax()]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("variant", TREE_VARIANTS)
def test_beam_search_parses_are_distinct_trees_with_model_log_probs(variant, device):
    model, rng = make_tiny_set(**VARIANTS[variant]), Random(0)
    documents = [[sample_sentence(rng, word_count)] for word_count in (1, 4, 9)]
    outputs = run_beam_search(model.to(device), documents, beam=12, word_beam=4)
    for (words,), output in zip(documents, outputs, strict=True):
        trees = [[BOS_ID, *parse.actions] for parse in output.get_hypotheses()]
        assert len(set(map(tuple, trees))) == len(trees) == 4
        for tree in trees:
            TransitionSystem.from_config(model.config).check_brackets(torch.tensor([tree]))
            assert [token_id for token_id in tree[1:] if token_id < OPENING_IDS.start] == list(chain(*words))
        expected = compute_uncached_log_probs(model.cpu(), trees)
        assert [parse.log_prob for parse in output.get_hypotheses()] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_beam_search_word_score_is_independent_of_later_words_and_batch():
    model, rng = make_tiny_set().double(), Random(1)
    sentences = [sample_sentence(rng, 2) * 2 + sample_sentence(rng, 3) for _ in range(5)]
    sentences += [words[:4] + sample_sentence(rng, 2) for words in sentences] + sentences[:2]
    outputs = run_beam_search(model, [[words] for words in sentences], **NARROW_BEAM)
    for words, output in zip(sentences, outputs, strict=True):
        (expected,) = run_beam_search(model, [[words[:5]]], **NARROW_BEAM)
        assert output.compute_word_log_probs()[:5] == pytest.approx(
            expected.compute_word_log_probs(), abs=1e-9
        )


@pytest.mark.slow
@pytest.mark.parametrize("fast_track", [0, 1])
def test_beam_search_width_one_reaches_every_word(fast_track):
    model = make_tiny_set()
    model.lm_head.bias.data[list(OPENING_IDS)] += 30  # The model always prefers an opening nonterminal.
    words = sample_sentence(Random(0), 6)
    (output,) = run_beam_search(model, [[words]], beam=1, word_beam=1, fast_track=fast_track)
    assert len(output.compute_word_log_probs()) == 6
    assert -np.inf < output.compute_log_prob() < sum(output.compute_word_log_probs()) < 0


def test_beam_search_document_conditions_on_best_previous_parses():
    model, rng = make_tiny_set(**VARIANTS["mixed"]), Random(2)
    history = [BOS_ID, OPENING_IDS[0]]
    document = [sample_sentence(rng, 3) for _ in range(3)]
    outputs = run_beam_search(model, [document], tuple(history), OPENING_IDS[:1], beam=10, word_beam=3)
    assert len(outputs) == 3
    for output in outputs:
        sequences = [history, *(history + parse.actions for parse in output.get_hypotheses())]
        history_log_prob, *joint_log_probs = compute_uncached_log_probs(model, sequences)
        assert output.compute_log_prob() == pytest.approx(
            np.logaddexp.reduce(joint_log_probs) - history_log_prob, abs=1e-3
        )
        history += output.get_hypotheses()[0].actions


@pytest.mark.slow
def test_beam_search_pool_stays_within_memory_budget(monkeypatch):
    model, rng = make_tiny_set(num_hidden_layers=1), Random(0)
    documents = sorted([sample_sentence(rng, 4)] for _ in range(200))
    settings = BeamSettings(6, 2, 1)
    expected = [beams.compute_log_prob() for beams in BeamSearch(model, settings, documents, [BOS_ID])]
    position_bytes = 2 * model.config.hidden_size * 4
    monkeypatch.setattr(prefixes_module, "get_memory_budget", lambda _: 400 * position_bytes)
    search = BeamSearch(model, settings, documents, [BOS_ID])
    assert [beams.compute_log_prob() for beams in search] == pytest.approx(expected, abs=1e-4)
    assert search.decoder.pool.capacity == 400


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("seed", range(len(TREE_VARIANTS)))
def test_beam_search_with_random_settings_matches_reference_search(seed, device):
    model, rng = make_tiny_set(**VARIANTS[TREE_VARIANTS[seed]]).double().to(device), Random(seed)
    settings = BeamSettings(rng.randint(1, 12), rng.randint(1, 5), rng.randint(0, 3), rng.randint(1, 3))
    sentences = [sample_sentence(rng, 3), sample_sentence(rng, 1)]
    sentences.append(sentences[0][:2] + sample_sentence(rng, 2))
    assert_matches_reference_search(model, settings, sentences)


@pytest.mark.slow
def test_beam_search_trained_model_matches_reference_search(trained_set_directory):
    model, tokenizer = load_model(str(trained_set_directory), ModelKind.SET, "cpu")
    banned_ids = TreeWordScorer(model, tokenizer).banned_ids
    assert_matches_reference_search(
        model.double(), BeamSettings(20, 4, 2), encode_sentences(tokenizer), banned_ids
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gpt2", "gpt2, bare brackets", "llama, mixed"])
@pytest.mark.parametrize(
    "settings", [BeamSettings(20, 4, 2, 3), BeamSettings(6, 2, 5, 3), BeamSettings(9, 3, 0, 3)]
)
def test_beam_search_backbone_matches_reference_search_and_skips_normalizers(variant, settings, monkeypatch):
    # The vocabulary has 400 tokens, so the upper bounds are not exact.
    monkeypatch.setattr(heads, "FREQUENT_SUBWORD_COUNT", 200)
    model = make_tiny_backbone_set(variant)[0].double()
    predictions, original_predict = [], model.lm_head.predict

    def record_prediction(states):
        predictions.append(original_predict(states))
        return predictions[-1]

    model.lm_head.predict = record_prediction
    assert_matches_reference_search(model, settings, encode_sentences(TOKENIZER))
    normalizers = torch.cat([prediction.normalizers for prediction in predictions])
    assert normalizers.isnan().float().mean() > 0.1  # NaN marks a normalizer that was not computed.


def test_beam_search_nan_token_logits_raises():
    model, _ = make_tiny_backbone_set("llama, untied")
    model.lm_head.pieces.weight.data[5] = torch.nan  # The probabilities of the nonterminals stay finite.
    with pytest.raises(InputError, match="not finite"):
        list(TreeWordScorer(model, TOKENIZER).score_documents([[["The", "ferry"]]]))
