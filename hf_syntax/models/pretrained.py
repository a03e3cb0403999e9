"""The base class of all hf-syntax models: it preserves the model card, and loads only safetensors."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate.utils import patch_environment
from huggingface_hub import CommitInfo, ModelCard
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import (
    ADAPTER_SAFE_WEIGHTS_NAME,
    ADAPTER_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
    cached_file,
    has_file,
)

from ..errors import InputError
from .files import ADAPTER_CONFIG_FILE, CARD_FILE, replace_model_files
from .hub import upload_model

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_SAMPLES_PER_PARAMETER = 16
_EMPTY_CARD = "---\n{}\n---\n"


class PickledWeightsError(OSError):
    """The weights are stored only as a pickle, and unpickling can execute arbitrary code."""


class PreTrainedModelWithCard(PreTrainedModel):
    """A model that saves and pushes the card that it was loaded with, while its weights are unchanged.

    `PreTrainedModel` does not save a card, and pushes an empty template.
    """

    _card: str | None = None
    _card_weight_samples: Sequence[Tensor] = ()

    @property
    def model_card(self) -> str | None:
        """The text of the card, or None if there is none or the weights have changed since it was set."""
        if self._card is None:
            return None
        samples, original_samples = _sample_weights(self), self._card_weight_samples
        if len(samples) != len(original_samples):
            return None
        return self._card if all(map(_is_cast, samples, original_samples, strict=True)) else None

    @model_card.setter
    def model_card(self, card: str | None) -> None:
        self._card = card
        self._card_weight_samples = () if card is None else _sample_weights(self)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *args: Any, **kwargs: Any
    ) -> Any:
        """Load a model and its card.

        Args:
            pretrained_model_name_or_path: A directory or a Hub id.
            *args: Passed to `PreTrainedModel.from_pretrained`.
            **kwargs: Passed to `PreTrainedModel.from_pretrained`. `use_safetensors` defaults to True.

        Returns:
            The model or, with `output_loading_info=True`, the model and the loading information.

        Raises:
            PickledWeightsError: The checkpoint has no safetensors weights.

        Examples:
            >>> from hf_syntax import SETForCausalLM
            >>> model = SETForCausalLM.from_pretrained("runs/set")
        """
        output_loading_info, hub_options = kwargs.pop("output_loading_info", False), get_hub_options(kwargs)
        kwargs.setdefault("use_safetensors", True)
        with require_safetensors(pretrained_model_name_or_path, **hub_options):
            model, loading_info = super().from_pretrained(
                pretrained_model_name_or_path, *args, output_loading_info=True, **kwargs
            )
        # The card does not describe a model with newly initialized weights.
        has_new_weights = loading_info["missing_keys"] or loading_info["mismatched_keys"]
        if pretrained_model_name_or_path and not has_new_weights:
            model.model_card = _read_card(pretrained_model_name_or_path, **hub_options)
        return (model, loading_info) if output_loading_info else model

    def save_pretrained(
        self, save_directory: str | os.PathLike[str], *args: Any, push_to_hub: bool = False, **kwargs: Any
    ) -> None:
        """Save the model and its card, and remove the files of the model that they replace.

        Args:
            save_directory: The output directory. Files that belong to no model are left unchanged.
            *args: Passed to `PreTrainedModel.save_pretrained`.
            push_to_hub: Whether to call `push_to_hub` too. `repo_id` defaults to the directory's name.
            **kwargs: Passed to `PreTrainedModel.save_pretrained`.

        Examples:
            >>> from hf_syntax import SETForCausalLM
            >>> SETForCausalLM.from_pretrained("runs/set").save_pretrained("runs/set-copy")
        """
        if not self.should_save_on_this_rank(args[0] if args else kwargs.get("is_main_process", True)):
            super().save_pretrained(save_directory, *args, **kwargs)
            return
        with replace_model_files(Path(save_directory)) as staging_directory:
            super().save_pretrained(staging_directory, *args, **kwargs)
            if (card := self.model_card) is not None:
                (staging_directory / CARD_FILE).write_text(card, encoding="utf-8")
        if push_to_hub:
            push_keys = ("commit_message", "create_pr", "max_shard_size", "private", "token")
            repo_id = kwargs.get("repo_id", Path(save_directory).name)
            self.push_to_hub(repo_id, **{key: kwargs[key] for key in push_keys if key in kwargs})

    def push_to_hub(
        self, repo_id: str, *, max_shard_size: int | str = "50GB", tags: Any = None, **kwargs: Any
    ) -> CommitInfo:
        """Upload the model and its card in one commit. Without a card, the repository's is retained.

        Args:
            repo_id: The repository, which is created if it does not exist.
            max_shard_size: The maximum size of a weight file.
            tags: A tag or a list of tags to add to the card.
            **kwargs: Passed to `upload_model`, such as `private`, `token` and `revision`.

        Returns:
            The commit.
        """
        tags = [*([tags] if isinstance(tags, str) else tags or []), *(self.model_tags or [])]
        with TemporaryDirectory() as directory:
            self.save_pretrained(directory, max_shard_size=max_shard_size)
            if tags:
                hub_options = get_hub_options(kwargs)
                card = ModelCard(self.model_card or _read_card(repo_id, **hub_options) or _EMPTY_CARD)
                card.data["tags"] = list(dict.fromkeys([*(card.data.get("tags") or []), *tags]))
                card.save(Path(directory, CARD_FILE))
            return upload_model(directory, repo_id, **kwargs)


def get_hub_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the items of `options` whose key is in `HUB_OPTIONS` and whose value is not None."""
    return {name: options[name] for name in HUB_OPTIONS if options.get(name) is not None}


def check_format_version(config: PreTrainedConfig, max_version: int) -> None:
    """Raise `InputError` if `config.syntax_format_version` exceeds `max_version`."""
    if (version := getattr(config, "syntax_format_version", max_version)) > max_version:
        raise InputError(
            f"{config.name_or_path}: saved by a newer hf-syntax (`syntax_format_version` is {version}, and"
            f" this release supports up to {max_version}); upgrade hf-syntax"
        )


@contextmanager
def require_safetensors(name_or_path: Any, **hub_options: Any) -> Iterator[None]:
    """Wrap `from_pretrained(use_safetensors=True)`, so that a pickled checkpoint only raises an error.

    transformers would otherwise ask the Hub to convert the pickle, which opens a pull request in the
    repository. An environment variable is its only public way to disable that.

    Args:
        name_or_path: The directory or Hub id that is loaded.
        **hub_options: The result of `get_hub_options`.

    Raises:
        PickledWeightsError: The checkpoint has only pickled weights, or its config selects them.
    """

    def has_any_file(*file_names: str) -> bool:
        return any(_has_file(name_or_path, file_name, **hub_options) for file_name in file_names)

    message = (
        f"{name_or_path}: its weights are a pickle, which can execute arbitrary code. If you trust it, load"
        " it with transformers and call `save_pretrained`, which writes safetensors"
    )
    # `use_safetensors=True` does not prevent transformers from loading a pickle with this name.
    if has_any_file(ADAPTER_WEIGHTS_NAME):
        config, _ = PreTrainedConfig.get_config_dict(name_or_path, **hub_options)
        is_pickled_adapter = has_any_file(ADAPTER_CONFIG_FILE) and not has_any_file(ADAPTER_SAFE_WEIGHTS_NAME)
        if is_pickled_adapter or config.get("transformers_weights") == ADAPTER_WEIGHTS_NAME:
            raise PickledWeightsError(message)
    try:
        with patch_environment(DISABLE_SAFETENSORS_CONVERSION="1"):
            yield
    except OSError as error:
        has_pickle = has_any_file(WEIGHTS_NAME, WEIGHTS_INDEX_NAME)
        if has_pickle and not has_any_file(SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME):
            raise PickledWeightsError(message) from error
        raise


def _has_file(name_or_path: Any, file_name: str, subfolder: str = "", **hub_options: Any) -> bool:
    """Return False for an invalid or inaccessible repository too, which `from_pretrained` reports."""
    try:
        return bool(name_or_path) and has_file(
            str(name_or_path), Path(subfolder, file_name).as_posix(), **hub_options
        )
    except OSError, ValueError:
        return False


def _read_card(name_or_path: str | os.PathLike[str], **hub_options: Any) -> str | None:
    """Return the card of a directory or repository, or None if it has no UTF-8 card."""
    try:
        return Path(cached_file(name_or_path, CARD_FILE, **hub_options)).read_text(encoding="utf-8")
    except OSError, UnicodeDecodeError:
        return None


def _sample_weights(model: PreTrainedModel) -> list[Tensor]:
    """Copy a few values of each parameter. A hash of all values would read the whole memory-mapped file."""
    return [
        weight.detach().flatten()[:: 1 + weight.numel() // _SAMPLES_PER_PARAMETER].to("cpu", copy=True)
        for weight in model.parameters()
        if type(weight) is nn.Parameter and not weight.is_meta  # Skip sharded, quantized and offloaded ones.
    ]


def _is_cast(sample: Tensor, original: Tensor) -> bool:
    """Whether `sample` equals `original` after dtype conversions, which may pass through half precision."""
    dtypes = (sample.dtype, torch.bfloat16, torch.float16)
    return any(torch.equal(sample, original.to(dtype).to(sample.dtype)) for dtype in dtypes)
