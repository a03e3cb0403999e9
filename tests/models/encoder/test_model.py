import json
import math

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import (
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    Trainer,
    TrainingArguments,
)

from hf_syntax import (
    AutoModelForSyntacticPretraining,
    BertForSyntacticPretraining,
    DependencyCollator,
    InputError,
    encode_dependencies,
)
from hf_syntax.models.encoder.heads import WordPooler, build_node_mask, compute_boundary_indices
from tests.support.processes import run_python
from tests.support.tiny import MODEL_TYPES, ROWS, TOKENIZER, make_tiny_config, make_tiny_encoder

LOAD_WITHOUT_HF_SYNTAX = """
import sys, transformers
sys.modules["hf_syntax"] = None
inputs = transformers.AutoTokenizer.from_pretrained(sys.argv[1])("The dog", return_tensors="pt")
for suffix in ("", "ForMaskedLM", "ForSequenceClassification"):
    model = getattr(transformers, "AutoModel" + suffix).from_pretrained(sys.argv[1])
    print(type(model).__name__, model(**inputs)[0].isfinite().all().item())
"""


def make_parsing_batch(model, rows=ROWS[:4]):
    return DependencyCollator(TOKENIZER)(encode_dependencies(rows, TOKENIZER, model.config.syntax_labels))


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_saved_encoder_loads_without_missing_weights(model_type, tmp_path):
    model = make_tiny_encoder(model_type)
    model.save_pretrained(tmp_path)
    loaded_model, batch = (
        AutoModelForSyntacticPretraining.from_pretrained(tmp_path),
        make_parsing_batch(model),
    )
    assert type(loaded_model) is type(model)
    assert loaded_model(**batch).loss == model(**batch).loss
    assert loaded_model.get_output_embeddings().weight is loaded_model.get_input_embeddings().weight
    for auto_class in (AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification):
        _, loading_info = auto_class.from_pretrained(tmp_path, output_loading_info=True)
        assert [key for key in loading_info["missing_keys"] if "classifier" not in key] == []


@pytest.mark.slow
def test_saved_encoder_loads_without_hf_syntax_or_remote_code(trained_encoder_directory):
    expected = ["BertModel True", "BertForMaskedLM True", "BertForSequenceClassification True"]
    assert run_python("-c", LOAD_WITHOUT_HF_SYNTAX, trained_encoder_directory).stdout.splitlines() == expected
    assert "auto_map" not in json.loads((trained_encoder_directory / "config.json").read_text())


def test_from_pretrained_bert_retains_weights_and_adds_zero_heads(tiny_bert_directory):
    model = BertForSyntacticPretraining.from_pretrained(tiny_bert_directory)
    expected_pooler = AutoModel.from_pretrained(tiny_bert_directory).pooler
    assert torch.equal(model.bert.pooler.dense.weight, expected_pooler.dense.weight)
    expected_mlm_head = AutoModelForMaskedLM.from_pretrained(tiny_bert_directory).cls
    assert_close(model.cls.state_dict(), expected_mlm_head.state_dict(), atol=0, rtol=0)
    assert len(model.config.syntax_labels["ud"]) == 37
    assert not model.syntax_head.words.layer_logits.any()
    # Zero heads give uniform distributions over the 4 candidate heads and the 37 labels.
    assert model(**make_parsing_batch(model, ROWS[:1])).loss.item() == pytest.approx(math.log(4 * 37))


def test_parsing_loss_is_arc_loss_plus_mean_label_loss():
    model = make_tiny_encoder()
    batch = make_parsing_batch(model, ROWS[1:2])
    labels = batch.pop("labels")[0]
    scores = model.compute_head_scores(**batch)
    label_losses = [
        functional.cross_entropy(logits[0], labels[:, 1 + task_index])
        for task_index, logits in enumerate(scores.compute_label_logits(labels[None, :, 0]))
    ]
    expected = functional.cross_entropy(scores.arcs[0], labels[:, 0]) + sum(label_losses) / 5
    assert_close(model(**batch, labels=labels[None]).loss, expected)
    assert torch.equal(model(**batch).heads, scores.decode_heads())


def test_forward_without_attention_mask_attends_to_all_tokens():
    model = make_tiny_encoder()
    batch = make_parsing_batch(model, ROWS[:1])
    input_ids = batch["input_ids"]
    assert_close(model(input_ids).logits, model(input_ids, batch["attention_mask"]).logits)
    assert_close(model(input_ids, word_starts=batch["word_starts"]).arc_logits, model(**batch).arc_logits)


def test_word_pooler_averages_first_and_last_subword():
    hidden_states = functional.layer_norm(torch.randn(12, 4), [4])
    attention_mask = torch.tensor([[1, 1, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    unpack_indices, word_starts = torch.arange(12).view(2, 6), torch.tensor([[1, 4], [1, 0]])
    boundary_indices = compute_boundary_indices(unpack_indices, attention_mask, word_starts, torch.arange(5))
    node_states = WordPooler(1)([hidden_states], boundary_indices)
    assert build_node_mask(word_starts).tolist() == [[True, True, True], [True, True, False]]
    expected = (hidden_states[[0, 1, 4, 6, 7]] + hidden_states[[0, 3, 4, 6, 8]]) / 2
    assert_close(node_states, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_encoder_with_transformers_trainer_reduces_eval_loss(tmp_path):
    model = make_tiny_encoder()
    examples = encode_dependencies(ROWS[:8], TOKENIZER, model.config.syntax_labels)
    args = TrainingArguments(tmp_path, max_steps=5, learning_rate=1e-3, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, args, DependencyCollator(TOKENIZER), examples, examples)
    initial_loss = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < initial_loss


def test_encoder_with_newer_format_version_raises():
    with pytest.raises(InputError, match=r"newer hf-syntax \(`syntax_format_version` is 99"):
        make_tiny_encoder(syntax_format_version=99)


def test_encoder_with_unknown_task_raises():
    with pytest.raises(InputError, match=r"unknown tasks \['pos'\]"):
        AutoModelForSyntacticPretraining.from_config(make_tiny_config(), syntax_labels={"pos": ["NOUN"]})
