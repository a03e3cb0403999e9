import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel

from hf_syntax import KeyphraseTagger
from hf_syntax.models.keyphrase.attention import compute_attention_maps
from tests.support.tiny import MODEL_TYPES, TOKENIZER, make_tiny_config

BATCH = TOKENIZER(["The dog barks loudly", "a"], padding=True, return_tensors="pt")


def make_encoder(model_type="bert"):
    torch.manual_seed(0)
    return AutoModel.from_config(make_tiny_config(model_type), attn_implementation="eager").eval()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_compute_attention_maps_matches_full_forward_pass(model_type):
    encoder = make_encoder(model_type)
    output = encoder(BATCH.input_ids, attention_mask=BATCH.attention_mask, output_attentions=True)
    tagger = KeyphraseTagger.from_encoder(encoder)
    actual = compute_attention_maps(tagger.encoder, BATCH.input_ids, BATCH.attention_mask)
    assert_close(actual, torch.cat(output.attentions, 1).permute(0, 2, 3, 1))


def test_compute_attention_maps_skips_last_feed_forward_only_during_the_call():
    encoder, batch_sizes = make_encoder(), []
    for layer in encoder.encoder.layer:
        layer.intermediate.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    compute_attention_maps(encoder, BATCH.input_ids, BATCH.attention_mask)
    assert batch_sizes == [2, 2, 0]
    assert len(encoder(BATCH.input_ids).last_hidden_state) == 2


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_compute_attention_maps_needs_fewer_operations_than_forward_pass(model_type):
    encoder = make_encoder(model_type)
    with FlopCounterMode(display=False) as full_counter:
        encoder(BATCH.input_ids, attention_mask=BATCH.attention_mask)
    with FlopCounterMode(display=False) as counter:
        compute_attention_maps(encoder, BATCH.input_ids, BATCH.attention_mask)
    assert counter.get_total_flops() < 0.95 * full_counter.get_total_flops()
