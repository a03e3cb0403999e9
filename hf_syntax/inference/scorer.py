"""Compute the surprisal and other measures of each word of a text, with any language model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, tee
from typing import Any, Literal, Self, get_args

from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
lazy import pandas

from ..corpora.constituency.given_trees import GivenTrees
from ..corpora.conventions import WordConventions
from ..corpora.languages import get_model_language
from ..corpora.parser_input import SentenceWords
from ..corpora.sources import Source
from ..corpora.table_layout import TableLayout
from ..errors import InputError
from ..models.loading import ModelKind, check_is_causal, check_model_kind, load_model
from ..models.pretrained import HUB_OPTIONS
from ..models.set.configuration_set import SETConfig
from ..packaged import PACKAGED_MODEL
from ..utils.distributed import distributed_map
from ..utils.progress import track_progress
from .causal_lm_scorer import CausalLMWordScorer
from .input_words import SplitSentence, SurprisalOutput, make_output, split_sentence
from .masked_lm_scorer import MaskedLMWordScorer
from .measures import (
    CAUSAL_MEASURES,
    PSEUDO_LOG_LIKELIHOOD,
    TREE_MEASURES,
    MeasureSettings,
    normalize_measure_names,
)
from .search.settings import BeamSettings
from .sequence_scorer import SequenceWordScorer
from .table_scoring import score_dataframe
from .tree_scorer import TreeWordScorer
from .word_scorers import WordDocument, WordScorer, WordScores
from .word_windows import score_in_windows

ContextScope = Literal["sentence", "document"]


class Scorer:
    """Computes word surprisals with a SET, one of its baselines, or any Hugging Face causal language model.

    A model that generates trees gives the probability of a word as a sum over trees, which word-synchronous
    beam search estimates. Other models give exact probabilities.

    Args:
        model: A causal language model or, for `pseudo_log_likelihood`, a masked one. It is used on its
            current device and in its current dtype.
        tokenizer: The model's tokenizer.
        word_boundaries: Whether to apply the word-boundary correction, which counts the probability that a
            word has ended toward that word instead of the next one.
        pretokenized: Whether the input is already tokenized and normalized as the model's treebank is.
        language: The language code that selects the word tokenization rules. Defaults to the language that is
            saved with the model.
        measures: The names of the values to compute for each word, such as `"entropy"` and `"action_count"`.
        layer: The layer of the measure `hidden_state`. 0 is the embeddings.
        nbest: The maximum number of trees for a word in the measure `parses`.
        **beam_options: `beam`, `word_beam`, `fast_track` and `max_openings`, as in `BeamSettings`. They have
            no effect on a model that does not generate trees. Without a frozen backbone, `word_beam` and
            `fast_track` default to `beam`.

    Raises:
        InputError: The model does not support a measure, or an option is out of range.

    Examples:
        >>> from hf_syntax import Scorer
        >>> from transformers import AutoModelForCausalLM, AutoTokenizer
        >>> model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        >>> scorer = Scorer(model, AutoTokenizer.from_pretrained("distilbert/distilgpt2"))
        >>> (output,) = scorer.surprisal("The market rose.")
        >>> output.words
        ['The', 'market', 'rose.']
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        *,
        word_boundaries: bool = True,
        pretokenized: bool = False,
        language: str | None = None,
        measures: str | Iterable[str] = "surprisal",
        layer: int = -1,
        nbest: int = 3,
        **beam_options: int,
    ) -> None:
        has_lookahead = bool(getattr(model.config, "frozen_backbone", None))
        self.beam_settings = BeamSettings.for_word_measures(has_lookahead, **beam_options)
        self.measures = MeasureSettings(normalize_measure_names(measures), layer, nbest)
        self.model = model
        self.tokenizer = tokenizer
        self.word_boundaries = word_boundaries
        self.pretokenized = pretokenized
        self.language = get_model_language(model.config, language)
        self.is_set_model = isinstance(model.config, SETConfig)
        self.has_trees = self.is_set_model and model.config.has_trees
        self.conventions = (
            WordConventions.from_config_or_tokenizer(tokenizer)
            if self.is_set_model and not pretokenized
            else None
        )
        self.is_masked_model = PSEUDO_LOG_LIKELIHOOD in self.measures.names
        if self.is_masked_model:
            check_model_kind(model.config, ModelKind.MASKED_LM)
        elif not self.is_set_model:
            check_is_causal(model)
        self.word_scorer = self._build_word_scorer()

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str] = PACKAGED_MODEL,
        device: str | None = None,
        dtype: str = "float32",
        **options: Any,
    ) -> Self:
        """Load a model and its tokenizer from safetensors, without running remote code.

        Args:
            name: A model directory or a Hub id. Defaults to the packaged English SET, whose backbone is
                downloaded on first use.
            device: Such as `"cpu"` or `"cuda:1"`. Defaults to an accelerator, if one is available.
            dtype: The dtype to load the weights in, regardless of the checkpoint's.
            **options: The keyword arguments of `Scorer`, and Hub options such as `revision` and `token`.

        Returns:
            A scorer for the model.

        Raises:
            InputError: The checkpoint is not a causal language model, or cannot be loaded.

        Examples:
            >>> from hf_syntax import Scorer
            >>> scorer = Scorer.from_pretrained("runs/set", beam=20, word_beam=5)
        """
        hub_options = {key: options.pop(key) for key in HUB_OPTIONS if key in options}
        measures = normalize_measure_names(options.pop("measures", "surprisal"))
        kind = ModelKind.MASKED_LM if PSEUDO_LOG_LIKELIHOOD in measures else ModelKind.CAUSAL_LM
        model, tokenizer = load_model(os.fspath(name), kind, device, dtype, hub_options=hub_options)
        return cls(model, tokenizer, measures=measures, **options)

    @property
    def protocol(self) -> dict[str, str]:
        """The settings that the scores depend on. Their defaults are the same for every type of model.

        Examples:
            >>> from hf_syntax import Scorer
            >>> Scorer.from_pretrained("distilbert/distilgpt2").protocol["word_boundaries"]
            'corrected'
        """
        if self.is_masked_model:
            return {"masking": "within-word", "spacing": "natural", "dtype": self._dtype_name}
        return {
            "start_token": "always",
            "spacing": "natural",
            "word_boundaries": "corrected" if self.word_boundaries else "uncorrected",
            "dtype": self._dtype_name,
        }

    @property
    def _dtype_name(self) -> str:
        return str(self.model.dtype).removeprefix("torch.")

    def surprisal(
        self, sentences: str | Iterable[str], context: ContextScope = "sentence", trees: Source | None = None
    ) -> list[SurprisalOutput]:
        """Compute the surprisal of each word of `sentences`.

        Args:
            sentences: One sentence, or an iterable of sentences such as a column of a data frame.
            context: With `"sentence"`, the sentences are independent. With `"document"`, each is conditioned
                on the preceding ones.
            trees: A treebank with gold or n-best trees of every sentence, which replace the search.

        Returns:
            One `SurprisalOutput` for each sentence, in the order of the input.

        Raises:
            TypeError: `sentences` contains a value that is not a string.
            InputError: A sentence is empty or too long, or the model does not support the `context`.

        Examples:
            >>> from hf_syntax import Scorer
            >>> scorer = Scorer.from_pretrained("runs/set", beam=20, word_beam=5)
            >>> (output,) = scorer.surprisal(["Don't go, she said."])
            >>> output.words, len(output.surprisals)
            (["Don't", 'go,', 'she', 'said.'], 4)
            >>> best_tree = output.trees[0].tree
        """
        texts = convert_to_texts(sentences, "sentences")
        self.check_context(context)
        given_trees = self._read_trees(trees)
        if context == "sentence":
            return self.score_sentences(texts, trees=given_trees)
        return list(self.stream([texts], given_trees))

    def score_table(
        self,
        dataframe: pandas.DataFrame,
        *,
        measures: str | Iterable[str] | None = None,
        context: ContextScope = "sentence",
        trees: Source | None = None,
        **columns: Any,
    ) -> pandas.DataFrame:
        """Compute the measures of a table of sentences, words or regions, as `hf-syntax surprisal` does.

        Args:
            dataframe: The table. It is not modified.
            measures: Defaults to the scorer's.
            context: As in `surprisal`.
            trees: As in `surprisal`.
            **columns: `column`, `word_column`, `sentence_column`, `document_column`, `index_column`,
                `region_column` and `region_columns`, as the flags of the command. A list names several.

        Returns:
            For words, a copy of `dataframe` with a column for each measure. For regions, one row for each
            region, and for sentences one for each word.

        Raises:
            TypeError: `dataframe` is not a DataFrame, or an argument is unknown.
            InputError: A column is missing, or the rows do not determine a text.

        Examples:
            >>> import pandas as pd
            >>> from hf_syntax import Scorer
            >>> words = pd.DataFrame({"word": ["Dogs", "bark.", "They", "do."], "time": [310, 350, 290, 330]})
            >>> scorer = Scorer.from_pretrained("distilbert/distilgpt2")
            >>> list(scorer.score_table(words, word_column="word", measures=["surprisal", "entropy"]))
            ['word', 'time', 'sentence_id', 'word_id', 'surprisal', 'entropy']
        """
        self.check_context(context)
        scorer = self
        if measures is not None:
            scorer = copy(self)
            scorer.measures = replace(self.measures, names=normalize_measure_names(measures))
            scorer.word_scorer = scorer._build_word_scorer()
        given_trees = self._read_trees(trees)
        return score_dataframe(scorer, dataframe, TableLayout(**columns), context, given_trees)

    def stream(
        self, documents: Iterable[Sequence[str | tuple[str, ...]]], trees: Source | GivenTrees | None = None
    ) -> Iterator[SurprisalOutput]:
        """Score documents lazily, with memory that does not depend on their number.

        Args:
            documents: Each is a list of sentences. A sentence is conditioned on the preceding sentences of
                its document. It is a string, or a tuple of its words.
            trees: As in `surprisal`.

        Yields:
            One `SurprisalOutput` for each sentence, in the order of the input.

        Raises:
            TypeError: `documents` is a string, or a sentence is not one.
            InputError: A sentence is empty or too long, or the model does not support documents.

        Examples:
            >>> from hf_syntax import Scorer
            >>> scorer = Scorer.from_pretrained("distilbert/distilgpt2")
            >>> for output in scorer.stream([["Dogs bark.", "They do."], ["It rained."]]):
            ...     print(output.words)
            ['Dogs', 'bark.']
            ['They', 'do.']
            ['It', 'rained.']
        """
        if isinstance(documents, str):
            raise TypeError("`documents` must be an iterable of lists of sentences, not str")
        given_trees = self._read_trees(trees)
        input_documents, output_documents = tee(filter(None, map(self._split_document, documents)))
        sentence_scores = self.score_model_inputs(
            [self.get_model_input(sentence.model_words, given_trees) for sentence in document]
            for document in input_documents
        )
        for sentence, scores in zip(chain.from_iterable(output_documents), sentence_scores, strict=True):
            yield make_output(sentence, scores, self.measures.names)

    def score_model_inputs(self, documents: Iterable[WordDocument]) -> Iterator[WordScores]:
        """Run `word_scorer`, in windows if its model cannot read a complete document."""
        config = self.model.config
        if not (self.is_set_model and config.backbone):
            return self.word_scorer.score_documents(documents)
        tokenizer: Any = self.tokenizer
        return score_in_windows(
            self.word_scorer, documents, lambda word: len(tokenizer.pieces(word)), config.max_pieces
        )

    def score_sentences(
        self, texts: Sequence[str], *, trees: GivenTrees | None = None, progress: bool = False
    ) -> list[SurprisalOutput]:
        """Score independent sentences. Inside `enable_distributed_map`, they are sharded across processes.

        Args:
            texts: The sentences. Duplicates are scored once.
            trees: If set, these replace the search.
            progress: Whether to show a progress bar.

        Returns:
            One `SurprisalOutput` for each sentence, in the order of the input.
        """

        def score_shard(shard: Sequence[str]) -> Iterable[SurprisalOutput]:
            return track_progress(self.stream(([text] for text in shard), trees), len(shard), progress)

        unique_texts = sorted(set(texts))  # Sorting puts sentences with a common prefix in the same batch.
        outputs = dict(zip(unique_texts, distributed_map(score_shard, unique_texts), strict=True))
        return [outputs[text] for text in texts]

    def get_model_input(self, words: SentenceWords, trees: GivenTrees | None = None) -> list[str]:
        """Return the words as `word_scorer` takes them, with their `trees` if there are any."""
        if isinstance(self.word_scorer, TreeWordScorer):
            model_input = self.word_scorer.get_model_input(words)
            model_input.trees = trees.project_trees(words.forms) if trees else ()
            return model_input
        return words.normalized if self.is_set_model else words.segments

    def copy_without_start_token(self) -> Self:
        """Return a scorer for SyntaxGym's published protocol, in which GPT-2's first token is not scored.

        A SET and its baselines always have a start token.
        """
        scorer = copy(self)
        if isinstance(self.word_scorer, CausalLMWordScorer):
            scorer.word_scorer = self.word_scorer.copy_without_start_token()
        return scorer

    def check_context(self, context: str) -> None:
        """Raise `InputError` unless `context` is a `ContextScope` that the model supports."""
        if context not in get_args(ContextScope):
            raise InputError(f"`context` must be 'sentence' or 'document', not {context!r}")
        if context == "document":
            self.check_supports_documents()

    def check_supports_trees(self) -> None:
        """Raise `InputError` if the model cannot score given trees."""
        if not self.has_trees:
            raise InputError(
                f"{self.model.name_or_path or 'the model'}: `trees` requires a model that generates trees"
            )

    def check_supports_documents(self) -> None:
        """Raise `InputError` if the model cannot condition a sentence on preceding sentences."""
        config = self.model.config
        if self.is_set_model and not (config.trained_on_documents or config.frozen_backbone):
            raise InputError(
                f"{self.model.name_or_path or 'the model'}: trained on single sentences, so `context`"
                " cannot be 'document'. Use 'sentence', or continue training with `train-lm --documents`"
            )

    def _read_trees(self, trees: Source | GivenTrees | None) -> GivenTrees | None:
        if trees is None:
            return None
        self.check_supports_trees()
        return trees if isinstance(trees, GivenTrees) else GivenTrees.from_source(trees)

    def _build_word_scorer(self) -> WordScorer:
        model, tokenizer, measures = self.model, self.tokenizer, self.measures
        if self.is_masked_model:
            measures.check_supported([PSEUDO_LOG_LIKELIHOOD], model.name_or_path)
            return MaskedLMWordScorer(model, tokenizer)
        measures.check_supported(CAUSAL_MEASURES + TREE_MEASURES * self.has_trees, model.name_or_path)
        if "hidden_state" in measures.names:
            measures.select_layer(range(model.config.get_text_config().num_hidden_layers + 1))
        options: dict[str, Any] = {"word_boundaries": self.word_boundaries, "measures": measures}
        if self.has_trees:
            return TreeWordScorer(model, tokenizer, self.beam_settings, **options)
        return (SequenceWordScorer if self.is_set_model else CausalLMWordScorer)(model, tokenizer, **options)

    def _split_document(self, document: Sequence[str | tuple[str, ...]]) -> list[SplitSentence]:
        has_words = isinstance(document, list | tuple) and all(isinstance(words, tuple) for words in document)
        sentences = document if has_words else convert_to_texts(document, "document")
        if len(sentences) > 1:
            self.check_supports_documents()
        return [
            split_sentence(sentence, self.conventions, self.language, pretokenized=self.pretokenized)
            for sentence in sentences
        ]


def list_supported_measures(config: PreTrainedConfig) -> tuple[str, ...]:
    """Return the measures of a model with this `config`. The first is its measure of a word's probability."""
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False):
        return (PSEUDO_LOG_LIKELIHOOD,)
    return CAUSAL_MEASURES + TREE_MEASURES * (isinstance(config, SETConfig) and config.has_trees)


def convert_to_texts(value: Any, argument_name: str) -> list[str]:
    """Convert a string or an iterable of strings to a list of strings.

    Args:
        value: The argument to convert.
        argument_name: Its name, for error messages.

    Returns:
        The strings.

    Raises:
        TypeError: `value` has another type. This includes tables, which iterate over their column names.
    """
    if isinstance(value, str):
        return [value]
    is_table = isinstance(value, Mapping) or hasattr(value, "columns") or hasattr(value, "column_names")
    if is_table or isinstance(value, bytes) or not isinstance(value, Iterable):
        raise TypeError(
            f"`{argument_name}` must be a string or an iterable of strings, not {type(value).__name__}"
            + ("; pass one of its columns" if is_table else "")
        )
    texts = list(value)
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise TypeError(
                f"`{argument_name}[{index}]` must be a string, not {type(text).__name__}: {text!r:.60}"
            )
    return texts
