"""Replay batches, and the configurations in which replay would silently have no effect."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributions import Categorical, kl_divergence
from transformers import default_data_collator

from hf_syntax import DependencyCollator, InputError, RetentionTrainer, TreeCollator
from hf_syntax.trainers.reference import ReferenceWeights
from hf_syntax.trainers.replay.replay_set import collate_and_split
from tests.support import backbone
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.tiny import TOKENIZER
from tests.support.training import make_arguments

EXAMPLES = [{"input_ids": [1, 2, 3, token], "labels": [1, 2, 3, token]} for token in range(8)]


def make_causal_trainer(directory, model, replay_dataset=EXAMPLES, replay_loss=None, **options):
    replay = {"replay_dataset": replay_dataset, "replay_loss": replay_loss}
    return RetentionTrainer(
        model, make_arguments(directory, **options), default_data_collator, EXAMPLES, **replay
    )


@pytest.mark.parametrize("access", ["argument", "closure", "patched-forward", "lora"])
def test_distillation_matches_divergence_from_copy_of_initial_model(access, tmp_path):
    model = make_tiny_causal_lm("llama")
    initial_model, forward, batch = deepcopy(model).eval(), model.forward, default_data_collator(EXAMPLES)
    if access == "patched-forward":  # as trl's SFTTrainer does
        model.forward = lambda input_ids, labels, **_: forward(input_ids, labels=labels)
    elif access == "lora":
        model = get_peft_model(model, LoraConfig(target_modules=["v_proj"], modules_to_save=["norm"]))
    replay_loss = (lambda _, batch: model(**batch)) if access == "closure" else None
    options = {"replay_targets": "original", "logging_steps": 1, "replay_batch_size": 8, "learning_rate": 0.5}
    trainer = make_causal_trainer(tmp_path, model, replay_loss=replay_loss, **options)
    trainer.train()
    distributions = (
        Categorical(logits=item(**batch).logits[:, :-1]) for item in (initial_model, model.eval())
    )
    expected = kl_divergence(*distributions).mean().item()
    trainer.train()  # A second call keeps the reference weights.
    assert expected > 1e-4
    assert trainer.state.log_history[0]["replay_loss"] == pytest.approx(expected, rel=1e-3)
    stored_size = sum(tensor.numel() for tensor in trainer.method.reference.tensors.values())
    assert stored_size == sum(weight.numel() for weight in model.parameters() if weight.requires_grad)


def test_reference_weights_restore_running_statistics():
    model, inputs = torch.nn.BatchNorm1d(2), torch.tensor([[1.0, 2], [5, 9]])
    reference, expected = ReferenceWeights(model), model.eval()(inputs)
    model.train()(inputs)
    with reference.activate():
        assert torch.equal(model.eval()(inputs), expected)
    assert not torch.equal(model(inputs), expected)


def test_replay_check_unrelated_model_raises(tmp_path):
    other = make_tiny_causal_lm()
    with pytest.raises(InputError, match="depends on no trainable parameter"):
        make_causal_trainer(
            tmp_path, make_tiny_causal_lm(), replay_loss=lambda _, batch: other(**batch)
        ).train()


def test_replay_check_lora_in_reentrant_checkpoint_passes(tmp_path):
    model = get_peft_model(make_tiny_causal_lm("llama"), LoraConfig(target_modules=["q_proj"]))
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    expected_loss = model(**default_data_collator(EXAMPLES)).loss.item()
    trainer = make_causal_trainer(tmp_path, model, logging_steps=1, replay_batch_size=len(EXAMPLES))
    trainer.train()
    assert trainer.state.log_history[0]["replay_loss"] == pytest.approx(expected_loss)


@pytest.mark.parametrize("retention", ["pcgrad", "replay"])
def test_replay_check_all_labels_ignored_raises(retention, tmp_path):
    replay = [example | {"labels": [-100] * 4} for example in EXAMPLES]
    with pytest.raises(InputError, match="no targets"):
        make_causal_trainer(tmp_path, make_tiny_causal_lm(), replay, retention=retention).train()


def test_replay_batch_with_flag_splits_among_ranks():
    examples = [{"input_ids": [0, token]} for token in range(1, 7)]
    batches = collate_and_split(TreeCollator(backbone.TOKENIZER), examples, 2, seeds=(0,))
    assert [(len(batch["input_ids"]), batch["loss_only"]) for batch in batches] == [(3, True)] * 2
    assert sorted(token for batch in batches for token in batch["input_ids"][:, 1].tolist()) == [*range(1, 7)]


def test_replay_with_packing_collator_collates_each_micro_batch():
    examples = [{"input_ids": [2, token, 3]} for token in range(5, 11)]
    batches = collate_and_split(DependencyCollator(TOKENIZER), examples, 2, seeds=(0,))
    assert [len(batch["packing"].source_indices) for batch in batches] == [9, 9]
    assert sorted(token for batch in batches for token in batch["input_ids"][:, 1].tolist()) == [
        *range(5, 11)
    ]
