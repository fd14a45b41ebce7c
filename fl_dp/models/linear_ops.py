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
    """The size, stride and dilation of a convolution's kernel along each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]


class _Patches(torch.autograd.Function):
    """Cuts an image of (rows, *pixels, channels) into patches, as (rows, *places, patch).

    The backward pass is written out, since PyTorch's own gradient of `unfold` would take a third of
    a small CNN's step.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, kernel: Kernel) -> Tensor:
        axes = len(kernel.sizes)
        for axis, (size, dilation) in enumerate(zip(kernel.sizes, kernel.dilations, strict=True)):
            span = (size - 1) * dilation + 1
            x = x.unfold(1 + axis, span, kernel.strides[axis])[..., ::dilation]
        return x.movedim(1 + axes, -1).flatten(1 + axes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Kernel], output: Tensor) -> None:
        ctx.shape, ctx.kernel = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, patch_gradients: Tensor) -> tuple[Tensor, None]:
        """Add each patch's gradient to the pixels that the patch was cut from."""
        kernel = ctx.kernel
        places = patch_gradients.shape[1:-1]
        channels = ctx.shape[-1]
        image_gradients = patch_gradients.new_zeros(ctx.shape)
        by_offset = patch_gradients.unflatten(-1, (-1, channels)).unbind(-2)
        for offsets, gradients in zip(np.ndindex(*kernel.sizes), by_offset, strict=True):
            axes = zip(offsets, places, kernel.strides, kernel.dilations, strict=True)
            pixels = [
                slice(offset * dilation, offset * dilation + count * stride, stride)
                for offset, count, stride, dilation in axes
            ]
            image_gradients[:, *pixels].add_(gradients)
        return image_gradients, None


class LinearOp(NamedTuple):
    """One call of a dense layer or of a convolution."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    window: tuple[tuple[int, int, int], ...] = ()  # for each axis: stride, padding and dilation

    def inputs(self) -> Tensor:
        """Return what the matrix multiplies, as (..., inputs). A patch has its channels last."""
        if not self.window:
            return self.x
        # `pad` takes the padding before and after each axis, starting from the last axis.
        padding = [side for _, pad, _ in reversed(self.window) for side in (pad, pad)]
        x = functional.pad(self.x, padding) if any(padding) else self.x
        strides, _, dilations = zip(*self.window, strict=True)
        return _Patches.apply(x.movedim(1, -1), Kernel(self.weight.shape[2:], strides, dilations))

    def matrix(self) -> Tensor:
        """Return the weight as a matrix of (units, inputs)."""
        return self.weight.movedim(1, -1).flatten(1)

    def result(self, sums: Tensor) -> Tensor:
        """Rearrange weighted sums of (..., units) into the shape that the call would return."""
        return sums.movedim(-1, 1) if self.window else sums


def linear_arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return the arguments of a call to `functional.linear`, however they were passed."""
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
    """Describe a convolution as a `LinearOp`, given the arguments of PyTorch's function.

    The result is None for groups, for padding by name, and for an input without a batch axis.
    """
    axes = weight.dim() - 2
    if groups != 1 or isinstance(padding, str) or input.dim() != weight.dim():
        return None
    by_option = (np.broadcast_to(option, axes).tolist() for option in (stride, padding, dilation))
    return LinearOp(input, weight, bias, tuple(zip(*by_option, strict=True)))


def as_linear_op(func: Callable, args: Any, kwargs: dict[str, Any]) -> LinearOp | None:
    """Describe a call to a PyTorch function as a `LinearOp`, or return None if it is not one."""
    if func is functional.linear:
        call = LinearOp(*linear_arguments(*args, **kwargs))
        return call if call.weight.dim() == 2 else None
    return _convolution(*args, **kwargs) if func in _CONVOLUTIONS else None
