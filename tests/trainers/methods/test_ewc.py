import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional
from transformers import BertForSequenceClassification, GPT2Config, GPT2LMHeadModel, default_data_collator

from hf_syntax import InputError, RetentionTrainer
from hf_syntax.trainers.losses import check_softmax_loss, compute_distillation_loss, compute_sampled_loss
from hf_syntax.trainers.methods.ewc import EWCRegularizer
from tests.support.tiny import make_tiny_config, make_tiny_encoder
from tests.support.training import REPLAY, make_arguments, make_trainer


def collate_with_fixed_masks(examples):
    (example,) = examples
    input_ids = torch.tensor([example["input_ids"]])
    is_target = torch.arange(input_ids.shape[1]) % 3 == 1
    return {"input_ids": input_ids.where(~is_target, 4), "labels": input_ids.where(is_target, -100)}


def train_and_get_fisher(directory, model, collator=None, **options):
    replay = {"replay_dataset": REPLAY[:5], "replay_collator": collator} if collator else {}
    trainer = make_trainer(directory, model, replay, retention="ewc", max_steps=1, **options)
    trainer.train()
    return trainer.method.regularizer.fisher


def test_fisher_empirical_matches_loop_over_examples(tmp_path):
    model = make_tiny_encoder()
    expected, target_count = {}, 0
    for batch in (collate_with_fixed_masks([example]) for example in REPLAY[:5]):
        model.zero_grad()
        logits = model(batch["input_ids"]).logits[0]
        functional.cross_entropy(logits, batch["labels"][0], reduction="sum").backward()
        target_count += (batch["labels"] >= 0).sum()
        for name, weight in model.named_parameters():
            if weight.grad is not None:
                expected[name] = expected.get(name, 0) + weight.grad**2
    fisher = train_and_get_fisher(
        tmp_path, make_tiny_encoder(dropout=0.3), collate_with_fixed_masks, fisher_labels="empirical"
    )
    torch.testing.assert_close(fisher, {name: total / target_count for name, total in expected.items()})
    assert not [name for name in fisher if "syntax_head" in name or "decoder.weight" in name]


def test_fisher_is_independent_of_batch_size_and_precision(tmp_path):
    first = train_and_get_fisher(
        tmp_path, make_tiny_encoder(), per_device_train_batch_size=1, replay_batch_size=1
    )
    second = train_and_get_fisher(tmp_path, make_tiny_encoder(), replay_batch_size=32, bf16=True)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


@pytest.mark.slow
def test_fisher_sampled_labels_converge_to_exact_value(tmp_path):
    torch.manual_seed(0)
    model = BertForSequenceClassification(make_tiny_config(num_labels=3, num_hidden_layers=1))
    example = {"input_ids": [2, 9, 3], "labels": 0}
    probabilities = model(torch.tensor([example["input_ids"]])).logits[0].softmax(0).detach()
    args = make_arguments(tmp_path, retention="ewc", max_steps=1, fisher_samples=600)
    trainer = RetentionTrainer(model, args, default_data_collator, [example], replay_dataset=[example] * 600)
    trainer.train()
    exact = probabilities * (1 - probabilities)
    torch.testing.assert_close(trainer.method.regularizer.fisher["classifier.bias"], exact, atol=0, rtol=0.15)


def test_losses_causal_model_use_shifted_targets():
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=9, n_embd=8, n_layer=1, n_head=1, initializer_range=1.0, bos_token_id=0, eos_token_id=0
    )
    batch = {"input_ids": torch.tensor([[1, 2, 3, 4]]), "labels": torch.tensor([[1, -100, 3, 4]])}
    output, reference_output = (GPT2LMHeadModel(config).eval()(**batch) for _ in range(2))
    (gradient,) = torch.autograd.grad(compute_sampled_loss(output), output.logits, retain_graph=True)
    assert gradient[0].any(-1).tolist() == [False, True, True, False]
    p, q = (
        torch.distributions.Categorical(logits=result.logits[0, 1:3]) for result in (reference_output, output)
    )
    torch.testing.assert_close(
        compute_distillation_loss(output, reference_output), torch.distributions.kl_divergence(p, q).mean()
    )


@pytest.mark.parametrize("labels", [torch.tensor([[0.5]]), torch.tensor([[1.0, 1.0, 1.0]])])
def test_sampled_loss_without_softmax_keeps_labels(labels):
    output = BertForSequenceClassification(make_tiny_config(num_labels=labels.shape[1]))(
        torch.tensor([[2, 3]]), labels=labels
    )
    actual, expected = (
        (loss, torch.autograd.grad(loss, output.logits, retain_graph=True))
        for loss in (compute_sampled_loss(output), output.loss)
    )
    torch.testing.assert_close(actual, expected)
    with pytest.raises(InputError, match="softmax loss"):
        check_softmax_loss(output)


@pytest.mark.parametrize("lora", [False, True])
def test_penalty_gradient_matches_autograd_on_merged_weights(lora):
    model = make_tiny_encoder()
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=6, target_modules=["query", "value"]))
    initial_weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    regularizer = EWCRegularizer(model)
    regularizer.estimate_fisher(
        (model(**collate_with_fixed_masks([example])).loss, 3) for example in REPLAY[:3]
    )
    assert all(fisher.any() for name, fisher in regularizer.fisher.items() if "key.bias" not in name)
    assert all(weight.grad is None for weight in model.parameters())
    trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    for weight in trainable.values():
        weight.data += 0.1 * torch.randn_like(weight)

    def compute_change(name):
        if lora:
            return 3 * trainable[f"{name}.lora_B.default.weight"] @ trainable[f"{name}.lora_A.default.weight"]
        return trainable[name] - initial_weights[name]

    penalty = sum(
        7 / 2 * (fisher * compute_change(name) ** 2).sum() for name, fisher in regularizer.fisher.items()
    )
    expected = torch.autograd.grad(penalty, trainable, allow_unused=True)
    regularizer.add_penalty_gradient(7)
    torch.testing.assert_close({name: weight.grad for name, weight in trainable.items()}, dict(expected))


def test_fisher_refresh_changes_fisher_and_keeps_anchor(tmp_path):
    first = train_and_get_fisher(tmp_path, make_tiny_encoder())
    trainer = make_trainer(tmp_path, retention="ewc", fisher_refresh_steps=1)
    trainer.train()
    name = "bert.embeddings.word_embeddings.weight"
    assert not torch.equal(trainer.method.regularizer.fisher[name], first[name])
    assert torch.equal(trainer.method.regularizer.anchor[name], make_tiny_encoder().get_parameter(name))


def test_ewc_with_dora_raises(tmp_path):
    model = get_peft_model(make_tiny_encoder(), LoraConfig(target_modules=["query"], use_dora=True))
    with pytest.raises(InputError, match="DoRA"):
        make_trainer(tmp_path, model, retention="ewc")
