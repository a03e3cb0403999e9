"""Replay text that is sampled from the initial model."""

from copy import deepcopy
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import BertForMaskedLM, GenerationMixin

from hf_syntax import InputError, RetentionTrainer
from hf_syntax.trainers.replay import self_replay
from hf_syntax.trainers.replay.self_replay import load_or_generate_samples
from tests.support.causal_lm import BYTE_TOKENIZER
from tests.support.retention_scenarios import make_examples, make_model
from tests.support.tiny import make_tiny_config
from tests.support.training import flatten_weights, make_arguments


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(self_replay, "cached_assets_path", lambda *_, **__: tmp_path / "cache")


@pytest.fixture
def generate_spy():
    with mock.patch.object(
        GenerationMixin, "generate", autospec=True, side_effect=GenerationMixin.generate
    ) as spy:
        yield spy


def make_self_trainer(directory, model=None, tokenizer=None, **options):
    args = make_arguments(directory, **{"self_replay_length": 6} | options)
    return RetentionTrainer(
        model or make_model(),
        args,
        train_dataset=make_examples(0, 16),
        processing_class=tokenizer,
        replay_dataset="self",
    )


def test_samples_follow_model_distribution_despite_generation_config(tmp_path):
    model = make_model()
    model.generation_config.update(do_sample=True, top_k=2, temperature=0.1, repetition_penalty=5.0)
    original_config = deepcopy(model.generation_config)
    input_ids = torch.tensor(
        [row["input_ids"] for row in load_or_generate_samples(make_self_trainer(tmp_path, model), 512)]
    )
    distribution = torch.distributions.Categorical(logits=model(input_ids).logits[:, :-1])
    # The expected surprisal of a true sample is the entropy.
    differences = distribution.entropy() + distribution.log_prob(input_ids[:, 1:])
    assert differences.mean().abs() < 4 * differences.std() / differences.numel() ** 0.5
    assert model.generation_config == original_config


def test_cache_is_reused_by_longer_run_and_new_adapter_but_not_other_weights(tmp_path, generate_spy):
    samples = load_or_generate_samples(make_self_trainer(tmp_path), 10)
    assert load_or_generate_samples(make_self_trainer(tmp_path), 100)[:10] == samples
    adapted = get_peft_model(make_model(), LoraConfig(target_modules=["v_proj"]))
    assert load_or_generate_samples(make_self_trainer(tmp_path, adapted), 10) == samples
    assert generate_spy.call_count == 2

    adapted.base_model.model.model.layers[0].self_attn.v_proj.lora_B.default.weight.data += 1
    (changed := make_model()).model.norm.weight.data[0] += 1e-3
    for model in (adapted, changed):
        load_or_generate_samples(make_self_trainer(tmp_path, model), 10)
    assert generate_spy.call_count == 4


def test_cached_and_uncached_runs_give_identical_weights(tmp_path):
    results = []
    for _ in range(2):
        trainer = make_self_trainer(tmp_path, make_model("gpt2"))
        trainer.model.transformer.drop.p = 0.1  # Sampling must not advance the generator that dropout uses.
        trainer.train()
        results.append(flatten_weights(trainer.model))
    assert torch.equal(*results)


def test_conversations_are_sampled_only_once_model_knows_chat_template(tmp_path):
    tokenizer, model = deepcopy(BYTE_TOKENIZER), make_model()
    tokenizer.chat_template = "{% for message in messages %}User: {{ message.content }}\n{% endfor %}Model:"
    trainer = make_self_trainer(tmp_path, model, tokenizer, self_replay_length=None)
    assert {sample["input_ids"][0] for sample in load_or_generate_samples(trainer, 2)} == {0}

    input_ids = torch.tensor([tokenizer.encode("User: What is the capital of France?\nModel:")])
    optimizer = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(30):
        optimizer.zero_grad()
        model(input_ids, labels=input_ids).loss.backward()
        optimizer.step()
    document, conversation = load_or_generate_samples(trainer, 2)
    prefix = tokenizer.encode("User:")
    assert document["labels"] == [-100, *document["input_ids"][1:]]
    assert conversation["input_ids"][: len(prefix)] == prefix
    assert conversation["labels"] == [-100] * len(prefix) + conversation["input_ids"][len(prefix) :]


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 24), ({"self_replay_samples": 5}, 5), ({"retention": "ewc"}, 6)]
)
def test_sample_count_is_what_the_run_draws(options, expected, tmp_path):
    trainer = make_self_trainer(tmp_path, **options)
    trainer.train()
    assert trainer.replay_sets[0].source.size == expected


def test_resume_from_trained_weights_uses_checkpoint_samples(tmp_path, generate_spy):
    trainer = make_self_trainer(tmp_path, save_strategy="steps", save_steps=2)
    trainer.train()
    resumed = make_self_trainer(tmp_path, deepcopy(trainer.model))
    generate_spy.reset_mock()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert torch.equal(flatten_weights(resumed.model), flatten_weights(trainer.model))
    generate_spy.assert_not_called()

    (tmp_path / "checkpoint-2" / "replay_state.json").unlink()
    with pytest.raises(InputError, match="has no self-replay samples"):
        make_self_trainer(tmp_path).train(str(tmp_path / "checkpoint-2"))


def test_self_replay_with_masked_model_raises(tmp_path):
    with pytest.raises(InputError, match="causal language model, not BertForMaskedLM"):
        make_self_trainer(tmp_path, BertForMaskedLM(make_tiny_config()))
