"""Tiny SETs on frozen backbones, a reference forward pass, and an enumeration of all trees."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.nn import functional

from hf_syntax import SETForCausalLM, TreeActionTokenizer

from .causal_lm import BYTE_TOKENIZER, make_tiny_causal_lm
from .commands import save_causal_lm
from .set_models import compute_reference_positions, compute_reference_states, pad_rows

TREES = ["(S (NP I) (S (S do n't) (NP go ,)) (NP she (S said)) .)", "(S (NP The old ferry) (S left) .)"]
ORDERS = ("top-down", "left-corner")
_BACKBONES = TemporaryDirectory(prefix="hf-syntax-")


@cache
def make_natural_tokenizer(action_order="left-corner"):
    return TreeActionTokenizer.from_backbone(
        BYTE_TOKENIZER, TREES, action_order=action_order, natural_spacing=True
    )


@cache
def save_tiny_backbone(model_type="gpt2", **overrides):
    directory = Path(_BACKBONES.name, "-".join(map(str, [model_type, *overrides.values()])))
    return save_causal_lm(make_tiny_causal_lm(model_type, **{"num_hidden_layers": 3} | overrides), directory)


def make_tiny_frozen_set(action_order="left-corner", backbone_directory=None, **overrides):
    """Return a SET with large random weights, and its tokenizer."""
    tokenizer = make_natural_tokenizer(action_order)
    sizes = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 16}
    model = SETForCausalLM.from_frozen_backbone(
        backbone_directory or save_tiny_backbone(), tokenizer, **sizes | {"num_token_classes": 5} | overrides
    )
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, mean=float("norm.weight" in name), std=0.3)
    return model.eval(), tokenizer


def get_backbone(model):
    return model.model.conditioner.backbone.get_model(model.device, model.dtype)


@torch.no_grad()
def compute_reference_log_probs(model, tokenizer, input_ids, context_ids=()):
    """Return `(len(input_ids), vocab_size)`. The backbone runs on each prefix, after `context_ids`."""
    config, conditioner, backbone = model.config, model.model.conditioner, get_backbone(model)
    subword_count = len(BYTE_TOKENIZER)
    continuation_ids = [
        index for index in range(subword_count) if not tokenizer.decode([index])[:1].isspace()
    ]
    positions = compute_reference_positions(config, input_ids, continuation_ids)
    embeddings = backbone.get_input_embeddings().weight[:subword_count]
    classes = (
        2 * conditioner.token_classes(functional.layer_norm(embeddings, embeddings.shape[1:]))
    ).softmax(1)

    inputs, distributions, subword_ids = [], [], [config.bos_token_id, *context_ids]
    for index, (token_id, _, is_predicting, _) in enumerate(positions):
        if index and token_id < subword_count:
            subword_ids.append(token_id)
        output = backbone(torch.tensor([subword_ids]), output_hidden_states=True)
        probs = output.logits[0, -1, :subword_count].softmax(0)
        features = torch.cat([output.hidden_states[layer][0, -1] for layer in (1, 2, 3)])
        features = ((features - conditioner.feature_means) / conditioner.feature_stds).clamp(-6, 6)
        action = (
            model.model.embed_tokens.weight[max(token_id - subword_count + 1, 0)] * config.hidden_size**0.5
        )
        top_probs = probs * (probs >= probs.sort().values[-64])
        log_masses = ((top_probs @ classes + 1e-3) * config.num_token_classes).log()
        inputs.append(action + conditioner.projection(features) + conditioner.mass_projection(log_masses))
        distributions += [probs] * is_predicting
        if not index and context_ids:  # The input of `<s>` is that without a context.
            inputs[0] = model.model.compute_conditioning(torch.tensor([[token_id]])).inputs[0] + action

    states = compute_reference_states(model, positions, torch.stack(inputs))
    head, rows = model.lm_head, []
    for index, (state, probs) in enumerate(zip(states, distributions, strict=True)):
        masses = probs @ classes
        if input_ids[index] < subword_count:  # A class is drawn.
            posterior = masses * (1 if context_ids and not index else head.classes(state).exp())
        posterior = posterior / posterior.sum()
        interactions = head.interaction_out(functional.gelu(head.interaction_in(state))).view(len(masses), -1)
        joint = posterior[:, None] * (interactions + head.kinds(state)).softmax(1)
        rows.append(torch.cat([(probs[:, None] * classes / masses) @ joint[:, 0], joint[:, 1:].sum(0)]))
        posterior = joint[:, max([*input_ids, 0][index + 1] - subword_count + 1, 0)]
    return torch.stack(rows).log()


def list_nonterminal_sequences(config, stack, has_item, opening_ids, max_openings):
    """Yield each legal run of nonterminals, with the resulting stack and whether it ends in an item."""
    yield [], stack, has_item
    can_open = has_item if config.is_left_corner else bool(stack) or not has_item
    options = [
        (opening_id, [*stack, opening_id], False) for opening_id in opening_ids if max_openings and can_open
    ]
    if stack and (has_item or config.is_left_corner):
        options.append((stack[-1] + config.num_phrase_labels, stack[:-1], True))
    for token_id, next_stack, is_closed in options:
        for rest, *state in list_nonterminal_sequences(
            config, next_stack, is_closed, opening_ids, max_openings - (not is_closed)
        ):
            yield [token_id, *rest], *state


def enumerate_derivations(config, words, opening_ids, max_openings):
    """Before each word and after the last, return the prefixes that may shift, and the complete trees."""
    prefixes, shiftable, ends = [([config.bos_token_id], [], False)], [], []
    for word in [*words, []]:
        extended = [
            ([*token_ids, *actions], *state)
            for token_ids, stack, has_item in prefixes
            for actions, *state in list_nonterminal_sequences(
                config, stack, has_item, opening_ids, max_openings
            )
        ]
        open_prefixes = [
            (token_ids, stack)
            for token_ids, stack, has_item in extended
            if stack or (config.is_left_corner and not has_item)
        ]
        shiftable.append([token_ids for token_ids, _ in open_prefixes])
        end_ids = [config.eos_token_id] * config.is_left_corner
        ends.append(
            [ids + end_ids for ids, stack, _ in extended if not stack and ids[-1] in config.closing_ids]
        )
        prefixes = [([*token_ids, *word], stack, True) for token_ids, stack in open_prefixes]
    return shiftable, ends


@torch.no_grad()
def score_uncached(model, sequences):
    """Return the log-probability of each sequence, and `(sequence_count, vocab_size)`: of each next token."""
    totals, next_log_probs = [], []
    for start in range(0, len(sequences), 256):
        rows = sequences[start : start + 256]
        input_ids, lengths = pad_rows(rows), torch.tensor(list(map(len, rows)))
        is_token = torch.arange(input_ids.shape[1]) < lengths[:, None]
        log_probs = model(input_ids, is_token).logits.log_softmax(-1).double()
        totals.append(
            log_probs[:, :-1].gather(2, input_ids[:, 1:, None])[..., 0].where(is_token[:, 1:], 0).sum(1)
        )
        next_log_probs.append(log_probs[torch.arange(len(rows)), lengths - 1])
    return torch.cat(totals), torch.cat(next_log_probs)
