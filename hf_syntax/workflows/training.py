"""Build and run the `RetentionTrainer` of a training command."""

import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from ..corpora.languages import DEFAULT_LANGUAGE
from ..corpora.segmentation import MULTILINGUAL
from ..errors import InputError
from ..trainers.callbacks import (
    DivergenceCallback,
    ModelCardCallback,
    RetentionCallback,
    Scores,
    ScoringCallback,
)
from ..trainers.checkpoints import read_trainer_state
from ..trainers.gathering import gather_model
from ..trainers.lora import get_base_model
from ..trainers.losses import is_causal_lm
from ..trainers.retention_trainer import RetentionTrainer
from ..trainers.sharding import LayerGroupingCallback, check_fsdp_plugin
from .arguments import CommandArguments
from .resuming import RunFingerprint, resolve_checkpoint

_ENGLISH_WORDS = frozenset(("the", "of", "and", "that", "with", "it", "for", "this", "you", "are", "have"))
_MIN_ENGLISH_FRACTION = 0.04  # They are about 13% of English text, and under 2% in other languages.
_LANGUAGE_SAMPLE_SIZE = 1_000  # sentences


class _ResumeCallback(RetentionCallback):
    """Saves the run's fingerprint in each checkpoint, and tracks which directory is being written."""

    def __init__(self, fingerprint: RunFingerprint) -> None:
        self.fingerprint = fingerprint
        self.pending_directory: Path | None = None
        self.resets_best_checkpoint = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # A best metric on other data might never be beaten, which would discard all further training.
        if self.resets_best_checkpoint:
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None

    def on_model_save_begin(
        self, trainer: RetentionTrainer, directory: Path, card_metadata: Mapping[str, Any]
    ) -> None:
        self.pending_directory = directory if trainer.args.should_save else None

    def on_model_written(self, trainer: RetentionTrainer, directory: Path, is_checkpoint: bool) -> None:
        if is_checkpoint and not trainer.args.save_only_model:
            self.fingerprint.save(directory)

    def on_model_save_end(self, trainer: RetentionTrainer, directory: Path, is_checkpoint: bool) -> None:
        if not is_checkpoint:
            self.pending_directory = None

    def on_save(self, *_: Any, **__: Any) -> None:
        self.pending_directory = None


def build_command_trainer(
    fingerprint: RunFingerprint,
    scoring: ScoringCallback,
    render_card: Callable[[RetentionTrainer, Mapping[str, Any]], str],
    callbacks: Sequence[TrainerCallback] = (),
    **trainer_kwargs: Any,
) -> RetentionTrainer:
    """Build a trainer for `run_training`.

    Args:
        fingerprint: A checkpoint with the same fingerprint is resumed.
        scoring: Evaluates the model.
        render_card: As for `ModelCardCallback`.
        callbacks: Further callbacks.
        **trainer_kwargs: Passed to `RetentionTrainer`.

    Returns:
        A trainer that also stops if the loss or the weights are not finite.

    Raises:
        InputError: The FSDP settings are not supported.
    """
    common_callbacks = [
        DivergenceCallback(),
        scoring,
        ModelCardCallback(render_card),
        _ResumeCallback(fingerprint),
    ]
    trainer = RetentionTrainer(callbacks=[*common_callbacks, *callbacks], **trainer_kwargs)
    if trainer.is_fsdp_enabled:
        check_fsdp_plugin(plugin := trainer.accelerator.state.fsdp_plugin)
        if not is_causal_lm(get_base_model(trainer.model)):
            trainer.add_callback(LayerGroupingCallback(trainer.model, plugin))
    return trainer


def get_scores(trainer: RetentionTrainer) -> Scores:
    """Return the scores of the current weights of a trainer from `build_command_trainer`."""
    return trainer.list_callbacks(ScoringCallback)[0].get_scores(trainer)


def run_training(trainer: RetentionTrainer) -> Scores:
    """Train or resume, and save the model to the output directory.

    Args:
        trainer: From `build_command_trainer`.

    Returns:
        The scores of the saved model. They are empty in processes that do not save.
    """
    args, (resuming,) = trainer.args, trainer.list_callbacks(_ResumeCallback)
    checkpoint = resolve_checkpoint(args, resuming.fingerprint)
    resuming.resets_best_checkpoint = bool(
        checkpoint and not resuming.fingerprint.has_same_selection(checkpoint)
    )
    try:
        trainer.train(str(checkpoint) if checkpoint else None)
        # `Trainer.train` returns normally after SIGTERM, and a saved model would mark the run as finished.
        if args.enable_jit_checkpoint and trainer.state.global_step < trainer.state.max_steps:
            raise InputError(
                f"{args.output_dir}: SIGTERM stopped training at step {trainer.state.global_step} of"
                f" {trainer.state.max_steps}. Run the command again to resume"
            )
        trainer.save_model()
    except Exception as error:
        if trainer.is_in_train:  # This closes the progress bar, so that the error is the last line.
            trainer.callback_handler.on_train_end(args, trainer.state, trainer.control)
        # Each library raises another type for a full disk, and PyTorch's message does not name the cause.
        if (directory := resuming.pending_directory) is None or isinstance(error, InputError):
            raise
        free_bytes = shutil.disk_usage(args.output_dir).free
        if directory != Path(args.output_dir) and not read_trainer_state(directory):
            shutil.rmtree(directory, ignore_errors=True)
        raise InputError(
            f"{directory}: cannot be saved, with {free_bytes / 1e6:,.0f} MB free on the disk:"
            f" {str(error).partition('\n')[0]}. Correct that, and run the command again"
        ) from error
    with gather_model(trainer, keep_weights=args.should_save):
        return get_scores(trainer) if args.should_save else {}


def infer_card_language(args: CommandArguments, language: str, sentences: Iterable[str]) -> str | None:
    """Decide the `language` of a model card.

    Args:
        args: An explicit `--language` is always trusted.
        language: The result of `args.resolve_language`, which falls back to English.
        sentences: The training text.

    Returns:
        The code, or None if English is only the fallback and the text does not look English.
    """
    if args.language or language != DEFAULT_LANGUAGE:
        return "multilingual" if language == MULTILINGUAL else language
    words = re.findall(r"\w+", " ".join(islice(sentences, _LANGUAGE_SAMPLE_SIZE)).lower())
    is_english = sum(word in _ENGLISH_WORDS for word in words) > _MIN_ENGLISH_FRACTION * len(words)
    return language if is_english else None
