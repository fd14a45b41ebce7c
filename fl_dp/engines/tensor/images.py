"""Convolutions, pooling and GroupNorm for `per_example`, in the forms that a CPU is quick at.

A convolution runs as PyTorch's own, on all the rows at once. Only the rows' gradients in its weight
are worked out here. Inputs and deltas are (lanes, batch, images, channels, *pixels), where a row
has several images if it has copies, or if the module cuts it into some.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from fl_dp.engines.tensor.gradients import Gradients, Kernels, Materialised
from fl_dp.models.linear_ops import LinearOp, Window

_CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}  # by their spatial axes
# A grouped convolution takes about half the time of cutting patches and multiplying them, unless an
# image has only a few places for the kernel.
_LEAST_PLACES = 64
_FEW_CHANNELS = 4  # up to so many, it is fast only if its channels are last in memory
_ROWS_IN_CACHE = 32  # which are then put side by side at a time


def channels_last(images: Tensor) -> Tensor:
    """Return (images, channels, *pixels) with the channels last in memory, even if there is one."""
    moved = images.movedim(1, -1)
    return moved.flatten().view(moved.shape).movedim(-1, 1)


def convolve(call: LinearOp, leave_channels_last: bool) -> Tensor:
    """Compute a convolution without its bias."""
    window, weight = call.window, call.weight
    assert window
    convolution = _CONVOLUTIONS[len(window.sizes)]
    if leave_channels_last:  # the result takes the layout of the weight
        return convolution(call.x, channels_last(weight), None, *window.options)
    return convolution(call.x, weight, None, *window.options).contiguous()


class QuickPooling(TorchFunctionMode):
    """A mode that takes maxima with the channels last, where a CPU is ten times as fast at it."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.max_pool2d and args[0].is_cpu and args[0].dim() == 4:
            return func(channels_last(args[0]), *args[1:], **kwargs).contiguous()
        return func(*args, **kwargs)


def rows_first(value: Tensor, axis: int | None, rows: int) -> Tensor:
    """Give an argument of a `vmap` rule a first axis for the rows, whether or not it has one."""
    return value.expand(rows, *value.shape) if axis is None else value.movedim(axis, 0)


class _GroupNorm(torch.autograd.Function):
    """GroupNorm with a weight and a bias for each row, which `vmap` would apply in more passes."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Save nothing, since autograd differentiates the `vmap` rule below."""

    @staticmethod
    def vmap(
        info: Any,
        axes: tuple[Any, ...],
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        groups: int,
        eps: float,
    ) -> tuple[Tensor, int]:
        """Normalise many rows as one, whose channels are theirs in turn. No group spans two."""
        rows = info.batch_size
        x, weight, bias = map(rows_first, (x, weight, bias), axes, [rows] * 3)
        joined = x.transpose(0, 1).flatten(1, 2).contiguous()
        result = torch.group_norm(joined, rows * groups, weight.flatten(), bias.flatten(), eps)
        return result.unflatten(1, (rows, -1)).transpose(0, 1).contiguous(), 0


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Compute `functional.group_norm` under `vmap`, where each row has its own weight and bias."""
    return _GroupNorm.apply(x, weight, bias, groups, eps)


def patches(inputs: Tensor, window: Window) -> Tensor:
    """Cut the inputs into (lanes, batch, places, patch). A patch has its channels last."""
    x = inputs.movedim(3, -1)
    if any(window.padding):  # `pad` takes both sides of each axis, starting from the last
        x = functional.pad(x, [side for pad in (0, *window.padding[::-1]) for side in (pad, pad)])
    axes = len(window.sizes)
    for axis in range(axes):
        dilation = window.dilations[axis]
        span = (window.sizes[axis] - 1) * dilation + 1
        x = x.unfold(3 + axis, span, window.strides[axis])[..., ::dilation]
    width = inputs.shape[3] * math.prod(window.sizes)
    return x.movedim(3 + axes, -1).reshape(*inputs.shape[:2], -1, width)


def by_groups(inputs: Tensor, deltas: Tensor, window: Window) -> Gradients | None:
    """Return the rows' gradients as those of one convolution, which has a group for each row.

    The result is None for the shapes and devices where a product of `patches` is faster.
    """
    sizes, channels, (units, *pixels) = inputs.shape[:2], inputs.shape[3], deltas.shape[3:]
    is_large = math.prod(pixels) >= _LEAST_PLACES and math.prod(window.sizes) > 1
    if not (deltas.is_cpu and len(pixels) == 2 and is_large):
        return None
    inputs, deltas = inputs.flatten(0, 1), deltas.flatten(0, 1)
    if channels > _FEW_CHANNELS:
        kernels = _grouped(inputs, deltas, window, torch.contiguous_format)
        return Kernels(Materialised(kernels.reshape(*sizes, -1)), units, channels)
    if deltas.stride(2) > 1:  # moving its channels last would take longer than the rest
        return None
    pieces = zip(inputs.split(_ROWS_IN_CACHE), deltas.split(_ROWS_IN_CACHE), strict=True)
    by_piece = [_grouped(*piece, window, torch.channels_last).movedim(1, -1) for piece in pieces]
    return Materialised(torch.cat(by_piece).reshape(*sizes, -1))


def _grouped(inputs: Tensor, deltas: Tensor, window: Window, layout: torch.memory_format) -> Tensor:
    """Turn (rows, images, channels, *pixels) into kernels of (rows · units, channels, *sizes)."""

    def side_by_side(values: Tensor) -> Tensor:
        if layout == torch.channels_last:
            return values.permute(1, 3, 4, 0, 2).contiguous().flatten(3).movedim(3, 1)
        return values.transpose(0, 1).contiguous().flatten(1, 2)

    rows, _, channels = inputs.shape[:3]
    shape = rows * deltas.shape[2], channels, *window.sizes
    return conv2d_weight(
        side_by_side(inputs), shape, side_by_side(deltas), *window.options, groups=rows
    )
