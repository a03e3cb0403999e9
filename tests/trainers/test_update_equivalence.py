"""Accumulation, several ranks, mixed precision and resuming all give the update of one full batch."""

from copy import deepcopy
from functools import cache
from math import ceil
from tempfile import TemporaryDirectory

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from hf_syntax import AutoModelForSyntacticPretraining, InputError
from tests.support import training
from tests.support.processes import launch_two_ranks
from tests.support.tiny import make_tiny_encoder
from tests.support.training import METHODS, flatten_weights, make_trainer, train_and_get_weights

parametrize_all_methods = pytest.mark.parametrize("method", METHODS)
parametrize_main_methods = pytest.mark.parametrize("method", ["pcgrad", "pcgrad-original", "ewc"])


@cache
def train_with_full_batch(method):
    with TemporaryDirectory() as directory:
        return train_and_get_weights(directory, **METHODS[method])


def assert_same_update(result, method, tolerance=1e-4):
    update = train_with_full_batch(method) - flatten_weights(make_tiny_encoder())
    assert (result - train_with_full_batch(method)).norm() < tolerance * update.norm()


def test_methods_differ_by_more_than_tolerance():
    results = torch.stack([train_with_full_batch(method) for method in METHODS])
    assert torch.pdist(results).min() > 1e-3 * (results[0] - flatten_weights(make_tiny_encoder())).norm()


@parametrize_all_methods
def test_accumulation_matches_full_batch(method, tmp_path):
    result = train_and_get_weights(
        tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4, **METHODS[method]
    )
    assert_same_update(result, method)


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    launch_two_ranks(training.__file__, tmp_path)
    first, second = (load_file(tmp_path / f"rank-{rank}.safetensors") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    for method in METHODS:
        assert_same_update(first[method], method)
    assert_same_update(first["none-checkpointed"], "none")
    assert torch.equal(first["resumed"], first["uninterrupted"])


@parametrize_main_methods
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_matches_plain_update(method, reentrant, tmp_path):
    model, calls = make_tiny_encoder(), []
    model.bert.encoder.layer[0].attention.register_forward_pre_hook(lambda *_: calls.append(1))
    options = {
        "activation_checkpointing": True,
        "activation_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    assert_same_update(train_and_get_weights(tmp_path, model, **options, **METHODS[method]), method)
    # Each of four steps runs the task twice, replay twice and the reference weights once. Each of the six
    # Fisher examples runs twice. Distillation checks the loss once, before the first step.
    held_out_call_count = 2 * ceil(len(training.REPLAY) // 10 / 8)
    assert len(calls) - held_out_call_count == {"pcgrad": 16, "pcgrad-original": 21, "ewc": 20}[method]


@parametrize_main_methods
@pytest.mark.slow
def test_bf16_approximates_float32_update(method, tmp_path):
    result = train_and_get_weights(tmp_path, bf16=True, **METHODS[method])
    assert not torch.equal(result, train_with_full_batch(method))
    assert_same_update(result, method, tolerance=0.15)


def enable_loss_scaling(trainer, scale):
    """Set up what accelerate does for fp16 on a GPU, but omits on a CPU."""
    accelerator = trainer.accelerator
    accelerator.scaler, accelerator.native_amp = torch.amp.GradScaler("cpu", init_scale=scale), True
    accelerator.state._mixed_precision = "fp16"
    return trainer


@parametrize_main_methods
@pytest.mark.slow
def test_fp16_loss_scaling_approximates_float32_update(method, tmp_path):
    trainer = enable_loss_scaling(make_trainer(tmp_path, **METHODS[method]), 1024.0)
    dtypes = set()
    trainer.model.syntax_head.roles.register_forward_hook(lambda *call: dtypes.add(call[-1].dtype))
    trainer.train()
    assert dtypes == {torch.float16}
    assert_same_update(flatten_weights(trainer.model), method, tolerance=0.03)


@parametrize_main_methods
def test_fp16_overflow_skips_step(method, tmp_path):
    trainer = enable_loss_scaling(make_trainer(tmp_path, max_steps=2, **METHODS[method]), 2.0**40)
    trainer.train()
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(make_tiny_encoder()))
    assert trainer.accelerator.scaler.get_scale() == 2.0**38


@parametrize_main_methods
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize(("options", "tolerance"), [({}, 1e-2), ({"bf16": True}, 0.15)])
def test_cuda_matches_cpu_update(method, options, tolerance, tmp_path):
    trainer = make_trainer(tmp_path, use_cpu=False, **options, **METHODS[method])
    trainer.args._n_gpu = 1
    trainer.train()
    assert_same_update(flatten_weights(trainer.model), method, tolerance)


@parametrize_all_methods
@pytest.mark.parametrize("step", [2, 3], ids=["inside an epoch", "at its end"])
@pytest.mark.slow
def test_resume_matches_uninterrupted_run(method, step, tmp_path):
    options = {"optim": "adamw_torch", "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": step}
    expected = train_and_get_weights(tmp_path, make_tiny_encoder(dropout=0.1), **options, **METHODS[method])
    checkpoint = str(tmp_path / f"checkpoint-{step}")
    # From the checkpoint's weights: an anchor or a reference model taken from these would be wrong.
    # Copied, because kernels round differently on the unaligned memory of a mapped file.
    model = deepcopy(AutoModelForSyntacticPretraining.from_pretrained(checkpoint))
    assert torch.equal(
        train_and_get_weights(tmp_path, model, checkpoint, **options, **METHODS[method]), expected
    )


@parametrize_main_methods
@pytest.mark.slow
def test_resume_lora_matches_uninterrupted_run(method, tmp_path):
    def run(resume):
        config = LoraConfig(target_modules=["query", "value"], modules_to_save=["syntax_head"])
        model = get_peft_model(make_tiny_encoder(dropout=0.1), config)
        return train_and_get_weights(
            tmp_path, model, resume, save_strategy="steps", save_steps=2, **METHODS[method]
        )

    assert torch.equal(run(None), run(str(tmp_path / "checkpoint-2")))


def test_resume_skips_incomplete_checkpoint(tmp_path):
    options = {"retention": "ewc", "save_strategy": "steps", "save_steps": 2}
    expected = train_and_get_weights(tmp_path, **options)
    for name in ("trainer_state.json", "model.safetensors"):
        (tmp_path / "checkpoint-4" / name).unlink()
    assert torch.equal(train_and_get_weights(tmp_path, resume=True, **options), expected)


def test_resume_from_final_step_takes_no_step(tmp_path):
    expected = train_and_get_weights(tmp_path, save_strategy="steps")
    assert torch.equal(train_and_get_weights(tmp_path, resume=True, save_strategy="steps"), expected)


def test_resume_ewc_without_state_file_raises(tmp_path):
    train_and_get_weights(tmp_path, retention="none", save_strategy="steps", max_steps=1)
    with pytest.raises(InputError, match=r"ewc\.safetensors is missing"):
        train_and_get_weights(tmp_path, resume=True, retention="ewc")
