"""Read training settings from command-line flags, and from a YAML recipe that the flags override."""

import json
from argparse import ArgumentParser
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from itertools import chain
from typing import Any

import yaml
from transformers import HfArgumentParser

from ..corpora.sources import resolve_files
from ..errors import InputError

MAX_NODE_COUNT, MAX_DEPTH = 100_000, 50
_SIZE_LIMIT_MESSAGE = (
    f"the recipe exceeds the limit of {MAX_NODE_COUNT:,} values or {MAX_DEPTH} nesting levels"
)
_NULL_SCALARS = ("", "null", "~")


def build_training_parser(command: str, arguments_class: Any, **parser_options: Any) -> ArgumentParser:
    """Build a parser with one flag per field of `arguments_class`.

    Args:
        command: The subcommand that the usage message shows.
        arguments_class: A `TrainingArguments` subclass.
        **parser_options: Arguments of `ArgumentParser`, such as `exit_on_error`.

    Returns:
        A parser whose namespace has the keyword arguments of `arguments_class`.
    """
    return HfArgumentParser(
        arguments_class,
        prog=f"hf-syntax {command}",
        usage="%(prog)s [RECIPE.yaml] [--SETTING VALUE ...]",
        description=arguments_class.__doc__.partition("\n")[0],
        allow_abbrev=False,
        **parser_options,
    )


def parse_training_arguments(command: str, arguments_class: Any, argv: list[str]) -> Any:
    """Parse the command line of a training subcommand.

    Args:
        command: The subcommand that the usage message shows.
        arguments_class: A `TrainingArguments` subclass.
        argv: An optional recipe path, followed by flags that override the recipe.

    Returns:
        An instance of `arguments_class`.

    Raises:
        InputError: If the recipe or a combination of settings is invalid.
    """
    if argv and not argv[0].startswith("-"):
        recipe = Recipe(argv[0])
        argv = [
            *format_flags(recipe.read_settings(recipe.root, get_setting_names(arguments_class))),
            *argv[1:],
        ]
    settings = vars(build_training_parser(command, arguments_class).parse_args(argv))
    return build_training_arguments(arguments_class, settings)


def build_training_arguments(arguments_class: Any, settings: Mapping[str, Any]) -> Any:
    """Construct `arguments_class` from `settings`, converting its validation errors to `InputError`."""
    try:
        return arguments_class(**settings)
    except ValueError as error:
        raise InputError(str(error)) from error


def get_setting_names(arguments_class: Any) -> list[str]:
    """Return the names of the constructor arguments of the dataclass `arguments_class`."""
    return [field.name for field in fields(arguments_class) if field.init]


def format_flags(settings: Mapping[str, Any]) -> list[str]:
    """Convert settings to command-line flags.

    Args:
        settings: Scalars, lists or dictionaries by setting name.

    Returns:
        The flags. A list becomes several arguments, a dictionary becomes JSON, and a YAML null is omitted.
    """
    flags = []
    for name, value in settings.items():
        if isinstance(value, list):
            flags += [f"--{name}", *map(str, value)]
        elif value not in _NULL_SCALARS:
            flags.append(f"--{name}={json.dumps(value) if isinstance(value, dict) else value}")
    return flags


class Recipe:
    """A YAML file as a node graph, so that errors can report line numbers.

    Scalars remain strings until argparse converts them, because YAML 1.1 would read `no` as a boolean and
    `1e-4` as a string.

    Args:
        path: The location of the file.

    Attributes:
        root: The top-level node, or `None` if the file is empty.

    Raises:
        InputError: If the file is not valid YAML, or exceeds `MAX_NODE_COUNT` or `MAX_DEPTH`.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        with self._convert_yaml_errors():
            text = "\n".join(file.read_text() for file in resolve_files(path))
            self.root = yaml.compose(text, yaml.BaseLoader)
        self._check_size()

    def get_entries(
        self, node: yaml.Node | None, allowed_names: Collection[str] | None = None
    ) -> dict[str, yaml.Node]:
        """Return the value nodes of a mapping node, by key.

        Args:
            node: The mapping node.
            allowed_names: The valid keys. By default any string is valid.

        Raises:
            InputError: If `node` is not a mapping, or a key is invalid or repeated.
        """
        if not isinstance(node, yaml.MappingNode):
            raise self.make_error(node, "expected a mapping of `setting: value` entries")
        value_nodes = {}
        for key_node, value_node in node.value:
            name = key_node.value
            if not isinstance(name, str) or (allowed_names is not None and name not in allowed_names):
                raise self.make_error(key_node, f"unknown setting {self.read_value(key_node)!r}")
            if name in value_nodes:
                raise self.make_error(key_node, f"{name!r} is set twice")
            value_nodes[name] = value_node
        return value_nodes

    def read_settings(self, node: yaml.Node | None, allowed_names: Collection[str]) -> dict[str, Any]:
        """Return the values of the mapping `node` by key. Every key must be in `allowed_names`."""
        return {name: self.read_value(child) for name, child in self.get_entries(node, allowed_names).items()}

    def read_value(self, node: yaml.Node) -> Any:
        """Convert `node` to a string, or to nested lists and dictionaries of strings."""
        with self._convert_yaml_errors():
            return yaml.BaseLoader("").construct_document(node)

    def make_error(self, node: yaml.Node | None, message: str) -> InputError:
        """Create an error that reports `message` at the line of `node`, or at line 1 without a node."""
        return InputError.from_location(self.path, node.start_mark.line + 1 if node else 1, message)

    def _check_size(self) -> None:
        """Limit the expanded size: aliases let a short file describe an exponential or cyclic structure."""
        stack = [(self.root, 0)] if self.root else []
        for _ in range(MAX_NODE_COUNT):
            if not stack:
                return
            node, depth = stack.pop()
            if depth > MAX_DEPTH:
                break
            if isinstance(node, yaml.MappingNode):
                stack += [(child, depth + 1) for child in chain.from_iterable(node.value)]
            elif isinstance(node, yaml.SequenceNode):
                stack += [(child, depth + 1) for child in node.value]
        raise self.make_error(node, _SIZE_LIMIT_MESSAGE)

    @contextmanager
    def _convert_yaml_errors(self) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            raise self.make_error(None, _SIZE_LIMIT_MESSAGE) from None
        except yaml.YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            message = f"not YAML: {getattr(error, 'problem', error)}"
            raise InputError.from_location(self.path, mark.line + 1 if mark else 1, message) from error
