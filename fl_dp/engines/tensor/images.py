"""Convolutions, max-pooling and GroupNorm for `per_example`, each by the quickest route.

On a CPU that is mostly `image_layers`. Otherwise it is PyTorch's own function, and the rows'
gradients in a convolution's weight are products of patches. Inputs and deltas are
(lanes, batch, images, channels, *pixels), where a row has several images if it has copies, or if
the module cuts it into some.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.engines.cpu.simd import padded
from fl_dp.engines.tensor import image_layers
from fl_dp.engines.tensor.gradients import Gradients, suits_ghost
from fl_dp.models.linear_ops import LinearOp, Window
from fl_dp.models.tracing import Trace

_CONVOLUTIONS = {1: torch.conv1d, 2: torch.conv2d, 3: torch.conv3d}  # by their spatial axes
_AVERAGES = {
    1: functional.adaptive_avg_pool1d,
    2: functional.adaptive_avg_pool2d,
    3: functional.adaptive_avg_pool3d,
}
# The kernels read a convolution's whole weight for each image, so it must fit in the cache.
_MOST_WEIGHTS = 2**17


def channels_last(images: Tensor) -> Tensor:
    """Return (images, channels, *pixels) with the channels last in memory, even if there is one."""
    moved = images.movedim(1, -1)
    return moved.flatten().view(moved.shape).movedim(-1, 1)


def convolve(call: LinearOp, bias: Tensor) -> Tensor:
    """Compute a convolution with this bias, which has the result's shape, in place of its own."""
    window, weight = call.window, call.weight
    assert window
    if image_layers.takes(call.x) and weight.numel() <= _MOST_WEIGHTS:
        return image_layers.Convolution.apply(call.x, weight[None], bias, window)
    if weight.is_cpu:  # the result takes the layout of the weight
        weight = channels_last(weight)
    return _CONVOLUTIONS[len(window.sizes)](call.x, weight, None, *window.options) + bias


def growth_by_padding(trace: Trace) -> float:
    """Return the factor by which a module's convolved images outgrow their shapes on a CPU.

    The kernels pad the channels to whole vectors, so one channel takes the memory of 8 or 16.
    """
    plain = with_padding = 0
    for layer in trace.linear_layers.values():
        for shape, window in zip(layer.outputs, layer.windows, strict=True):
            if window:
                images, channels, *pixels = shape
                plain += images * channels * math.prod(pixels)
                with_padding += images * padded(channels) * math.prod(pixels)
    return with_padding / plain


def _max_pool2d(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """Compute `functional.max_pool2d`. A call that asks for indices never comes here."""
    options = kernel_size, stride or kernel_size, padding, dilation
    if ceil_mode or not image_layers.takes(x):
        return functional.max_pool2d(channels_last(x), *options, ceil_mode)
    return image_layers.MaxPool.apply(x, Window.of(2, *options))


def _group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """Compute GroupNorm. Under `vmap`, PyTorch's own refuses images whose channels are last."""
    if x.dim() == 2 or x.shape[1] % num_groups or not image_layers.takes(x):
        return functional.group_norm(x.contiguous(), num_groups, weight, bias, eps)
    weight = torch.ones(x.shape[1]) if weight is None else weight
    bias = torch.zeros(x.shape[1]) if bias is None else bias
    return image_layers.GroupNorm.apply(x, weight[None], bias[None], num_groups, eps)[0]


def _adaptive_avg_pool(axes: int, x: Tensor, output_size: Any) -> Tensor:
    """Compute adaptive average pooling over so many spatial `axes`.

    With the channels last, PyTorch's own would make `vmap` loop over the rows to find a whole
    image's mean, and its backward pass would put the channels first again.
    """
    if np.any(np.not_equal(output_size, 1)):
        return _AVERAGES[axes](x.contiguous(), output_size)
    means = x.movedim(-axes - 1, -1).mean(tuple(range(-axes - 1, -1)))
    return means[(..., *[None] * axes)]


# What stands in for these functions on a CPU. Most results have their channels last in memory.
QUICK_ON_CPU: dict[Callable, Callable[..., Tensor]] = {
    functional.max_pool2d: _max_pool2d,
    functional.group_norm: _group_norm,
    torch.group_norm: _group_norm,
    **{pool: partial(_adaptive_avg_pool, axes) for axes, pool in _AVERAGES.items()},
}


def view_or_copy(view: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Take a view of a tensor, or of a copy if its channels lie last and so rule that view out.

    A copy would not see a later write to the tensor. `support.obstacle` finds a module that relies
    on such a write, and that module takes another engine.
    """
    try:
        return view(x, *args, **kwargs)
    except RuntimeError:
        return view(x.contiguous(), *args, **kwargs)


class QuickPooling(TorchFunctionMode):
    """A mode for scoring, which pools with the channels last, as a CPU does ten times as fast."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.max_pool2d and args[0].is_cpu and args[0].dim() == 4:
            return func(channels_last(args[0]), *args[1:], **kwargs).contiguous()
        return func(*args, **kwargs)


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


def by_kernel(inputs: Tensor, deltas: Tensor, window: Window) -> Gradients | None:
    """Return the rows' gradients in a convolution's weight, as a CPU's kernel finds them.

    The result is None on other devices, and for shapes at which ghost clipping takes less work.
    """
    images, units, *pixels = deltas.shape[2:]
    patch = inputs.shape[3] * math.prod(window.sizes)
    if suits_ghost(images * math.prod(pixels), patch, units) or not image_layers.takes(inputs):
        return None
    return image_layers.weight_gradients(inputs, deltas, window)
