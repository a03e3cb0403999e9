"""The loss on held-out replay data, in the log and in the card."""

import pytest
from transformers import TrainerCallback, default_data_collator

from hf_syntax import RetentionTrainer
from tests.support.commands import read_card
from tests.support.retention_scenarios import make_examples, make_model
from tests.support.training import make_arguments

EXAMPLES, REPLAY = make_examples(0, 16), make_examples(1, 60)


def make_monitored_trainer(directory, replay_dataset=REPLAY, eval_dataset=None, model=None, **options):
    args = make_arguments(directory, learning_rate=0.3, per_device_train_batch_size=4, **options)
    return RetentionTrainer(
        model or make_model(), args, None, EXAMPLES, eval_dataset, replay_dataset=replay_dataset
    )


def compute_held_out_loss(model, replay_set):
    return model.eval()(**default_data_collator(replay_set.source.held_out)).loss.item()


@pytest.mark.parametrize("retention", ["pcgrad", "ewc", "none"])
def test_each_evaluation_logs_loss_beside_initial_loss(retention, tmp_path):
    class Recorder(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, model, **_):
            actual.append((metrics["eval_replay_loss"], metrics["eval_replay_initial_loss"]))
            expected.append(
                tuple(compute_held_out_loss(item, *trainer.replay_sets) for item in (model, make_model()))
            )

    actual, expected = [], []
    trainer = make_monitored_trainer(
        tmp_path, eval_dataset=EXAMPLES, retention=retention, eval_strategy="steps", eval_steps=2
    )
    trainer.add_callback(Recorder())
    trainer.train()
    assert actual == [pytest.approx(pair) for pair in expected]
    assert [entry["step"] for entry in trainer.state.log_history if "eval_replay_loss" in entry] == [2, 4]


def test_named_sets_are_logged_once_and_shown_in_card(tmp_path):
    trainer = make_monitored_trainer(
        tmp_path, {"news": REPLAY, "a|b": REPLAY[:30]}, {"x": EXAMPLES, "y": EXAMPLES}
    )
    metrics = trainer.train().metrics
    trainer.save_model()
    for replay_set in trainer.replay_sets:
        initial, final = (compute_held_out_loss(item, replay_set) for item in (make_model(), trainer.model))
        assert metrics[f"eval_replay_{replay_set.name}_loss"] == pytest.approx(final)
        assert f"| {len(replay_set.source.held_out)} | {initial:.4g} | {final:.4g} |" in read_card(tmp_path)
    assert [key for key in trainer.evaluate(metric_key_prefix="test") if "news" in key] == [
        "test_replay_news_loss",
        "test_replay_news_initial_loss",
    ]
    assert not [key for key in trainer.predict(EXAMPLES).metrics if "replay" in key]


def test_evaluate_before_training_without_eval_dataset_returns_initial_loss(tmp_path):
    trainer = make_monitored_trainer(tmp_path)
    metrics, expected = trainer.evaluate(), compute_held_out_loss(make_model(), *trainer.replay_sets)
    assert [metrics["eval_replay_loss"], metrics["eval_replay_initial_loss"]] == pytest.approx([expected] * 2)


def test_final_loss_is_that_of_reloaded_best_model(tmp_path):
    events = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    selection = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    trainer = make_monitored_trainer(tmp_path, eval_dataset=EXAMPLES, **events, **selection)
    loss = trainer.train().metrics["eval_replay_loss"]
    assert trainer.state.best_global_step < 4
    assert loss == pytest.approx(compute_held_out_loss(trainer.model, *trainer.replay_sets))


def test_resume_keeps_initial_loss_unless_replay_data_changed(tmp_path, caplog):
    trainer = make_monitored_trainer(tmp_path, save_strategy="steps", save_steps=2)
    expected, checkpoint = trainer.train().metrics["eval_replay_initial_loss"], str(tmp_path / "checkpoint-2")
    resumed = make_monitored_trainer(tmp_path, model=trainer.model)
    assert resumed.train(checkpoint).metrics["eval_replay_initial_loss"] == expected
    assert "has changed" not in caplog.text
    changed = make_monitored_trainer(tmp_path, REPLAY[::-1])
    assert "eval_replay_initial_loss" not in changed.train(checkpoint).metrics
    assert "has changed" in caplog.text
    changed.save_model()
    assert "| unknown |" in read_card(tmp_path)
