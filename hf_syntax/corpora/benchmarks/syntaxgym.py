"""Read SyntaxGym test suites from JSON. Prediction formulas are parsed, and never executed as code."""

import math
import operator
import re
from collections.abc import Callable
from pathlib import PurePath
from typing import Any, NamedTuple

from ...errors import InputError
from ..dependency.sentence import find_text_error
from ..sources import Source, resolve_files
from ..tables import parse_json
from ..text_file import TextFile

_OPERAND = re.compile(r"\(\s*(\d{1,9}|\*)\s*;\s*%([^%]+)%\s*\)|[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
MAX_FORMULA_CHARACTERS = 20_000  # The longest formula of Hu et al. (2020) has under 300.
_CLOSING_BRACKETS = {"[": "]", "(": ")"}


class Region(NamedTuple):
    """A reference to a region of a condition. A `number` of `None` refers to the entire sentence."""

    number: int | None
    condition: str


class _Operator(NamedTuple):
    precedence: int
    operand_type: type
    apply: Callable[[Any, Any], Any]


_OPERATORS = {
    "+": _Operator(3, float, operator.add),
    "-": _Operator(3, float, operator.sub),
    "<": _Operator(2, float, operator.lt),
    ">": _Operator(2, float, operator.gt),
    "=": _Operator(2, float, lambda left, right: math.isclose(left, right, rel_tol=1e-5, abs_tol=1e-3)),
    "&": _Operator(1, bool, operator.and_),
    "|": _Operator(1, bool, operator.or_),
}


class Formula:
    """A prediction about region surprisals, stored in postfix order so that evaluation does not recurse.

    Args:
        text: A formula such as `(2;%match%) < (2;%mismatch%)`.

    Attributes:
        regions: The regions that the formula refers to.

    Raises:
        ValueError: If `text` is too long, or has a syntax error or a type error.
    """

    def __init__(self, text: str) -> None:
        if len(text) > MAX_FORMULA_CHARACTERS:
            raise ValueError(
                f"the formula has {len(text):,} characters; the limit is {MAX_FORMULA_CHARACTERS:,}"
            )
        self._postfix = _convert_to_postfix(text)
        self.regions = {item for item in self._postfix if isinstance(item, Region)}
        self.evaluate(lambda _: 0.0)  # Raises on a type error.

    def evaluate(self, get_surprisal: Callable[[Region], float]) -> bool:
        """Return whether the prediction holds, with `get_surprisal` supplying the value of each region."""
        operand_stack: list[Any] = []
        for item in self._postfix:
            if isinstance(item, str):
                binary_operator, right, left = _OPERATORS[item], operand_stack.pop(), operand_stack.pop()
                if not (
                    isinstance(left, binary_operator.operand_type)
                    and isinstance(right, binary_operator.operand_type)
                ):
                    expected = "numbers" if binary_operator.operand_type is float else "comparisons"
                    raise ValueError(f"`{item}` needs {expected}")
                operand_stack.append(binary_operator.apply(left, right))
            else:
                operand_stack.append(float(get_surprisal(item)) if isinstance(item, Region) else item)
        if not isinstance(operand_stack[0], bool):
            raise ValueError("the formula has no comparison")
        return operand_stack[0]


def _convert_to_postfix(text: str) -> list[Region | float | str]:
    """Convert an infix formula to postfix order with the shunting-yard algorithm."""
    postfix: list[Region | float | str] = []
    operator_stack: list[str] = []  # Also holds the closing bracket that each open bracket expects.
    position, expects_operand = 0, True

    def pop_operators(precedence: int) -> None:
        while (
            operator_stack
            and operator_stack[-1] in _OPERATORS
            and _OPERATORS[operator_stack[-1]].precedence >= precedence
        ):
            postfix.append(operator_stack.pop())

    while position < len(text):
        character, operand = text[position], _OPERAND.match(text, position) if expects_operand else None
        if operand:
            number, condition = operand.groups()
            postfix.append(
                Region(None if number == "*" else int(number), condition) if number else float(operand[0])
            )
            expects_operand = False
        elif expects_operand and character in _CLOSING_BRACKETS:
            operator_stack.append(_CLOSING_BRACKETS[character])
        elif not expects_operand and character in _OPERATORS:
            pop_operators(_OPERATORS[character].precedence)
            operator_stack.append(character)
            expects_operand = True
        elif not character.isspace():
            pop_operators(0)
            if expects_operand or not operator_stack or operator_stack.pop() != character:
                raise ValueError(f"unexpected {character!r} at character {position + 1}")
        position = operand.end() if operand else position + 1
    pop_operators(0)
    if expects_operand or operator_stack:
        raise ValueError("unexpected end of formula")
    return postfix


# Hu et al. (2020) distribute these suites, but exclude them from the score.
_UNSCORED_SUITES = ("fgd-embed3", "fgd-embed4", "nn-nv-rpl")
_FIRST_PREDICTION_SUITES = ("fgd_hierarchy",)  # Its second prediction contradicts its first.

Regions = dict[int, list[str]]  # The words of each region, by ascending region number.
SuiteItem = dict[str, Regions]  # The regions of each condition, by condition name.


class Suite(NamedTuple):
    """A test suite. An item is correct if all `predictions` hold for it."""

    name: str
    predictions: list[Formula]
    items: list[SuiteItem]

    @property
    def scores_first_word(self) -> bool:
        """Whether any prediction depends on the surprisal of the first word of a sentence."""
        return any(
            number in (None, next(region_number for region_number, words in item[condition].items() if words))
            for prediction in self.predictions
            for number, condition in prediction.regions
            for item in self.items
        )


def read_suites(source: Source) -> list[Suite]:
    """Read SyntaxGym suites.

    Args:
        source: A JSON file, or a directory, glob or archive of them.

    Returns:
        The suites. Those that Hu et al. (2020) do not score are omitted, unless there are no others.

    Raises:
        InputError: If a suite is malformed, or two suites have the same name.
    """
    suites: dict[str, Suite] = {}
    for file in resolve_files(source, suffixes=[".json"], open_archives=True):
        suite = _read_suite(file)
        if suites.setdefault(suite.name, suite) is not suite:
            raise InputError(f"{file.name}: a second suite called {suite.name!r}")
    return [suite for suite in suites.values() if suite.name not in _UNSCORED_SUITES] or list(suites.values())


def join_regions(regions: Regions) -> str:
    """Join the words of `regions` into a sentence."""
    return " ".join(word for words in regions.values() for word in words)


def _read_suite(file: TextFile) -> Suite:
    content = parse_json(file.name, file.read_text())
    location = file.name  # JSON is often one line, so errors name the prediction or the item.
    try:
        meta = content.get("meta", {})
        name = str(meta.get("name") or PurePath(file.name).stem)
        if meta.get("metric", "sum") != "sum":
            raise ValueError(f"the metric is {meta['metric']!r}, but regions can only be summed")
        if not (content["predictions"] and content["items"]):
            raise ValueError("a suite needs a prediction and an item")
        predictions, items = [], []
        max_predictions = 1 if name in _FIRST_PREDICTION_SUITES else None
        for number, prediction in enumerate(content["predictions"][:max_predictions], 1):
            location = f"{file.name}, prediction {number}"
            predictions.append(Formula(prediction if isinstance(prediction, str) else prediction["formula"]))
        for number, item in enumerate(content["items"], 1):
            location = f"{file.name}, item {number}"
            items.append(_read_item(item["conditions"], predictions))
    except KeyError as error:
        raise InputError(f"{location}: the key {error} is missing") from error
    except (TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{location}: not a valid SyntaxGym suite ({error})") from error
    except ValueError as error:
        raise InputError(f"{location}: {error}") from error
    return Suite(name, predictions, items)


def _read_item(conditions: list[Any], predictions: list[Formula]) -> SuiteItem:
    item: SuiteItem = {}
    for condition in conditions:
        name = condition["condition_name"]
        regions = sorted(
            (int(region["region_number"]), region["content"].split()) for region in condition["regions"]
        )
        if name in item or len(dict(regions)) < len(regions):
            raise ValueError(f"the condition {name!r}, or one of its regions, is duplicated")
        item[name] = dict(regions)
        if message := find_text_error(join_regions(item[name])):
            raise ValueError(f"in the condition {name!r}, {message}")
    for number, name in (region for prediction in predictions for region in prediction.regions):
        if name not in item:
            raise ValueError(f"a prediction needs the condition {name!r}")
        if number is not None and number not in item[name]:
            raise ValueError(f"a prediction needs region {number} of the condition {name!r}")
    return item
