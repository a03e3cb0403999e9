from copy import deepcopy
from random import Random
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn import functional
from transformers import (
    AutoModelForCausalLM,
    BertForMaskedLM,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

from hf_syntax import (
    AutoModelForConstituencyParsing,
    AutoModelForSyntacticPretraining,
    BertForSyntacticPretraining,
    DependencyCollator,
    InputError,
    RetentionTrainer,
    load_trees,
)
from hf_syntax.tokenization.parsing import collect_span_labels, encode_spans
from hf_syntax.trainers.methods import RETENTION_METHODS, RetentionMethod
from tests.support.causal_lm import make_tiny_causal_lm
from tests.support.tiny import TOKENIZER, TREES, make_tiny_config, make_tiny_encoder
from tests.support.training import flatten_weights, make_arguments, make_trainer


def make_tiny_gpt2():
    torch.manual_seed(0)
    no_dropout = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return GPT2LMHeadModel(
        GPT2Config(
            vocab_size=16,
            n_positions=8,
            n_embd=32,
            n_layer=1,
            n_head=2,
            bos_token_id=0,
            eos_token_id=0,
            **no_dropout,
        )
    )


def make_counting_rows(first_token, stride):
    """Make rows that count by `stride`, marked by `first_token`, with unequal numbers of targets."""
    rows = ([first_token, *(2 + (start + stride * i) % 14 for i in range(7))] for start in range(14))
    return [
        {"input_ids": row, "labels": [-100] * (2 + i % 4) + row[2 + i % 4 :]} for i, row in enumerate(rows)
    ]


def compute_eval_loss(model, rows):
    return model.eval()(**default_data_collator(rows)).loss.item()


OLD_ROWS, NEW_ROWS = make_counting_rows(0, 1), make_counting_rows(1, 3)


def continue_training(model, rows, directory, replay_rows=OLD_ROWS, **method):
    args = make_arguments(
        directory, optim="adamw_torch", learning_rate=1e-2, max_grad_norm=1, max_steps=60, **method
    )
    RetentionTrainer(model, args, default_data_collator, rows, replay_dataset=replay_rows).train()
    return model


def train_on_both_tasks(directory, **method):
    model = continue_training(
        continue_training(make_tiny_gpt2(), OLD_ROWS, directory, retention="none"),
        NEW_ROWS,
        directory,
        **method,
    )
    return compute_eval_loss(model, OLD_ROWS), compute_eval_loss(model, NEW_ROWS)


@pytest.mark.parametrize(
    "method", [{"retention": "pcgrad"}, {"retention": "replay"}, {"replay_targets": "original"}], ids=str
)
@pytest.mark.slow
def test_replay_causal_model_learns_and_forgets_less(method, tmp_path):
    old_loss, new_loss = train_on_both_tasks(tmp_path, **method)
    assert old_loss < train_on_both_tasks(tmp_path, retention="none")[0] / 3
    assert (
        new_loss
        < compute_eval_loss(
            continue_training(make_tiny_gpt2(), OLD_ROWS, tmp_path, retention="none"), NEW_ROWS
        )
        / 2
    )


@pytest.mark.slow
def test_ewc_larger_lambda_forgets_and_learns_less(tmp_path):
    # The model is confident, so only many samples include the unlikely labels that dominate the Fisher.
    options = {"retention": "ewc", "replay_rows": OLD_ROWS * 16, "fisher_samples": 192}
    old, new = zip(
        *(train_on_both_tasks(tmp_path, ewc_lambda=strength, **options) for strength in (0, 1e3, 1e5)),
        strict=True,
    )
    assert old[0] > old[1] > old[2]
    assert new[0] < new[1] < new[2]


@pytest.mark.parametrize("make_model", [make_tiny_gpt2, lambda: BertForMaskedLM(make_tiny_config())])
@pytest.mark.parametrize("has_loss_function", [False, True])
def test_retention_none_with_accumulation_matches_trainer_full_batch(make_model, has_loss_function, tmp_path):
    def compute_loss(outputs, labels, num_items_in_batch):
        return functional.cross_entropy(outputs.logits.mT, labels, reduction="sum") / num_items_in_batch

    results = []
    for trainer_class, size in ((Trainer, 6), (RetentionTrainer, 2)):
        torch.manual_seed(0)
        model = make_model()
        args = make_arguments(
            tmp_path,
            retention="none",
            per_device_train_batch_size=size,
            gradient_accumulation_steps=6 // size,
        )
        trainer = trainer_class(
            model,
            args,
            train_dataset=make_counting_rows(0, 1),
            compute_loss_func=compute_loss if has_loss_function else None,
        )
        results.append((trainer.train().training_loss, flatten_weights(model)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("retention", ["pcgrad", "ewc"])
def test_replay_loss_argument_replaces_model_loss(retention, tmp_path):
    def train(replay_loss):
        model, rows = make_tiny_gpt2(), make_counting_rows(0, 1)
        replay = [row | {"text": "left by Dataset.map"} for row in make_counting_rows(1, 3)]
        args = make_arguments(tmp_path, retention=retention, fisher_labels="empirical", replay_weight=1)
        RetentionTrainer(
            model, args, train_dataset=rows, replay_dataset=replay, replay_loss=replay_loss
        ).train()
        return flatten_weights(model)

    assert torch.equal(train(lambda model, batch: model(**batch).loss), train(None))
    assert not torch.equal(train(lambda model, batch: 2 * model(**batch).loss), train(None))


def test_model_init_model_is_retained(tmp_path):
    args, rows = (
        make_arguments(tmp_path, retention="ewc", train_sampling_strategy="sequential"),
        make_counting_rows(0, 1),
    )
    model = make_tiny_gpt2()
    RetentionTrainer(model, args, train_dataset=rows, replay_dataset=rows).train()
    trainer = RetentionTrainer(args=args, model_init=make_tiny_gpt2, train_dataset=rows, replay_dataset=rows)
    trainer.train()
    assert torch.equal(flatten_weights(trainer.model), flatten_weights(model))


@pytest.mark.parametrize("retention", ["pcgrad", "none"])
def test_training_step_without_targets_stays_finite(retention, tmp_path):
    rows = make_counting_rows(0, 1)
    for row in Random(0).sample(rows, 8):
        row["labels"] = [-100] * 8
    args = make_arguments(
        tmp_path,
        retention=retention,
        per_device_train_batch_size=1,
        replay_batch_size=1,
        max_steps=14,
        logging_nan_inf_filter=False,
    )
    trainer = RetentionTrainer(make_tiny_gpt2(), args, train_dataset=rows, replay_dataset=rows)
    assert torch.tensor(trainer.train().training_loss).isfinite()
    assert flatten_weights(trainer.model).isfinite().all()


def test_pcgrad_skips_unused_weights_and_logs_replay(tmp_path):
    trainer = make_trainer(tmp_path, optim="adamw_torch", weight_decay=0.5, logging_steps=2)
    trainer.train()
    assert torch.equal(trainer.model.bert.pooler.dense.weight, make_tiny_encoder().bert.pooler.dense.weight)
    assert {"loss", "replay_loss", "replay_weight", "conflict_rate"} <= trainer.state.log_history[0].keys()


@pytest.mark.parametrize("retention", ["pcgrad", "ewc"])
def test_save_lora_merges_final_model_but_not_checkpoints(retention, tmp_path):
    config = LoraConfig(target_modules=["query", "value"], modules_to_save=["syntax_head"])
    trainer = make_trainer(
        tmp_path, get_peft_model(make_tiny_encoder(), config), retention=retention, save_strategy="steps"
    )
    trainer.train()
    trainer.save_model()
    assert [file.parent.name for file in tmp_path.rglob("adapter_config.json")] == ["checkpoint-4"]
    assert all(
        "## Hyperparameters" in (directory / "README.md").read_text()
        for directory in (tmp_path, tmp_path / "checkpoint-4")
    )

    merged, batch = (
        AutoModelForSyntacticPretraining.from_pretrained(tmp_path),
        trainer.data_collator(trainer.train_dataset),
    )
    torch.testing.assert_close(merged(**batch).loss, trainer.model.eval()(**batch).loss)
    query = "bert.encoder.layer.0.attention.self.query.weight"
    assert not torch.equal(merged.get_parameter(query), make_tiny_encoder().get_parameter(query))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"deepspeed": {"zero_optimization": {"stage": 3}}}, "DeepSpeed"),
        ({"retention": "gem"}, "must be one of"),
        ({"replay_batch_size": 0}, "above 0"),
        ({"ewc_lambda": -1}, "negative"),
        ({"optim": "lomo"}, "backward pass"),
    ],
)
def test_arguments_invalid_value_raises(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        make_trainer(tmp_path, **options)


@pytest.mark.parametrize("replay", [None, [], iter([1])])
def test_replay_dataset_missing_raises(replay, tmp_path):
    with pytest.raises(InputError, match="replay_dataset"):
        RetentionTrainer(make_tiny_gpt2(), make_arguments(tmp_path), replay_dataset=replay)


def test_arguments_deepspeed_launch_raises(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(InputError, match="does not support DeepSpeed; use FSDP2"):
        make_arguments(tmp_path)


def test_trainer_without_process_group_raises(tmp_path, monkeypatch):
    args = make_arguments(tmp_path, retention="none")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="each would train alone"):
        RetentionTrainer(make_tiny_gpt2(), args)


@pytest.mark.parametrize("model_class", [BertForMaskedLM, BertForSyntacticPretraining])
def test_resume_legacy_weight_names_matches_uninterrupted_run(model_class, tmp_path):
    """bert-base-cased has such names."""
    BertForMaskedLM(make_tiny_config()).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    renamed = {
        n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): w.clone()
        for n, w in load_file(file).items()
    }
    save_file(renamed, file, {"format": "pt"})

    def train(resume):
        torch.manual_seed(0)
        args = make_arguments(tmp_path / "run", retention="none", save_strategy="steps", save_steps=2)
        trainer_class = RetentionTrainer if model_class is BertForMaskedLM else Trainer
        trainer = trainer_class(
            model_class.from_pretrained(tmp_path), args, train_dataset=make_counting_rows(0, 1)
        )
        trainer.train(resume)
        return flatten_weights(trainer.model)

    assert torch.equal(train(None), train(str(tmp_path / "run" / "checkpoint-2")))


def test_arguments_several_visible_gpus_keep_batch_size(tmp_path):
    args = make_arguments(tmp_path, per_device_train_batch_size=8)
    with mock.patch.object(TrainingArguments, "n_gpu", property(lambda _: 4)):
        assert args.train_batch_size == 8


def test_accumulation_span_parser_matches_full_batch(tmp_path):
    rows = load_trees(TREES, "train")
    model = AutoModelForConstituencyParsing.from_config(
        make_tiny_config(), span_labels=collect_span_labels(rows)
    )
    examples, results = encode_spans(rows, TOKENIZER, model.config.span_labels), []
    for batch_size in (8, 1):
        sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 8 // batch_size}
        args = make_arguments(tmp_path, retention="none", **sizes)
        trainer = RetentionTrainer(deepcopy(model), args, DependencyCollator(TOKENIZER), examples)
        trainer.train()
        results.append(flatten_weights(trainer.model))
    torch.testing.assert_close(*results)


def test_save_lora_on_bfloat16_merges_in_float32(tmp_path):
    config = LoraConfig(target_modules=["q_proj"], init_lora_weights=False, lora_alpha=0.01)
    model = get_peft_model(make_tiny_causal_lm("llama").bfloat16(), config)
    RetentionTrainer(model, make_arguments(tmp_path, retention="none")).save_model()
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    merged_weight = AutoModelForCausalLM.from_pretrained(tmp_path).model.layers[0].self_attn.q_proj.weight
    expected = layer.get_delta_weight("default")
    assert (merged_weight.float() - layer.weight.float() - expected).norm() < 0.001 * expected.norm()
    assert layer.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "make_model", [make_tiny_gpt2, lambda: BertForMaskedLM(make_tiny_config(dropout=0.1))]
)
def test_retention_none_is_bitwise_equal_to_trainer(make_model, tmp_path):
    results = []
    for trainer_class in (Trainer, RetentionTrainer):
        torch.manual_seed(0)
        args = make_arguments(tmp_path, retention="none", optim="adamw_torch", weight_decay=0.1)
        trainer = trainer_class(make_model(), args, train_dataset=OLD_ROWS)
        trainer.train()
        results.append(flatten_weights(trainer.model))
    assert torch.equal(*results)


def test_custom_method_sets_gradients_and_logs(tmp_path, monkeypatch):
    class HalvingMethod(RetentionMethod):
        hyperparameters = None

        def count_replay_examples(self, step_count):
            return 0

        def set_gradients(self, task_gradients):
            for parameter, gradient in task_gradients.items():
                parameter.grad = gradient / 2
            return {"factor": 0.5}

    monkeypatch.setitem(RETENTION_METHODS, "replay", HalvingMethod)
    trainer = make_trainer(tmp_path, retention="replay", learning_rate=0.04, logging_steps=1)
    trainer.train()
    reference = make_trainer(tmp_path, retention="none", learning_rate=0.02)
    reference.train()
    torch.testing.assert_close(flatten_weights(trainer.model), flatten_weights(reference.model))
    assert trainer.state.log_history[0]["factor"] == 0.5


def test_model_card_override_is_saved(tmp_path):
    class CustomTrainer(RetentionTrainer):
        def model_card(self, **metadata):
            return "A custom card."

    CustomTrainer(make_tiny_gpt2(), make_arguments(tmp_path, retention="none")).save_model()
    assert (tmp_path / "README.md").read_text() == "A custom card."
