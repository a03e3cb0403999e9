import pytest
import torch
from transformers import AutoModelForMaskedLM

from hf_syntax import InputError, Scorer
from hf_syntax.inference import masked_lm_scorer
from tests.support.causal_lm import TEXTS
from tests.support.tiny import DEVICES, TOKENIZER

NAME = "pseudo_log_likelihood"
SENTENCES = ["The committee's harbours left, unapproved.", TEXTS[0], "I"]


@torch.no_grad()
def compute_reference(model, text, window_size=1000):
    """Return each token's start offset and log-probability, with one forward pass for each."""
    encoding = TOKENIZER(text, add_special_tokens=False, return_offsets_mapping=True)
    token_ids, word_ids, results = encoding.input_ids, encoding.word_ids(), []
    for target, token_id in enumerate(token_ids):
        masked_ids = [
            TOKENIZER.mask_token_id if index >= target and word_ids[index] == word_ids[target] else other_id
            for index, other_id in enumerate(token_ids)
        ]
        start = max(min(target - (window_size - 1) // 2, len(token_ids) - window_size), 0)
        input_ids = [TOKENIZER.cls_token_id, *masked_ids[start : start + window_size], TOKENIZER.sep_token_id]
        log_probs = model(torch.tensor([input_ids])).logits[0, 1 + target - start].log_softmax(0)
        results.append((encoding.offset_mapping[target][0], log_probs[token_id].item()))
    return results


def sum_by_word(text, token_scores):
    sums = [0.0] * len(text.split())
    for start, log_prob in token_scores:
        sums[text[:start].count(" ")] += log_prob
    return sums


@pytest.fixture(scope="module")
def masked_lm(tiny_bert_directory):
    return AutoModelForMaskedLM.from_pretrained(tiny_bert_directory)


@pytest.mark.parametrize("device", DEVICES)
def test_pseudo_log_likelihood_matches_one_pass_for_each_token(
    masked_lm, tiny_bert_directory, device, monkeypatch
):
    monkeypatch.setattr(masked_lm_scorer, "_EXAMPLE_BATCH_SIZE", 7)
    assert len(TOKENIZER.tokenize("unapproved")) > 1
    for scorer in (
        Scorer.from_pretrained(tiny_bert_directory, device, measures=NAME),
        Scorer(masked_lm, TOKENIZER, measures=NAME),
    ):
        for text, output in zip(SENTENCES, scorer.surprisal(SENTENCES), strict=True):
            expected = sum_by_word(text, compute_reference(masked_lm, text))
            assert output.measures[NAME] == pytest.approx(expected, abs=1e-4)


def test_pseudo_log_likelihood_of_long_text_uses_window_around_each_token(masked_lm):
    scorer, text = Scorer(masked_lm, TOKENIZER, measures=NAME), " ".join(TEXTS[:3])
    scorer.word_scorer.window_size = 9
    expected = sum_by_word(text, compute_reference(masked_lm, text, 9))
    assert scorer.surprisal(text)[0].measures[NAME] == pytest.approx(expected, abs=1e-5)


def test_pseudo_log_likelihood_beyond_position_embeddings_succeeds(tiny_bert_directory):
    scorer = Scorer.from_pretrained(tiny_bert_directory, measures=NAME)
    word_count = scorer.model.config.max_position_embeddings + 3
    assert len(scorer.surprisal("the " * word_count)[0].measures[NAME]) == word_count


def test_pseudo_log_likelihood_in_document_sees_only_earlier_sentences(masked_lm):
    scorer = Scorer(masked_lm, TOKENIZER, measures=NAME)
    first, second = scorer.surprisal(TEXTS[:2], "document")
    alone, joined = scorer.surprisal([TEXTS[0], " ".join(TEXTS[:2])])
    assert first.measures[NAME] == pytest.approx(alone.measures[NAME], abs=1e-5)
    assert second.measures[NAME] == pytest.approx(joined.measures[NAME][len(first.words) :], abs=1e-5)


def test_masked_lm_with_default_measure_raises_and_names_its_own(tiny_bert_directory):
    with pytest.raises(InputError, match=NAME):
        Scorer.from_pretrained(tiny_bert_directory)
