"""The names of the measures that a `Scorer` reports for each word. docs/measures.md defines them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import InputError

CAUSAL_MEASURES = ("surprisal", "entropy", "hidden_state")
TREE_MEASURES = (
    *("syntactic_surprisal", "lexical_surprisal", "parse_entropy", "action_count", "open_nonterminals"),
    *("attention_entropy", "parses"),
)
PSEUDO_LOG_LIKELIHOOD = "pseudo_log_likelihood"
MEASURES = (*CAUSAL_MEASURES, *TREE_MEASURES, PSEUDO_LOG_LIKELIHOOD)
SCALAR_MEASURES = tuple(name for name in MEASURES if name not in ("hidden_state", "parses"))
# The other measures describe the state after a word.
ADDITIVE_MEASURES = (
    "surprisal",
    "syntactic_surprisal",
    "lexical_surprisal",
    "action_count",
    PSEUDO_LOG_LIKELIHOOD,
)


@dataclass(frozen=True)
class MeasureSettings:
    """The measures to compute.

    Attributes:
        names: Members of `MEASURES`.
        layer: The layer of `hidden_state`. 0 is the embeddings, and -1 the last layer.
        nbest: The maximum number of `parses` for a word.

    Raises:
        InputError: A name is unknown, there is none, or `nbest` is less than 1.
    """

    names: Sequence[str] = ("surprisal",)
    layer: int = -1
    nbest: int = 3

    def __post_init__(self) -> None:
        if not self.names or not set(self.names) <= set(MEASURES):
            raise InputError(f"`measures` ({list(self.names)}) must be one or more of {', '.join(MEASURES)}")
        if self.nbest < 1:
            raise InputError(f"`nbest` ({self.nbest}) must be at least 1")

    def check_supported(self, supported_names: Collection[str], model_name: str) -> None:
        """Raise `InputError` if a measure is not among `supported_names`."""
        if names := [name for name in self.names if name not in supported_names]:
            raise InputError(
                f"{model_name or 'the model'}: no measure {names[0]!r}; this model has"
                f" {', '.join(supported_names)}"
            )

    def select_layer[Layer](self, layers: Sequence[Layer]) -> Layer:
        """Return the element of `layers`, the embeddings and each layer's output, that `layer` selects."""
        if not -len(layers) <= self.layer < len(layers):
            raise InputError(f"`layer` ({self.layer}) must be from {-len(layers)} to {len(layers) - 1}")
        return layers[self.layer]


def normalize_measure_names(names: str | Iterable[str]) -> tuple[str, ...]:
    """Convert one name or several to a tuple without duplicates."""
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))


def aggregate_measure(name: str, values: Sequence[Any]) -> Any:
    """Return the measure of consecutive words, given that of each: their sum, or the last value."""
    return sum(values) if name in ADDITIVE_MEASURES else values[-1]
