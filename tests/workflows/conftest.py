import pytest

from hf_syntax import RetentionTrainer


@pytest.fixture
def spy_on_training_step(monkeypatch):
    """A function that records `get_value(trainer)` after every training step, in the list that it returns."""

    def install_spy(get_value):
        values, training_step = [], RetentionTrainer.training_step

        def run_and_record(trainer, *args, **kwargs):
            loss = training_step(trainer, *args, **kwargs)
            values.append(get_value(trainer))
            return loss

        monkeypatch.setattr(RetentionTrainer, "training_step", run_and_record)
        return values

    return install_spy
