"""Split the input's words into a model's words, and convert the scores of those back."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from ..corpora.constituency.brackets import ActionType, format_tree, parse_tree
from ..corpora.conventions import WordConventions
from ..corpora.dependency.sentence import find_text_error
from ..corpora.parser_input import SentenceWords, split_segments
from ..corpora.spacing import detokenize_words, join_words, segment_words
from ..errors import InputError
from .measures import aggregate_measure
from .span_parser import ScoredTree, restore_word_forms
from .word_scorers import WordScores


class SurprisalOutput(NamedTuple):
    """The scores of one sentence.

    Attributes:
        words: The sentence, split at white space, or with a dictionary if its script has no spaces.
        surprisals: The surprisal of each word, in bits. For a masked language model, it is the negative
            pseudo-log-likelihood.
        total: The surprisal of the sentence, in bits. For a SET or one of its baselines, it includes the end
            of the sentence: the final closing nonterminals, or `</s>`.
        trees: The trees in the final beam, best first, with their log-probabilities in nats. Empty for a
            model that does not generate trees.
        measures: For each of the scorer's measures, its value at each word.
    """

    words: list[str]
    surprisals: list[float]
    total: float
    trees: Sequence[ScoredTree]
    measures: dict[str, list[Any]]


class SplitSentence(NamedTuple):
    """A sentence, split into the words that are reported and into the words that the model reads."""

    input_words: list[str]
    model_words: SentenceWords
    model_word_counts: list[int]  # For each input word: "Don't" is two words in a treebank.


def split_sentence(
    sentence: str | tuple[str, ...], conventions: WordConventions | None, language: str, *, pretokenized: bool
) -> SplitSentence:
    """Validate and split a sentence, which is a string or a tuple of its words."""
    text = sentence if isinstance(sentence, str) else " ".join(sentence)
    if message := find_text_error(text):
        raise InputError(f"{text[:40]!r}: {message}")
    words = text.split() if isinstance(sentence, str) else list(sentence)
    if pretokenized:
        return SplitSentence(
            words, SentenceWords.from_tokens(words, detokenize_words(words)), [1] * len(words)
        )
    segments = segment_words(text) if isinstance(sentence, str) else join_words(words)
    if isinstance(sentence, str):  # The output repeats the input's characters, which may not be in NFC.
        words = [segment.removeprefix(" ") for segment in segments]
    return SplitSentence(words, *split_segments(segments, conventions, language))


def make_output(sentence: SplitSentence, scores: WordScores, measure_names: Sequence[str]) -> SurprisalOutput:
    """Convert the scores of the model's words to those of the input's words."""
    ranges = list(pairwise(accumulate(sentence.model_word_counts, initial=0)))
    surprisals = [_convert_to_bits(sum(scores.word_log_probs[start:end])) for start, end in ranges]
    measures: dict[str, list[Any]] = {
        name: surprisals
        if name == "surprisal"
        else [aggregate_measure(name, scores.measures[name][start:end]) for start, end in ranges]
        for name in measure_names
    }
    if "parses" in measures and sentence.model_words.forms != sentence.model_words.normalized:
        for parses, (_, end) in zip(measures["parses"], ranges, strict=True):
            for parse in parses:
                parse["tree"] = _replace_last_words(parse["tree"], sentence.model_words.forms[:end])
    trees = restore_word_forms(scores.trees, sentence.model_words)
    return SurprisalOutput(
        sentence.input_words, surprisals, _convert_to_bits(scores.sentence_log_prob), trees, measures
    )


def _replace_last_words(tree: str, words: Sequence[str]) -> str:
    """Replace the leaves of an incomplete `tree` with as many of the last `words`."""
    actions, replacements = parse_tree(tree, allow_incomplete=True), reversed(words)
    replaced = [
        action._replace(text=next(replacements)) if action.type is ActionType.WORD else action
        for action in reversed(actions)
    ]
    return format_tree(reversed(replaced))


def _convert_to_bits(log_prob: float) -> float:
    """Convert a log-probability in nats to a surprisal in bits."""
    return -log_prob / math.log(2)
