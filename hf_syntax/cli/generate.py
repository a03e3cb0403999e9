"""Generate from a syntactic language model. Each output line has a sentence, a tab and its tree."""

import json
from argparse import ArgumentParser
from typing import Any

lazy import torch

from .options import add_model_options, parse_positive_integer
lazy from ..inference.sampling import generate_samples
lazy from ..models.loading import ModelKind, load_model

_DEFAULT_SAMPLE_COUNT = 5
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p")


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax generate` with the arguments in `argv`."""
    parser = _build_parser()
    args = parser.parse_args(argv)
    generation_options: dict[str, Any] = {
        name: value
        for name in ("max_new_tokens", *_SAMPLING_OPTIONS)
        if (value := getattr(args, name)) is not None
    }
    sample_count = args.count or (1 if args.beams else _DEFAULT_SAMPLE_COUNT)
    if args.beams:
        if sample_count > args.beams:
            parser.error(f"--count ({sample_count}) must not exceed --beams ({args.beams})")
        if generation_options.keys() & _SAMPLING_OPTIONS:
            parser.error("--beams cannot be combined with --temperature, --top_k or --top_p")
        generation_options |= {"do_sample": False, "num_beams": args.beams}

    model, tokenizer = load_model(args.model, ModelKind.SET, args.device, args.dtype)
    if args.seed is not None:
        torch.manual_seed(args.seed)
    for sample in generate_samples(model, tokenizer, sample_count, args.prompt, **generation_options):
        if args.json:
            print(json.dumps(sample._asdict(), ensure_ascii=False))
        else:
            print("\t".join(filter(None, sample)))  # A word-only model generates no tree.


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("hf-syntax generate", description=__doc__)
    add_model_options(parser)
    parser.add_argument(
        "-n",
        "--count",
        type=parse_positive_integer,
        help=f"number of sentences (default: {_DEFAULT_SAMPLE_COUNT}, or 1 with --beams)",
    )
    parser.add_argument(
        "--prompt",
        default="",
        help='words to continue, or the prefix of a tree, such as "(S (NP The market)"',
    )
    parser.add_argument(
        "--max_new_tokens",
        type=parse_positive_integer,
        help="maximum number of generated tokens; the tree is completed within it (default: 512)",
    )
    parser.add_argument(
        "--beams",
        type=parse_positive_integer,
        help="use beam search with this beam size; 1 is greedy decoding (default: sampling)",
    )
    parser.add_argument("--temperature", type=float, help="sampling temperature (default: 1.0)")
    parser.add_argument(
        "--top_k",
        type=parse_positive_integer,
        help="sample from the TOP_K most probable tokens (default: all)",
    )
    parser.add_argument("--top_p", type=float, help="probability mass for nucleus sampling (default: 1.0)")
    parser.add_argument("--seed", type=int, help="random seed (default: nondeterministic)")
    parser.add_argument("--json", action="store_true", help="print one JSON object per sentence")
    return parser
