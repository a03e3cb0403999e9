"""Tiny Hugging Face causal language models, and a writer for SyntaxGym suites."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Tokenizer

from .tiny import ROWS

TEXTS = [" ".join(row["words"]) for row in ROWS]
BYTE_TOKENIZER = GPT2Tokenizer().train_new_from_iterator(TEXTS, 400, show_progress=False)


def make_tiny_causal_lm(model_type="gpt2", tokenizer=BYTE_TOKENIZER, **overrides):
    """Build a two-layer model with large random weights, so that its predictions depend on the context."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "gpt2": {},
        "bloom": {},
        "opt": {"ffn_dim": 16, "word_embed_proj_dim": 16},
    }.get(model_type, {"intermediate_size": 16, "num_key_value_heads": 2, "head_dim": 8})
    vocabulary = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **sizes | vocabulary | overrides)
    model = AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.4)
    return model.eval()


def write_suite(path, formulas, *items, **metadata):
    """Write a SyntaxGym suite, and return `path`. Each item maps condition names to lists of regions."""

    def format_condition(name, texts):
        regions = [{"region_number": number, "content": text} for number, text in enumerate(texts, 1)]
        return {"condition_name": name, "regions": regions}

    suite = {
        "meta": metadata,
        "predictions": [{"type": "formula", "formula": formula} for formula in formulas],
        "items": [{"conditions": [format_condition(*entry) for entry in item.items()]} for item in items],
    }
    path.write_text(json.dumps(suite), encoding="utf-8")
    return path
