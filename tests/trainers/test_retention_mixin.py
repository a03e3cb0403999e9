"""Retention on trl's `SFTTrainer` and on `Seq2SeqTrainer`."""

from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from torch.distributions import Categorical, kl_divergence
from transformers import (
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)
from trl import SFTConfig, SFTTrainer

from hf_syntax import InputError, RetentionConfig, RetentionMixin, RetentionTrainer
from tests.support.causal_lm import BYTE_TOKENIZER, TEXTS
from tests.support.commands import read_card
from tests.support.retention_scenarios import RetentionSFTTrainer, make_model
from tests.support.training import flatten_weights

CHAT_TEMPLATE = (
    "{% for message in messages %}{% if message.role == 'user' %}Q:{{ message.content }}\n"
    "{% else %}A:{% generation %}{{ message.content }}{{ eos_token }}{% endgeneration %}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}A:{% endif %}"
)
TEXT_ROWS = [{"text": text, "source": {"year": 2020}} for text in TEXTS[:9]]
CHAT_ROWS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in zip(TEXTS[10:19], TEXTS[20:29], strict=True)
]
PROMPT_ROWS = [{"prompt": text[:9], "completion": text[9:]} for text in TEXTS[:9]]
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
COMMON = SGD | {
    "use_cpu": True,
    "bf16": False,
    "disable_tqdm": True,
    "logging_steps": 1,
    "save_strategy": "no",
}


class RetentionSeq2SeqTrainer(RetentionMixin, Seq2SeqTrainer):
    pass


def make_sft_trainer(directory, rows, options=None, trainer_class=RetentionSFTTrainer, **trainer_arguments):
    tokenizer = deepcopy(BYTE_TOKENIZER)
    tokenizer.chat_template = CHAT_TEMPLATE
    return trainer_class(
        make_model(),
        SFTConfig(
            directory, **COMMON | {"max_steps": 1, "per_device_train_batch_size": 64} | (options or {})
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        **trainer_arguments,
    )


def train_and_get_update(trainer):
    initial_weights = flatten_weights(trainer.model)
    trainer.train()
    return flatten_weights(trainer.model) - initial_weights


@pytest.mark.parametrize("options", [{}, {"packing": True, "max_length": 64}, {"loss_type": "dft"}], ids=str)
def test_sft_without_retention_matches_trl(options, tmp_path):
    options = options | {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    expected = train_and_get_update(make_sft_trainer(tmp_path, CHAT_ROWS, options, SFTTrainer))
    trainer = make_sft_trainer(tmp_path, CHAT_ROWS, options, retention_config=RetentionConfig("none"))
    torch.testing.assert_close(train_and_get_update(trainer), expected)


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (TEXT_ROWS, {"max_length": 12}),
        (TEXT_ROWS, {"packing": True, "max_length": 64}),
        (TEXT_ROWS, {"packing": True, "packing_strategy": "wrapped", "max_length": 32}),
        (TEXT_ROWS, {"padding_free": True, "max_length": None}),
        (CHAT_ROWS, {"assistant_only_loss": True}),
        (PROMPT_ROWS, {}),
    ],
)
def test_sft_replay_update_is_sum_of_trl_updates(rows, options, tmp_path):
    """trl alone, trained on the replay rows, is the reference for their preparation and their loss."""
    task_rows, replay_rows = rows[:4], rows[4:]
    config = RetentionConfig("replay", 64, replay_weight=1, replay_targets="labels", replay_eval_samples=0)
    trainer = make_sft_trainer(
        tmp_path, task_rows, options, replay_dataset=Dataset.from_list(replay_rows), retention_config=config
    )
    expected = sum(
        train_and_get_update(make_sft_trainer(tmp_path, part, options, SFTTrainer))
        for part in (task_rows, replay_rows)
    )
    torch.testing.assert_close(train_and_get_update(trainer), expected)


@pytest.mark.parametrize(
    "peft_config", [None, LoraConfig(target_modules="all-linear", lora_alpha=64)], ids=["full", "lora"]
)
def test_sft_distillation_uses_initial_weights(peft_config, tmp_path):
    config = RetentionConfig(replay_targets="original")
    trainer = make_sft_trainer(
        tmp_path, CHAT_ROWS, replay_dataset=TEXTS[:1], retention_config=config, peft_config=peft_config
    )
    trainer.train()
    input_ids = torch.tensor([BYTE_TOKENIZER.encode(TEXTS[0])])
    distributions = (
        Categorical(logits=model.eval()(input_ids).logits) for model in (make_model(), trainer.model)
    )
    expected = kl_divergence(*distributions).mean().item()
    trainer.train()
    assert expected > 1e-5
    assert trainer.state.log_history[0]["replay_loss"] == pytest.approx(expected, rel=0.01)


def test_sft_formatting_function_applies_only_to_replay_with_its_columns(tmp_path):
    rows = [{"question": text} for text in TEXTS[:4]]
    trainer = make_sft_trainer(
        tmp_path,
        rows,
        formatting_func=lambda row: f"Q: {row['question']}",
        replay_dataset={"questions": rows[:1], "text": TEXT_ROWS[:1]},
    )
    texts = [
        BYTE_TOKENIZER.decode(item.source.draw_examples(0, 1)[0]["input_ids"][:-1])
        for item in trainer.replay_sets
    ]
    assert texts == [f"Q: {TEXTS[0]}", TEXTS[0]]


def test_sft_replay_without_known_column_raises(tmp_path):
    with pytest.raises(InputError, match=r"`replay_dataset` needs the column 'text'.* has \['body'\]"):
        make_sft_trainer(tmp_path, TEXT_ROWS, replay_dataset=[{"body": "Text."}])


def test_sft_defaults_replay_a_quarter_and_save_adapter_with_card(tmp_path):
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "save_strategy": "steps"}
    peft_config = LoraConfig(target_modules=["v_proj"])
    trainer = make_sft_trainer(tmp_path, CHAT_ROWS, options, replay_dataset="self", peft_config=peft_config)
    trainer.train()
    trainer.save_model()
    assert {"mean_token_accuracy", "replay_loss"} <= trainer.state.log_history[0].keys()
    assert (tmp_path / "adapter_config.json").exists()
    assert not list(tmp_path.rglob("training_args.bin"))
    for text in ("### Forgetting", "| `replay_batch_size` | 2 |", "sampled from the initial model", "- trl"):
        assert text in read_card(tmp_path)


def test_config_that_inherits_retention_fields_selects_method(tmp_path):
    @dataclass
    class Config(RetentionConfig, SFTConfig):
        pass

    args = Config(tmp_path, retention="ewc", **COMMON)
    dataset = Dataset.from_list(TEXT_ROWS)
    trainer = RetentionSFTTrainer(
        make_model(), args, None, dataset, None, BYTE_TOKENIZER, replay_dataset=dataset
    )
    assert trainer.method.state_file_name == "ewc.safetensors"
    assert args.activation_checkpointing  # `SFTConfig.__post_init__` sets it.


def test_retention_trainer_with_sft_config_names_mixin(tmp_path):
    with pytest.raises(TypeError, match="RetentionMixin"):
        RetentionTrainer(make_model(), SFTConfig(tmp_path, **COMMON))


def make_seq2seq_trainer(directory, rows, trainer_class=RetentionSeq2SeqTrainer, **trainer_arguments):
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = T5Config(vocab_size=len(BYTE_TOKENIZER), dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model, tokenizer = T5ForConditionalGeneration(config), deepcopy(BYTE_TOKENIZER)
    tokenizer.pad_token = tokenizer.eos_token
    args = Seq2SeqTrainingArguments(directory, max_steps=1, predict_with_generate=True, **COMMON)
    return trainer_class(
        model, args, DataCollatorForSeq2Seq(tokenizer, model), rows, rows, tokenizer, **trainer_arguments
    )


PAIRS = [dict(BYTE_TOKENIZER(text, text_target=text[::-1][:12]), text=text) for text in TEXTS[:24]]


def test_seq2seq_replay_update_is_sum_of_plain_updates(tmp_path):
    config = RetentionConfig("replay", 8, replay_weight=1, replay_targets="labels")
    trainer = make_seq2seq_trainer(tmp_path, PAIRS[:4], replay_dataset=PAIRS[4:9], retention_config=config)
    expected = sum(
        train_and_get_update(make_seq2seq_trainer(tmp_path, part, Seq2SeqTrainer))
        for part in (PAIRS[:4], PAIRS[4:9])
    )
    torch.testing.assert_close(train_and_get_update(trainer), expected)


@pytest.mark.parametrize("retention", ["pcgrad", "ewc"])
def test_seq2seq_evaluate_generates_and_measures_forgetting(retention, tmp_path):
    trainer = make_seq2seq_trainer(
        tmp_path,
        PAIRS[:4],
        replay_dataset=PAIRS[4:],
        retention_config=RetentionConfig(retention),
        compute_metrics=lambda prediction: {"length": prediction.predictions.shape[1]},
    )
    trainer.train()
    metrics = trainer.evaluate(max_length=30, min_length=30)
    assert metrics["eval_length"] == 30
    assert metrics["eval_replay_loss"] != metrics["eval_replay_initial_loss"]
