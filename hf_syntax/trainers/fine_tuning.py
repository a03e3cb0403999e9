"""Fine-tune a sequence classifier as transformers' `run_glue.py` does, but without padding."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..errors import InputError
from ..models.encoder.classifier import enable_packing, prune_embeddings
from ..models.encoder.packing import get_position_range
from ..models.registry import get_architecture
from ..utils.progress import track_progress

logger = logging.getLogger(__name__)

# On a CPU, large activations of varying sizes fragment the heap, so larger batches are split.
_MAX_CPU_BATCH_TOKENS = 768


@dataclass(frozen=True)
class FineTuningConfig:
    """The hyperparameters of `FineTuner`.

    Attributes:
        epochs: The number of passes over the training examples.
        learning_rate: The initial learning rate, which decays linearly to zero.
        batch_size: The number of examples in an optimizer step.
        max_length: Examples are truncated to this number of tokens.
        bf16: Whether to train in bfloat16 mixed precision.
    """

    epochs: int = 3
    learning_rate: float = 2e-5
    batch_size: int = 32
    max_length: int = 128
    bf16: bool = False


class MasterWeightAdamW:
    """AdamW with gradient clipping and no weight decay, applied to float32 master weights.

    The model's linear layers are stored in `dtype` until `restore_weights` is called. Autocast then computes
    the same result without casting them in every forward pass.

    Args:
        model: The model to optimize. Its linear layers are cast in place.
        dtype: The dtype of the linear layers during training.
        max_grad_norm: The total norm to which the gradients are clipped.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype, max_grad_norm: float = 1.0) -> None:
        self.max_grad_norm = max_grad_norm
        # Loaded weights are unaligned views of a memory-mapped file, so the model gets copies.
        self.master_weights: dict[Tensor, Tensor] = {
            weight: weight.detach().clone() for weight in model.parameters()
        }
        self.restore_weights()
        for module in model.modules():
            if isinstance(module, nn.Linear):
                for weight in module.parameters():
                    weight.data = weight.data.to(dtype)
        # A CPU is faster if it updates one tensor while that is cached, and an accelerator with one call.
        weights = list(self.master_weights)
        self.weight_groups = [[weight] for weight in weights] if weights[0].is_cpu else [weights]
        self.optimizers = [
            torch.optim.AdamW([self.master_weights[weight] for weight in group], weight_decay=0, fused=True)
            for group in self.weight_groups
        ]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Clip the gradients, update the weights with `learning_rate`, and clear the gradients."""
        total_norm = nn.utils.get_total_norm(
            [weight.grad for weight in self.master_weights if weight.grad is not None]
        )
        clip_scale = (self.max_grad_norm / (total_norm + 1e-6)).clamp(max=1)
        for weights, optimizer in zip(self.weight_groups, self.optimizers, strict=True):
            for weight in weights:
                if weight.grad is not None:
                    self.master_weights[weight].grad = weight.grad.float().mul_(clip_scale)
                    weight.grad = None
            optimizer.param_groups[0]["lr"] = learning_rate
            optimizer.step()
            optimizer.zero_grad()
            for weight in weights:
                weight.copy_(self.master_weights[weight])

    def restore_weights(self) -> None:
        """Replace the model's weights with the float32 master weights."""
        for weight, master_weight in self.master_weights.items():
            weight.data = master_weight


class FineTuner:
    """Fine-tunes a sequence classifier on a fixed list of examples, and predicts for the same list.

    If the architecture supports packing, the model is modified in place: it runs on packed sequences, and its
    embeddings are pruned to the tokens of `texts`. It is then unusable for other texts.

    Args:
        model: A model of `AutoModelForSequenceClassification`.
        tokenizer: The model's tokenizer.
        texts: The text or text pair of each example: the training examples, then the evaluation examples.
        config: The hyperparameters.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        texts: Sequence[Sequence[str]],
        config: FineTuningConfig,
    ) -> None:
        self.model = model
        self.config = config
        supports_packing = get_architecture(model.config).dependency_parser is not None
        model_max_length = (
            len(get_position_range(model.base_model)) if supports_packing else tokenizer.model_max_length
        )
        self.max_length = min(config.max_length, model_max_length)
        self.inputs = _encode_examples(tokenizer, texts, self.max_length)
        self._pruned_token_ids = None  # Maps a token id to its row in the pruned embeddings.
        if supports_packing:
            used_token_ids = torch.tensor(list(set(chain.from_iterable(self.inputs["input_ids"]))))
            self._pruned_token_ids = prune_embeddings(model, used_token_ids)
            enable_packing(model)

    def train(self, labels: Tensor, seed: int, *, progress: bool = False) -> None:
        """Train on the first `len(labels)` examples, and leave the model in evaluation mode.

        Args:
            labels: `(train_count,)`: class indices, or floating-point targets for regression.
            seed: Determines the order of the examples.
            progress: Whether to show a progress bar.

        Raises:
            InputError: The loss is not finite.
        """
        config, generator = self.config, torch.Generator().manual_seed(seed)
        batches = [
            batch
            for _ in range(config.epochs)
            for batch in torch.randperm(len(labels), generator=generator).split(config.batch_size)
        ]
        optimizer = self.begin_training()
        for step, batch in enumerate(track_progress(batches, len(batches), progress, unit="steps")):
            loss = self.backward(batch.tolist(), labels[batch])
            if not math.isfinite(loss):
                raise InputError(
                    f"the loss is {loss} at step {step + 1}; try a --learning_rate below"
                    f" {config.learning_rate}"
                )
            optimizer.step(config.learning_rate * (1 - step / len(batches)))
        optimizer.restore_weights()
        self.model.eval()

    def begin_training(self) -> MasterWeightAdamW:
        """Put the model in training mode, and return a new optimizer for it."""
        self.model.train()
        return MasterWeightAdamW(self.model, torch.bfloat16 if self.config.bf16 else torch.float32)

    def backward(self, indices: Sequence[int], labels: Tensor) -> float:
        """Accumulate the gradient of the mean loss of one batch.

        Args:
            indices: The indices of the batch's examples in `texts`.
            labels: `(batch_size,)`: their labels.

        Returns:
            The mean loss.
        """
        total_loss = torch.zeros((), device=self.model.device)
        for rows in self._split_batch(indices):
            with torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.config.bf16):
                logits = self.compute_logits([indices[row] for row in rows])
            targets = labels[rows].to(logits.device)
            if targets.is_floating_point():
                loss = functional.mse_loss(logits[:, 0], targets, reduction="sum") / len(indices)
            else:
                loss = functional.cross_entropy(logits, targets, reduction="sum") / len(indices)
            loss.backward()
            total_loss += loss.detach()
        return total_loss.item()

    def compute_logits(self, indices: Sequence[int]) -> Tensor:
        """Run the model on one batch.

        Args:
            indices: The indices of the batch's examples in `texts`.

        Returns:
            `(batch_size, num_labels)`: the logits, in float32.
        """
        batch = {
            name: pad_sequence([torch.tensor(column[index]) for index in indices], batch_first=True)
            for name, column in self.inputs.items()
        }
        if self._pruned_token_ids is not None:
            batch["input_ids"] = self._pruned_token_ids[batch["input_ids"]]
        output = self.model(**{name: tensor.to(self.model.device) for name, tensor in batch.items()})
        return output.logits.float()

    def _split_batch(self, indices: Sequence[int]) -> list[list[int]]:
        """Return the rows of the batch that form each micro-batch."""
        lengths = np.array([len(self.inputs["input_ids"][index]) for index in indices])
        micro_batch_count = math.ceil(lengths.sum() / _MAX_CPU_BATCH_TOKENS)
        if micro_batch_count == 1 or self.model.device.type != "cpu":
            return [list(range(len(indices)))]
        order = np.argsort(lengths, kind="stable")  # Attention pads a micro-batch to its longest example.
        micro_batch_indices = (lengths[order].cumsum() - 1) * micro_batch_count // lengths.sum()
        return [order[micro_batch_indices == index].tolist() for index in np.unique(micro_batch_indices)]


def _encode_examples(
    tokenizer: PreTrainedTokenizerBase, texts: Sequence[Sequence[str]], max_length: int
) -> dict[str, list[list[int]]]:
    """Tokenize the examples without padding, and log a warning if any are truncated."""
    inputs = tokenizer(
        *map(list, zip(*texts, strict=True)),
        truncation=True,
        max_length=max_length,
        split_special_tokens=True,  # A literal "[SEP]" in the input is ordinary text.
        return_attention_mask=True,
    )
    if truncated_count := sum(bool(encoding.overflowing) for encoding in inputs.encodings or []):
        logger.warning(
            "%d of %d examples were truncated to %d tokens; see --max_length",
            truncated_count,
            len(texts),
            max_length,
        )
    return dict(inputs)
