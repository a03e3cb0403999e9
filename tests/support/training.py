"""Build a small retention run. As a script for two ranks, it saves the final weights of each."""

import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import DataCollatorForLanguageModeling

from hf_syntax import DependencyCollator, RetentionArguments, RetentionTrainer, encode_dependencies
from hf_syntax.tokenization.subwords import encode_texts
from tests.support.tiny import ROWS, TOKENIZER, make_tiny_encoder

REPLAY = encode_texts(TOKENIZER, [" ".join(row["words"]) for row in ROWS[40:]])
METHODS = {
    "none": {"retention": "none"},
    "replay": {"retention": "replay"},
    "pcgrad": {"retention": "pcgrad"},
    "pcgrad-one-row": {"retention": "pcgrad", "replay_batch_size": 1},
    "pcgrad-original": {"retention": "pcgrad", "replay_targets": "original"},
    "ewc": {"retention": "ewc"},
    "ewc-refreshed": {"retention": "ewc", "fisher_refresh_steps": 1},
}


def make_arguments(directory, **options):
    """Use SGD without clipping, so that a wrongly scaled gradient changes the weights."""
    defaults = {
        **{"optim": "sgd", "learning_rate": 0.02, "max_grad_norm": 0, "lr_scheduler_type": "constant"},
        **{"max_steps": 4, "per_device_train_batch_size": 8, "replay_batch_size": 6},
        **{
            "fisher_samples": 6,
            "ewc_lambda": 10.0,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        },
    }
    return RetentionArguments(str(directory), **(defaults | options))


def make_trainer(directory, model=None, replay_arguments=None, **options):
    collator = DataCollatorForLanguageModeling(TOKENIZER, mlm_probability=0.3)
    model = model or make_tiny_encoder()
    return RetentionTrainer(
        model,
        make_arguments(directory, **options),
        train_dataset=encode_dependencies(ROWS[:24], TOKENIZER, model.config.syntax_labels),
        data_collator=DependencyCollator(TOKENIZER),
        processing_class=TOKENIZER,
        **(replay_arguments or {"replay_dataset": REPLAY, "replay_collator": collator}),
    )


def flatten_weights(model):
    return torch.cat([weight.detach().flatten().cpu() for weight in model.parameters()])


def train_and_get_weights(directory, model=None, resume=None, **options):
    trainer = make_trainer(directory, model, **options)
    trainer.train(resume)
    return flatten_weights(trainer.model)


if __name__ == "__main__":
    directory, results = Path(sys.argv[1]), {}
    for name, method in METHODS.items():
        results[name] = train_and_get_weights(
            directory, per_device_train_batch_size=2, gradient_accumulation_steps=2, **method
        )
    # With `retention="none"`, DDP must tolerate the unused heads even under activation checkpointing.
    results["none-checkpointed"] = train_and_get_weights(
        directory, per_device_train_batch_size=4, activation_checkpointing=True, retention="none"
    )
    save_options = {
        "per_device_train_batch_size": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "retention": "ewc",
    }
    results["uninterrupted"] = train_and_get_weights(
        directory, make_tiny_encoder(dropout=0.1), **save_options
    )
    torch.distributed.barrier()
    results["resumed"] = train_and_get_weights(
        directory, make_tiny_encoder(dropout=0.1), str(directory / "checkpoint-2"), **save_options
    )
    assert torch.distributed.get_world_size() == 2
    save_file(results, directory / f"rank-{torch.distributed.get_rank()}.safetensors")


def truncate_run(directory, step):
    """Leave the directory as if the run had been killed soon after the checkpoint of `step`."""
    for entry in directory.iterdir():
        if entry.is_file():
            entry.unlink()
        elif int(entry.name.removeprefix("checkpoint-")) > step:
            shutil.rmtree(entry)
