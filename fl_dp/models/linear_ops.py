"""Calls of dense layers and of convolutions, in one form.

A convolution is a dense layer on the patches of its input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d


@dataclass(frozen=True)  # and no tuple, which `vmap` would search for tensors at every call
class Window:
    """How the kernel of a convolution or a pooling moves, with an entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilations: tuple[int, ...]

    @classmethod
    def of(cls, axes: int, *options: int | Sequence[int]) -> "Window":
        """Make a window from PyTorch's options, where one number may stand for all the axes."""
        entries = (
            tuple(option) if isinstance(option, Sequence) else (option,) for option in options
        )
        return cls(*(tuple(map(int, entry)) * (axes // len(entry)) for entry in entries))

    @property
    def options(self) -> tuple[Any, Any, Any]:
        """The strides, padding and dilations, in the order that PyTorch's functions take them."""
        return self.strides, self.padding, self.dilations

    def places(self, pixels: Sequence[int]) -> tuple[int, ...]:
        """Count the places that the kernel takes along each axis of an input."""
        by_axis = zip(pixels, self.sizes, *self.options, strict=True)
        return tuple(
            (side + 2 * pad - dilation * (size - 1) - 1) // stride + 1
            for side, size, stride, pad, dilation in by_axis
        )


class LinearOp(NamedTuple):
    """One call of a dense layer or of a convolution."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    window: Window | None = None  # which a dense layer lacks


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
    window = Window.of(axes, weight.shape[2:], stride, padding, dilation)
    return LinearOp(input, weight, bias, window)


def as_linear_op(func: Callable, args: Any, kwargs: dict[str, Any]) -> LinearOp | None:
    """Describe a call to a PyTorch function as a `LinearOp`, or return None if it is not one."""
    if func is functional.linear:
        call = LinearOp(*linear_arguments(*args, **kwargs))
        return call if call.weight.dim() == 2 else None
    return _convolution(*args, **kwargs) if func in _CONVOLUTIONS else None
