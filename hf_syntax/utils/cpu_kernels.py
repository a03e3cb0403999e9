"""Dropout and linear layers that are faster on a CPU than PyTorch's defaults."""

from math import gcd

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

_INT32_RANGE = 2**32
_IS_AMD = "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
# On these CPUs, oneDNN multiplies float32 matrices about twice as fast as MKL. On others it is no faster.
_PREFERS_ONEDNN = (
    _IS_AMD and torch.cpu.get_capabilities().get("avx512_f", False) and torch.backends.mkldnn.is_available()
)
_MIN_FAST_FEATURES = 256
_MAX_SPLIT_ROWS = 24 if _PREFERS_ONEDNN else 64  # MKL parallelizes a product with so few rows poorly.
_MIN_TRANSPOSED_ROWS = 200  # With fewer rows, transposing the weight costs more than it saves.


def apply_fast_dropout(states: Tensor, rate: float) -> Tensor:
    """Apply dropout. On a CPU it draws one random number per row and per column, instead of per element.

    Args:
        states: `(..., hidden_size)`.
        rate: The probability that an element is set to zero.

    Returns:
        A tensor with the shape and the expected value of `states`.
    """
    if not rate:
        return states
    if not states.is_cpu:
        return functional.dropout(states, rate)
    # Multiplication by an odd integer permutes the odd 32-bit integers. Within any one row or column, the
    # products are therefore uniform and independent.
    noise = _sample_odd_integers(*states.shape[:-1], 1) * _sample_odd_integers(states.shape[-1])
    threshold = int(rate * _INT32_RANGE) - _INT32_RANGE // 2
    keep_mask = noise.ge_(threshold).to(states.dtype)  # In place, because bool kernels are not vectorized.
    return states * keep_mask.mul_(1 / (1 - rate))


def _sample_odd_integers(*shape: int) -> Tensor:
    return torch.randint(-_INT32_RANGE // 2, _INT32_RANGE // 2, shape, dtype=torch.int32).bitwise_or_(1)


class FastDropout(nn.Dropout):
    """`nn.Dropout`, implemented with `apply_fast_dropout`."""

    def forward(self, states: Tensor) -> Tensor:
        """Apply dropout in training mode."""
        return apply_fast_dropout(states, self.p if self.training else 0.0)


def enable_fast_dropout(model: nn.Module) -> None:
    """Replace each `nn.Dropout` in `model` with a `FastDropout`."""
    for name, module in list(model.named_modules()):
        if type(module) is nn.Dropout:
            model.set_submodule(name, FastDropout(module.p).train(module.training))


class FastLinear(nn.Linear):
    """`nn.Linear`, with faster kernels for float32 inputs on an AMD CPU."""

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer."""
        if not _is_eager_float32(input):
            return functional.linear(input, self.weight, self.bias)
        if input.numel() <= _MAX_SPLIT_ROWS * self.in_features:
            if not input.requires_grad:
                output = _compute_split_linear(input.reshape(-1, self.in_features), self.weight, self.bias)
                return output.view(*input.shape[:-1], self.out_features)
        elif _PREFERS_ONEDNN:
            return _compute_onednn_linear(input, self.weight, self.bias)
        return functional.linear(input, self.weight, self.bias)


class FastConv1D(Conv1D):
    """GPT-2's linear layer, computed with oneDNN for large float32 inputs where that is faster."""

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer."""
        if _PREFERS_ONEDNN and _is_eager_float32(x) and x.numel() >= _MIN_TRANSPOSED_ROWS * x.shape[-1]:
            return _compute_onednn_linear(x, self.weight.T.contiguous(), self.bias)
        return super().forward(x)


def enable_fast_linear(model: nn.Module) -> None:
    """On an AMD CPU, convert the large linear layers of `model` to `FastLinear` or `FastConv1D`."""
    if not _IS_AMD:
        return
    for module in model.modules():
        subclass = {nn.Linear: FastLinear, Conv1D: FastConv1D}.get(type(module))
        if subclass and min(module.get_parameter("weight").shape) >= _MIN_FAST_FEATURES:
            module.__class__ = subclass  # A new module would lose the hooks, and the ties of its weights.


def _is_eager_float32(input: Tensor) -> bool:
    """Whether `input` is multiplied in float32 on the CPU, without a compiler."""
    return (
        input.is_cpu
        and input.dtype == torch.float32
        and input.numel() > 0
        and not (torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling())
    )


def _compute_split_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute a part of the output features on each thread, as a batched product."""
    (row_count, in_features), out_features = input.shape, weight.shape[0]
    if (part_count := gcd(torch.get_num_threads(), out_features)) == 1:
        return functional.linear(input, weight, bias)
    operands = input.expand(part_count, -1, -1), weight.reshape(part_count, -1, in_features).mT
    output = torch.bmm(*operands) if bias is None else torch.baddbmm(bias.view(part_count, 1, -1), *operands)
    return (output.transpose(0, 1) if row_count > 1 else output).reshape(row_count, out_features)


def _compute_onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.is_grad_enabled():
        return functional.linear(input.contiguous().to_mkldnn(), weight, bias).to_dense()
    return torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")  # It copies nothing.
