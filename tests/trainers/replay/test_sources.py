"""Drawing and holding out replay examples."""

import random

import pytest
import torch
from datasets import Dataset, DatasetDict
from transformers import default_data_collator

from hf_syntax import InputError, RetentionTrainer
from hf_syntax.trainers.replay.sources import make_source
from tests.support.retention_scenarios import make_examples, make_model
from tests.support.training import flatten_weights, make_arguments


class Stream:
    def __init__(self, examples):
        self.examples, self.read_count = examples, 0

    def __iter__(self):
        for example in self.examples:
            self.read_count += 1
            yield example


class UnseededStream:
    def __iter__(self):
        return iter(random.sample(range(100), 100))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("wrap", [list, Stream])
def test_source_draws_every_example_except_held_out_ones(wrap, seed):
    size = random.Random(seed).randint(1, 70)
    source = make_source(wrap(range(size)), 4, seed, "replay_dataset")
    drawn = {example for index in range(400) for example in source.draw_examples(index, 3)}
    assert len(source.held_out) == min(4, size // 10)
    assert sorted([*drawn, *source.held_out]) == [*range(size)]


@pytest.mark.parametrize("seed", range(10))
def test_stream_draws_in_any_order_match_repeated_stream(seed):
    generator = random.Random(seed)
    source = make_source(Stream(range(23)), 32, 0, "replay_dataset")
    expected, count = [*range(2, 23)] * 100, generator.randint(1, 30)
    for index in generator.choices(range(50), k=20):
        assert source.draw_examples(index, count) == expected[index * count : (index + 1) * count]


def test_endless_stream_is_read_only_as_far_as_needed():
    source = make_source(stream := Stream(range(10**18)), 2, 0, "replay_dataset")
    stream.read_count = 0
    assert [source.draw_examples(index, 2) for index in range(3)] == [[2, 3], [4, 5], [6, 7]]
    assert stream.read_count == 8


@pytest.mark.parametrize("retention", ["pcgrad", "ewc"])
def test_resume_with_shuffled_stream_matches_uninterrupted_run(retention, tmp_path):
    def train(checkpoint):
        stream = Dataset.from_list(make_examples(1, 20)).to_iterable_dataset(4).shuffle(0, buffer_size=5)
        options = {"max_steps": 6, "save_strategy": "steps", "save_steps": 4, "fisher_refresh_steps": 1}
        args = make_arguments(tmp_path, retention=retention, **options)
        trainer = RetentionTrainer(
            make_model(), args, train_dataset=make_examples(0, 16), replay_dataset=stream
        )
        trainer.train(checkpoint)
        return flatten_weights(trainer.model)

    assert torch.equal(train(None), train(str(tmp_path / "checkpoint-4")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"replay_dataset": UnseededStream()}, "seed its shuffling"),
        ({"replay_dataset": Stream([])}, "is empty"),
        ({"replay_dataset": {"news": []}}, r"`replay_dataset\['news'\]` is empty"),
        ({"replay_dataset": {}}, "requires a `replay_dataset`"),
        ({"replay_dataset": (row for row in [])}, "read only once"),
        ({"replay_dataset": "news.txt"}, "a dataset or 'self', not 'news.txt'"),
        ({"replay_dataset": {1: [0]}}, "must be strings"),
        ({"replay_dataset": DatasetDict(train=Dataset.from_list([]), test=Dataset.from_list([]))}, "splits"),
        ({"replay_dataset": {"news": [0]}, "replay_loss": {"new": print}}, r"the keys \['new'\]"),
    ],
)
def test_invalid_replay_arguments_raise(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        RetentionTrainer(make_model(), make_arguments(tmp_path), **arguments)


def test_unused_replay_columns_are_removed(tmp_path):
    def train(extra_columns):
        replay = [example | extra_columns for example in make_examples(1, 8)]
        trainer = RetentionTrainer(
            make_model(),
            make_arguments(tmp_path),
            default_data_collator,
            make_examples(0, 8),
            replay_dataset=replay,
        )
        trainer.train()
        return flatten_weights(trainer.model)

    assert torch.equal(train({}), train({"messages": [{"role": "user"}], "id": 7, "text": "a"}))
