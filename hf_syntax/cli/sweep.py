"""Train and evaluate every trial of a recipe's grid, and write a report. Run it again to resume."""

import shlex
from argparse import ArgumentParser
from functools import partial
from pathlib import Path

from ..errors import InputError
from . import prepare_process
from .process import limit_kernel_cache
lazy from ..workflows.sweep.report import write_report
lazy from ..workflows.sweep.runner import collect_results, run_trials
lazy from .sweep_recipe import SweepRecipe, get_training_argv


def run_command(argv: list[str]) -> None:
    """Run `hf-syntax sweep` with the arguments in `argv`, and print the path of the report."""
    parser = _build_parser()
    args = parser.parse_intermixed_args(argv)
    for assignment in args.variables:
        if "=" not in assignment:
            parser.error(f"expected NAME=VALUE, got {assignment!r}")
    variables = dict(assignment.split("=", 1) for assignment in args.variables)
    output_directory = args.output_dir or Path("runs", Path(args.recipe).stem)

    trials = SweepRecipe(args.recipe, variables).build_trials(output_directory)
    if args.dry_run:
        for trial in trials:
            print("hf-syntax", shlex.join(get_training_argv(trial)))
        return

    errors = {}
    if not args.report_only:
        has_glue = any(job.argv[0] == "glue" for trial in trials for job in trial.evaluations.values())
        errors = run_trials(trials, initializer=partial(_prepare_trial_process, has_glue))
    results, unfinished_trials = collect_results(trials, errors)
    print(write_report(results, unfinished_trials, output_directory))
    if errors:
        raise InputError(f"{len(errors)} of {len(trials)} trials failed; the report lists the errors")


def _build_parser() -> ArgumentParser:
    parser = ArgumentParser("hf-syntax sweep", description=__doc__)
    parser.add_argument("recipe", help="YAML file that defines the grid and the evaluations")
    parser.add_argument(
        "variables", nargs="*", metavar="NAME=VALUE", help="overrides an entry of the recipe's `variables`"
    )
    parser.add_argument(
        "--output_dir", type=Path, help="directory for models and results (default: runs/RECIPE_NAME)"
    )
    mode_group = parser.add_mutually_exclusive_group()
    mode_group.add_argument(
        "--dry_run", action="store_true", help="print the training command of each trial, and exit"
    )
    mode_group.add_argument(
        "--report_only", action="store_true", help="write the report from existing results, and exit"
    )
    return parser


def _prepare_trial_process(has_glue: bool) -> None:
    prepare_process()
    if has_glue:
        # The limit must precede training, whose first matrix product creates the cache.
        limit_kernel_cache()
