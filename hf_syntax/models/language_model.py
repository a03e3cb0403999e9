"""The exported SET classes: the remote code in `models.set`, extended with model cards and CPU kernels."""

import os
from typing import Any, Self

from torch import nn
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from ..errors import InputError
from ..utils.cpu_kernels import enable_fast_dropout, enable_fast_linear
from .frozen_backbone import SafeFrozenBackbone, describe_backbone
from .pretrained import PreTrainedModelWithCard
from .set import modeling_set
from .set.configuration_set import SETConfig
from .set.frozen import FrozenBackbone
from .set.generation import classify_tokens
lazy from .registry import get_architecture, list_model_types


class _RemoteCodeModel(PreTrainedModel):
    """Saves the source of `remote_class` with the weights, instead of the source of the subclass."""

    remote_class: type[PreTrainedModel]

    def post_init(self) -> None:
        """Select the CPU kernels, which the remote code does not include."""
        enable_fast_dropout(self)
        enable_fast_linear(self)
        if (conditioner := self.base_model.conditioner) and type(conditioner.backbone) is FrozenBackbone:
            conditioner.backbone = SafeFrozenBackbone.from_settings(self.config.frozen_backbone)
        super().post_init()

    @classmethod
    def is_remote_code(cls) -> bool:
        """Return False, so that transformers does not copy this module and its imports to checkpoints."""
        return False

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the model, and the modules that define its network and its config."""
        super().save_pretrained(save_directory, *args, **kwargs)
        if self.should_save_on_this_rank(args[0] if args else kwargs.get("is_main_process", True)):
            custom_object_save(self.remote_class, save_directory)


class SETModel(PreTrainedModelWithCard, _RemoteCodeModel, modeling_set.SETModel):
    """SET without a head. It returns one hidden state for each input id.

    `AutoModel` loads SET checkpoints as this class once `hf_syntax` has been imported.

    Args:
        config: A `SETConfig`.

    Examples:
        >>> import torch
        >>> from hf_syntax import SETModel, TreeActionTokenizer
        >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
        >>> model = SETModel.from_pretrained("runs/set")
        >>> input_ids = torch.tensor([tokenizer.encode_tree("(S (NP the market) (VP rose))")])
        >>> model(input_ids).last_hidden_state.shape == (*input_ids.shape, model.config.hidden_size)
        True
    """

    remote_class = modeling_set.SETModel


class SETForCausalLM(PreTrainedModelWithCard, _RemoteCodeModel, modeling_set.SETForCausalLM):
    """SET with a language modeling head: a Transformer Grammar over a sentence and its constituency tree.

    It predicts a sequence of actions: opening nonterminals, subword tokens and closing nonterminals.
    `input_ids` contain each closing nonterminal once; `forward` duplicates it internally.

    `AutoModelForCausalLM` loads SET checkpoints as this class once `hf_syntax` has been imported. Without
    hf-syntax, it loads them with `trust_remote_code=True`.

    Args:
        config: A `SETConfig`.

    Examples:
        >>> from hf_syntax import SETConfig, SETForCausalLM, TreeActionTokenizer, load_trees
        >>> trees = load_trees("hf_syntax/corpora/sample_trees", split="train")
        >>> tokenizer = TreeActionTokenizer.train(trees["tree"], vocab_size=500)
        >>> model = SETForCausalLM(SETConfig.for_tokenizer(tokenizer, hidden_size=64, intermediate_size=256))
    """

    remote_class = modeling_set.SETForCausalLM
    base_model_class = SETModel

    @classmethod
    def from_backbone(cls, backbone: PreTrainedModel, tokenizer: Any, **config_kwargs: Any) -> Self:
        """Build a SET on a copy of a causal language model's weights.

        Args:
            backbone: A pretrained causal language model. It is not modified.
            tokenizer: The result of `TreeActionTokenizer.from_backbone`.
            **config_kwargs: Arguments of `SETConfig`.

        Returns:
            The model, in the dtype of `backbone`. The weights for the nonterminals are untrained.

        Raises:
            InputError: The model type of `backbone` is not supported.

        Examples:
            >>> from transformers import AutoModelForCausalLM, AutoTokenizer
            >>> from hf_syntax import SETForCausalLM, TreeActionTokenizer
            >>> name, trees = "distilbert/distilgpt2", ["(S (NP the market) (VP rose))"]
            >>> tokenizer = TreeActionTokenizer.from_backbone(AutoTokenizer.from_pretrained(name), trees)
            >>> model = SETForCausalLM.from_backbone(AutoModelForCausalLM.from_pretrained(name), tokenizer)
        """
        if not get_architecture(backbone.config).is_set_backbone:
            raise InputError(
                f"{backbone.name_or_path}: a {backbone.config.model_type} model cannot be a backbone;"
                f" supported model types: {', '.join(list_model_types('is_set_backbone'))}"
            )
        config = SETConfig.for_backbone(backbone.config, tokenizer, **config_kwargs)
        vocab_size, embeddings = config.backbone_vocab_size, backbone.get_input_embeddings().weight
        if len(embeddings) < vocab_size:
            raise ValueError(
                f"`tokenizer` has {vocab_size:,} pretrained tokens, but `backbone` has only"
                f" {len(embeddings):,} embeddings"
            )
        weights = {
            f"model.backbone.transformer.{name}": weight[:vocab_size] if weight is embeddings else weight
            for name, weight in backbone.base_model.named_parameters()
        } | {"model.backbone.piece_kinds": classify_tokens(tokenizer.token_texts[:vocab_size])}
        if not config.tie_word_embeddings:
            weights["lm_head.pieces.weight"] = backbone.get_output_embeddings().weight[:vocab_size]
        state_dict = {name: weight.detach().clone() for name, weight in weights.items()}
        model = cls.from_pretrained(None, config=config, state_dict=state_dict, dtype=backbone.dtype)
        model.config.name_or_path = backbone.name_or_path  # The model card names this as the base model.
        model.name_or_path = ""  # peft would treat a non-empty value as the location of this SET.
        return model

    @classmethod
    def from_frozen_backbone(
        cls,
        name: str | os.PathLike[str],
        tokenizer: Any,
        *,
        revision: str | None = None,
        **config_kwargs: Any,
    ) -> Self:
        """Build a small SET that is conditioned on a causal language model, whose weights never change.

        Its features are standardized on arbitrary tokens. For a better scale, pass the states of real text to
        `model.model.conditioner.fit_features`.

        Args:
            name: The Hub id or the directory of any causal language model.
            tokenizer: The result of `TreeActionTokenizer.from_backbone` with `natural_spacing=True`.
            revision: A branch, tag or commit on the Hub. The checkpoint records the commit.
            **config_kwargs: Arguments of `SETConfig`.

        Returns:
            The untrained model, which does not reweight the backbone's predictions.

        Raises:
            InputError: `name` cannot be loaded.
            ValueError: `tokenizer` does not have natural spacing.

        Examples:
            >>> from transformers import AutoTokenizer
            >>> from hf_syntax import SETForCausalLM, TreeActionTokenizer
            >>> name, trees = "distilbert/distilgpt2", ["(S (NP the market) (VP rose))"]
            >>> options = {"action_order": "left-corner", "natural_spacing": True}
            >>> backbone_tokenizer = AutoTokenizer.from_pretrained(name)
            >>> tokenizer = TreeActionTokenizer.from_backbone(backbone_tokenizer, trees, **options)
            >>> model = SETForCausalLM.from_frozen_backbone(name, tokenizer)
        """
        if not tokenizer.has_natural_spacing:
            raise ValueError("a frozen backbone requires a tokenizer with `natural_spacing=True`")
        backbone, settings, hidden_states = describe_backbone(os.fspath(name), revision, tokenizer)
        config = SETConfig.for_tokenizer(
            tokenizer, frozen_backbone=settings, tie_word_embeddings=False, **config_kwargs
        )
        model = cls(config)
        nn.init.zeros_(model.lm_head.classes.weight)
        conditioner = model.model.conditioner
        conditioner.backbone = backbone
        conditioner.fit_features(hidden_states)
        conditioner.piece_kinds.copy_(classify_tokens(tokenizer.token_texts[: backbone.vocab_size]))
        model.config.name_or_path = os.fspath(name)  # The model card names this as the base model.
        return model
