"""`SETModel` and `SETForCausalLM`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from importlib.util import find_spec
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel, initialization
from transformers.distributed.fsdp import is_fsdp_managed_module
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .attention import STACK_ATTENTION, Attention, HeadTypes, PositionKeys
from .cache import MAX_CHUNK_LENGTH, Extension, LayerRows, StackCache
from .conditioning import Conditioner, Conditioning
from .configuration_set import SETConfig
from .frozen import BackboneStates
from .generation import TreeGenerationMixin
from .heads import FactorizedLMHead, SoftmaxLMHead, get_action_indices, sum_cross_entropy
from .latent_head import LatentClassLMHead
from .layers import EMBEDDING_GAIN, Backbone, RelativeAttention, SETLayer, compute_sinusoids
from .packing import IGNORE_INDEX, PackedBatch, PackedPass, pack_batch, shift_labels
from .transitions import Positions, TransitionSystem

_TRUNCATED_STD = 0.8796  # The standard deviation of a standard normal distribution that is truncated at 2.
_ACTION_STD = 0.3  # Over twice that of GPT-2's embeddings, so that a nonterminal differs from its subword.
_MIN_FLEX_HEAD_SIZE = 16
_HAS_TRITON = find_spec("triton") is not None
_HUB_OPTIONS = ("cache_dir", "local_files_only", "token")
_UNSUPPORTED_ARGUMENTS = ("inputs_embeds", "position_ids", "past_key_values")


class SETPreTrainedModel(PreTrainedModel):
    """Initializes and saves the weights of `SETModel` and `SETForCausalLM`."""

    config_class = SETConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ("SETLayer",)
    _supports_sdpa = True
    _supports_flex_attn = True
    auto_map: ClassVar[dict[str, str]] = {"AutoModel": "modeling_set.SETModel"}

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Save the model, with an `auto_map` that names the modules of this release."""
        self.config.auto_map = dict(self.auto_map)  # transformers adds the config class.
        super().save_pretrained(save_directory, *args, **kwargs)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Load the model. A frozen backbone is loaded on first use, with the same cache and credentials."""
        result = super().from_pretrained(*args, **kwargs)
        model = result[0] if isinstance(result, tuple) else result
        if conditioner := model.base_model.conditioner:
            conditioner.backbone.hub_options = {
                name: kwargs[name] for name in _HUB_OPTIONS if kwargs.get(name) is not None
            }
        return result

    def set_attn_implementation(self, *args: Any, **kwargs: Any) -> None:
        """Select SET's attention kernel. A backbone's layers always call it through `STACK_ATTENTION`."""
        super().set_attn_implementation(*args, **kwargs)
        if backbone := self.base_model.backbone:
            backbone.transformer.config._attn_implementation = STACK_ATTENTION

    def _init_weights(self, module: nn.Module) -> None:
        hidden_size = self.config.hidden_size
        if self.config.backbone:
            if isinstance(module, nn.Embedding):
                initialization.normal_(module.weight, std=_ACTION_STD / EMBEDDING_GAIN)
            elif isinstance(module, nn.Linear):
                for weight in module.parameters():
                    initialization.zeros_(weight)
        elif isinstance(module, nn.Linear):
            std = (2 / (self.config.num_hidden_layers * module.in_features)) ** 0.5 / _TRUNCATED_STD
            initialization.trunc_normal_(module.weight, 0.0, std, -2 * std, 2 * std)
            if module.bias is not None:
                initialization.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            initialization.uniform_(module.weight, -((3 / hidden_size) ** 0.5), (3 / hidden_size) ** 0.5)
        elif isinstance(module, RelativeAttention):
            initialization.normal_(module.content_bias, std=hidden_size**-0.5)
            initialization.normal_(module.position_bias, std=hidden_size**-0.5)
        else:
            super()._init_weights(module)


class SETModel(SETPreTrainedModel):
    """SET without a head. It returns one hidden state for each input id."""

    _keys_to_ignore_on_load_unexpected = (r"^lm_head\.",)

    def __init__(self, config: SETConfig) -> None:
        super().__init__(config)
        if config.has_trees and not config.num_phrase_labels:
            raise ValueError(
                f"`num_phrase_labels` is 0, but the architecture {config.architecture!r} requires"
                " nonterminals; create the config with `SETConfig.for_tokenizer`"
            )
        self.backbone = Backbone(config) if config.backbone else None
        self.conditioner = Conditioner(config) if config.frozen_backbone else None
        if self.backbone is None:
            # All tokens of a frozen backbone share one embedding, because its states distinguish them.
            embedding_count = config.vocab_size - max(config.backbone_vocab_size - 1, 0)
            self.embed_tokens = nn.Embedding(embedding_count, config.hidden_size)
            self.layers = nn.ModuleList(SETLayer(config, index) for index in range(config.num_hidden_layers))
            # The original implementation applies dropout to the embeddings twice.
            self.embedding_dropout = nn.Dropout(1 - (1 - config.dropout) ** 2)
            self.dropout = nn.Dropout(config.dropout)
        self.gradient_checkpointing = False
        self.post_init()

    def get_input_embeddings(self) -> Any:
        """Return the embeddings of a fine-tuned backbone's tokens, or else SET's own embeddings."""
        return self.backbone.transformer.get_input_embeddings() if self.backbone else self.embed_tokens

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: StackCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        packed_batch: PackedBatch | None = None,
        conditioning: Conditioning | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Compute the hidden state of each input id.

        Args:
            input_ids: `(batch_size, sequence_length)`, with each closing nonterminal once.
            attention_mask: `(batch_size, sequence_length)`, with 0 for padding on either side.
            cache: The cache from an earlier output. It is updated in place.
            use_cache: Whether to create and return a cache.
            output_hidden_states: Whether to return the output of the embeddings and of each layer.
            output_attentions: Whether to return the attention weights of each layer.
            packed_batch: From `TreeCollator`. By default it is computed from `input_ids`.
            conditioning: From `compute_conditioning`. By default a frozen backbone is run on `input_ids`.
            **kwargs: Must be None. Wrappers such as peft pass `inputs_embeds` to every model.

        Returns:
            A `BaseModelOutputWithPast` with states of shape `(batch_size, sequence_length, hidden_size)`. A
            closing nonterminal has the state of its second copy, and padding has zeros.

        Raises:
            ValueError: `inputs_embeds` or `position_ids` is passed.
            TypeError: An unknown argument is passed.

        Examples:
            >>> import torch
            >>> from hf_syntax import SETModel, TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> input_ids = torch.tensor([tokenizer.encode_tree("(S (NP the market) (VP rose))")])
            >>> output = SETModel.from_pretrained("runs/set")(input_ids, output_hidden_states=True)
            >>> embeddings, *layer_outputs = output.hidden_states
        """
        _check_no_arguments(kwargs)
        config, input_ids = self.config, self.mask_padding(input_ids, attention_mask)
        all_layers = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        if output_attentions is None:
            output_attentions = config.output_attentions
        attentions, cache = None, self.prepare_cache(cache, use_cache, len(input_ids))
        conditioning = conditioning or self.compute_conditioning(input_ids, cache)
        if cache is not None:
            states = self._run_with_cache(input_ids, cache, conditioning, all_layers)
            if output_attentions:  # The pool does not record which column a key came from.
                conditioning = self.compute_conditioning(cache.input_ids)
                weights = self._run_packed(cache.input_ids, None, conditioning, False, True)[1] or ()
                attentions = tuple(layer[:, :, -input_ids.shape[1] :] for layer in weights)
        else:
            states, attentions = self._run_packed(
                input_ids, packed_batch, conditioning, all_layers, output_attentions
            )
        return BaseModelOutputWithPast(states[-1], cache, tuple(states) if all_layers else None, attentions)

    def mask_padding(self, input_ids: Tensor, attention_mask: Tensor | None) -> Tensor:
        """Return `input_ids` on the model's device, with `pad_token_id` where `attention_mask` is 0."""
        if input_ids.ndim != 2 or (attention_mask is not None and attention_mask.ndim != 2):
            raise ValueError(
                f"`input_ids` ({input_ids.shape}) and `attention_mask`"
                f" ({getattr(attention_mask, 'shape', None)}) must be (batch_size, sequence_length)"
            )
        if attention_mask is not None:  # With a cache, it also covers the earlier tokens.
            input_ids = input_ids.where(
                attention_mask[:, -input_ids.shape[1] :].bool(), self.config.pad_token_id
            )
        return input_ids.to(self.device, torch.long)

    def compute_conditioning(
        self, input_ids: Tensor, cache: StackCache | None = None, states: BackboneStates | None = None
    ) -> Conditioning | None:
        """Run a frozen backbone on the tokens that follow `cache`, unless its `states` are passed."""
        return None if self.conditioner is None else self.conditioner(input_ids, cache, states)

    def prepare_packed_batch(
        self, input_ids: Tensor, targets: Tensor | None, batch: PackedBatch | None, single_pass: bool = False
    ) -> PackedBatch:
        """Return the collator's `batch` if it matches the arguments and the config, or else a new one."""
        system, device = TransitionSystem.from_config(self.config), input_ids.device
        # FSDP gathers weights in every pass, so all ranks must take the same number.
        single_pass = single_pass or self._is_sharded()
        if batch is not None and not (single_pass and len(batch.passes) > 1):
            batch = batch.to(device)
            if batch.matches(system, input_ids, targets):
                self.config.check_length(batch.max_subword_position)
                return batch
        batch = pack_batch(system, input_ids, targets, device.type, single_pass)
        self.config.check_length(batch.max_subword_position)
        return batch

    def run_passes(
        self,
        batch: PackedBatch,
        conditioning: Conditioning | None,
        head: Callable[[PackedPass, list[Tensor]], Any],
        all_layers: bool = False,
    ) -> Iterator[Any]:
        """For each pass, yield what `head` computes from it and from the states of its outputs."""

        def run_pass(packed_pass: PackedPass, carried: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
            states, carried = self._run_pass(
                packed_pass, conditioning, self._build_attention(packed_pass), carried, all_layers
            )
            return head(packed_pass, states), carried

        carried: Sequence[Tensor] = ()
        for index, packed_pass in enumerate(batch.passes, 1):
            # All passes but the last are recomputed in the backward pass, and so retain no activations.
            if index < len(batch.passes) and torch.is_grad_enabled():
                result, carried = checkpoint(run_pass, packed_pass, carried, use_reentrant=False)
            else:
                result, carried = run_pass(packed_pass, carried)
            yield result

    def run_extension(
        self,
        extension: Extension,
        position_cache: dict[int, PositionKeys],
        all_layers: bool = False,
        context_inputs: Tensor | None = None,
    ) -> list[Tensor]:
        """Compute the result of `KeyValuePool.extend`. `extension.output_rows` index the returned states.

        For a frozen backbone, `extension.context_rows` index `context_inputs`.
        """
        if self.backbone:
            self.config.check_length(int(extension.positions.subword_positions.max()))
        return self._run_layers(
            extension.positions,
            None if context_inputs is None else context_inputs[extension.context_rows],
            extension.attention,
            extension.layer_rows,
            all_layers,
            position_cache=None if self.training else position_cache,
        )

    def _run_packed(
        self,
        input_ids: Tensor,
        batch: PackedBatch | None,
        conditioning: Conditioning | None,
        all_layers: bool,
        output_attentions: bool,
    ) -> tuple[list[Tensor], tuple[Tensor, ...] | None]:
        batch, attentions = self.prepare_packed_batch(input_ids, None, batch, output_attentions), None
        if output_attentions:
            (packed_pass,) = batch.passes
            attention = packed_pass.build_block_attention(HeadTypes.from_config(self.config))
            attention.weights = []
            results = [self._run_pass(packed_pass, conditioning, attention, (), all_layers)[0]]
            attentions = tuple(
                packed_pass.unpack_attention_weights(weights, *input_ids.shape)
                for weights in attention.weights
            )
        else:
            results = list(self.run_passes(batch, conditioning, lambda _, states: states, all_layers))
        is_token = (input_ids != self.config.pad_token_id)[..., None]
        rows = (is_token.flatten().cumsum(0) - 1).clamp(min=0).view_as(input_ids)
        return [torch.cat(parts)[rows] * is_token for parts in zip(*results, strict=True)], attentions

    def _run_with_cache(
        self, input_ids: Tensor, cache: StackCache, conditioning: Conditioning | None, all_layers: bool
    ) -> list[Tensor]:
        results, context_inputs = [], None if conditioning is None else conditioning.inputs
        for start in range(0, input_ids.shape[1], MAX_CHUNK_LENGTH):
            chunk = input_ids[:, (columns := slice(start, start + MAX_CHUNK_LENGTH))]
            is_token = (chunk != self.config.pad_token_id)[..., None]
            if is_token.any():
                context_rows = None if conditioning is None else conditioning.rows[:, columns]
                extension = cache.pool.extend(cache.prefixes, chunk, context_rows=context_rows)
                states = self.run_extension(extension, cache.pool.position_keys, all_layers, context_inputs)
                results.append([layer[extension.output_rows] * is_token for layer in states])
                cache.prefixes = extension.prefixes
            else:
                zeros = is_token.new_zeros(*chunk.shape, self.config.hidden_size, dtype=self.dtype)
                results.append([zeros] * (self.config.num_hidden_layers + 1 if all_layers else 1))
        cache.input_ids = torch.cat([cache.input_ids, input_ids], dim=1)
        return [torch.cat(parts, dim=1) for parts in zip(*results, strict=True)]

    def _run_pass(
        self,
        packed_pass: PackedPass,
        conditioning: Conditioning | None,
        attention: Attention,
        carried: Sequence[Tensor],
        all_layers: bool,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the states of the outputs, and each layer's inputs that the next pass attends to."""
        next_carried = []

        def get_memory(layer_index: int, inputs: Tensor) -> Tensor | None:
            sources = torch.cat([carried[layer_index], inputs.detach()]) if carried else inputs.detach()
            if packed_pass.carry_indices.shape[0]:
                next_carried.append(sources[packed_pass.carry_indices])
            return sources[packed_pass.memory_indices] if packed_pass.memory_indices.shape[0] else None

        # In the last layer, the other positions only provide keys and values.
        layer_rows = [
            *[LayerRows()] * (self.config.num_hidden_layers - 1),
            LayerRows(None, packed_pass.output_indices),
        ]
        positions, contexts = packed_pass.positions, None
        if conditioning is not None:
            contexts = conditioning.inputs.index_select(
                0, conditioning.rows.flatten()[positions.input_indices]
            )
        states = self._run_layers(positions, contexts, attention, layer_rows, all_layers, get_memory)
        return states, next_carried

    def _run_layers(
        self,
        positions: Positions,
        contexts: Tensor | None,
        attention: Attention,
        layer_rows: Sequence[LayerRows],
        all_layers: bool,
        get_memory: Callable[[int, Tensor], Tensor | None] = lambda *_: None,
        position_cache: dict[int, PositionKeys] | None = None,
    ) -> list[Tensor]:
        """Return `(output_count, hidden_size)` states: the last layer's, or the input and every layer's."""
        output_indices: Any = layer_rows[-1].outputs
        if self.backbone:
            embeddings = self.backbone.embed_tokens(positions.token_ids, positions.last_subword_ids)
            states = self.backbone(embeddings, positions.subword_positions, attention, all_layers)
            return [layer.index_select(0, output_indices) for layer in states]
        if contexts is None:
            hidden_states = self.embedding_dropout(self.embed_tokens(positions.token_ids))
        else:  # The factor gives the embeddings the variance of `contexts`.
            actions = self.embed_tokens(
                get_action_indices(positions.token_ids, self.config.backbone_vocab_size)
            )
            hidden_states = self.dropout(contexts + actions * self.config.hidden_size**0.5)
        sinusoids = compute_sinusoids(attention.relative_position_count, hidden_states)
        layer_inputs = []
        for index, (layer, rows) in enumerate(zip(self.layers, layer_rows, strict=True)):
            if all_layers:
                layer_inputs.append(hidden_states.index_select(0, output_indices))
            memory = get_memory(index, hidden_states)
            hidden_states = layer(hidden_states, memory, attention, sinusoids, rows, position_cache)
        return [*layer_inputs, self.dropout(hidden_states)]

    def _build_attention(self, packed_pass: PackedPass) -> Attention:
        config, head_types = self.config, HeadTypes.from_config(self.config)
        # Only training runs long enough to amortize the compilation.
        is_flex_preferred = config._attn_implementation == "flex_attention" or (
            config._attn_implementation != "eager"
            and self.training
            and self.device.type == "cuda"
            and _HAS_TRITON
        )
        is_flex_supported = (
            not (self.training and config.dropout)
            and config.hidden_size >= _MIN_FLEX_HEAD_SIZE * config.num_attention_heads
            and self.dtype != torch.float64
        )
        if is_flex_preferred and is_flex_supported:
            return packed_pass.build_flex_attention(head_types)
        return packed_pass.build_block_attention(head_types)

    def prepare_cache(self, cache: Any, use_cache: bool | None, batch_size: int) -> StackCache | None:
        """Return `cache` if SET made it, a new one if one is requested, and otherwise None."""
        if isinstance(cache, StackCache):
            if len(cache.input_ids) != batch_size:
                raise ValueError(f"`cache` has {len(cache.input_ids)} rows, but `input_ids` has {batch_size}")
            return cache
        # `generate` passes an empty `DynamicCache` to every model.
        if cache is not None and cache.get_seq_length():
            raise ValueError(f"`cache` must be one that SET returned, not a non-empty {type(cache).__name__}")
        return StackCache(self.config, batch_size, self.device) if use_cache or cache is not None else None

    def _is_sharded(self) -> bool:
        return torch.distributed.is_initialized() and any(map(is_fsdp_managed_module, self.modules()))


class SETForCausalLM(SETPreTrainedModel, TreeGenerationMixin):
    """SET with a language modeling head.

    `input_ids` contain each closing nonterminal once; `forward` duplicates it internally.
    """

    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012
    accepts_loss_kwargs = True
    auto_map = SETModel.auto_map | {"AutoModelForCausalLM": "modeling_set.SETForCausalLM"}
    base_model_class = SETModel

    def __init__(self, config: SETConfig) -> None:
        super().__init__(config)
        self.model = self.base_model_class(config)
        head_class = FactorizedLMHead if config.backbone else SoftmaxLMHead
        self.lm_head: Any = (LatentClassLMHead if config.frozen_backbone else head_class)(config)
        if config.backbone:
            embeddings = self.get_input_embeddings()
            name = next(name for name, module in self.named_modules() if module is embeddings)
            self._tied_weights_keys = {"lm_head.pieces.weight": f"{name}.weight"}
        self.post_init()

    def get_output_embeddings(self) -> Any:
        """Return the layer that is tied to the input embeddings. There is none with a frozen backbone."""
        if self.config.frozen_backbone:
            return None
        return self.lm_head.pieces if self.config.backbone else self.lm_head

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        cache: StackCache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        loss_only: bool = False,
        as_backbone: bool = False,
        num_items_in_batch: Tensor | int | None = None,
        output_attentions: bool | None = None,
        packed_batch: PackedBatch | None = None,
        backbone_states: BackboneStates | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        """Predict the next action at each position.

        Args:
            input_ids: `(batch_size, sequence_length)`, with each closing nonterminal once. Each `<s>` starts
                an independent sequence.
            attention_mask: `(batch_size, sequence_length)`, with 0 for padding on either side.
            labels: `(batch_size, sequence_length)`, which the model shifts. The values -100, `pad_token_id`
                and `bos_token_id` are ignored.
            cache: The cache from an earlier output. It is updated in place.
            use_cache: Whether to create and return a cache.
            output_hidden_states: Whether to return the output of the embeddings and of each layer.
            logits_to_keep: The number of final positions to return logits for, where 0 means all, or a tensor
                of their indices. The loss covers all positions regardless.
            loss_only: Whether to omit `logits` if `labels` are passed. This is faster, and bounds the memory
                use for long sequences.
            as_backbone: Whether to read plain text as the backbone does. `logits` and the loss then cover
                only the backbone's vocabulary.
            num_items_in_batch: The divisor of the summed loss. Defaults to the number of predicted tokens.
            output_attentions: Whether to return `(batch_size, num_heads, sequence_length, sequence_length)`
                weights for each layer. A closing nonterminal has the row of its second copy, and the sum of
                the columns of both copies.
            packed_batch: From `TreeCollator`. By default it is computed from `input_ids`.
            backbone_states: The cached states of a frozen backbone, from `TreeCollator`. With `loss_only`,
                they replace a run of the backbone, and the loss is then an estimate.
            **kwargs: Must be None. Wrappers such as peft pass `inputs_embeds` to every model.

        Returns:
            A `CausalLMOutputWithPast`, whose `logits` are `(batch_size, sequence_length, vocab_size)`.

        Raises:
            ValueError: `labels` are passed, and a row has a mismatched nonterminal or an empty constituent.
                Also raised for `inputs_embeds` and `position_ids`.
            TypeError: An unknown argument is passed.

        Examples:
            >>> import torch
            >>> from hf_syntax import SETForCausalLM, TreeActionTokenizer
            >>> tokenizer = TreeActionTokenizer.from_pretrained("runs/set")
            >>> model = SETForCausalLM.from_pretrained("runs/set")
            >>> input_ids = torch.tensor([tokenizer.encode_tree("(S (NP the market) (VP rose))")])
            >>> loss = model(input_ids, labels=input_ids).loss
            >>> joint_log_probability = -loss.item() * (input_ids.shape[1] - 1)
        """
        _check_no_arguments(kwargs)
        if as_backbone and not self.config.backbone:
            raise ValueError("`as_backbone=True` requires a model with a fine-tuned backbone")
        config, input_ids = self.config, self.model.mask_padding(input_ids, attention_mask)
        cache = self.model.prepare_cache(cache, use_cache, len(input_ids))
        options = {
            "output_hidden_states": config.output_hidden_states
            if output_hidden_states is None
            else output_hidden_states,
            "output_attentions": config.output_attentions if output_attentions is None else output_attentions,
        }
        if labels is not None:
            targets = shift_labels(TransitionSystem.from_config(config), input_ids, labels.to(input_ids))
            divisor = (
                (targets != IGNORE_INDEX).sum().clamp(min=1)
                if num_items_in_batch is None
                else num_items_in_batch
            )
            if cache is None:
                packed_batch = self.model.prepare_packed_batch(input_ids, targets, packed_batch)
                if loss_only and not any(options.values()):
                    total = self._sum_losses(input_ids, targets, packed_batch, backbone_states, as_backbone)
                    return CausalLMOutputWithPast(total / divisor)

        conditioning = self.model.compute_conditioning(input_ids, cache)
        output = self.model(
            input_ids,
            None,
            cache,
            packed_batch=packed_batch,
            conditioning=conditioning,
            return_dict=True,
            **options,
        )

        def compute_logits(columns: slice | Tensor) -> Tensor:
            if conditioning is not None:
                return self.lm_head(output.last_hidden_state, input_ids, conditioning, columns, cache)
            states = output.last_hidden_state[:, columns]
            return self.lm_head.compute_subword_logits(states) if as_backbone else self.lm_head(states)

        columns = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        if labels is None:
            loss, logits = None, compute_logits(columns)
        else:
            logits = compute_logits(slice(None))
            loss = sum_cross_entropy(logits.flatten(0, 1), targets.flatten()) / divisor
            if (
                isinstance(logits_to_keep, Tensor) or logits_to_keep
            ):  # Retention needs the tensor of the loss.
                logits = logits[:, columns]
        return CausalLMOutputWithPast(
            loss,
            None if loss_only and labels is not None else logits,
            *(output.cache, output.hidden_states, output.attentions),
        )

    def _sum_losses(
        self,
        input_ids: Tensor,
        targets: Tensor,
        batch: PackedBatch,
        backbone_states: BackboneStates | None,
        as_backbone: bool,
    ) -> Tensor:
        if conditioning := self.model.compute_conditioning(input_ids, None, backbone_states):
            # This head reads consecutive positions, which may be in different passes.
            options = {"output_hidden_states": False, "output_attentions": False, "return_dict": True}
            output = self.model(input_ids, packed_batch=batch, conditioning=conditioning, **options)
            return self.lm_head.sum_losses(output.last_hidden_state, input_ids, targets, conditioning)

        def sum_pass_losses(packed_pass: PackedPass, states: list[Tensor]) -> Tensor:
            pass_targets = targets.flatten()[packed_pass.positions.input_indices[packed_pass.output_indices]]
            if as_backbone:
                return sum_cross_entropy(self.lm_head.compute_subword_logits(states[-1]), pass_targets)
            return self.lm_head.sum_losses(states[-1], pass_targets, packed_pass.subword_output_indices)

        return reduce(torch.add, self.model.run_passes(batch, None, sum_pass_losses))


def _check_no_arguments(arguments: Mapping[str, Any]) -> None:
    for name, value in arguments.items():
        if value is not None and name in _UNSUPPORTED_ARGUMENTS:
            raise ValueError(f"SET does not support the argument `{name}`")
        if value is not None:
            raise TypeError(f"forward() got an unexpected keyword argument {name!r}")


SETConfig.register_for_auto_class()
SETModel.register_for_auto_class("AutoModel")
SETForCausalLM.register_for_auto_class("AutoModelForCausalLM")
