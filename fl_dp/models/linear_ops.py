"""Calls of dense layers and of convolutions, in one form.

A convolution is a dense layer on the patches of its input.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d


class Window(NamedTuple):
    """How a convolution's kernel moves over its input, with an entry for each spatial axis."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilations: tuple[int, ...]

    @property
    def options(self) -> tuple[Any, Any, Any]:
        """The strides, padding and dilations, in the order that PyTorch's functions take them."""
        return self.strides, self.padding, self.dilations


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
    by_option = (np.broadcast_to(option, axes).tolist() for option in (stride, padding, dilation))
    return LinearOp(input, weight, bias, Window(tuple(weight.shape[2:]), *map(tuple, by_option)))


def as_linear_op(func: Callable, args: Any, kwargs: dict[str, Any]) -> LinearOp | None:
    """Describe a call to a PyTorch function as a `LinearOp`, or return None if it is not one."""
    if func is functional.linear:
        call = LinearOp(*linear_arguments(*args, **kwargs))
        return call if call.weight.dim() == 2 else None
    return _convolution(*args, **kwargs) if func in _CONVOLUTIONS else None
