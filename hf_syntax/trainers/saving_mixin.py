"""The overrides of `Trainer` that save every model with a card, and touch only the model's own files."""

from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import Trainer, TrainerCallback

from ..errors import InputError
from ..models.files import CARD_FILE
from ..models.hub import create_repository
from .callbacks import ModelCardCallback, render_run_card
from .saving import save_model_files, upload_output


class SavingMixin(Trainer):
    """The part of `RetentionMixin` that saves and uploads."""

    def list_callbacks[Callback: TrainerCallback](self, callback_class: type[Callback]) -> list[Callback]:
        """Return the registered callbacks that are instances of `callback_class`, in order."""
        return [item for item in self.callback_handler.callbacks if isinstance(item, callback_class)]

    def model_card(self, **metadata: Any) -> str:
        """Render the README of the current model. Override this method to write your own.

        Args:
            **metadata: Arguments of `Trainer.create_model_card` or of `huggingface_hub.ModelCardData`.

        Returns:
            Markdown with a YAML header.
        """
        return render_run_card(self, "retention", metadata)

    def create_model_card(self, **metadata: Any) -> None:
        """Write the model card to `output_dir`."""
        if self.is_world_process_zero():
            card = self.list_callbacks(ModelCardCallback)[0].render_card(self, metadata)
            Path(self.args.output_dir, CARD_FILE).write_text(card, encoding="utf-8")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model, its tokenizer and its card to `output_dir`, by default that of the arguments."""
        directory = Path(output_dir or self.args.output_dir)
        save_model_files(self, directory, is_checkpoint=_internal_call and output_dir is not None)
        if self.args.push_to_hub and not _internal_call:
            upload_output(self, directory, commit_message="Model save")

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Create the Hub repository. It is an error if `private` is requested and it exists as public."""
        if self.is_world_process_zero():
            args = self.args
            repo_id = args.hub_model_id or Path(args.output_dir).absolute().name
            private = args.hub_private_repo if private is None else private
            try:
                self.hub_model_id = create_repository(HfApi(token=token or args.hub_token), repo_id, private)
            except ValueError as error:
                raise InputError(str(error)) from error

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **metadata: Any,
    ) -> Any:
        """Save the model, and upload only its own files.

        Args:
            commit_message: Of the Hub commit.
            blocking: Whether to wait for the upload.
            token: By default `args.hub_token`.
            revision: The branch. By default `args.hub_revision`.
            private: By default `args.hub_private_repo`.
            **metadata: As for `model_card`.

        Returns:
            The `CommitInfo`, or a future of it. None on all but the main process.
        """
        self.init_hf_repo(token, private)
        if self.hub_model_id:
            metadata.setdefault("model_name", self.hub_model_id.rpartition("/")[2])
        save_model_files(self, directory := Path(self.args.output_dir), card_metadata=metadata)
        return upload_output(
            self, directory, token, revision, commit_message=commit_message, run_as_future=not blocking
        )
