"""Retention runs that must give the same weights in one process, under DDP and under FSDP2.

As a script for two ranks, it runs every scenario. It saves each model, and a report from each rank.
"""

import gc
import json
import sys
from pathlib import Path
from random import Random
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import TrainerCallback, default_data_collator
from trl import SFTConfig, SFTTrainer

from hf_syntax import RetentionConfig, RetentionMixin, RetentionTrainer
from hf_syntax.trainers.replay import self_replay
from tests.support.causal_lm import BYTE_TOKENIZER, TEXTS, make_tiny_causal_lm
from tests.support.sharded_ranks import enable_cpu_fsdp
from tests.support.training import make_arguments

DISTILLATION = {"retention": "pcgrad", "replay_targets": "original"}
SCENARIOS = {
    "none": {"retention": "none"},
    "replay": {"retention": "replay"},
    "pcgrad": {"retention": "pcgrad"},
    "pcgrad-one-row": {"retention": "pcgrad", "replay_batch_size": 1},
    "pcgrad-original": DISTILLATION,
    "pcgrad-original-tied": DISTILLATION | {"is_tied": True, "activation_checkpointing": True},
    "pcgrad-original-lora": DISTILLATION | {"has_lora": True},
    "pcgrad-named": {"retention": "pcgrad", "replay": "named"},
    "pcgrad-self": DISTILLATION | {"replay": "self"},
    "ewc": {"retention": "ewc"},
    "ewc-refreshed-tied": {"retention": "ewc", "fisher_refresh_steps": 3, "is_tied": True, "replay": "named"},
    "ewc-lora": {"retention": "ewc", "has_lora": True},
    "ewc-lora-gpt2": {"retention": "ewc", "has_lora": True, "model_type": "gpt2", "is_tied": True},
    "sft": {"is_sft": True, "is_tied": True},
    "sft-lora-ewc": {"is_sft": True, "has_lora": True, "retention": "ewc", "fisher_samples": 4},
}
# These have no exact reference, because the sum of half-precision gradients depends on its order.
BFLOAT16_SCENARIOS = {
    "bf16-pcgrad": DISTILLATION | {"bf16": True},
    "bf16-ewc": {"retention": "ewc", "bf16": True},
    "bf16-ewc-lora": {"retention": "ewc", "has_lora": True, "bf16": True, "dtype": torch.bfloat16},
}
MEMORY_SCENARIOS = {
    f"memory-{name}": options | {"optim": "adamw_torch", "hidden_size": 64}
    for name, options in SCENARIOS.items()
    if name in ("replay", "pcgrad-original", "pcgrad-original-lora", "ewc", "ewc-lora")
}


class RetentionSFTTrainer(RetentionMixin, SFTTrainer):
    pass


def make_examples(seed, count):
    """Make rows with unequal numbers of targets. Some have none."""
    random = Random(seed)
    rows = [random.choices(range(1, 50), k=8) for _ in range(count)]
    ignored_counts = random.choices([1, 3, 5, 8], k=count)
    return [
        {"input_ids": row, "labels": [-100] * ignored_count + row[ignored_count:]}
        for row, ignored_count in zip(rows, ignored_counts, strict=True)
    ]


def make_model(model_type="llama", is_tied=False, has_lora=False, dtype=torch.float32, **overrides):
    if model_type == "gpt2":
        overrides |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    model = make_tiny_causal_lm(model_type, tie_word_embeddings=is_tied, **overrides).to(dtype)
    if has_lora:  # An odd rank gives the ranks unequal shards.
        config = LoraConfig(
            r=3, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=model_type == "gpt2"
        )
        model = get_peft_model(model, config)
    return model


def make_scenario_trainer(directory, process_count, replay="indexed", is_sft=False, **options):
    """Build a trainer whose steps have eight examples, for any `process_count`."""
    model_names = ("model_type", "is_tied", "has_lora", "dtype", "hidden_size")
    model = make_model(**{name: options.pop(name) for name in model_names if name in options})
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4 // process_count}
    events = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 1}
    common = sizes | events | {"logging_steps": 1, "eval_on_start": True}
    if "optim" not in options:  # PyTorch cannot restore a sharded optimizer that has no state.
        common["optim_args"] = "momentum=0.5"
    if is_sft:
        dataset = Dataset.from_dict({"text": TEXTS})
        sgd = {"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "max_steps": 4}
        return RetentionSFTTrainer(
            model,
            SFTConfig(directory, use_cpu=True, bf16=False, disable_tqdm=True, **sgd, **common),
            train_dataset=dataset.take(32),
            eval_dataset=dataset.take(4),
            processing_class=BYTE_TOKENIZER,
            replay_dataset=dataset.skip(32).to_iterable_dataset(),
            retention_config=RetentionConfig(merge_lora=True, ewc_lambda=10, **options),
        )
    stream = Dataset.from_list(make_examples(2, 21)).to_iterable_dataset().shuffle(0, buffer_size=4)
    examples = make_examples(1, 50)
    return RetentionTrainer(
        model,
        make_arguments(directory, replay_eval_samples=5, **common | options),
        default_data_collator,
        make_examples(0, 32),
        make_examples(3, 4),
        replay_dataset={"indexed": examples, "named": {"a": examples, "b": stream}, "self": "self"}[replay],
    )


def count_tensor_bytes():
    """Count the bytes of every live tensor, so that state in an unexpected attribute is counted too."""
    gc.collect()
    tensors = [item for item in gc.get_objects() if issubclass(type(item), torch.Tensor)]
    tensors += [item.grad for item in tensors if item.is_leaf and item.grad is not None]
    local_tensors = (item._local_tensor if isinstance(item, DTensor) else item for item in tensors)
    # The fake tensors that `torch.compile` caches in other tests claim a real device, but their storage is
    # meta.
    storages = (item.untyped_storage() for item in local_tensors)
    return sum({item.data_ptr(): item.nbytes() for item in storages if item.device.type != "meta"}.values())


class MemoryCallback(TrainerCallback):
    """Measures the state between the micro-batches of the second step, and before its optimizer step."""

    def __init__(self):
        self.initial_bytes, self.peak_bytes = count_tensor_bytes(), 0

    def on_pre_optimizer_step(self, args, state, control, **_):
        if state.global_step == 1:
            self.peak_bytes = max(self.peak_bytes, count_tensor_bytes() - self.initial_bytes)

    on_substep_end = on_pre_optimizer_step


def measure_state_bytes(directory, process_count, **options):
    memory = MemoryCallback()
    quiet = {"max_steps": 2, "save_strategy": "no", "eval_strategy": "no", "eval_on_start": False}
    trainer = make_scenario_trainer(directory, process_count, **options, **quiet)
    trainer.add_callback(memory)
    trainer.train()
    return memory.peak_bytes


def run_scenario(directory, process_count, checkpoint=None, **options):
    """Train and save, and return the log."""
    with mock.patch.object(self_replay, "cached_assets_path", return_value=directory / "cache"):
        trainer = make_scenario_trainer(directory, process_count, **options)
        trainer.train(checkpoint and str(checkpoint))
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    return trainer.state.log_history


def run_scenarios(directory, scenarios):
    report = {}
    for name, options in scenarios.items():
        if name in MEMORY_SCENARIOS:
            report[name] = measure_state_bytes(directory / name, 2, **options)
        else:
            report[name] = run_scenario(directory / name, 2, **options)
            checkpoint = directory / name / "checkpoint-2"
            report[f"{name}-resumed"] = run_scenario(directory / f"{name}-resumed", 2, checkpoint, **options)
    assert torch.distributed.get_world_size() == 2
    (directory / f"rank-{torch.distributed.get_rank()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    all_scenarios = SCENARIOS | MEMORY_SCENARIOS | BFLOAT16_SCENARIOS
    with enable_cpu_fsdp():
        run_scenarios(Path(sys.argv[1]), {name: all_scenarios[name] for name in sys.argv[2:]})
