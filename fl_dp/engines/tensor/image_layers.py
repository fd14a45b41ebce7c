"""Convolutions, max-pooling and GroupNorm on a CPU, as functions that `vmap` and autograd follow.

They run the kernels of `cpu/images.py`, and their results have the channels last in memory.

Images are (*leading axes, channels, *pixels). A module gives them one leading axis, and each `vmap`
puts another in front. A function's other tensors have as many, which may have a size of 1.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.engines.cpu import images as kernels
from fl_dp.engines.cpu.simd import aligned, padded
from fl_dp.engines.tensor.gradients import Kernels
from fl_dp.models.linear_ops import Window


def takes(images: Tensor) -> bool:
    """Whether the kernels can work on these images."""
    return images.is_cpu and images.dtype == torch.float32 and images.numel() > 0


def rows_first(value: Tensor, axis: int | None, rows: int) -> Tensor:
    """Give an argument of a `vmap` rule a first axis for the rows, whether or not it has one."""
    return value.expand(rows, *value.shape) if axis is None else value.movedim(axis, 0)


@lru_cache(256)
def _frame(pixels: tuple[int, ...], channels: int, window: Window) -> kernels.Frame:
    """Lay out the padded copy of an image, and the places that the window takes in it."""
    sides = [side + 2 * pad for side, pad in zip(pixels, window.padding, strict=True)]
    offsets = channels * np.arange(math.prod(sides)).reshape(sides)

    def grid(firsts: Sequence[int], counts: Sequence[int], steps: Sequence[int]) -> np.ndarray:
        by_axis = zip(firsts, counts, steps, strict=True)
        return offsets[np.ix_(*(first + step * np.arange(count) for first, count, step in by_axis))]

    corner, adjacent = [0] * len(pixels), [1] * len(pixels)
    taps = grid(corner, window.sizes, window.dilations).flatten()
    return kernels.Frame(
        size=channels * offsets.size,
        lines=grid(window.padding, pixels, adjacent)[..., 0].flatten(),
        places=grid(corner, window.places(pixels), window.strides).flatten(),
        taps=taps,
        patch=(taps[:, None] + np.arange(channels)).flatten(),
    )


def _offsets(matrices: np.ndarray) -> kernels.Offsets:
    """Return the offsets of the rows and columns in one of these contiguous matrices."""
    rows, columns = matrices.shape[-2:]
    return np.arange(0, rows * columns, columns), np.arange(columns)


def _widened(values: np.ndarray, width: int) -> np.ndarray:
    """Return a contiguous copy of the values, whose last axis is padded with zeros to `width`."""
    wider = _empty(*values.shape[:-1], width)
    wider[..., : values.shape[-1]] = values
    wider[..., values.shape[-1] :] = 0
    return wider


def _flat(images: Tensor, axes: int, whole_vectors: bool = True) -> np.ndarray:
    """Turn images with so many spatial `axes` into a contiguous (images, pixels, channels)."""
    moved = images.detach().movedim(-axes - 1, -1)
    width = padded(moved.shape[-1]) if whole_vectors else moved.shape[-1]
    flat = _widened(moved.numpy(), width) if width > moved.shape[-1] else moved.contiguous().numpy()
    return flat.reshape(-1, math.prod(images.shape[-axes:]), width)


def _unflat(flat: np.ndarray, shape: Sequence[int], axes: int) -> Tensor:
    """Undo `_flat`. The result shares the memory, and is no view that autograd would track."""
    *leading, channels = shape[:-axes]
    images = flat.reshape(*leading, *shape[-axes:], -1)[..., :channels]
    return torch.from_numpy(np.moveaxis(images, -1, len(leading)))


def _empty(*shape: int) -> np.ndarray:
    """Allocate an array that starts on a cache line, as NumPy's own need not."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def _by_image(values: Tensor, leading: Sequence[int], channels: int) -> np.ndarray:
    """Give each image its copy of a value for each channel, as (images, padded channels)."""
    copies = values.detach().expand(*leading, channels).numpy()
    return _widened(copies, padded(channels)).reshape(-1, padded(channels))


def _run(kernel: Callable, scratch: int, by_image: Sequence[np.ndarray], *shared: Any) -> None:
    """Run a kernel on as many threads as PyTorch may use, which divide the arrays `by_image`.

    Each thread gets its own `scratch` zeros. A convolution's padding relies on their being zeros.
    """
    count = len(by_image[0])
    threads = min(torch.get_num_threads(), count)

    def run_share(thread: int) -> None:
        share = slice(count * thread // threads, count * (thread + 1) // threads)
        kernel(aligned(1, scratch)[0], *(array[share] for array in by_image), *shared)

    if threads == 1:
        run_share(0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_share, range(threads)))


class _Layer(torch.autograd.Function):
    """A function of images, and then of other tensors and options, that takes any leading axes."""

    @classmethod
    def vmap(cls, info: Any, axes: tuple[Any, ...], x: Tensor, *others: Any) -> tuple[Any, int]:
        """Apply the function to many rows or lanes, as one more leading axis."""
        moved = [
            rows_first(other, axis, 1) if isinstance(other, Tensor) else other
            for other, axis in zip(others, axes[1:], strict=True)
        ]
        return cls.apply(rows_first(x, axes[0], info.batch_size), *moved), 0


class Convolution(_Layer):
    """A convolution whose weight gets no gradient, and whose bias gets the deltas.

    The bias must have the result's shape and be the same at all places. Its gradient is then the
    loss's gradient in the result (the deltas), from which `weight_gradients` finds the weight's.
    """

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor, window: Window) -> Tensor:
        axes = len(window.sizes)
        (*leading, channels), pixels = x.shape[:-axes], x.shape[-axes:]
        units = weight.shape[-axes - 2]
        by_lane, lanes = _weights_by_lane(weight, leading, channels, window)
        matrices = _widened(by_lane.reshape(len(by_lane), units, -1).swapaxes(1, 2), padded(units))
        frame = _frame(pixels, channels, window)
        sums = _empty(len(lanes), len(frame.places), padded(units))
        biases = _by_image(bias.flatten(-axes)[..., 0], leading, units)
        by_image = sums, _flat(x, axes, whole_vectors=False), biases, lanes
        _run(kernels.convolve, frame.size, by_image, matrices, frame, _offsets(sums))
        return _unflat(sums, (*leading, units, *window.places(pixels)), axes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, weight, _, ctx.window = inputs
        ctx.shape = x.shape
        ctx.save_for_backward(weight)

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor | None, None, Tensor, None]:
        if not ctx.needs_input_grad[0]:
            return None, None, deltas, None
        axes = len(ctx.window.sizes)
        (*leading, channels), pixels = ctx.shape[:-axes], ctx.shape[-axes:]
        by_lane, lanes = _weights_by_lane(ctx.saved_tensors[0], leading, channels, ctx.window)
        matrices = _widened(by_lane, padded(channels)).reshape(*by_lane.shape[:2], -1)
        frame = _frame(pixels, padded(channels), ctx.window)
        gradients = _empty(len(lanes), math.prod(pixels), padded(channels))
        flat_deltas = _flat(deltas, axes, whole_vectors=False)
        shared = matrices, frame, _offsets(flat_deltas)
        _run(kernels.convolve_backward, frame.size, (gradients, flat_deltas, lanes), *shared)
        return _unflat(gradients, ctx.shape, axes), None, deltas, None


def _weights_by_lane(
    weight: Tensor, leading: Sequence[int], channels: int, window: Window
) -> tuple[np.ndarray, np.ndarray]:
    """Return a convolution's weights as (lanes, units, taps, channels), and each image's lane."""
    *lane_axes, units = weight.shape[: len(leading) + 1]
    count = math.prod(lane_axes)
    by_lane = weight.detach().numpy().reshape(count, units, channels, math.prod(window.sizes))
    lanes = np.broadcast_to(np.arange(count).reshape(lane_axes), leading)
    return by_lane.swapaxes(2, 3), lanes.flatten()


def weight_gradients(inputs: Tensor, deltas: Tensor, window: Window) -> Kernels:
    """Return the rows' gradients in a convolution's weight.

    The inputs and deltas are (lanes, batch, a row's images, channels, *pixels).
    """
    axes, (lanes, batch, _, channels), units = len(window.sizes), inputs.shape[:4], deltas.shape[3]
    frame = _frame(inputs.shape[4:], channels, window)
    flat = _flat(inputs, axes, whole_vectors=False), _flat(deltas, axes)
    by_row = [images.reshape(lanes * batch, -1, *images.shape[1:]) for images in flat]
    gradients = _empty(lanes * batch, len(frame.patch), padded(units))
    squares = _empty(lanes * batch)
    shared = frame, _offsets(gradients)
    _run(kernels.weight_gradients, frame.size, (gradients, squares, *by_row), *shared)
    return Kernels(
        torch.from_numpy(gradients.reshape(lanes, batch, -1)),
        torch.from_numpy(squares.reshape(lanes, batch)),
        len(frame.patch),
        units,
    )


class MaxPool(_Layer):
    """The largest value of each channel at each place of a window."""

    @staticmethod
    def forward(x: Tensor, window: Window) -> Tensor:
        axes = len(window.sizes)
        images, pixels = _flat(x, axes), x.shape[-axes:]
        frame = _frame(pixels, images.shape[2], window)
        maxima = _empty(len(images), len(frame.places), images.shape[2])
        _run(kernels.max_pool, frame.size, (maxima, images), frame)
        return _unflat(maxima, (*x.shape[:-axes], *window.places(pixels)), axes)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, ctx.window = inputs
        ctx.save_for_backward(x)

    @staticmethod
    def backward(ctx: Any, deltas: Tensor) -> tuple[Tensor, None]:
        (x,), axes = ctx.saved_tensors, len(ctx.window.sizes)
        images = _flat(x, axes)
        frame = _frame(x.shape[-axes:], images.shape[2], ctx.window)
        gradients = _empty(*images.shape)
        by_image = gradients, images, _flat(deltas, axes)
        _run(kernels.max_pool_backward, 2 * frame.size, by_image, frame)
        return _unflat(gradients, x.shape, axes), None


class GroupNorm(_Layer):
    """GroupNorm with a weight and a bias. It also returns the moments, for its backward pass."""

    @staticmethod
    def forward(
        x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> tuple[Tensor, Tensor]:
        axes = x.dim() - weight.dim()
        *leading, channels = x.shape[:-axes]
        images = _flat(x, axes)
        count, _, width = images.shape
        results, moments = _empty(*images.shape), _empty(count, 2, width)
        affine = (_by_image(values, leading, channels) for values in (weight, bias))
        by_image = results, moments, images, *affine
        _run(kernels.group_norm, width, by_image, channels, groups, np.float32(eps))
        return _unflat(results, x.shape, axes), torch.from_numpy(moments.reshape(*leading, 2, -1))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        x, weight, _, ctx.groups, _ = inputs
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(x, weight, output[1])

    @staticmethod
    def backward(ctx: Any, deltas: Tensor, _: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, weight, moments = ctx.saved_tensors
        axes = x.dim() - weight.dim()
        *leading, channels = x.shape[:-axes]
        images = _flat(x, axes)
        count, _, width = images.shape
        gradients, affine = _empty(*images.shape), _empty(count, 2, width)
        inputs = images, _flat(deltas, axes), moments.numpy().reshape(affine.shape)
        by_image = gradients, affine, *inputs, _by_image(weight, leading, channels)
        _run(kernels.group_norm_backward, 2 * width, by_image, channels, ctx.groups)
        # Autograd adds these up over the leading axes that the weight and the bias do not span.
        of_weight, of_bias = torch.from_numpy(affine.reshape(*leading, 2, -1)).unbind(-2)
        of_x = _unflat(gradients, x.shape, axes)
        return of_x, of_weight[..., :channels], of_bias[..., :channels], None, None
