"""Save, rotate and upload a run's models. `Trainer` would also delete and upload the user's other files."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn
from transformers import PreTrainedModel, Trainer
from transformers.trainer import (
    FSDP_MODEL_NAME,
    OPTIMIZER_NAME,
    OPTIMIZER_NAME_BIN,
    SCALER_NAME,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)
from transformers.trainer_utils import HubStrategy

from ..models.files import ModelFiles, replace_model_files
from ..models.hub import upload_model
from .callbacks import RetentionCallback
from .checkpoints import lock_directory, rotate_checkpoints
from .gathering import gather_model
from .lora import has_lora, merge_adapter
from .replay.forgetting import REPLAY_STATE_FILE
from .sharding import add_empty_optimizer_states
lazy from .retention_mixin import RetentionMixin

_STATE_FILE_PATTERNS = (
    TRAINER_STATE_NAME,
    OPTIMIZER_NAME,
    SCHEDULER_NAME,
    SCALER_NAME,
    OPTIMIZER_NAME_BIN,
    f"{FSDP_MODEL_NAME}.bin",
    REPLAY_STATE_FILE,
    "rng_state.pth",
    "rng_state_*.pth",
)


def save_model_files(
    trainer: RetentionMixin,
    directory: Path,
    *,
    is_checkpoint: bool = False,
    card_metadata: Mapping[str, Any] = {},
) -> None:
    """Save the model, and notify each `RetentionCallback`. Every process must call this.

    Args:
        trainer: Whose model is saved.
        directory: A final model replaces the one there only once it is completely written.
        is_checkpoint: A checkpoint keeps a LoRA adapter unmerged, and has the retention method's state.
        card_metadata: For the header of the model card.
    """
    args, callbacks = trainer.args, trainer.list_callbacks(RetentionCallback)
    with ExitStack() as stack:
        model = stack.enter_context(gather_model(trainer, keep_weights=args.should_save))
        for callback in callbacks:
            callback.on_model_save_begin(trainer, directory, card_metadata)
        destination = directory
        if args.should_save and not is_checkpoint:
            stack.enter_context(lock_directory(directory))
            destination = stack.enter_context(replace_model_files(directory))
        _write_weights(trainer, model, destination, is_checkpoint)
        if is_checkpoint and not args.save_only_model:
            if trainer.accelerator.is_fsdp2:
                add_empty_optimizer_states(trainer.optimizer)
            trainer.forgetting.save_state(destination)
            if trainer.method:
                trainer.method.save_state(destination)
        if args.should_save:
            # Nothing reads this pickle back, and it contains local paths and `hub_token`.
            (destination / TRAINING_ARGS_NAME).unlink(missing_ok=True)
            for callback in callbacks:
                callback.on_model_written(trainer, destination, is_checkpoint)
    for callback in callbacks:
        callback.on_model_save_end(trainer, directory, is_checkpoint)


def upload_output(
    trainer: RetentionMixin,
    directory: Path,
    token: str | None = None,
    revision: str | None = None,
    **upload_kwargs: Any,
) -> Any:
    """Upload the model in `directory` from the main process, after any pending checkpoint uploads."""
    if not trainer.is_world_process_zero():
        return None
    args = trainer.args
    for callback in trainer.list_callbacks(CheckpointPushCallback):
        callback.wait_for_uploads()
    trainer.callback_handler.on_push_begin(args, trainer.state, trainer.control)
    upload_kwargs |= {"token": token or args.hub_token, "revision": revision or args.hub_revision}
    return upload_model(directory, trainer.hub_model_id, **upload_kwargs)


@contextmanager
def manage_checkpoints(trainer: RetentionMixin) -> Iterator[None]:
    """Lock the output directory, and implement `hub_strategy` and `save_total_limit` with callbacks.

    `Trainer` has no hook for either, so both arguments have neutral values until the context exits.
    """
    args = trainer.args
    callbacks: list[RetentionCallback] = []
    # A checkpoint with an adapter is not the model that a merging run publishes.
    if args.push_to_hub and args.hub_strategy != HubStrategy.END and not _is_lora_merged(trainer):
        callbacks.append(CheckpointPushCallback(trainer, args.hub_strategy))
    if (args.save_total_limit or 0) > 0:
        callbacks.append(CheckpointRotationCallback(args.save_total_limit))
    with ExitStack() as stack:
        if args.should_save:
            stack.enter_context(lock_directory(Path(args.output_dir)))
        for name, value in {"hub_strategy": HubStrategy.END, "save_total_limit": None}.items():
            stack.callback(setattr, args, name, getattr(args, name))
            setattr(args, name, value)
        for callback in callbacks:
            trainer.add_callback(callback)
            stack.callback(trainer.remove_callback, callback)
        yield


class _LastCheckpointCallback(RetentionCallback):
    """Records the checkpoint that `on_save` refers to. A hyperparameter search saves outside `output_dir`."""

    last_checkpoint: Path | None = None

    def on_model_save_end(self, trainer: RetentionMixin, directory: Path, is_checkpoint: bool) -> None:
        if is_checkpoint:
            self.last_checkpoint = directory


class CheckpointRotationCallback(_LastCheckpointCallback):
    """Keeps at most `limit` checkpoints, and never deletes the latest or the best one."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and self.last_checkpoint:
            rotate_checkpoints(
                self.last_checkpoint.parent, self.limit, {state.global_step, state.best_global_step}
            )

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save and self.last_checkpoint and state.best_model_checkpoint:
            rotate_checkpoints(self.last_checkpoint.parent, self.limit, {state.best_global_step})


class CheckpointPushCallback(_LastCheckpointCallback):
    """Uploads checkpoints in the background, according to `strategy`. A failure does not stop training."""

    def __init__(self, trainer: RetentionMixin, strategy: HubStrategy) -> None:
        self.trainer, self.strategy = trainer, strategy
        self._executor, self._uploads = ThreadPoolExecutor(1), list[Future[None]]()

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._uploads = [upload for upload in self._uploads if not upload.done()]
        checkpoint = self.last_checkpoint
        if not (checkpoint and state.is_world_process_zero) or (self._uploads and not args.hub_always_push):
            return
        paths = {HubStrategy.CHECKPOINT: "last-checkpoint", HubStrategy.ALL_CHECKPOINTS: checkpoint.name}
        patterns = [*_STATE_FILE_PATTERNS, getattr(self.trainer.method, "state_file_name", None)]
        state_files = [
            file.name
            for pattern in filter(None, patterns if self.strategy in paths else ())
            for file in checkpoint.glob(pattern)
        ]
        # Rotation may delete the checkpoint during the upload.
        snapshot = TemporaryDirectory(prefix="_upload-", dir=checkpoint.parent)
        for name in (*ModelFiles.from_directory(checkpoint).published, *state_files):
            Path(snapshot.name, name).parent.mkdir(exist_ok=True)
            shutil.copyfile(checkpoint / name, Path(snapshot.name, name))
        upload_kwargs = {
            "token": args.hub_token,
            "private": args.hub_private_repo,
            "revision": args.hub_revision,
            "commit_message": f"Training in progress, step {state.global_step}",
            "checkpoint_path": paths.get(self.strategy),
            "state_files": state_files,
        }
        self.trainer.callback_handler.on_push_begin(args, state, control)
        self._uploads.append(self._executor.submit(self._upload_snapshot, snapshot, upload_kwargs))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.wait_for_uploads()

    def wait_for_uploads(self) -> None:
        """Block until all pending uploads have ended."""
        wait(self._uploads)

    def _upload_snapshot(self, snapshot: TemporaryDirectory[str], upload_kwargs: dict[str, Any]) -> None:
        with snapshot as directory:
            try:
                upload_model(directory, self.trainer.hub_model_id, **upload_kwargs)
            except Exception as error:
                message = upload_kwargs["commit_message"]
                logging.getLogger(__name__).warning("%s: the push failed: %s", message, error)


def _is_lora_merged(trainer: RetentionMixin) -> bool:
    return trainer.retention_config.merge_lora and has_lora(trainer.model)


def _write_weights(trainer: RetentionMixin, model: nn.Module, directory: Path, is_checkpoint: bool) -> None:
    is_gathered = model is not trainer.model
    if _is_lora_merged(trainer) and not is_checkpoint:
        if trainer.args.should_save:
            _save_pretrained(trainer, merge_adapter(model), directory)
    elif is_checkpoint and isinstance(model, PreTrainedModel) and (is_gathered or not trainer.is_sharded):
        # By default, weights are saved under the names that they were loaded from, such as bert-base-cased's
        # `LayerNorm.gamma`. Trainer does not convert those, and would resume without them.
        if trainer.args.should_save:
            _save_pretrained(trainer, model, directory, save_original_format=False)
    elif is_gathered:
        if trainer.args.should_save:
            _save_pretrained(trainer, model, directory)
    else:
        Trainer.save_model(trainer, str(directory), _internal_call=True)


def _save_pretrained(trainer: RetentionMixin, model: PreTrainedModel, directory: Path, **kwargs: Any) -> None:
    model.save_pretrained(directory, **kwargs)
    processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
    if processor is not None:
        processor.save_pretrained(directory)
