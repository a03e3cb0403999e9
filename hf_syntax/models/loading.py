"""Load a model with its tokenizer, and validate that the checkpoint is of the required kind."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import CONFIG_NAME, logging

from ..errors import InputError
from ..tokenization.tree_actions import TreeActionTokenizer
from ..utils.cpu_kernels import enable_fast_linear
from ..utils.model_modes import use_eval_mode
from ..utils.transfers import get_default_device
from .keyphrase.model import KeyphraseConfig, KeyphraseTagger
from .language_model import SETForCausalLM
from .pretrained import PickledWeightsError, require_safetensors
from .registry import AutoModelForConstituencyParsing, AutoModelForSyntacticPretraining, get_architecture
from .set.configuration_set import SETConfig

# The parameters of `check_is_causal`.
_PROBE_LENGTH, _PREFIX_LENGTH = 6, 2
_MIN_RELATIVE_TOLERANCE = 1e-4


class ModelKind(Enum):
    """The role in which a checkpoint is loaded, which determines its class and its validation."""

    ENCODER = auto()  # a base model without a head
    MASKED_LM = auto()
    SEQUENCE_CLASSIFIER = auto()  # an encoder with a new classification head
    DEPENDENCY_PARSER = auto()
    SPAN_PARSER = auto()
    CONSTITUENCY_PARSER = auto()  # a span parser or a SET
    KEYPHRASE_TAGGER = auto()
    SET = auto()  # a SET, or one of its Transformer-XL baselines
    CAUSAL_LM = auto()  # a SET, or any model of `AutoModelForCausalLM`


class _ParserSpec(NamedTuple):
    auto_class: Any
    labels_key: str  # the config attribute that holds the labels of the head
    training_command: str


_PARSERS = {
    ModelKind.DEPENDENCY_PARSER: _ParserSpec(
        AutoModelForSyntacticPretraining, "syntax_labels", "train-encoder"
    ),
    ModelKind.SPAN_PARSER: _ParserSpec(AutoModelForConstituencyParsing, "span_labels", "train-parser"),
}


def load_config(name: str, **hub_options: Any) -> PreTrainedConfig:
    """Load a model's config, without running remote code.

    Args:
        name: A directory or a Hub id.
        **hub_options: Options such as `revision` and `token`.

    Returns:
        The config.

    Raises:
        InputError: `name` has no valid config.
    """
    path = Path(name, hub_options.get("subfolder") or "")
    if path.is_file() or (path.is_dir() and not (path / CONFIG_NAME).is_file()):
        raise InputError(f"{name}: not a model directory; expected a directory with a {CONFIG_NAME}")
    with convert_loading_errors(name):
        return AutoConfig.from_pretrained(name, trust_remote_code=False, **hub_options)


def load_model(
    name: str,
    kind: ModelKind,
    device: str | None = None,
    dtype: str = "float32",
    *,
    allow_new_head: bool = False,
    require_mlm_head: bool = False,
    hub_options: Mapping[str, Any] = {},
    **model_kwargs: Any,
) -> tuple[Any, Any]:
    """Load a model from safetensors, without running remote code.

    Args:
        name: A directory or a Hub id.
        kind: The role in which to load the checkpoint.
        device: Defaults to the current accelerator, or to the CPU if there is none.
        dtype: The dtype of the weights.
        allow_new_head: Whether to initialize a parser's head if the checkpoint has no matching one.
        require_mlm_head: Whether a parser's checkpoint must also have a masked language modeling head.
        hub_options: Options such as `revision` and `token`.
        **model_kwargs: Passed to `from_pretrained`. A `config` replaces the saved one.

    Returns:
        The model and its tokenizer.

    Raises:
        InputError: The checkpoint is of another kind, or is incomplete or corrupt.
    """
    config = model_kwargs.get("config") or load_config(name, **hub_options)
    kind = _resolve_kind(config, kind)
    if not allow_new_head:
        check_model_kind(config, kind)
    if allow_new_head or kind is ModelKind.SEQUENCE_CLASSIFIER:
        model_kwargs["ignore_mismatched_sizes"] = True
    with convert_loading_errors(name), require_safetensors(name, **hub_options):
        model, loading_info = _get_model_class(config, kind).from_pretrained(
            name, output_loading_info=True, use_safetensors=True, dtype=dtype, **hub_options, **model_kwargs
        )
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **hub_options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name}: the tokenizer files are missing")

    missing_keys = sorted(
        {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
    )
    if kind in (ModelKind.SET, ModelKind.CAUSAL_LM):
        _check_language_model(name, model, tokenizer, missing_keys)
    else:
        _check_encoder(name, model, tokenizer, missing_keys, require_mlm_head or kind is ModelKind.MASKED_LM)
    if kind in _PARSERS and not allow_new_head:
        check_is_trained_parser(model, kind)
    enable_fast_linear(model)
    model = _move_to_device(model, device)
    if kind is ModelKind.SET and (conditioner := model.model.conditioner):
        with convert_loading_errors(name):  # Otherwise it would be loaded in the middle of the output.
            conditioner.backbone.get_model(*conditioner.placement)
    return model, tokenizer


def check_model_kind(config: PreTrainedConfig, kind: ModelKind) -> None:
    """Raise `InputError` unless a checkpoint with this `config` can be loaded as `kind`."""
    kind, prefix = _resolve_kind(config, kind), f"{config.name_or_path}: a {config.model_type} model"
    if kind in _PARSERS:
        if not getattr(config, _PARSERS[kind].labels_key, None):
            raise _make_untrained_error(config, kind)
    elif kind is ModelKind.KEYPHRASE_TAGGER:
        if not isinstance(config, KeyphraseConfig):
            raise InputError(
                f"{prefix}, not a key-phrase tagger; train one with `hf-syntax train-keyphrases`"
            )
    elif kind is ModelKind.SET:
        if not isinstance(config, SETConfig):
            raise InputError(f"{prefix}, not a SET; train one with `hf-syntax train-lm`")
    elif kind is ModelKind.CAUSAL_LM:
        if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            hint = "; it has the measure pseudo_log_likelihood" * (
                type(config) in MODEL_FOR_MASKED_LM_MAPPING
            )
            raise InputError(f"{prefix}, not a causal language model{hint}")
    elif config.is_encoder_decoder or type(config) not in MODEL_FOR_MASKED_LM_MAPPING:
        raise InputError(f"{prefix}, not an encoder such as BERT")


def check_is_trained_parser(model: PreTrainedModel, kind: ModelKind) -> None:
    """Raise `InputError` unless `model` has a trained head for `kind`, a dependency or span parser."""
    check_model_kind(model.config, kind)
    if not (hasattr(model, "syntax_head") and model.syntax_head.is_trained):
        raise _make_untrained_error(model.config, kind)


def check_is_causal(model: PreTrainedModel) -> None:
    """Raise `InputError` if the predictions of `model` depend on later tokens.

    This runs the model, because neither its class nor its config shows reliably whether it is causal.
    """
    prefix = f"{model.name_or_path}: a {model.config.model_type} model"
    if model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise InputError(f"{prefix}, not a causal language model")
    vocab_size = len(model.get_input_embeddings().weight)
    # Two sequences that differ only after a common prefix. The prefix avoids low ids, which may be special.
    generator = torch.Generator().manual_seed(0)
    input_ids = torch.randint(vocab_size // 4, vocab_size, (_PROBE_LENGTH,), generator=generator).repeat(2, 1)
    input_ids[1, _PREFIX_LENGTH:] = (input_ids[1, _PREFIX_LENGTH:] + vocab_size // 2) % vocab_size
    with use_eval_mode(model):
        logits = model(input_ids=input_ids.to(model.device)).logits[:, :_PREFIX_LENGTH].float()
    logits = logits - logits.mean(-1, keepdim=True)
    tolerance = max(_MIN_RELATIVE_TOLERANCE, 2 * torch.finfo(model.dtype).eps)
    if (logits[0] - logits[1]).abs().max() > tolerance * logits.abs().max():
        raise InputError(
            f"{prefix}, not a causal language model: its predictions depend on later tokens; a masked"
            " language model has the measure pseudo_log_likelihood"
        )


@contextmanager
def convert_loading_errors(name: str, message: str = "not a model that loads") -> Iterator[None]:
    """Convert any exception to a one-line `InputError`, and suppress the warnings of transformers.

    Those warnings list every new or unused head, whereas `load_model` reports only required weights.

    Args:
        name: The directory or Hub id, with which the error message starts.
        message: The text between `name` and the first line of the original message.
    """
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except PickledWeightsError as error:
        raise InputError(str(error)) from error
    except Exception as error:  # Corrupt files raise many types, and `tokenizers` raises plain `Exception`.
        raise InputError(f"{name}: {message}: {(str(error) or repr(error)).splitlines()[0]}") from error
    finally:
        logging.set_verbosity(verbosity)


def _move_to_device(model: PreTrainedModel, device: str | None) -> PreTrainedModel:
    try:
        return model.to(device or get_default_device())
    except (RuntimeError, AssertionError) as error:  # A PyTorch build without CUDA raises `AssertionError`.
        raise InputError(f"cannot use the device {device!r}: {error}") from error


def _resolve_kind(config: PreTrainedConfig, kind: ModelKind) -> ModelKind:
    """Narrow a `kind` that covers several model classes to the one that matches `config`."""
    if kind in (ModelKind.CAUSAL_LM, ModelKind.CONSTITUENCY_PARSER) and isinstance(config, SETConfig):
        return ModelKind.SET
    return ModelKind.SPAN_PARSER if kind is ModelKind.CONSTITUENCY_PARSER else kind


def _get_model_class(config: PreTrainedConfig, kind: ModelKind) -> Any:
    if kind in _PARSERS:
        return _PARSERS[kind].auto_class.get_model_class(config)
    return {
        ModelKind.ENCODER: AutoModel,
        # Prefer the parser's class, which packs batches and splits long sequences into windows.
        ModelKind.MASKED_LM: get_architecture(config).dependency_parser or AutoModelForMaskedLM,
        ModelKind.SEQUENCE_CLASSIFIER: AutoModelForSequenceClassification,
        ModelKind.KEYPHRASE_TAGGER: KeyphraseTagger,
        ModelKind.SET: SETForCausalLM,
        ModelKind.CAUSAL_LM: AutoModelForCausalLM,
    }[kind]


def _check_language_model(name: str, model: PreTrainedModel, tokenizer: Any, missing_keys: list[str]) -> None:
    is_set = isinstance(model, SETForCausalLM)
    if missing_keys:
        if not is_set:
            check_is_causal(model)  # For an encoder, this error is more informative than the missing key.
        raise InputError(f"{name}: the checkpoint lacks the weight {missing_keys[0]}")
    if is_set and not (
        isinstance(tokenizer, TreeActionTokenizer) and len(tokenizer) == model.config.vocab_size
    ):
        raise InputError(f"{name}: the tokenizer files are missing, or belong to another model")


def _check_encoder(
    name: str, model: PreTrainedModel, tokenizer: Any, missing_keys: list[str], require_mlm_head: bool
) -> None:
    encoder_prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    for key in missing_keys:
        if "syntax_head" in key or "pooler" in key:  # These may be newly initialized.
            continue
        if key.startswith(encoder_prefix):
            raise InputError(f"{name}: the checkpoint lacks the encoder's weight {key}")
        if require_mlm_head:
            raise InputError(f"{name}: the checkpoint has no masked-language-model head ({key} is missing)")
    for token_name in ("cls_token", "sep_token", "pad_token", "unk_token", "mask_token"):
        if getattr(tokenizer, f"{token_name}_id") is None:
            raise InputError(f"{name}: the tokenizer has no {token_name}")


def _make_untrained_error(config: PreTrainedConfig, kind: ModelKind) -> InputError:
    return InputError(
        f"{config.name_or_path}: this model has no trained syntax heads; train them with"
        f" `hf-syntax {_PARSERS[kind].training_command}`"
    )
