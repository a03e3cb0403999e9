"""Expand a sweep recipe into trials. All settings are parsed here, before any trial starts."""

import shlex
from argparse import ArgumentError
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import product
from math import prod
from pathlib import Path
from string import Template
from typing import Any

import yaml

from ..errors import InputError
from ..workflows.sweep.trial import Job, Trial, format_trial_name
from . import evaluate
from .recipes import Recipe, build_training_parser, format_flags, get_setting_names
from .train import WORKFLOW_LOADERS

MAX_TRIAL_COUNT = 10_000
_SECTIONS = ("command", "variables", "recipe", "settings", "grid", "evaluations", "checkpoints")
_CHECKPOINT_MODES = ("final", "all", "all, then delete")
# A sweep manages its directories and checkpoints, so a recipe may not set these.
_RESERVED_SETTINGS = {
    "output_dir",
    "overwrite",
    "resume_from_checkpoint",
    "save_total_limit",
    "save_only_model",
}
_BENCHMARKS_WITH_BASELINE = ("glue", "keyphrases")
# With these options a parser raises `ArgumentError` and never exits.
_PARSER_OPTIONS = {"exit_on_error": False, "add_help": False}

type Settings = dict[str, Any]


class SweepRecipe(Recipe):
    """A recipe with a grid of training settings, and the evaluations to run on each trained model.

    Args:
        path: The location of the YAML file.
        variables: Values that override the recipe's `variables` section.

    Raises:
        InputError: If a section is invalid, or `variables` has a name that the recipe does not define.
    """

    def __init__(self, path: str, variables: Mapping[str, str]) -> None:
        super().__init__(path)
        self.variables: dict[str, str] = {}
        self.sections = self.get_entries(self.root, _SECTIONS)
        self.command = self._read_choice("command", tuple(WORKFLOW_LOADERS))
        self.workflow = WORKFLOW_LOADERS[self.command]()
        self.setting_names = set(get_setting_names(self.workflow.arguments_class)) - _RESERVED_SETTINGS

        defaults = {name: str(node.value) for name, node in self._get_section("variables").items()}
        if unknown_names := variables.keys() - defaults.keys():
            raise InputError(
                f"{path}: unknown variable {min(unknown_names)!r}; the recipe defines"
                f" {', '.join(defaults) or 'none'}"
            )
        self.variables = defaults | dict(variables)

    def build_trials(self, output_directory: Path) -> list[Trial]:
        """Create one trial per point of the grid, without writing any file.

        Args:
            output_directory: The output directory of the sweep.

        Returns:
            The trials, with the last axis varying fastest.

        Raises:
            InputError: If the settings of a trial or the arguments of an evaluation cannot be parsed.
        """
        checkpoint_mode = self._read_choice("checkpoints", _CHECKPOINT_MODES)
        parser = build_training_parser(self.command, self.workflow.arguments_class, **_PARSER_OPTIONS)
        evaluations_by_baseline: dict[str | None, dict[str, Job]] = {}
        trials = []
        for labels, settings in self._iter_grid():
            flags = format_flags(settings)
            try:
                parsed_settings = vars(parser.parse_args(flags))
            except ArgumentError as error:
                raise InputError(f"{self.path}: {format_trial_name(labels)}: {error}") from error
            training = Job(
                [self.command, *flags], partial(self.workflow.run_with_settings, **parsed_settings)
            )

            baseline = parsed_settings["model"] if self.command == "train-encoder" else None
            if baseline not in evaluations_by_baseline:
                evaluations_by_baseline[baseline] = self._build_evaluations(baseline, output_directory)
            trials.append(
                Trial(
                    output_directory,
                    labels,
                    training,
                    evaluations_by_baseline[baseline],
                    evaluate_checkpoints=checkpoint_mode != "final",
                    keep_checkpoints=checkpoint_mode == "all",
                )
            )
        return trials

    def read_value(self, node: yaml.Node) -> Any:
        """Convert `node` as `Recipe` does, and substitute variables in a string or in a list's items."""
        value = super().read_value(node)
        if isinstance(value, list):
            return [self._substitute_variables(str(item), node) for item in value]
        return self._substitute_variables(value, node) if isinstance(value, str) else value

    def _substitute_variables(self, text: str, node: yaml.Node) -> str:
        try:
            return Template(text).substitute(self.variables)
        except (KeyError, ValueError) as error:
            message = f"undefined variable: {error}; write $$ for a literal dollar sign"
            raise self.make_error(node, message) from error

    def _get_section(self, name: str) -> dict[str, yaml.Node]:
        return self.get_entries(self.sections[name]) if name in self.sections else {}

    def _read_choice(self, name: str, choices: tuple[str, ...]) -> str:
        """Return the scalar section `name`, which defaults to the first of `choices`."""
        if not (node := self.sections.get(name)):
            return choices[0]
        if node.value not in choices:
            raise self.make_error(node, f"{name} must be one of {choices}, got {self.read_value(node)!r}")
        return node.value

    def _iter_grid(self) -> Iterator[tuple[dict[str, str], Settings]]:
        """Yield the label on each axis, and the complete training settings, of every grid point."""
        shared_settings = self._read_shared_settings()
        axes = {name: self._read_axis(name, node) for name, node in self._get_section("grid").items()}
        trial_count = prod(map(len, axes.values()))
        if not 0 < trial_count <= MAX_TRIAL_COUNT:
            message = f"the grid has {trial_count:,} trials; expected 1 to {MAX_TRIAL_COUNT:,}"
            raise self.make_error(self.sections["grid"], message)

        for point in product(*axes.values()):
            labels = dict(zip(axes, point, strict=True))
            settings = dict(shared_settings)
            for axis, label in labels.items():
                settings |= axes[axis][label]
            if settings.get("save_strategy") == "no":
                raise InputError(
                    f"{self.path}: save_strategy=no is not supported; a sweep reads scores from checkpoints"
                )
            if "metric_for_best_model" in settings:
                # The report attributes the final model to the best step, so it must have that step's weights.
                settings["load_best_model_at_end"] = "true"
            yield labels, settings

    def _read_shared_settings(self) -> Settings:
        """Return the settings of the training recipe in `recipe`, overridden by those in `settings`."""
        settings: Settings = {}
        if node := self.sections.get("recipe"):
            base_recipe = Recipe(str(Path(self.path).parent / str(self.read_value(node))))
            settings |= base_recipe.read_settings(base_recipe.root, self.setting_names)
        if node := self.sections.get("settings"):
            settings |= self.read_settings(node, self.setting_names)
        return settings

    def _read_axis(self, name: str, node: yaml.Node) -> dict[str, Settings]:
        """Return an axis's settings by label. It has either named groups of settings, or values of `name`."""
        if isinstance(node, yaml.MappingNode):
            groups = self.get_entries(node)
            return {label: self.read_settings(group, self.setting_names) for label, group in groups.items()}
        if name not in self.setting_names:
            raise self.make_error(node, f"unknown setting {name!r}")
        value_nodes = node.value if isinstance(node, yaml.SequenceNode) else [node]
        values = [self.read_value(value_node) for value_node in value_nodes]
        return {" ".join(value) if isinstance(value, list) else str(value): {name: value} for value in values}

    def _build_evaluations(self, baseline: str | None, output_directory: Path) -> dict[str, Job]:
        """Parse the `evaluations` section. Benchmarks that accept a baseline default to `baseline`."""
        parser = evaluate.build_parser(**_PARSER_OPTIONS)
        jobs = {}
        for name, node in self._get_section("evaluations").items():
            argv = self._split_arguments(node)
            default_flags = []
            if baseline and argv and argv[0] in _BENCHMARKS_WITH_BASELINE:
                # All trials share one cache directory, so that the baseline is evaluated only once.
                default_flags = format_flags(
                    {"baseline": baseline, "seeds": 1, "output_dir": output_directory / "downstream"}
                )
            try:
                # Later flags take precedence. The trial passes the real `model` when it calls the job.
                args = parser.parse_args([*argv[:1], *default_flags, *argv[1:], "--model=placeholder"])
            except ArgumentError as error:
                raise self.make_error(node, str(error)) from error
            jobs[name] = Job(argv, evaluate.bind_benchmark(args))
        return jobs

    def _split_arguments(self, node: yaml.Node) -> list[str]:
        """Split a command line, and then substitute variables, so that their values may contain spaces."""
        try:
            arguments = shlex.split(str(node.value))
        except ValueError as error:
            raise self.make_error(node, str(error)) from error
        return [self._substitute_variables(argument, node) for argument in arguments]


def get_training_argv(trial: Trial) -> list[str]:
    """Return the arguments of the `hf-syntax` command that is equivalent to the training of `trial`."""
    return [*trial.training.argv, *format_flags(trial.training_overrides)]
