"""Determine which files belong to a model, for every save, overwrite and push.

The list is derived from the model's config files, so it is correct for checkpoints of any release, on disk or
on the Hub. All other files in a directory or repository belong to the user.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

CARD_FILE = "README.md"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# A model is saved in this subdirectory and then moved to its parent. If it exists, a save is incomplete, and
# the model files in the parent may be overwritten.
STAGING_DIRECTORY = "_unfinished"
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")
_CONFIG_FILES = ("config.json", "generation_config.json", ADAPTER_CONFIG_FILE)
_PICKLE_FILES = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
    "training_args.bin",
)
_PROCESSOR_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_TEMPLATE_DIRECTORY = "additional_chat_templates"
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)


class ModelFiles:
    """Classifies the files of a directory or repository.

    Args:
        names: The relative POSIX paths of all files.
        read_text: Returns the content of the file with such a path.
    """

    def __init__(self, names: Collection[str], read_text: Callable[[str], str]) -> None:
        self._names, self._read_text = set(names), read_text

    @classmethod
    def from_directory(cls, directory: Path) -> ModelFiles:
        """Classify the files of a local `directory`."""
        paths = [*directory.glob("*"), *directory.glob(f"{_TEMPLATE_DIRECTORY}/*")]
        names = [path.relative_to(directory).as_posix() for path in paths if path.is_file()]
        return cls(names, lambda name: (directory / name).read_text(encoding="utf-8", errors="replace"))

    @cached_property
    def weights(self) -> set[str]:
        """The safetensors files and their index."""
        return self._find_files_and_shards(_WEIGHT_FILES)

    @cached_property
    def pickles(self) -> set[str]:
        """The pickle files. They are never uploaded, and are deleted when their model is replaced."""
        return self._find_files_and_shards(_PICKLE_FILES)

    @cached_property
    def network(self) -> set[str]:
        """The weights, the configs and the remote code of the model."""
        return self.weights | self._names.intersection(_CONFIG_FILES) | self._find_remote_code("config.json")

    @cached_property
    def processor(self) -> set[str]:
        """The files of the tokenizer, or of another processor."""
        names = {name for name in self._names if re.fullmatch(rf"{_TEMPLATE_DIRECTORY}/[^/]+\.jinja", name)}
        names |= self._names.intersection(_PROCESSOR_FILES)
        if "tokenizer.json" not in names:  # Without it, the vocabulary is in class-specific files.
            class_name = str(self.read_json("tokenizer_config.json").get("tokenizer_class"))
            vocabulary_files = getattr(getattr(transformers, class_name, None), "vocab_files_names", {})
            names |= self._names.intersection(vocabulary_files.values())
        return names.union(*(self._find_remote_code(name) for name in names if name.endswith("_config.json")))

    @property
    def published(self) -> set[str]:
        """The files that a push uploads: `network`, `processor` and the card."""
        return self.network | self.processor | self._names.intersection([CARD_FILE])

    def find_stale_files(self, new_files: ModelFiles, location: str) -> set[str]:
        """Find the files to delete when another model is saved here.

        If they remained, an old adapter would be applied to new weights, or a new adapter to old weights.

        Args:
            new_files: The files of the new model.
            location: The path or Hub id of these files. If it is the base model of a new adapter, the
                weights remain.

        Returns:
            The files that belong to the old model and that `new_files` does not overwrite.
        """
        stale_names = set(self.processor if new_files.processor else ())
        base_model = str(new_files.read_json(ADAPTER_CONFIG_FILE).get("base_model_name_or_path"))
        if new_files.weights and os.path.realpath(base_model) != os.path.realpath(location):
            stale_names |= self.network | self.pickles
        return stale_names - new_files.published

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the file `name`, or an empty dict if the file is missing or invalid."""
        try:
            content = json.loads(self._read_text(name)) if name in self._names else {}
        except ValueError:
            return {}
        return content if isinstance(content, dict) else {}

    def _find_files_and_shards(self, names: Collection[str]) -> set[str]:
        indexes = (self.read_json(name) for name in names if name.endswith(".index.json"))
        shards = [shard for index in indexes for shard in index.get("weight_map", {}).values()]
        return self._names.intersection([*names, *shards])

    def _find_remote_code(self, config_name: str) -> set[str]:
        """Return the modules in the config's `auto_map`, and those that they import transitively."""
        auto_map = json.dumps(self.read_json(config_name).get("auto_map", {}))
        pending_modules, file_names = re.findall(r'"(\w+)\.\w+"', auto_map), set()
        while pending_modules:
            if (name := f"{pending_modules.pop()}.py") in self._names and name not in file_names:
                file_names.add(name)
                pending_modules += _RELATIVE_IMPORT.findall(self._read_text(name))
        return file_names


@contextmanager
def replace_model_files(directory: Path) -> Iterator[Path]:
    """Replace the model in `directory`, unless saving the new one raises an exception.

    Args:
        directory: The output directory, which is created if it does not exist.

    Yields:
        An empty staging directory in which to save the new model.
    """
    staging_directory = directory / STAGING_DIRECTORY
    staging_existed = staging_directory.exists()
    _clear_directory(staging_directory)
    try:
        yield staging_directory
    except Exception:
        _clear_directory(staging_directory)
        if not staging_existed:
            staging_directory.rmdir()
        raise
    new_files = ModelFiles.from_directory(staging_directory)
    stale_names = ModelFiles.from_directory(directory).find_stale_files(new_files, str(directory))
    # The card is deleted first and moved last, so its presence indicates a complete model.
    for name in (*new_files.published & {CARD_FILE}, *stale_names):
        (directory / name).unlink(missing_ok=True)
    staged_paths = filter(Path.is_file, staging_directory.rglob("*"))
    for path in sorted(staged_paths, key=lambda path: path.name == CARD_FILE):
        destination = directory / path.relative_to(staging_directory)
        if destination.parent != directory:
            destination.parent.mkdir(parents=True, exist_ok=True)
        path.replace(destination)
    shutil.rmtree(staging_directory)


def _clear_directory(directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
