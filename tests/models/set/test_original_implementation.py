"""SET matches the stored outputs of the original Transformer Grammars code, and the example in its paper."""

import gzip
import json

import pytest
import torch

from hf_syntax import SETConfig, SETForCausalLM
from hf_syntax.models.set.attention import DISTANCE_OFFSET, HeadTypes
from hf_syntax.models.set.packing import pack_batch
from hf_syntax.models.set.transitions import TransitionSystem
from tests.support.tiny import get_shared_path

LINEAR_NAMES = {"attention.output": "attn/linear", "up": "mlp/linear", "down": "mlp/linear_1"}
NORM_NAMES = {"attention_norm": "ln1", "feed_forward_norm": "ln2"}


def compute_attention_pattern(actions, **overrides):
    """Return each position's visible positions and relative positions, and the packed pass."""
    labels = sorted({action[1:] for action in actions if action.startswith("(")})
    nonterminals = [*(f"({label}" for label in labels), *(f"{label})" for label in labels)]
    input_ids = [1, *(5 + nonterminals.index(action) if action in nonterminals else 4 for action in actions)]
    config = SETConfig(
        first_opening_id=5, num_phrase_labels=len(labels), max_relative_position=999, **overrides
    )
    (packed_pass,) = pack_batch(
        TransitionSystem.from_config(config), torch.tensor([input_ids]), None, "cpu", True
    ).passes
    pattern = []
    for relative_positions, keys in zip(
        packed_pass.build_block_attention(HeadTypes.from_config(config)).relative_positions,
        packed_pass.layout.key_indices,
        strict=True,
    ):
        for block, key_times in zip(relative_positions[:, 0], packed_pass.keys.times[keys], strict=True):
            for row in block:
                times, order = key_times[row > 0].sort()
                pattern.append((times.tolist(), (row[row > 0][order] - DISTANCE_OFFSET).tolist()))
    return [pattern[index] for index in packed_pass.layout.output_indices], packed_pass


def convert_original_weights(original_weights, config):
    """Convert the Haiku parameters of the original implementation to a state dict."""
    tensors = {
        name.rpartition("~/")[2].removeprefix("core/"): torch.tensor(values)
        for name, values in original_weights.items()
    }
    state_dict = dict.fromkeys(
        ("model.embed_tokens.weight", "lm_head.weight"), tensors["embedding_layer/input_embedding"]
    )
    state_dict["lm_head.bias"] = tensors["embedding_layer/bias"]
    for layer_index in range(config.num_hidden_layers):
        source = {name.removeprefix(f"h{layer_index}_"): tensor for name, tensor in tensors.items()}
        layer = {
            "attention.query.weight": source["attn/query/w"].T,
            "attention.key_value.weight": torch.cat([source["attn/key/w"].T, source["attn/value/w"].T]),
            "attention.position.weight": source["attn/relative_keys/w"].T,
            "attention.content_bias": source["attn/r_w_bias"].view(config.num_attention_heads, 1, -1),
            "attention.position_bias": source["attn/r_r_bias"].view(config.num_attention_heads, 1, -1),
        }
        for name, source_name in LINEAR_NAMES.items():
            layer[f"{name}.weight"] = source[f"{source_name}/w"].T
            layer[f"{name}.bias"] = source[f"{source_name}/b"]
        for name, source_name in NORM_NAMES.items():
            layer[f"{name}.weight"] = source[f"{source_name}/scale"]
            layer[f"{name}.bias"] = source[f"{source_name}/offset"]
        state_dict |= {f"model.layers.{layer_index}.{name}": tensor for name, tensor in layer.items()}
    return state_dict


def test_attention_pattern_matches_paper_example():
    actions = ["(S", "(NP", "the", "blue", "bird", "NP)", "(VP", "sings", "VP)", "S)"]
    pattern, _ = compute_attention_pattern(actions)
    assert pattern[5] == ([0, 1, 2, 3, 4, 5], [3, 2, 1, 0, 0, 0])
    assert pattern[6] == ([2, 3, 4, 5, 6], [0, -1, -1, -1, 0])
    assert pattern[7] == ([0, 1, 6, 7], [2, 1, 0, 0])
    assert pattern[9] == ([0, 1, 6, 8, 9], [3, 2, 1, 1, 0])
    assert pattern[12] == ([1, 6, 10, 12], [0, -1, -1, 0])


@pytest.mark.slow
def test_attention_pattern_matches_original_implementation():
    with gzip.open(get_shared_path("set_masks.jsonl.gz", "reference"), "rt", encoding="utf-8") as lines:
        records = list(map(json.loads, lines))
    assert len(records) == 80
    for record in records:
        pattern, packed_pass = compute_attention_pattern(
            record["actions"],
            segment_length=record["segment_length"] or 256,
            max_stack_memory=record["memory_length"] if record["overflow"] else None,
        )
        assert pattern == list(zip(record["attend"], record["relpos"], strict=True)), record["id"]
        assert packed_pass.positions.depths.tolist() == record["depths"]
        is_compose = packed_pass.positions.is_compose.tolist()
        assert is_compose[:-1] == [label is None for label in record["labels"][:-1]]
        if record["segment_length"]:
            keys = packed_pass.keys[: len(pattern)]
            starts = range(0, len(pattern), record["segment_length"])
            memory = [
                keys.times[
                    (keys.times < start) & ((keys.stack_ends > start) | (keys.pop_times == start))
                ].tolist()
                for start in starts
            ]
            assert memory == record["memory"]


@pytest.mark.slow
@pytest.mark.parametrize("case_index", range(5))
def test_log_probs_match_original_implementation(case_index):
    reference = json.loads(get_shared_path("set_logits.json", "reference").read_text(encoding="utf-8"))
    case, vocabulary = reference["cases"][case_index], reference["vocab"]
    config = SETConfig(
        architecture={"tg": "set", "txl": "txl-trees"}[case["model"]],
        vocab_size=len(vocabulary),
        hidden_size=reference["d_model"],
        num_hidden_layers=reference["layers"],
        num_attention_heads=reference["heads"],
        intermediate_size=reference["ffn"],
        first_opening_id=vocabulary.index("(DOC"),
        num_phrase_labels=4,
        segment_length=case["segment_length"],
    )
    model = SETForCausalLM(config).eval()
    model.load_state_dict(convert_original_weights(reference["params"], config))
    input_ids = [1, *map(vocabulary.index, case["actions"])]
    position_counts = TransitionSystem.from_config(config).count_positions(torch.tensor(input_ids))
    expected = torch.tensor(case["log_probs"])[position_counts.cumsum(0) - 1]
    actual = model(torch.tensor([input_ids])).logits[0].log_softmax(-1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
