"""Train a SET, or one of its baselines, on trees or on parsed text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from huggingface_hub import cached_assets_path
from transformers import set_seed

from ..corpora.languages import DEFAULT_LANGUAGE
from ..errors import InputError
from ..evaluation.perplexity import evaluate_likelihood
from ..inference.sampling import generate_samples
from ..models.hub import check_backbone_is_public
from ..models.language_model import SETForCausalLM
from ..models.loading import ModelKind, check_is_causal, convert_loading_errors, load_config, load_model
from ..models.set import CODE_FILES
from ..models.set.configuration_set import SETConfig
from ..publishing.cards import make_eval_results
from ..tokenization.tree_actions import TreeActionTokenizer
from ..tokenization.trees import TreeCollator
from ..trainers.callbacks import Scores, ScoringCallback, render_run_card
from ..trainers.gathering import use_inference_model
from ..trainers.lora import add_lora_adapter
from ..trainers.retention_trainer import RetentionTrainer
from ..utils.batching import TokenBudgetSampler
from ..utils.model_modes import clone_weights, use_seed
from .backbone_cache import ExamplesWithStates, cache_backbone_states
from .language_model_arguments import LanguageModelArguments
from .language_model_data import LanguageModelData
from .resuming import claim_output_directory
from .training import build_command_trainer, get_scores, infer_card_language, run_training

type _ModelAndTokenizer = tuple[SETForCausalLM, TreeActionTokenizer]


def train_language_model(args: LanguageModelArguments) -> Scores:
    """Train a language model, or resume an interrupted run.

    Args:
        args: The same arguments as for `hf-syntax train-lm`. The model is saved to `output_dir`.

    Returns:
        The scores of the saved model on `args.eval`.
    """
    with claim_output_directory(args, CODE_FILES):
        return run_training(build_language_model_trainer(args))


def build_language_model_trainer(args: LanguageModelArguments) -> RetentionTrainer:
    """Read the data and create or load the model of `train_language_model`."""
    if args.text:  # Invalid arguments must raise before hours of parsing.
        _build_initial_model(args, ["(S a)"], DEFAULT_LANGUAGE)
    data = LanguageModelData(args)
    set_seed(args.seed)
    model, tokenizer = _build_initial_model(args, data.iter_vocabulary_trees(), data.language)
    config = model.config
    config.syntax_language = data.language
    if config.backbone:
        # Most tokens never occur in a small corpus, and Adam would lower their logits at its full rate.
        for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
            embeddings.requires_grad_(args.train_embeddings)
    if args.lora_rank:
        model = add_lora_adapter(
            model, args.lora_rank, ["action_embeddings", "kinds"] if config.backbone else None
        )
    examples = data.encode_examples(tokenizer, config)
    train_dataset = examples.train
    if config.frozen_backbone:
        train_dataset = _add_backbone_states(args, model, examples.train)
    batch_sampler = None
    if args.batch_tokens is not None:
        seed = args.seed if args.data_seed is None else args.data_seed
        batches_per_step = args.world_size * args.gradient_accumulation_steps
        batch_sampler = TokenBudgetSampler(examples.train_lengths, args.batch_tokens, seed, batches_per_step)

    def compute_scores(model: Any) -> Scores:
        return (
            evaluate_likelihood(model, tokenizer, examples.eval, data.eval_word_count)
            if examples.eval
            else {}
        )

    needs_logits = args.retention == "ewc" or args.replay_targets == "original"
    return build_command_trainer(
        data.compute_run_fingerprint(),
        ScoringCallback(compute_scores),
        partial(_render_card, data),
        model=model,
        args=args,
        processing_class=tokenizer,
        data_collator=TreeCollator(tokenizer, True, config, args.device.type),
        train_dataset=train_dataset,
        eval_dataset=examples.eval,
        batch_sampler=batch_sampler,
        replay_dataset=examples.replay,
        replay_collator=TreeCollator(tokenizer, not needs_logits, config, args.device.type),
        replay_loss=lambda model, batch: model(**batch, as_backbone=True),
    )


def _add_backbone_states(
    args: LanguageModelArguments, model: SETForCausalLM, examples: Any
) -> ExamplesWithStates:
    conditioner = model.model.conditioner
    backbone = conditioner.backbone
    states = cache_backbone_states(
        backbone,
        (ids[ids < backbone.vocab_size].tolist() for ids in examples["input_ids"]),
        Path(args.backbone_cache or cached_assets_path("hf-syntax", subfolder="backbone-states")),
        args.device,
        progress=args.shows_progress,
    )
    if not isinstance(load_config(str(args.from_pretrained)), SETConfig):
        conditioner.fit_features(states.sample_hidden_states())
    return ExamplesWithStates(examples, states)


def _build_initial_model(
    args: LanguageModelArguments, trees: Iterable[str], language: str
) -> _ModelAndTokenizer:
    if not args.from_pretrained:
        return _build_from_scratch(args, trees)
    if isinstance(config := load_config(args.from_pretrained), SETConfig):
        model, tokenizer = _build_from_set(args, args.from_pretrained, config)
    elif args.freeze_backbone:
        model, tokenizer = _build_from_frozen_backbone(args, args.from_pretrained, trees, language)
    else:
        model, tokenizer = _build_from_backbone(args, args.from_pretrained, trees)
    if args.push_to_hub:
        check_backbone_is_public(model.config.frozen_backbone)
    return model, tokenizer


def _get_config_kwargs(args: LanguageModelArguments) -> dict[str, Any]:
    """Return the arguments of `SETConfig` that `args` sets, except those that the tokenizer provides."""
    config_kwargs = args.fixed_config_kwargs | args.adjustable_config_kwargs
    config_kwargs.pop("action_order", None)
    if args.freeze_backbone or not args.from_pretrained:
        config_kwargs.setdefault("intermediate_size", 4 * (args.hidden_size or SETConfig.hidden_size))
    return config_kwargs


def _build_from_scratch(args: LanguageModelArguments, trees: Iterable[str]) -> _ModelAndTokenizer:
    tokenizer = TreeActionTokenizer.train(
        trees,
        SETConfig.vocab_size if args.vocab_size is None else args.vocab_size,
        closed_vocabulary=args.closed_vocabulary,
        action_order=args.action_order or SETConfig.action_order,
    )
    try:
        config = SETConfig.for_tokenizer(tokenizer, **_get_config_kwargs(args))
    except ValueError as error:
        raise InputError(str(error)) from error
    return SETForCausalLM(config), tokenizer


def _build_from_frozen_backbone(
    args: LanguageModelArguments, name: str, trees: Iterable[str], language: str
) -> _ModelAndTokenizer:
    backbone, backbone_tokenizer = load_model(name, ModelKind.CAUSAL_LM, "cpu")
    check_is_causal(backbone)
    del backbone  # The SET loads its own, by commit.
    tokenizer = TreeActionTokenizer.from_backbone(
        backbone_tokenizer,
        trees,
        action_order=args.action_order or "left-corner",
        natural_spacing=True,
        language=language,
    )
    with convert_loading_errors(name, "cannot be a frozen backbone"):
        return SETForCausalLM.from_frozen_backbone(name, tokenizer, **_get_config_kwargs(args)), tokenizer


def _build_from_set(args: LanguageModelArguments, name: str, saved_config: SETConfig) -> _ModelAndTokenizer:
    with convert_loading_errors(name):
        config = SETConfig(**saved_config.to_dict() | args.adjustable_config_kwargs)  # This validates them.
    for key, value in args.fixed_config_kwargs.items():
        if (saved_value := getattr(config, key)) != value:
            raise InputError(f"{name} has {key} {saved_value}, which cannot become {value}")
    model, tokenizer = load_model(name, ModelKind.SET, "cpu", config=config)
    clone_weights(model)
    return model, tokenizer


def _build_from_backbone(args: LanguageModelArguments, name: str, trees: Iterable[str]) -> _ModelAndTokenizer:
    if args.lora_rank and not args.merge_lora:
        raise InputError(
            f"--merge_lora=false requires a SET in --from_pretrained: an adapter cannot turn {name} into one"
        )
    backbone, backbone_tokenizer = load_model(name, ModelKind.CAUSAL_LM, "cpu")
    check_is_causal(backbone)
    config_kwargs = _get_config_kwargs(args)
    if config_kwargs.get("architecture", "set") == "set":  # This scores better than only stack heads.
        config_kwargs.setdefault(
            "unrestricted_heads", getattr(backbone.config, "num_attention_heads", 0) // 2
        )
    tokenizer = TreeActionTokenizer.from_backbone(
        backbone_tokenizer, trees, action_order=args.action_order or SETConfig.action_order
    )
    with convert_loading_errors(name, "cannot be a backbone"):
        return SETForCausalLM.from_backbone(backbone, tokenizer, **config_kwargs), tokenizer


def _render_card(data: LanguageModelData, trainer: RetentionTrainer, metadata: Mapping[str, Any]) -> str:
    args, tokenizer, samples = trainer.args, trainer.processing_class, []
    if args.card_samples and not trainer.is_in_train:
        with use_inference_model(trainer) as model, use_seed(args.seed):
            samples = list(generate_samples(model, tokenizer, args.card_samples))
    setting_name = "train_embeddings" if trainer.model.config.backbone else "closed_vocabulary"
    names: tuple[str, ...] = () if args.freeze_backbone else (setting_name,)
    names += ("min_warmup_steps",) if args.min_warmup_steps else ()
    eval_results = make_eval_results(
        get_scores(trainer),
        ("loss", "nats_per_word"),
        args.eval,
        3,
        task_type="text-generation",
        dataset_type="treebank",
    )
    return render_run_card(
        trainer,
        "language_model",
        {
            "language": infer_card_language(args, data.language, data.training_sets[0]["text"]),
            "pipeline_tag": "text-generation",
            "eval_results": eval_results,
            **metadata,
        },
        hyperparameter_names=names,
        has_closed_vocabulary=tokenizer.has_closed_vocabulary,
        data_usages=data.usages,
        learning_curve=list(_iter_learning_curve(trainer.state.log_history)),
        samples=samples,
    )


def _iter_learning_curve(
    log_history: Sequence[Mapping[str, Any]],
) -> Iterator[tuple[float, int, float | None, float]]:
    """For each evaluation, yield its epoch and step, the mean training loss before it, and its loss."""
    losses = []
    for entry in log_history:
        if "loss" in entry:
            losses.append(entry["loss"])
        if "eval_loss" in entry:
            yield entry.get("epoch", 0), entry["step"], fmean(losses) if losses else None, entry["eval_loss"]
            losses = []
