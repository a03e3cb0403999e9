"""The settings of word-synchronous beam search."""

from dataclasses import dataclass, replace

from ...errors import InputError


@dataclass(frozen=True)
class BeamSettings:
    """The settings of word-synchronous beam search.

    Attributes:
        beam: The number of hypotheses that are retained after each action.
        word_beam: The number of hypotheses that are retained after each word.
        fast_track: The number of hypotheses that may generate the next word after each action, even if they
            rank outside `beam`.
        max_openings: The maximum number of opening nonterminals before one word.

    Raises:
        InputError: `fast_track` is negative, or another setting is less than 1.
    """

    beam: int = 100
    word_beam: int = 10
    fast_track: int = 5
    max_openings: int = 8

    def __post_init__(self) -> None:
        for name, minimum in (("beam", 1), ("word_beam", 1), ("fast_track", 0), ("max_openings", 1)):
            if (value := getattr(self, name)) < minimum:
                raise InputError(f"`{name}` ({value}) must be at least {minimum}")

    def __str__(self) -> str:
        return f"a beam of {self.beam}/{self.word_beam}/{self.fast_track}"

    @classmethod
    def for_word_measures(cls, has_lookahead: bool, **options: int) -> BeamSettings:
        """Return the settings for the values of single words, which need parses that were improbable before.

        Args:
            has_lookahead: Whether the search knows the next word when it prunes, as with a frozen backbone.
                Otherwise `word_beam` and `fast_track` default to `beam`.
            **options: Fields that are set.
        """
        beam = options.get("beam", cls.beam)
        return cls(**options if has_lookahead else {"word_beam": beam, "fast_track": beam} | options)

    def widen_for_nbest(self, tree_count: int) -> BeamSettings:
        """Return settings whose beams are wide enough to return `tree_count` trees."""
        return replace(self, beam=max(self.beam, tree_count), word_beam=max(self.word_beam, tree_count))
