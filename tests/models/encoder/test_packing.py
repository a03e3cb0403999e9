from copy import deepcopy
from itertools import product

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForMaskedLM

from hf_syntax import DependencyCollator, encode_dependencies
from hf_syntax.evaluation.mlm import apply_fixed_masks
from hf_syntax.models.encoder import packing
from hf_syntax.models.encoder.attention import PACKED_ATTENTION
from hf_syntax.models.encoder.packing import get_attention_implementation, run_encoder
from hf_syntax.models.registry import list_model_types
from hf_syntax.tokenization.packing import add_packing
from hf_syntax.tokenization.parsing import encode_spans
from tests.support.tiny import DEVICES, MODEL_TYPES, ROWS, TOKENIZER, make_tiny_encoder, make_tiny_span_parser
from tests.support.training import REPLAY

TOLERANCES = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(params=["packed", "grid"])
def layout(request, monkeypatch):
    """The encoder's input on the CPU: its own, or that of an accelerator."""
    if request.param == "grid":
        monkeypatch.setattr(packing, "_GATHERING_DEVICE_TYPES", ())


def make_mlm_batch(device="cpu"):
    torch.manual_seed(0)
    attention_mask = torch.arange(30) < torch.tensor([30, 3, 17, 9, 4, 12])[:, None]
    input_ids = torch.randint(5, len(TOKENIZER), attention_mask.shape) * attention_mask
    labels = input_ids.where(attention_mask & (torch.rand(attention_mask.shape) < 0.3), -100)
    return {
        "input_ids": input_ids.to(device),
        "attention_mask": attention_mask.long().to(device),
        "labels": labels.to(device),
    }


def assert_gradients_close(model, reference_model):
    for name, weight in reference_model.named_parameters():
        assert_close(model.get_parameter(name).grad, weight.grad, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.usefixtures("layout")
def test_packed_mlm_matches_padded_transformers_model(model_type, device, tmp_path):
    model = make_tiny_encoder(model_type).to(device)
    assert get_attention_implementation(model) == PACKED_ATTENTION
    model.save_pretrained(tmp_path)
    reference_model = AutoModelForMaskedLM.from_pretrained(tmp_path, attn_implementation="eager").to(device)
    batch = make_mlm_batch(device)

    actual, expected = model(**batch), reference_model(**batch)
    assert_close(actual.logits, expected.logits[batch["labels"] != -100], **TOLERANCES)
    assert_close(actual.loss, expected.loss)
    (actual.loss + expected.loss).backward()
    assert_gradients_close(model, reference_model)

    del batch["labels"]
    token_mask = batch["attention_mask"].bool()
    assert_close(model(**batch).logits[token_mask], expected.logits[token_mask], **TOLERANCES)
    assert_close(
        model.base_model(**batch).last_hidden_state[token_mask],
        reference_model.base_model(**batch).last_hidden_state[token_mask],
        **TOLERANCES,
    )


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.usefixtures("layout")
def test_packed_parsing_matches_unbatched_eager_attention(model_type):
    model = make_tiny_encoder(model_type, max_position_embeddings=20)  # Some sentences need several windows.
    reference_model = deepcopy(model)
    reference_model.base_model.set_attn_implementation("eager")
    examples = encode_dependencies(ROWS[:8], TOKENIZER, model.config.syntax_labels)
    collator, word_count = DependencyCollator(TOKENIZER), sum(len(row["words"]) for row in ROWS[:8])

    actual = model(**collator(examples)).loss
    expected = sum(
        reference_model(**collator([example])).loss * len(example["word_starts"]) / word_count
        for example in examples
    )
    assert_close(actual, expected)
    (actual + expected).backward()
    assert_gradients_close(model, reference_model)


@pytest.mark.usefixtures("layout")
def test_run_encoder_with_left_padding_and_token_types_matches_right_padding():
    encoder, batch = make_tiny_encoder().base_model, make_mlm_batch()
    token_type_ids = (torch.arange(30) > 5).long().expand_as(batch["input_ids"])
    inputs = (batch["input_ids"], batch["attention_mask"], token_type_ids)
    expected = encoder(*inputs).last_hidden_state[2, :17]
    input_ids, attention_mask, token_type_ids = (tensor.roll(13, 1)[2:4] for tensor in inputs)
    indices = add_packing({"input_ids": input_ids, "attention_mask": attention_mask})["packing"]
    all_hidden_states, state_indices = run_encoder(encoder, input_ids, token_type_ids, indices)
    assert_close(all_hidden_states[-1][state_indices[0, 13:]], expected)


def make_model_and_batch(task, model_type="bert", **overrides):
    collator = DependencyCollator(TOKENIZER)
    if task == "spans":
        model = make_tiny_span_parser(model_type, **overrides)
        rows = [{"words": ["a", "b"], "tree": "(S (NP a) b)"}, {"words": ["c"], "tree": "(VP c)"}]
        return model, model.pack_batch(collator(encode_spans(rows, TOKENIZER, model.config.span_labels)))
    model = make_tiny_encoder(model_type, tasks=["ud"], **overrides)
    if task == "mlm":
        return model, collator(
            [apply_fixed_masks(example["input_ids"], TOKENIZER, 0) for example in REPLAY[:6]]
        )
    return model, collator(encode_dependencies(ROWS[:6], TOKENIZER, model.config.syntax_labels))


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize(
    ("task", "model_type"), [*product(["dependencies", "mlm"], MODEL_TYPES), ("spans", "bert")]
)
def test_loss_of_collated_batch_compiles_without_graph_break(task, model_type):
    torch.compiler.reset()
    model, batch = make_model_and_batch(task, model_type, dropout=0.1, num_hidden_layers=2)
    losses = []
    for function in (torch.compile(model.train(), fullgraph=True, backend="eager"), model):
        torch.manual_seed(0)
        losses.append(function(**batch).loss)
    assert_close(*losses)


@pytest.mark.parametrize("task", ["dependencies", "mlm", "spans"])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_loss_of_collated_batch_reads_no_tensor_value(task, model_type):
    """A tensor on the meta device has no values, so each copy to the host raises."""
    model, batch = make_model_and_batch(task, model_type)
    model.to("meta")(**{name: tensor.to("meta") for name, tensor in batch.items()}).loss.backward()
    assert model.get_input_embeddings().weight.grad.is_meta


@pytest.mark.parametrize("task", ["dependencies", "mlm", "spans"])
def test_forward_without_packing_derives_it(task):
    model, batch = make_model_and_batch(task)
    assert model(**batch | {"packing": None}).loss == model(**batch).loss


@pytest.mark.parametrize("task", ["dependencies", "mlm"])
@pytest.mark.parametrize("change", ["rows", "order"])
def test_forward_with_batch_changed_after_collation_packs_again(task, change):
    model, batch = make_model_and_batch(task)
    rows = [2, 3] if change == "rows" else [5, 4, 3, 2, 1, 0]
    selection = {name: tensor[rows] for name, tensor in batch.items() if name != "packing"}
    assert model(**selection, packing=batch["packing"]).loss == model(**selection).loss


def test_forward_with_unknown_argument_raises():
    with pytest.raises(TypeError, match="unexpected keyword argument 'label'"):
        make_tiny_encoder()(torch.tensor([[2, 3]]), label=None)


@pytest.mark.parametrize("model_type", list_model_types("has_bert_layers"))
def test_mlm_loss_runs_last_feed_forward_only_on_targets(model_type):
    (model, batch), token_counts = make_model_and_batch("mlm", model_type), []
    for layer in model.base_model.encoder.layer:
        layer.intermediate.register_forward_pre_hook(
            lambda _, inputs: token_counts.append(inputs[0].shape[:2].numel())
        )
    model(**batch)
    token_count = batch["attention_mask"].sum()
    assert token_counts == [token_count, token_count, (batch["labels"] != -100).sum()]


def test_mlm_loss_without_targets_is_zero():
    batch = make_mlm_batch()
    assert make_tiny_encoder()(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss == 0


@pytest.mark.parametrize("model_type", ["bert", "distilbert"])
def test_packed_attention_with_negligible_dropout_matches_fused_kernel(model_type):
    model, batch = make_model_and_batch("dependencies", model_type, dropout=1e-12)
    reference_model = deepcopy(model)
    actual, expected = model.train()(**batch).loss, reference_model(**batch).loss
    assert_close(actual, expected)
    (actual + expected).backward()
    assert_gradients_close(model, reference_model)


def test_packed_attention_in_training_applies_attention_dropout():
    model, batch = make_model_and_batch("dependencies", attention_probs_dropout_prob=0.5)
    assert model.train()(**batch).loss != model(**batch).loss
