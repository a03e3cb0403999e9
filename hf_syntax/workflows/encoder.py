"""Train an encoder as a dependency parser or as a span parser."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

from datasets import Dataset
from torch import nn
from torch.optim import Optimizer
from transformers import DataCollatorForLanguageModeling, TrainerCallback, set_seed

from ..corpora.constituency.treebank import iter_trees
from ..corpora.conventions import WordConventions
from ..corpora.dependency.treebank import convert_to_training_row, get_tokens, iter_treebank, read_treebank
from ..corpora.dependency.word_labels import collect_word_labels
from ..corpora.memory_mapping import EncodedDataset, get_content_hash
from ..corpora.overlap import build_training_dataset
from ..corpora.text import build_replay_dataset, read_text
from ..corpora.token_rules import TokenRules
from ..evaluation.attachment import evaluate_attachment
from ..evaluation.brackets import evaluate_brackets
from ..evaluation.mlm import evaluate_mlm
from ..inference.dependency_parser import DependencyParser
from ..inference.span_parser import MAX_CHART_WORDS, ChartParser
from ..models.loading import ModelKind, load_config, load_model
from ..publishing.cards import DataUsage, make_eval_results
from ..tokenization.parsing import (
    DependencyCollator,
    collect_span_labels,
    encode_dependencies,
    encode_spans,
    label_vocabularies,
)
from ..tokenization.subwords import encode_text_rows
from ..trainers.callbacks import Scores, ScoringCallback, render_run_card
from ..trainers.lora import add_lora_adapter
from ..trainers.retention_trainer import RetentionTrainer
from ..utils.model_modes import clone_weights
from .encoder_arguments import EncoderArguments, ParserArguments, SyntaxHeadArguments
from .resuming import RunFingerprint, claim_output_directory
from .training import build_command_trainer, get_scores, infer_card_language, run_training

_TAGGER_TITLES = {"upos": "UPOS", "ufeats": "UFeats", "lemmas": "Lemmas"}

type _Row = Mapping[str, Any]  # a sentence, with its `text`


def train_encoder(args: EncoderArguments) -> Scores:
    """Train a masked language model on a dependency treebank, or resume an interrupted run.

    Args:
        args: The same arguments as for `hf-syntax train-encoder`. The model is saved to `output_dir`.

    Returns:
        The scores of the saved model on `args.eval` and `args.mlm_eval`.

    Examples:
        >>> from hf_syntax.workflows.encoder import EncoderArguments, train_encoder
        >>> treebank = "hf_syntax/corpora/sample"
        >>> args = EncoderArguments("runs/example", train=treebank, eval=treebank, max_steps=2)
        >>> scores = train_encoder(args)  # doctest: +ELLIPSIS
        {...
        >>> 0 <= scores["las"] <= scores["uas"]
        True
    """
    with claim_output_directory(args):
        return run_training(build_encoder_trainer(args))


def train_parser(args: ParserArguments) -> Scores:
    """Train a span parser, or resume an interrupted run.

    Args:
        args: The same arguments as for `hf-syntax train-parser`. The model is saved to `output_dir`.

    Returns:
        The scores of the saved model on `args.eval` and `args.mlm_eval`.
    """
    with claim_output_directory(args):
        return run_training(build_parser_trainer(args))


def build_encoder_trainer(args: EncoderArguments) -> RetentionTrainer:
    """Read the data and load the model of `train_encoder`."""
    eval_treebank = []
    if args.eval:
        eval_treebank = read_treebank(
            args.get_source(args.eval), default_split="dev", paper_filter=args.paper_filter
        )
    sentences = iter_treebank(
        args.get_training_source(args.train), default_split="train", paper_filter=args.paper_filter
    )
    data = _EncoderData(
        args, map(convert_to_training_row, sentences), list(map(convert_to_training_row, eval_treebank))
    )
    labels = _merge_vocabularies(data.config, "syntax_labels", label_vocabularies(data.train, args.task))
    has_tagger = args.tagging and "ud" in args.task
    word_labels = _merge_vocabularies(
        data.config, "word_labels", collect_word_labels(data.train) if has_tagger else {}
    )
    model, tokenizer = _load_initial_model(
        args, data, ModelKind.DEPENDENCY_PARSER, syntax_labels=labels, word_labels=word_labels
    )
    tokenized_texts = (
        (row["text"], get_tokens(row)) for row in data.train.select_columns(["text", "tokens"])
    )
    model.config.token_rules = asdict(TokenRules.from_sentences(tokenized_texts, data.language))

    def evaluate_parser(model: Any) -> Scores:
        return evaluate_attachment(
            DependencyParser(model, tokenizer), eval_treebank, progress=args.shows_progress
        )

    encode = partial(encode_dependencies, tokenizer=tokenizer, vocabularies=labels, word_labels=word_labels)
    return _build_trainer(args, data, model, tokenizer, encode, evaluate_parser)


def build_parser_trainer(args: ParserArguments) -> RetentionTrainer:
    """Read the data and load the model of `train_parser`."""
    read_trees = partial(iter_trees, has_tags=args.has_tags, max_words=MAX_CHART_WORDS)
    eval_trees = read_trees(args.get_source(args.eval), default_split="dev") if args.eval else []
    eval_rows = [tree.to_row() for tree in eval_trees]
    trees = read_trees(args.get_training_source(args.train), default_split="train")
    data = _EncoderData(args, (tree.to_row() for tree in trees), eval_rows)
    labels = _merge_labels(getattr(data.config, "span_labels", []), collect_span_labels(data.train))
    model, tokenizer = _load_initial_model(args, data, ModelKind.SPAN_PARSER, span_labels=labels)
    model.config.word_conventions = asdict(WordConventions.from_sentences(data.train["words"]))

    def evaluate_parser(model: Any) -> Scores:
        return evaluate_brackets(ChartParser(model, tokenizer), eval_rows, progress=args.shows_progress)

    encode = partial(encode_spans, tokenizer=tokenizer, labels=labels)
    return _build_trainer(args, data, model, tokenizer, encode, evaluate_parser)


class _EncoderData:
    """The data of a run. Training and replay data are memory-mapped, and evaluation data is in memory."""

    def __init__(
        self, args: SyntaxHeadArguments, train_rows: Iterable[_Row], eval_rows: Sequence[_Row]
    ) -> None:
        self.config, self.eval_rows = load_config(args.model), eval_rows
        self.language = args.resolve_language(self.config)
        evaluation_sets = [[row["text"] for row in eval_rows]]
        if args.mlm_eval:
            source = args.get_source(args.mlm_eval)
            evaluation_sets.append(read_text(source, default_split="dev", language=self.language))
        self.eval_text = evaluation_sets[-1]
        self.train = build_training_dataset(args.train, train_rows, evaluation_sets)
        self.replay: Dataset | None = None if args.retention == "none" else self.train
        if args.replay and self.replay is not None:
            source = args.get_training_source(args.replay)
            self.replay = build_replay_dataset(source, self.language, evaluation_sets)


class _DropoutCallback(TrainerCallback):
    """Applies `--dropout`. By default a run of one epoch has none: it cannot overfit, and learns faster."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: nn.Module, **_: Any) -> None:
        if args.dropout is None and state.num_train_epochs > 1:
            return
        for module in model.modules():
            if isinstance(module, nn.Dropout):
                module.p = args.dropout or 0.0


def _load_initial_model(
    args: SyntaxHeadArguments, data: _EncoderData, kind: ModelKind, **label_kwargs: Any
) -> tuple[Any, Any]:
    set_seed(args.seed)  # for the new head
    # The weights are float32, because small updates would vanish in half precision.
    model, tokenizer = load_model(
        args.model,
        kind,
        str(args.device),
        "float32",
        allow_new_head=True,
        require_mlm_head=bool(data.replay or data.eval_text),
        **label_kwargs,
    )
    model.config.syntax_language = data.language
    clone_weights(model)
    model.get_input_embeddings().requires_grad_(args.train_embeddings)
    return model, tokenizer


def _build_trainer(
    args: SyntaxHeadArguments,
    data: _EncoderData,
    model: Any,
    tokenizer: Any,
    encode: Callable[[Any], list[dict[str, Any]]],
    evaluate_parser: Callable[[Any], Scores],
) -> RetentionTrainer:
    def compute_perplexity(model: Any) -> float:
        return evaluate_mlm(model, tokenizer, data.eval_text, progress=args.shows_progress)["perplexity"]

    initial_perplexity = compute_perplexity(model) if data.eval_text else None

    def compute_scores(model: Any) -> Scores:
        scores = evaluate_parser(model) if data.eval_rows else {}
        if initial_perplexity:
            perplexity = compute_perplexity(model)
            scores |= {"perplexity": perplexity, "perplexity_before": initial_perplexity}
            scores["perplexity_ratio"] = perplexity / initial_perplexity
        return scores

    fingerprint = RunFingerprint.from_arguments(
        args,
        train=get_content_hash(data.train),
        replay=get_content_hash(data.replay),
        eval=[{**row, "document": None} for row in data.eval_rows],
        mlm_eval=args.mlm_eval and data.eval_text,
    )
    trainer = build_command_trainer(
        fingerprint,
        ScoringCallback(compute_scores),
        partial(_render_card, data),
        [_DropoutCallback()],
        model=add_lora_adapter(model, args.lora_rank, ["syntax_head"]) if args.lora_rank else model,
        args=args,
        processing_class=tokenizer,
        data_collator=DependencyCollator(tokenizer),
        train_dataset=EncodedDataset(data.train, encode),
        eval_dataset=data.eval_rows,
        replay_dataset=data.replay and EncodedDataset(data.replay, partial(encode_text_rows, tokenizer)),
        replay_collator=DataCollatorForLanguageModeling(tokenizer, mlm_probability=args.replay_mask_rate),
    )
    _set_head_learning_rate(trainer.create_optimizer(), trainer.model.syntax_head, args.head_learning_rate)
    return trainer


def _set_head_learning_rate(optimizer: Optimizer, head: nn.Module, learning_rate: float | None) -> None:
    """A new head needs a much higher learning rate than a pretrained encoder tolerates."""
    head_parameters = set(head.parameters())
    for group in list(optimizer.param_groups):
        moved_parameters = [parameter for parameter in group["params"] if parameter in head_parameters]
        group["params"] = [parameter for parameter in group["params"] if parameter not in head_parameters]
        optimizer.add_param_group(group | {"params": moved_parameters, "lr": learning_rate})


def _merge_vocabularies(
    config: Any, key: str, vocabularies: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    saved_labels = getattr(config, key, {})
    return {name: _merge_labels(saved_labels.get(name, []), labels) for name, labels in vocabularies.items()}


def _merge_labels(saved_labels: Sequence[str], labels: Sequence[str]) -> list[str]:
    """A trained head keeps its label order. New labels change its size, which reinitializes it."""
    return list(dict.fromkeys([*saved_labels, *labels]))


def _render_card(data: _EncoderData, trainer: RetentionTrainer, metadata: Mapping[str, Any]) -> str:
    args = trainer.args
    names = ("head_learning_rate", "train_embeddings", "dropout", *["replay_mask_rate"] * bool(data.replay))
    if is_span_parser := isinstance(args, ParserArguments):
        task = {"task_name": "Constituency parsing", "dataset_type": "treebank"}
        metric_titles = {"f1": "Labeled bracket F1", "precision": "Precision", "recall": "Recall"}
    else:
        names = ("paper_filter", *names)
        task = {"task_name": "Dependency parsing", "dataset_type": "universal_dependencies"}
        metric_titles = {"uas": "UAS"} | ({"las": "LAS"} if {"ud", "deprel"} & set(args.task) else {})
        metric_titles |= {
            name: title for name, title in _TAGGER_TITLES.items() if name in get_scores(trainer)
        }
    datasets = (
        ("Training", args.train, data.train),
        ("Replay", args.replay or args.train, data.replay),
        ("Parsing scores", args.eval, data.eval_rows),
        ("Perplexity", args.mlm_eval or args.eval, data.eval_text),
    )
    return render_run_card(
        trainer,
        "parser",
        {
            "language": infer_card_language(args, data.language, data.train["text"]),
            # Without retention, the masked language modeling head is stale or absent.
            "pipeline_tag": "fill-mask" if data.replay else "feature-extraction",
            "eval_results": make_eval_results(
                get_scores(trainer), metric_titles, args.eval, 2, task_type="token-classification", **task
            ),
            **metadata,
        },
        hyperparameter_names=names,
        is_span_parser=is_span_parser,
        metric_titles=metric_titles,
        data_usages=[DataUsage(purpose, source, len(rows)) for purpose, source, rows in datasets if rows],
    )
