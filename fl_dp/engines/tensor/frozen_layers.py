"""Large frozen dense layers on a CPU, which take most of the time of a step in fine-tuning.

The rows of all the lanes go through one product, by oneDNN. That uses AVX-512 on any processor that
has it, where PyTorch's usual library does so only on Intel's, and runs at half the speed on AMD's.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fl_dp.models.frozen import frozen_parameters
from fl_dp.models.linear_ops import LinearOp

_LEAST_WEIGHTS = 2**16  # in a smaller matrix, converting the rows costs more than oneDNN saves


class _Matrix:
    """A frozen weight of (units, inputs)."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight.detach()

    @cached_property
    def transposed(self) -> Tensor:
        """A copy as (inputs, units), for the backward pass."""
        return self.weight.T.contiguous()


def _linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(inputs.to_mkldnn(), weight, bias).to_dense()


class _FrozenProduct(torch.autograd.Function):
    """The function inputs · matrixᵀ + bias, of which only the inputs differ by row."""

    @staticmethod
    def forward(inputs: Tensor, matrix: _Matrix, bias: Tensor | None) -> Tensor:
        return _linear(inputs, matrix.weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.matrix = inputs[1]

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor, None, None]:
        return _linear(deltas, ctx.matrix.transposed), None, None

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], inputs: Tensor, matrix: _Matrix, bias: Tensor | None
    ) -> tuple[Tensor, int]:
        """Apply the product to many rows, as one more axis of its inputs."""
        return _FrozenProduct.apply(inputs.movedim(axes[0], 0), matrix, bias), 0


class FrozenLayers:
    """The frozen parameters of a module, for the calls of dense layers that use them."""

    def __init__(self, module: nn.Module) -> None:
        frozen = frozen_parameters(module)
        self._frozen_ids = set(map(id, frozen))
        self._matrices = {id(weight): _Matrix(weight) for weight in frozen if _suits(weight)}

    def takes(self, call: LinearOp) -> bool:
        """Whether this is a call of a large frozen dense layer."""
        return id(call.weight) in self._matrices

    def apply(self, call: LinearOp) -> Tensor:
        """Compute the result of a call that `takes` accepts. Its bias may be a trainable one."""
        matrix = self._matrices[id(call.weight)]
        if call.bias is None or id(call.bias) in self._frozen_ids:
            return _FrozenProduct.apply(call.x, matrix, call.bias)
        return _FrozenProduct.apply(call.x, matrix, None) + call.bias


def _suits(weight: Tensor) -> bool:
    """Whether oneDNN can multiply by this weight, and is likely to be no slower at it."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    is_large_matrix = weight.dim() == 2 and weight.numel() >= _LEAST_WEIGHTS
    is_plain = weight.is_cpu and weight.dtype == torch.float32
    return has_avx512 and torch.backends.mkldnn.is_available() and is_large_matrix and is_plain
