"""Upload a saved model directory to the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from huggingface_hub.utils import httpx

from ..errors import InputError
from ..models.files import ModelFiles
from ..models.hub import upload_model


def push_directory(directory: str | Path, repo_id: str, **upload_options: Any) -> CommitInfo:
    """Upload the weights, config, tokenizer and model card in `directory`, and no other files.

    Args:
        directory: A directory with a saved model.
        repo_id: The Hub repository, which is created if it does not exist.
        **upload_options: Arguments of `upload_model`, such as `private` and `revision`.

    Returns:
        The commit that contains the model.

    Raises:
        InputError: If `directory` contains no valid model, or the upload fails.
    """
    files = ModelFiles.from_directory(Path(directory))
    if not files.weights:
        raise InputError(f"{directory}: not a model directory with safetensors weights")
    if "config.json" in files.network and not files.read_json("config.json"):
        raise InputError(f"{Path(directory, 'config.json')}: not a JSON object")
    try:
        return upload_model(directory, repo_id, **upload_options)
    except (httpx.HTTPError, ValueError) as error:
        raise InputError(f"the push to {repo_id} failed: {error}") from error
