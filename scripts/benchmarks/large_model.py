"""A training step of the paper's 252M-parameter SET, against a plain causal transformer of its size."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel

from hf_syntax import SETConfig, SETForCausalLM, TreeCollator
from hf_syntax.utils.transfers import get_default_device, move_to_device

from .language_model import (
    WARMUP_STEPS,
    count_positions,
    count_training_flops,
    load_training_examples,
    sample_batches,
)
from .measuring import Metrics, measure_peak_flops, measure_seconds

LAYER_COUNT, HEAD_COUNT, SEGMENT_LENGTH = 16, 8, 256
# In multiples of `--width`, whose default gives the paper's sizes.
HIDDEN_SIZE_FACTOR, VOCAB_SIZE_FACTOR = 4, 128
# On an accelerator, about the 16,384 positions of the paper's 64 segments.
BATCH_TOKENS = {"cpu": 384}
ACCELERATOR_BATCH_TOKENS = 12_288


class LargeModelBenchmark:
    """Measures untrained models with dropout, on the trees of `--trees`."""

    def __init__(self, args: Namespace) -> None:
        self.args, self.device = args, get_default_device()
        _, self.tokenizer, self.examples = load_training_examples(args)
        sizes = {
            "hidden_size": HIDDEN_SIZE_FACTOR * args.width,
            "intermediate_size": 4 * HIDDEN_SIZE_FACTOR * args.width,
            "vocab_size": max(VOCAB_SIZE_FACTOR * args.width, len(self.tokenizer)),
        }
        self.config = SETConfig(
            num_hidden_layers=LAYER_COUNT, num_attention_heads=HEAD_COUNT, **self.tokenizer.id_ranges | sizes
        )

    def measure_set_train_large(self) -> Metrics:
        """Compare the step times on equal numbers of positions, and with the rate of a matrix product."""
        config, args = self.config, self.args
        budget = BATCH_TOKENS.get(self.device.type, ACCELERATOR_BATCH_TOKENS)
        batches = sample_batches(self.examples, budget, WARMUP_STEPS + args.batches, args.seed)
        timed_examples = [example for batch in batches[WARMUP_STEPS:] for example in batch]
        position_count = count_positions(config, timed_examples)
        torch.manual_seed(args.seed)
        with self.device:
            model = SETForCausalLM(config)
        parameter_count = model.num_parameters()
        # The collator runs ahead of the step, as it does in the workers of a data loader.
        collator = TreeCollator(self.tokenizer, config=config)
        seconds = self._measure_steps(model, list(map(collator, batches)))

        shape = (max(round(position_count / args.batches / SEGMENT_LENGTH), 1), SEGMENT_LENGTH)
        input_ids = torch.randint(config.vocab_size, shape)
        with self.device:
            model = self._build_plain_model()
        plain_seconds = self._measure_steps(
            model, [{"input_ids": input_ids, "labels": input_ids}] * len(batches)
        )
        peak_flops = measure_peak_flops(self.device, torch.bfloat16 if args.bf16 else torch.float32)
        return {
            "ratio": plain_seconds / (args.batches * input_ids.numel()) / (seconds / position_count),
            "share_of_matrix_rate": count_training_flops(config, timed_examples) / seconds / peak_flops,
            "matrix_gigaflops": peak_flops / 1e9,
            "trees_per_second": len(timed_examples) / seconds,
            "positions_per_step": position_count / args.batches,
            "parameters": float(parameter_count),
            "plain_parameters": float(model.num_parameters()),
        }

    def _measure_steps(self, model: PreTrainedModel, batches: Sequence[dict[str, Any]]) -> float:
        """Return the seconds of the steps on `batches` after the warmup, including the transfers."""
        optimizer = torch.optim.Adam(model.train().parameters(), lr=1e-4, fused=True)

        def run_steps(step_batches: Sequence[dict[str, Any]]) -> None:
            for batch in step_batches:
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self.args.bf16):
                    loss = model(**move_to_device(batch, self.device)).loss
                loss.backward()
                optimizer.step()
                model.zero_grad()

        run_steps(batches[:WARMUP_STEPS])
        return measure_seconds(run_steps, batches[WARMUP_STEPS:])

    def _build_plain_model(self) -> PreTrainedModel:
        """GPT-2 with fused attention. It lacks only the projection of relative positions."""
        config = GPT2Config(
            vocab_size=self.config.vocab_size,
            n_positions=SEGMENT_LENGTH,
            n_embd=self.config.hidden_size,
            n_layer=LAYER_COUNT,
            n_head=HEAD_COUNT,
            activation_function="gelu_pytorch_tanh",
            bos_token_id=None,
            eos_token_id=None,
            use_cache=False,
        )
        return GPT2LMHeadModel(config)
