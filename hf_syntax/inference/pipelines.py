"""The `transformers.pipeline` tasks of hf-syntax. Importing this module registers them."""

import pickle
from collections.abc import Iterable
from dataclasses import fields
from functools import cache, partial
from itertools import chain, islice
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from transformers import AutoModel, AutoModelForCausalLM, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from ..corpora.dependency.documents import DocumentReader
from ..corpora.documents import Document
from ..corpora.languages import get_model_language
from ..corpora.parser_input import InputFormat, iter_sentence_words
from ..corpora.text_file import TextFile
from ..corpora.token_rules import TokenRules
from ..errors import InputError
from ..models.hub import upload_model
from ..models.language_model import SETForCausalLM
from ..models.loading import ModelKind, check_is_causal, check_is_trained_parser, check_model_kind
from ..models.pretrained import PickledWeightsError, get_hub_options, require_safetensors
from ..models.registry import AutoModelForConstituencyParsing, AutoModelForSyntacticPretraining
from ..packaged import PACKAGED_MODEL
from .dependency_parser import DependencyParser
from .keyphrases import KeyphraseExtractor
from .measures import normalize_measure_names
from .scorer import ContextScope, Scorer, convert_to_texts
from .search.settings import BeamSettings
from .span_parser import restore_word_forms
from .tree_scorer import build_constituency_parser

_BEAM_OPTION_NAMES = tuple(field.name for field in fields(BeamSettings))


class _TextPipeline(Pipeline):
    """A pipeline that passes all texts to `_forward` together, so that it can batch them by length."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _option_names: tuple[str, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("dtype", None)  # `pipeline` forwards it, but has already applied it to the model.
        super().__init__(*args, **kwargs)

    def __call__(self, inputs: str | Iterable[str], **options: Any) -> Any:
        """Run the task.

        Args:
            inputs: One text, or an iterable of texts.
            **options: The options of the task. They override those that were passed to `pipeline`.

        Returns:
            One result for a string, and a list of results for an iterable.

        Raises:
            TypeError: An input is not a string, or an option is unknown.
        """
        results = super().__call__({"texts": convert_to_texts(inputs, "inputs")}, **options)
        return results[0] if isinstance(inputs, str) else results

    def _sanitize_parameters(self, **options: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        if unknown_names := options.keys() - {*self._option_names, "torch_dtype"}:
            raise TypeError(
                f"unknown option {min(unknown_names)!r}; this pipeline takes {', '.join(self._option_names)}"
            )
        if (input_format := options.get("input_format", "auto")) not in get_args(InputFormat):
            raise InputError(f"`input_format` must be one of {get_args(InputFormat)}, not {input_format!r}")
        return {}, {name: options[name] for name in self._option_names if name in options}, {}

    def preprocess(self, inputs: dict[str, list[str]]) -> list[str]:
        """Unwrap the texts, which `__call__` wraps so that `Pipeline` treats them as one input."""
        return inputs["texts"]

    def forward(self, texts: list[str], language: str | None = None, **options: Any) -> Any:
        """Call `_forward`, with the model's language as the default `language`."""
        return super().forward(texts, language=get_model_language(self.model.config, language), **options)

    def postprocess(self, results: list[Any]) -> list[Any]:
        """Return the results of `_forward` unchanged."""
        return results

    def save_pretrained(self, save_directory: str, **options: Any) -> None:
        """Save the model and the tokenizer.

        `Pipeline.save_pretrained` would also copy this module, and loading would then require remote code.

        Args:
            save_directory: The output directory.
            **options: Passed to `save_pretrained` of both.
        """
        self.model.save_pretrained(save_directory, **options)
        self.tokenizer.save_pretrained(save_directory, **options)

    def push_to_hub(self, repo_id: str, **options: Any) -> Any:
        """Upload the model and the tokenizer.

        `Pipeline.push_to_hub` would replace the model card, and leave stale files in the repository.

        Args:
            repo_id: The Hub repository.
            **options: Passed to `upload_model`.

        Returns:
            The `CommitInfo` of the upload.
        """
        with TemporaryDirectory() as directory:
            self.save_pretrained(directory)
            return upload_model(directory, repo_id, **options)


class DependencyParsingPipeline(_TextPipeline):
    """The `"dependency-parsing"` task, for a model from `hf-syntax train-encoder`.

    The result for a text is a CoNLL-U string with all of its sentences. Options can be passed to `pipeline`
    or to each call.

    Args:
        input_format: `"text"`, `"lines"`, `"pretokenized"`, `"conllu"` or `"trees"`. The default, `"auto"`,
            distinguishes text, CoNLL-U and bracketed trees by their content.
        language: The language code that selects the rules for splitting text into sentences and words.
            Defaults to the language that is saved with the model.
        keep_tags: Whether CoNLL-U input keeps its UPOS, FEATS and LEMMA, even if the model predicts those.

    Examples:
        >>> import hf_syntax
        >>> from transformers import pipeline
        >>> parser = pipeline("dependency-parsing", model="runs/encoder")
        >>> lines = parser("The market rose.").splitlines()
        >>> [line.split()[1] for line in lines if line[:1].isdigit()]
        ['The', 'market', 'rose', '.']
    """

    _option_names = ("input_format", "language", "keep_tags")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_is_trained_parser(self.model, ModelKind.DEPENDENCY_PARSER)

    def _forward(
        self, texts: list[str], language: str, input_format: InputFormat = "auto", keep_tags: bool = False
    ) -> list[str]:
        rules = TokenRules.from_config(self.model.config)
        documents = [
            list(DocumentReader(rules, language, input_format, rules is not None).iter_file(file, text))
            for file, text in zip(_make_text_files(texts), texts, strict=True)
        ]
        parser = DependencyParser(self.model, self.tokenizer)
        sentences = parser.annotate(chain.from_iterable(documents), keep_tags=keep_tags)
        return [
            "".join(sentence.to_conllu() for sentence in islice(sentences, len(document)))
            for document in documents
        ]


class ConstituencyParsingPipeline(_TextPipeline):
    """The `"constituency-parsing"` task, for a span parser or a language model that generates trees.

    The result for a text is a string with one line for each sentence: its best tree, in bracket notation.
    The default model is the packaged English SET. Options can be passed to `pipeline` or to each call.

    Args:
        input_format: As in `DependencyParsingPipeline`.
        language: As in `DependencyParsingPipeline`.
        **beam_options: `beam`, `word_beam`, `fast_track` and `max_openings`, as in `BeamSettings`. They have
            no effect on a span parser.

    Examples:
        >>> import hf_syntax
        >>> from transformers import pipeline
        >>> parser = pipeline("constituency-parsing", model="runs/parser")
        >>> trees = parser("The market rose. It fell again.").splitlines()
        >>> len(trees)
        2
    """

    _option_names = ("input_format", "language", *_BEAM_OPTION_NAMES)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.model, SETForCausalLM):
            check_is_trained_parser(self.model, ModelKind.SPAN_PARSER)

    def _forward(self, texts: list[str], **options: Any) -> list[str]:
        settings = BeamSettings(**{name: options.pop(name) for name in _BEAM_OPTION_NAMES if name in options})
        parser = build_constituency_parser(self.model, self.tokenizer, settings)
        documents = [
            list(iter_sentence_words(file, parser.conventions, **options)) for file in _make_text_files(texts)
        ]
        parses = parser.parse(parser.get_model_input(words) for document in documents for words in document)
        return [
            "\n".join(restore_word_forms(next(parses), words)[0].tree for words in document)
            for document in documents
        ]


class SurprisalPipeline(_TextPipeline):
    """The `"surprisal"` task, for any model that `Scorer` accepts. It defaults to the packaged English SET.

    Each text is one sentence. Its result is a list with one dictionary for each word, which has the keys
    `"word"` and `"surprisal"`, in bits, or one for each of `measures`. Options can be passed to `pipeline` or
    to each call.

    Args:
        context: With `"sentence"`, the default, the texts are independent. With `"document"`, each is
            conditioned on the preceding ones.
        **scorer_options: `word_boundaries`, `pretokenized`, `language`, `measures`, `layer`, `nbest` and the
            beam options, as in `Scorer`.

    Examples:
        >>> import hf_syntax
        >>> from transformers import pipeline
        >>> scorer = pipeline("surprisal", model="distilbert/distilgpt2")
        >>> rows = scorer("The market rose.")
        >>> [row["word"] for row in rows]
        ['The', 'market', 'rose.']
        >>> total_bits = sum(row["surprisal"] for row in rows)
    """

    _option_names = (
        "context",
        "word_boundaries",
        "pretokenized",
        "language",
        "measures",
        "layer",
        "nbest",
        *_BEAM_OPTION_NAMES,
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(self.model, SETForCausalLM):
            check_is_causal(self.model)
        # Scorers are cached by their options, because a new one scans the vocabulary for word-initial tokens.
        self._get_scorer = cache(partial(Scorer, self.model, self.tokenizer))

    def _forward(self, texts: list[str], context: ContextScope = "sentence", **options: Any) -> list[Any]:
        if "measures" in options:  # The key of the cache must be hashable.
            options["measures"] = normalize_measure_names(options["measures"])
        return [
            [
                dict(zip(("word", *output.measures), values, strict=True))
                for values in zip(output.words, *output.measures.values(), strict=True)
            ]
            for output in self._get_scorer(**options).surprisal(texts, context)
        ]


class KeyphrasePipeline(_TextPipeline):
    """The `"keyphrase-extraction"` task, for a model from `hf-syntax train-keyphrases`.

    Each text is one document. Its result is a list with one dictionary for each phrase, which has the
    character offsets `"start"` and `"end"`, the `"text"` between them, and the probability `"score"`. Phrases
    do not overlap, and are in the order of the text. Options can be passed to `pipeline` or to each call.

    Args:
        threshold: The probability that a phrase must exceed. Defaults to `model.config.threshold`.
        language: As in `DependencyParsingPipeline`.

    Examples:
        >>> import hf_syntax
        >>> from transformers import pipeline
        >>> extractor = pipeline("keyphrase-extraction", model="runs/keyphrases")
        >>> phrases = extractor("The laser diode was in a ring.", threshold=0.5)
        >>> texts = [phrase["text"] for phrase in phrases]
    """

    _option_names = ("language", "threshold")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        check_model_kind(self.model.config, ModelKind.KEYPHRASE_TAGGER)

    def _forward(self, texts: list[str], language: str, threshold: float | None = None) -> list[Any]:
        documents = (Document.from_text("", text, language) for text in texts)
        results = KeyphraseExtractor(self.model, self.tokenizer).extract(documents, threshold)
        return [[phrase._asdict() for phrase in phrases] for phrases in results]


def _make_text_files(texts: list[str]) -> list[TextFile]:
    """Wrap each text as a file, whose name identifies it in error messages."""
    return [TextFile.from_text(f"text {number}", text) for number, text in enumerate(texts, 1)]


def _make_safetensors_loader(auto_class: Any) -> type:
    """Wrap `auto_class` so that `pipeline` loads only safetensors, in float32 unless it gets a `dtype`.

    `pipeline` calls `from_pretrained` on each class of a task. After an `OSError`, `ValueError`, `TypeError`
    or `RuntimeError` it tries the next class, and finally those in `config.architectures`, which would load a
    pickle. A checkpoint with only pickled weights therefore raises `pickle.UnpicklingError`, which `pipeline`
    does not catch.
    """

    class SafetensorsLoader:
        @staticmethod
        def from_pretrained(name: str, **options: Any) -> Any:
            if options.get("dtype", "auto") == "auto":
                options["dtype"] = torch.float32
            options.setdefault("use_safetensors", True)
            try:
                with require_safetensors(name, **get_hub_options(options)):
                    return auto_class.from_pretrained(name, **options)
            except PickledWeightsError as error:
                raise pickle.UnpicklingError(str(error)) from error

    return SafetensorsLoader


def _register_task(
    task: str, pipeline_class: type[_TextPipeline], *auto_classes: Any, default: str | None = None
) -> None:
    """Register a task that loads with the first of `auto_classes` and `AutoModel` that succeeds."""
    # A class that does not support a model type fails before it looks for weights. `AutoModel` supports every
    # type, so it detects a pickle; otherwise the pipeline's constructor reports the wrong kind of model.
    loaders = tuple(map(_make_safetensors_loader, (*auto_classes, AutoModel)))
    model_and_revision = {"model": (default, "main")} if default else None
    PIPELINE_REGISTRY.register_pipeline(task, pipeline_class, loaders, model_and_revision, type="text")


_register_task("dependency-parsing", DependencyParsingPipeline, AutoModelForSyntacticPretraining)
_register_task(
    "constituency-parsing",
    ConstituencyParsingPipeline,
    AutoModelForConstituencyParsing,
    AutoModelForCausalLM,
    default=PACKAGED_MODEL,
)
_register_task("surprisal", SurprisalPipeline, AutoModelForCausalLM, default=PACKAGED_MODEL)
_register_task("keyphrase-extraction", KeyphrasePipeline)
