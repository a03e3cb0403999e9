"""Tiny SETs on pretrained backbones, and a reference that runs the backbone with a dense attention mask."""

import torch

from hf_syntax import SETForCausalLM, TreeActionTokenizer, load_trees
from hf_syntax.models.set.layers import EMBEDDING_GAIN

from .causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from .set_models import compute_reference_positions
from .tiny import TREES

SAMPLE_TREES = list(load_trees(TREES, "train")["tree"])
TOKENIZER = TreeActionTokenizer.from_backbone(BYTE_TOKENIZER, SAMPLE_TREES)
_GROUPED_QUERY = {"num_attention_heads": 4, "num_key_value_heads": 2}
BACKBONE_VARIANTS = {  # The backbone's model type, its config overrides, and those of `SETConfig`.
    "gpt2": ("gpt2", {}, {}),
    "gpt2, bare brackets": ("gpt2", {}, {"carries_last_piece": False}),
    "gpt2, unmasked": ("gpt2", {}, {"architecture": "txl-trees"}),
    "llama, untied": ("llama", _GROUPED_QUERY, {}),
    "llama, mixed": ("llama", _GROUPED_QUERY | {"tie_word_embeddings": True}, {"unrestricted_heads": 1}),
    "mistral": ("mistral", {}, {}),
    "qwen2, spare rows": ("qwen2", {"vocab_size": 512}, {}),
    "qwen3": ("qwen3", {}, {}),
}


def make_tiny_backbone_set(variant="gpt2"):
    """Return a SET whose new weights are random, and the backbone that it was built from."""
    model_type, backbone_overrides, set_overrides = BACKBONE_VARIANTS[variant]
    backbone = make_tiny_causal_lm(model_type, **backbone_overrides)
    model = SETForCausalLM.from_backbone(backbone, TOKENIZER, **set_overrides)
    for weight in model.lm_head.kinds.parameters():
        torch.nn.init.normal_(weight, std=0.015)
    return model, backbone


def compute_dense_backbone_log_probs(model, backbone, input_ids):
    """Return `(len(input_ids), vocab_size)` log-probabilities, from the backbone's eager attention."""
    config, backbone_vocab_size = model.config, len(BYTE_TOKENIZER)
    token_ids, _, is_predicting, visible = zip(*compute_reference_positions(config, input_ids), strict=True)
    embeddings, position_ids = [], []
    mask = torch.full((config.num_attention_heads, len(token_ids), len(token_ids)), -torch.inf)
    for position, token_id in enumerate(token_ids):
        subword_ids = [previous for previous in token_ids[: position + 1] if previous < backbone_vocab_size]
        embedding = backbone.get_input_embeddings().weight[subword_ids[-1]]
        if token_id >= backbone_vocab_size:
            action_embedding = model.model.backbone.action_embeddings.weight[token_id - backbone_vocab_size]
            embedding = EMBEDDING_GAIN * action_embedding + config.carries_last_piece * embedding
        embeddings.append(embedding)
        position_ids.append(len(subword_ids) - 1)
        mask[:, position, visible[position]] = 0
        mask[config.num_attention_heads - config.num_linear_heads :, position, : position + 1] = 0
    backbone.set_attn_implementation("eager")
    output = backbone(
        inputs_embeds=torch.stack(embeddings)[None],
        position_ids=torch.tensor([position_ids]),
        attention_mask=mask[None],
        output_hidden_states=True,
    )
    action_log_probs = model.lm_head.compute_action_logits(output.hidden_states[-1][0]).log_softmax(1)
    subword_log_probs = action_log_probs[:, :1] + output.logits[0, :, :backbone_vocab_size].log_softmax(1)
    return torch.cat([subword_log_probs, action_log_probs[:, 1:]], dim=1)[list(is_predicting)]
