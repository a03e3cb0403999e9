"""Render model cards from the Jinja templates in `templates/`."""

import glob
import json
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import EvalResult, ModelCardData
from jinja2 import Environment, PackageLoader, StrictUndefined

from .markdown import format_code

# From the arguments of `Trainer.create_model_card` to those of `ModelCardData`.
_METADATA_ALIASES = {"finetuned_from": "base_model", "dataset_tags": "datasets", "dataset_name": "datasets"}


class DataUsage(NamedTuple):
    """A row of a card's table of data.

    Attributes:
        purpose: Such as "Training".
        source: A path or Hub id. The card shows no directories.
        parser: The model that produced its trees, if one did.
    """

    purpose: str
    source: str | None
    sentence_count: int
    word_count: int | None = None
    parser: str | None = None


def render_card(
    template_name: str, default_metadata: Mapping[str, Any], metadata: Mapping[str, Any], **context: Any
) -> str:
    """Render a model card.

    Args:
        template_name: A file in `templates/`, without `.md.jinja`.
        default_metadata: Arguments of `ModelCardData`. A `base_model` that is a local path is dropped.
        metadata: Overrides those, except that the `tags` of both are kept. Empty values are ignored.
        **context: The template's variables. It also receives the merged `metadata`.

    Returns:
        Markdown with a YAML header.
    """
    defaults = dict(default_metadata) | {"base_model": get_hub_id(default_metadata.get("base_model"))}
    overrides = {_METADATA_ALIASES.get(key, key): value for key, value in metadata.items() if value}
    tag_lists = (overrides.get("tags") or [], defaults.get("tags") or [])
    tags = [tag for tags in tag_lists for tag in ([tags] if isinstance(tags, str) else tags)]
    fields: dict[str, Any] = defaults | overrides | {"tags": list(dict.fromkeys(["hf-syntax", *tags]))}
    template = _create_environment().get_template(f"{template_name}.md.jinja")
    return (
        re.sub(r"\n{3,}", "\n\n", template.render(metadata=ModelCardData(**fields), **context)).strip() + "\n"
    )


def make_eval_results(
    scores: Mapping[str, Any], metric_names: Iterable[str], source: str | None, digits: int, **fields: Any
) -> list[EvalResult]:
    """Build the `eval_results` metadata.

    Args:
        scores: By metric name.
        metric_names: Those to report, if they are in `scores`.
        source: The evaluation data.
        digits: Decimal places of each value.
        **fields: `task_type`, `dataset_type` and other arguments of `EvalResult`.

    Returns:
        One result for each metric.
    """
    return [
        EvalResult(
            dataset_name=get_public_name(source),
            metric_type=name,
            metric_value=round(scores[name], digits),
            **fields,
        )
        for name in metric_names
        if name in scores
    ]


def get_public_name(source: object) -> str:
    """Return a Hub id unchanged, and a path without its directories, which may be private."""
    path = Path(source := str(source))
    is_path = glob.has_magic(source) or path.is_absolute() or path.exists() or len(path.parts) > 2
    return path.name if is_path else source


def get_hub_id(name: str | None) -> str | None:
    """Return the model `name` if it is a Hub id, and None if it is a local path."""
    return name if name and not Path(name).exists() and get_public_name(name) == name else None


@cache
def _create_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "code": format_code,
        "source": lambda source: format_code(get_public_name(source)),
        "thousands": "{:,}".format,
        "python_string": lambda text: json.dumps(text, ensure_ascii=False),
        "setting": lambda value: "default" if value is None else getattr(value, "value", value),
    }
    return environment
