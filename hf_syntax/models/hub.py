"""Upload a model's files to the Hugging Face Hub in one commit. All model uploads use this module."""

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi

from ..errors import InputError
from .files import ADAPTER_CONFIG_FILE, CARD_FILE, ModelFiles

# For each JSON file, the keys in which libraries may record a local path.
_PATH_KEYS = {
    ADAPTER_CONFIG_FILE: ("base_model_name_or_path",),
    "config.json": ("_name_or_path",),
    "tokenizer_config.json": ("name_or_path", "tokenizer_file", "vocab_file", "merges_file"),
    "trainer_state.json": ("best_model_checkpoint",),
}
_MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def create_repository(api: HfApi, repo_id: str, private: bool | None) -> str:
    """Create a model repository if it does not exist.

    Args:
        api: The Hub client.
        repo_id: The repository's name, with or without its namespace.
        private: Whether it must be private. None uses the namespace's default.

    Returns:
        The id with its namespace.

    Raises:
        ValueError: `private` is True, and the repository exists and is public.
    """
    repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    # `create_repo` does not change the visibility of an existing repository.
    if private and api.model_info(repo_id).private is False:
        raise ValueError(
            f"{repo_id}: a private repository was requested, but this one exists and is public; make it"
            " private in its settings, or choose another id"
        )
    return repo_id


def upload_model(
    directory: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    checkpoint_path: str | None = None,
    state_files: Collection[str] = (),
    **commit_options: Any,
) -> CommitInfo:
    """Replace the model in a repository with the model in `directory`.

    Args:
        directory: A saved model. Only `ModelFiles.published` is uploaded, with local paths removed.
        repo_id: The repository, which is created if it does not exist.
        private: As in `create_repository`.
        token: The access token. Defaults to the stored one.
        revision: The branch, which is created if it does not exist.
        commit_message: Defaults to "Upload model".
        checkpoint_path: A directory in the repository that also receives the model, and `state_files`.
        state_files: The names of the files in `directory` that are needed to resume training.
        **commit_options: Passed to `HfApi.create_commit`.

    Returns:
        The commit.

    Raises:
        InputError: The model's frozen backbone is a local directory.
    """
    api, directory = HfApi(token=token), Path(directory)
    files = ModelFiles.from_directory(directory)
    check_backbone_is_public(files.read_json("config.json").get("frozen_backbone"))
    repo_id = create_repository(api, repo_id, private)
    if revision and not revision.startswith("refs/") and not commit_options.get("create_pr"):
        api.create_branch(repo_id, branch=revision, exist_ok=True)

    def read_remote_text(name: str) -> str:
        return Path(api.hf_hub_download(repo_id, name, revision=revision)).read_text("utf-8", "replace")

    remote_names = [file.rfilename for file in api.model_info(repo_id, revision=revision).siblings or ()]
    stale_names = ModelFiles(remote_names, read_remote_text).find_stale_files(files, repo_id)
    additions = [*_iter_additions(directory, files, files.published, "")]
    if checkpoint_path:
        checkpoint_names = {*files.published, *state_files}
        additions += _iter_additions(directory, files, checkpoint_names, f"{checkpoint_path}/")
    return api.create_commit(
        repo_id,
        [*map(CommitOperationDelete, sorted(stale_names)), *additions],
        commit_message=commit_message or "Upload model",
        revision=revision,
        **commit_options,
    )


def check_backbone_is_public(settings: Mapping[str, Any] | None) -> None:
    """Raise `InputError` if `SETConfig.frozen_backbone` names a directory, which nobody else could load."""
    if settings and Path(settings["name"]).is_absolute():
        raise InputError(
            f"the frozen backbone {settings['name']} is a local directory; push it first, and then train on"
            " its Hub id or write that id and its commit to `frozen_backbone` in config.json"
        )


def _iter_additions(
    directory: Path, files: ModelFiles, names: Collection[str], prefix: str
) -> Iterator[CommitOperationAdd]:
    """Yield an upload of each file in `names` to `prefix + name`, with local paths removed."""
    base_model = str(files.read_json(ADAPTER_CONFIG_FILE).get("base_model_name_or_path") or "")
    for name in sorted(names):
        content: Path | bytes = directory / name
        config = files.read_json(name) if name in _PATH_KEYS else {}
        path_keys = [key for key in _PATH_KEYS.get(name, ()) if _is_local_path(config.get(key), directory)]
        if path_keys:
            content = json.dumps(config | dict.fromkeys(path_keys), indent=2).encode()
        elif name == CARD_FILE and Path(base_model).is_absolute():  # peft writes that path in its card.
            card = (directory / name).read_bytes()
            content = card.replace(base_model.encode(), Path(base_model).name.encode())
        yield CommitOperationAdd(prefix + name, content)


def _is_local_path(value: object, directory: Path) -> bool:
    """Whether `value` is a path rather than a Hub id.

    A relative path has the syntax of a Hub id, and may have been recorded in another working directory. It is
    therefore also looked up under each parent of `directory`.
    """
    if not (value and isinstance(value, str)):
        return False
    roots = (Path.cwd(), *directory.resolve().parents)
    return not _MODEL_ID.fullmatch(value) or any((root / value).exists() for root in roots)
