"""Calls of dense layers and of convolutions, in one form: a matrix that is applied to inputs.

A convolution is a dense layer on the patches of its input.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d


@dataclass(frozen=True)
class Kernel:
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


class _Patches(torch.autograd.Function):
    """From (rows, *pixels, channels) to (rows, *places, patch). PyTorch's own gradient of `unfold`
    would take a third of a small CNN's step."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, kernel: Kernel) -> Tensor:
        axes = len(kernel.sizes)
        for axis, (size, dilation) in enumerate(zip(kernel.sizes, kernel.dilations, strict=True)):
            x = x.unfold(1 + axis, (size - 1) * dilation + 1, kernel.strides[axis])[..., ::dilation]
        return x.movedim(1 + axes, -1).flatten(1 + axes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Kernel], output: Tensor) -> None:
        ctx.shape, ctx.kernel = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, of_patches: Tensor) -> tuple[Tensor, None]:
        total, kernel, places = of_patches.new_zeros(ctx.shape), ctx.kernel, of_patches.shape[1:-1]
        by_offset = of_patches.unflatten(-1, (-1, ctx.shape[-1])).unbind(-2)
        for offset, part in zip(np.ndindex(*kernel.sizes), by_offset, strict=True):
            axes = zip(offset, places, kernel.strides, kernel.dilations, strict=True)
            pixels = [slice(at * gap, at * gap + n * step, step) for at, n, step, gap in axes]
            total[:, *pixels].add_(part)
        return total, None


class LinearOp(NamedTuple):
    """One call of a dense layer or of a convolution."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    window: tuple[tuple[int, int, int], ...] = ()  # for each axis: stride, padding and dilation

    def inputs(self) -> Tensor:
        """The inputs as (..., inputs). A convolution's patch has its channels last."""
        if not self.window:
            return self.x
        padding = [pad for _, pad, _ in self.window[::-1] for _ in "lr"]
        x = functional.pad(self.x, padding) if any(padding) else self.x
        strides, _, dilations = zip(*self.window, strict=True)
        return _Patches.apply(x.movedim(1, -1), Kernel(self.weight.shape[2:], strides, dilations))

    def matrix(self) -> Tensor:
        """The weight as (units, inputs)."""
        return self.weight.movedim(1, -1).flatten(1)

    def result(self, sums: Tensor) -> Tensor:
        """What the call returns, from (..., units)."""
        return sums.movedim(-1, 1) if self.window else sums


def linear_arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return input, weight, bias


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> LinearOp | None:
    axes = weight.dim() - 2
    if groups != 1 or isinstance(padding, str) or input.dim() != weight.dim():
        return None
    each = (np.broadcast_to(option, axes).tolist() for option in (stride, padding, dilation))
    return LinearOp(input, weight, bias, tuple(zip(*each, strict=True)))


def as_linear_op(func: Callable, args: Any, kwargs: dict[str, Any]) -> LinearOp | None:
    if func is functional.linear:
        call = LinearOp(*linear_arguments(*args, **kwargs))
        return call if call.weight.dim() == 2 else None
    return _convolution(*args, **kwargs) if func in _CONVOLUTIONS else None
