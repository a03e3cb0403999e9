from copy import deepcopy

import pytest
import torch
from transformers import AutoModelForSequenceClassification, get_linear_schedule_with_warmup

from hf_syntax.errors import InputError
from hf_syntax.trainers.fine_tuning import FineTuner, FineTuningConfig
from tests.support.causal_lm import TEXTS
from tests.support.tiny import MODEL_TYPES, TOKENIZER, make_tiny_config

TEXT_PAIRS = list(zip(TEXTS[:12], TEXTS[12:24], strict=True))
CLASS_LABELS, REGRESSION_LABELS = torch.arange(10) % 3, torch.linspace(0, 5, 10)
CONFIG = FineTuningConfig(epochs=2, learning_rate=3e-3, batch_size=4, max_length=48)

parametrize_labels = pytest.mark.parametrize(
    ("labels", "label_count"), [(CLASS_LABELS, 3), (REGRESSION_LABELS, 1)], ids=["classes", "regression"]
)


def make_classifier(model_type="bert", label_count=3, **options):
    torch.manual_seed(0)
    if model_type == "distilbert":
        options["seq_classif_dropout"] = 0.0
    return AutoModelForSequenceClassification.from_config(
        make_tiny_config(model_type, num_labels=label_count, **options)
    )


def run_reference_training(model, labels, config, seed):
    """Train with the steps of `run_glue.py` on padded batches, and return the logits of all pairs."""

    def encode_batch(indices):
        texts = map(list, zip(*(TEXT_PAIRS[index] for index in indices), strict=True))
        batch = TOKENIZER(
            *texts, padding="max_length", truncation=True, max_length=config.max_length, return_tensors="pt"
        )
        if not hasattr(model.config, "type_vocab_size"):
            del batch["token_type_ids"]
        return batch

    optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, weight_decay=0)
    scheduler = get_linear_schedule_with_warmup(optimizer, 0, 3 * config.epochs)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(config.epochs):
        for indices in torch.randperm(len(labels), generator=generator).split(config.batch_size):
            with torch.autocast("cpu", enabled=config.bf16):
                model(**encode_batch(indices), labels=labels[indices]).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    return model.eval()(**encode_batch(range(len(TEXT_PAIRS)))).logits


def run_fine_tuner(model, labels, config, seed):
    """Train with `FineTuner`, and return the logits of all pairs."""
    tuner = FineTuner(model, TOKENIZER, TEXT_PAIRS, config)
    tuner.train(labels, seed)
    return tuner.compute_logits(range(len(TEXT_PAIRS)))


@parametrize_labels
@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "electra"])
def test_fine_tuner_matches_padded_reference(model_type, labels, label_count):
    model = make_classifier(model_type, label_count)
    untrained_logits = run_fine_tuner(deepcopy(model), labels, FineTuningConfig(epochs=0, max_length=48), 0)
    expected = run_reference_training(deepcopy(model), labels, CONFIG, 5)
    torch.testing.assert_close(run_fine_tuner(model, labels, CONFIG, 5), expected, atol=2e-4, rtol=0)
    assert (untrained_logits - expected).abs().max() > 0.05


@pytest.mark.slow
@parametrize_labels
def test_fine_tuner_micro_batches_match_padded_reference(labels, label_count, monkeypatch):
    model = make_classifier("bert", label_count)
    expected = run_reference_training(deepcopy(model), labels, CONFIG, 5)
    monkeypatch.setattr("hf_syntax.trainers.fine_tuning._MAX_CPU_BATCH_TOKENS", 40)
    torch.testing.assert_close(run_fine_tuner(model, labels, CONFIG, 5), expected, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_fine_tuner_bf16_preserves_updates_below_bfloat16_resolution():
    config = FineTuningConfig(epochs=4, learning_rate=1e-4, batch_size=4, max_length=48, bf16=True)
    model = make_classifier()
    reference_model, initial_weight = deepcopy(model), model.classifier.weight.detach().clone()
    run_reference_training(reference_model, CLASS_LABELS, config, 0)
    run_fine_tuner(model, CLASS_LABELS, config, 0)
    actual_update = model.classifier.weight - initial_weight
    expected_update = reference_model.classifier.weight - initial_weight
    assert (actual_update - expected_update).norm() < 0.1 * expected_update.norm()
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}


def test_fine_tuner_dropout_is_active_only_during_training():
    tuner = FineTuner(make_classifier(dropout=0.3), TOKENIZER, TEXT_PAIRS, FineTuningConfig(epochs=1))
    tuner.begin_training()
    assert not torch.equal(tuner.compute_logits([0]), tuner.compute_logits([0]))
    tuner.train(CLASS_LABELS, 0)
    assert torch.equal(tuner.compute_logits([0]), tuner.compute_logits([0]))


def test_fine_tuner_long_example_is_truncated_to_model_length_with_warning(caplog):
    tuner = FineTuner(
        make_classifier("roberta"), TOKENIZER, [("a " * 100,), ("a [SEP]",)], FineTuningConfig()
    )
    long_ids, short_ids = tuner.inputs["input_ids"]
    assert len(long_ids) == 63
    assert short_ids.count(TOKENIZER.sep_token_id) == 1
    assert "1 of 2 examples were truncated to 63 tokens" in caplog.text


def test_fine_tuner_infinite_loss_raises():
    with pytest.raises(InputError, match="the loss is inf at step 1"):
        run_fine_tuner(make_classifier(label_count=1), REGRESSION_LABELS * 1e30, FineTuningConfig(), 0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")
def test_fine_tuner_cuda_matches_cpu():
    model, config = make_classifier(), FineTuningConfig(epochs=2, learning_rate=3e-3, batch_size=4)
    actual = run_fine_tuner(deepcopy(model).cuda(), CLASS_LABELS, config, 0)
    torch.testing.assert_close(
        actual.cpu(), run_fine_tuner(model, CLASS_LABELS, config, 0), atol=2e-3, rtol=0
    )
