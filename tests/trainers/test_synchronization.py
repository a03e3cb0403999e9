"""Between two logs, a training step reads no value back from the device."""

from contextlib import ExitStack

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from hf_syntax import DependencyCollator, RetentionArguments
from hf_syntax.evaluation.mlm import apply_fixed_masks
from tests.support.tiny import TOKENIZER, make_tiny_encoder, requires_cuda
from tests.support.training import METHODS, REPLAY, make_trainer

aten = torch.ops.aten
OPTIONS = {
    "max_steps": 3,
    "max_grad_norm": 1.0,
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
}

parametrize_all_methods = pytest.mark.parametrize("method", METHODS)


class SecondStepCallback(TrainerCallback):
    """Enters a context for the second step and its data loading. The first step validates the replay loss."""

    def __init__(self, enter_context):
        self.enter_context, self.stack = enter_context, ExitStack()

    def on_step_end(self, args, state, control, **_):
        self.stack.close()
        if state.global_step == 1:
            self.enter_context(self.stack)


def train_with_context(trainer, enter_context):
    trainer.add_callback(callback := SecondStepCallback(enter_context))
    with callback.stack:
        trainer.train()


class ReadRecorder(TorchDispatchMode):
    """Records the operations whose result or shape the host can get only from a tensor's values."""

    def __init__(self):
        super().__init__()
        self.reads = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        has_mask = func is aten.index.Tensor and any(
            index is not None and index.dtype == torch.bool for index in args[1]
        )
        if has_mask or func.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.masked_select):
            self.reads.append(func)
        return func(*args, **kwargs or {})


@parametrize_all_methods
@pytest.mark.parametrize("reads_loss", [False, True])
def test_step_reads_scalars_only_for_nan_filter(method, reads_loss, tmp_path):
    options = {"logging_nan_inf_filter": True} if reads_loss else {}
    # transformers' collator indexes with boolean masks on the host, which the recorder would report.
    masked_examples = [apply_fixed_masks(example["input_ids"], TOKENIZER, 0) for example in REPLAY]
    replay = {
        "replay_dataset": masked_examples,
        "replay_collator": DependencyCollator(TOKENIZER).pad_examples,
    }
    trainer = make_trainer(tmp_path, None, replay, **OPTIONS, **METHODS[method], **options)
    recorder = ReadRecorder()
    train_with_context(trainer, lambda stack: stack.enter_context(recorder))
    assert bool(recorder.reads) == reads_loss


@parametrize_all_methods
def test_step_on_meta_device_copies_nothing_to_host(method, tmp_path, monkeypatch):
    """A meta tensor has no values, so `tolist` and `numpy` raise too, which `ReadRecorder` cannot see."""
    monkeypatch.setattr("hf_syntax.trainers.methods.replay.check_softmax_loss", lambda _: None)
    trainer = make_trainer(tmp_path, replay_eval_samples=0, **OPTIONS, **METHODS[method])
    trainer.model.to("meta")
    monkeypatch.setattr(RetentionArguments, "device", torch.device("meta"))
    batches, target_count = trainer.get_batch_samples(
        iter(trainer.get_train_dataloader()), 2, trainer.args.device
    )
    for batch in batches:
        trainer.training_step(trainer.model, batch, target_count)
    assert trainer.model.bert.encoder.layer[0].output.dense.weight.grad.is_meta


@requires_cuda
@parametrize_all_methods
@pytest.mark.parametrize("bf16", [False, True])
def test_step_on_cuda_does_not_synchronize(method, bf16, tmp_path):
    def forbid_synchronization(stack):
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        torch.cuda.set_sync_debug_mode("error")

    options = {"use_cpu": False, "bf16": bf16, "optim": "adamw_torch_fused", **OPTIONS, **METHODS[method]}
    trainer = make_trainer(tmp_path, make_tiny_encoder(dropout=0.1), **options)
    train_with_context(trainer, forbid_synchronization)
    assert trainer.state.global_step == 3
