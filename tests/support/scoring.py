"""Reference computations and settings for the tests of scorers and benchmarks."""

import json
import math

import torch

from .causal_lm import TEXTS

SENTENCES = ["Don't go, she said.", "Don't go away", "Die Größe <|endoftext|> 鳥", "I", TEXTS[0]]
NARROW_BEAM = {"beam": 10, "word_beam": 3, "fast_track": 1}
NARROW_BEAM_FLAGS = tuple(item for name, value in NARROW_BEAM.items() for item in (f"--{name}", value))


@torch.no_grad()
def compute_next_token_probabilities(model, input_ids):
    """Return `(vocab_size,)`, from one forward pass without a cache."""
    return model(input_ids=torch.tensor([input_ids])).logits[0, -1].double().softmax(0)


def compute_total_bits(model, input_ids):
    """Return the surprisal of all tokens except the first, with one forward pass for each."""
    return -sum(
        math.log2(compute_next_token_probabilities(model, input_ids[:end])[input_ids[end]])
        for end in range(1, len(input_ids))
    )


def run_evaluation(run_cli, *arguments):
    """Run `hf-syntax evaluate`, and return its parsed JSON output."""
    return json.loads(run_cli("evaluate", *arguments, "--json"))
