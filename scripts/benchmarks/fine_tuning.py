"""The time of one step of trl's `SFTTrainer` with each retention method, relative to its time without."""

from argparse import Namespace
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from hf_syntax import RetentionConfig, RetentionMixin

from .measuring import Metrics, measure_seconds

BATCH_SIZE = 8  # trl's default
# Self-replay has the step of replay, because its samples have the length of the training examples.
METHODS = ("replay", "pcgrad", "ewc")


class RetentionSFTTrainer(RetentionMixin, SFTTrainer):  # type: ignore[misc]
    """`SFTTrainer` with retention."""


class FineTuningBenchmark:
    """Trains `--causal_lm` on random tokens, whose values do not affect the time."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.tokenizer = AutoTokenizer.from_pretrained(args.causal_lm)
        rows = torch.randint(len(self.tokenizer), (BATCH_SIZE, args.sequence_length)).tolist()
        self.dataset = Dataset.from_dict({"input_ids": rows})

    def measure_sft_step(self) -> Metrics:
        """Compare the median step times. The Fisher estimate and the first step are not included."""
        baseline_seconds = self._measure_step(SFTTrainer)
        lora_config = LoraConfig(r=16, target_modules="all-linear")
        seconds = {"lora": self._measure_step(SFTTrainer, peft_config=lora_config)}
        for method in METHODS:
            config = RetentionConfig(method, fisher_samples=1, replay_eval_samples=0)
            seconds[method] = self._measure_step(
                RetentionSFTTrainer, replay_dataset=self.dataset, retention_config=config
            )
        relative_times = {
            f"{name}_relative_time": value / baseline_seconds for name, value in seconds.items()
        }
        return {"baseline_seconds": baseline_seconds} | relative_times

    def _measure_step(self, trainer_class: type[SFTTrainer], **trainer_kwargs: Any) -> float:
        with TemporaryDirectory() as output_directory:
            trainer = trainer_class(
                AutoModelForCausalLM.from_pretrained(self.args.causal_lm, dtype=torch.float32),
                SFTConfig(
                    output_directory,
                    per_device_train_batch_size=BATCH_SIZE,
                    max_length=None,
                    max_steps=1,
                    bf16=self.args.bf16,
                    activation_checkpointing=False,
                    save_strategy="no",
                    disable_tqdm=True,
                    use_cpu=not torch.accelerator.is_available(),
                ),
                train_dataset=self.dataset,
                processing_class=self.tokenizer,
                **trainer_kwargs,
            )
            trainer.train()  # This prepares the model, the optimizer and the retention method.
        batch = next(iter(trainer.get_train_dataloader()))

        def run_step() -> None:
            batches, target_count = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
            trainer.training_step(trainer.model, dict(batches[0]), target_count)
            trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
            trainer.optimizer.step()
            trainer.model.zero_grad()

        trainer.state.global_step = 0
        return median([measure_seconds(run_step) for _ in range(1 + self.args.batches)][1:])
