"""Determine the language whose segmentation rules apply to a model's input."""

import re
from importlib.util import find_spec
from pathlib import PurePath
from typing import Any

lazy import spacy

from .hub import is_hub_id
from .listing import list_files
from .segmentation import MULTILINGUAL

DEFAULT_LANGUAGE = "en"
_UD_FILE_NAME = re.compile(r"([a-z]{2,3})_[a-z0-9]+-ud-")
_UD_CONFIG_NAME = re.compile(r".*universal[-_]dependencies:([a-z]{2,3})_")


def get_model_language(config: Any, language: str | None = None) -> str:
    """Return `language` if it is set, and otherwise the language that training saved in `config`."""
    return language or getattr(config, "syntax_language", None) or DEFAULT_LANGUAGE


def infer_treebank_language(location: str) -> str | None:
    """Infer a language from Universal Dependencies names, such as `de_gsd-ud-train.conllu`.

    Args:
        location: A file, directory, glob, archive or Hub dataset id.

    Returns:
        A spaCy language code; `MULTILINGUAL` if there are several languages or spaCy does not support the
        language; or `None` if no name follows the convention.
    """
    if is_hub_id(location):
        matches = [_UD_CONFIG_NAME.match(location)]
    else:
        matches = [_UD_FILE_NAME.match(PurePath(file.name).name) for file in list_files(location)]
    codes = {match[1] for match in matches if match}
    if not codes or codes == {DEFAULT_LANGUAGE}:
        return next(iter(codes), None)
    if len(codes) > 1:
        return MULTILINGUAL
    (code,) = codes
    if find_spec(f"spacy.lang.{code}"):
        return code
    return spacy.util.find_matching_language(code) or MULTILINGUAL
