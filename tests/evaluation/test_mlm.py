from collections import Counter
from math import exp

import pytest
import torch
from transformers import AutoModelForMaskedLM, ElectraConfig

from hf_syntax import InputError
from hf_syntax.evaluation.mlm import apply_fixed_masks, evaluate_mlm
from hf_syntax.utils.batching import IGNORE_INDEX
from tests.support.causal_lm import TEXTS
from tests.support.scoring import run_evaluation
from tests.support.tiny import SAMPLE, TOKENIZER, make_tiny_encoder


@pytest.mark.slow
def test_evaluate_mlm_matches_unbatched_reference_model(tmp_path):
    model = make_tiny_encoder()
    model.save_pretrained(tmp_path)
    reference_model, losses = AutoModelForMaskedLM.from_pretrained(tmp_path), []
    for text in TEXTS:
        example = apply_fixed_masks(TOKENIZER(text).input_ids, TOKENIZER, 0)
        log_probs = reference_model(torch.tensor([example["input_ids"]])).logits[0].log_softmax(-1)
        losses += [
            -log_probs[position, label].item()
            for position, label in enumerate(example["labels"])
            if label != IGNORE_INDEX
        ]
    expected = {"perplexity": exp(sum(losses) / len(losses)), "sentences": 80, "targets": len(losses)}
    assert evaluate_mlm(model, TOKENIZER, TEXTS) == pytest.approx(expected, rel=1e-5)
    assert evaluate_mlm(reference_model, TOKENIZER, TEXTS) == pytest.approx(expected, rel=1e-5)


def test_evaluate_mlm_depends_on_seed_but_not_on_order_or_dropout():
    model = make_tiny_encoder(dropout=0.5).train()
    scores = evaluate_mlm(model, TOKENIZER, TEXTS)
    assert evaluate_mlm(model, TOKENIZER, TEXTS[::-1]) == pytest.approx(scores)
    assert evaluate_mlm(model, TOKENIZER, TEXTS, seed=1) != pytest.approx(scores)
    assert model.training


def test_evaluate_mlm_no_targets_raises():
    with pytest.raises(InputError, match="too little text"):
        evaluate_mlm(make_tiny_encoder(), TOKENIZER, ["\u200b"])


def test_apply_fixed_masks_matches_bert_proportions():
    token_id, token_count = 9, 40_000
    example = apply_fixed_masks([token_id] * token_count, TOKENIZER, 0)
    pairs = zip(example["input_ids"], example["labels"], strict=True)
    target_inputs = Counter(input_id for input_id, label in pairs if label == token_id)
    target_count = target_inputs.total()
    assert target_count / token_count == pytest.approx(0.15, abs=0.015)
    assert target_inputs[TOKENIZER.mask_token_id] / target_count == pytest.approx(0.8, abs=0.015)
    assert target_inputs[token_id] / target_count == pytest.approx(0.1, abs=0.015)
    assert example["labels"][0] == example["labels"][-1] == IGNORE_INDEX


def test_mlm_command_electra_with_limit_is_deterministic(run_cli, tmp_path):
    sizes = {"embedding_size": 8, "hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    model = AutoModelForMaskedLM.from_config(ElectraConfig(vocab_size=len(TOKENIZER), **sizes))
    model.save_pretrained(tmp_path)
    TOKENIZER.save_pretrained(tmp_path)
    arguments = ("mlm", "--model", tmp_path, "--data", SAMPLE, "--split", "train", "--limit", 30)
    scores = run_evaluation(run_cli, *arguments)
    assert run_evaluation(run_cli, *arguments) == scores
    assert scores["sentences"] == 30
    assert scores["perplexity"] == pytest.approx(len(TOKENIZER), rel=0.1)
