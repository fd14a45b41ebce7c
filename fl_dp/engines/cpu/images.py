"""Kernels for convolutions, max-pooling and GroupNorm, which `tensor/image_layers.py` calls.

They take one image at a time, so it stays in the cache, and no image can affect another's result.
Nothing branches on an image's values. An image has its channels last, and whichever axis the
SIMD vectors run along is padded to whole vectors. No kernel checks an array's bounds.

A "place" is one position of the moving window, and so one pixel of the result. A "tap" is one pixel
of the window, and a "patch" is all the numbers under the window at one place. "Units" are the
result's channels, and "deltas" are the loss's gradients in the result.

A kernel's arguments come in three runs: its scratch memory; the arrays that have an entry for each
image, with the results first; and what the images share.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.engines.cpu.products import squared_norm
from fl_dp.engines.cpu.simd import (
    WIDTH,
    Pointer,
    Vector,
    address,
    at,
    fma,
    inlined,
    kernel,
    load,
    maximum_or_nan,
    root,
    splat,
    store,
    where_finite,
    where_positive,
)

Offsets = tuple[np.ndarray, np.ndarray]  # a matrix's element (i, j) lies at first[i] + second[j]
Scattered = tuple[Pointer, Offsets]
_HAS_32_REGISTERS = WIDTH == 16  # true of AVX-512, where sixteen sums fit in the registers
_PLACES_IN_CACHE = 256  # a weight's gradient is added up over so many places at a time


class Frame(NamedTuple):
    """Where things lie in the flat copy of an image that has a border of padding around it."""

    size: int
    lines: np.ndarray  # the start of each of the image's lines of pixels
    places: np.ndarray  # the window's first corner, at each of its places
    taps: np.ndarray  # each pixel of the window, counted from that corner
    patch: np.ndarray  # each channel of each tap, counted from that corner


@inlined
def _copy(target: Pointer, source: Pointer, count: int) -> None:
    for i in range(count):
        target[i] = source[i]


@inlined
def _fill(target: Pointer, count: int, value: float) -> None:
    for i in range(count):
        target[i] = value


@inlined
def _framed(image: np.ndarray, scratch: np.ndarray, frame: Frame) -> Pointer:
    """Return an image with its border: itself if it has none, or else a copy in `scratch`."""
    if frame.size == image.size:
        return address(image)
    length = image.size // len(frame.lines)
    for line, start in enumerate(frame.lines):
        _copy(at(address(scratch), start), at(address(image), line * length), length)
    return address(scratch)


@inlined
def _zeros_for(image: np.ndarray, scratch: np.ndarray, frame: Frame) -> Pointer:
    """Return a frame of zeros in which to add up an image, which `_crop` then completes."""
    framed = address(image) if frame.size == image.size else address(scratch)
    _fill(framed, frame.size, 0.0)
    return framed


@inlined
def _crop(image: np.ndarray, framed: Pointer, frame: Frame) -> None:
    """Copy a frame's inside to the image, unless there is no border and the two are one."""
    if frame.size > image.size:
        length = image.size // len(frame.lines)
        for line, start in enumerate(frame.lines):
            _copy(at(address(image), line * length), at(framed, start), length)


@inlined
def _eight_rows(matrix: Pointer, starts: np.ndarray, first: int) -> tuple:
    """Return pointers to eight rows from `first` on. Beyond the last row, that one is repeated."""
    last = len(starts) - 1
    return (
        at(matrix, starts[first]),
        at(matrix, starts[min(first + 1, last)]),
        at(matrix, starts[min(first + 2, last)]),
        at(matrix, starts[min(first + 3, last)]),
        at(matrix, starts[min(first + 4, last)]),
        at(matrix, starts[min(first + 5, last)]),
        at(matrix, starts[min(first + 6, last)]),
        at(matrix, starts[min(first + 7, last)]),
    )


@inlined
def _eight_zeros() -> tuple:
    zero = splat(0.0)
    return zero, zero, zero, zero, zero, zero, zero, zero


@inlined
def _fma_eight(rows: tuple, column: int, vector: Vector, sums: tuple) -> tuple:
    """Add to each of eight sums the vector times one row's number in this column."""
    return (
        fma(splat(rows[0][column]), vector, sums[0]),
        fma(splat(rows[1][column]), vector, sums[1]),
        fma(splat(rows[2][column]), vector, sums[2]),
        fma(splat(rows[3][column]), vector, sums[3]),
        fma(splat(rows[4][column]), vector, sums[4]),
        fma(splat(rows[5][column]), vector, sums[5]),
        fma(splat(rows[6][column]), vector, sums[6]),
        fma(splat(rows[7][column]), vector, sums[7]),
    )


@inlined
def _put_eight(rows: tuple, count: int, column: int, sums: tuple, add: bool) -> None:
    """Store the sums in the first `count` of eight rows, or add them to what is there."""
    for i in range(8):
        if i < count:
            store(rows[i], column, sums[i] + load(rows[i], column) if add else sums[i])


@inlined
def _product(out: Scattered, left: Scattered, right: np.ndarray, add: bool) -> None:
    """Set `out` to left · right, or with `add` add that to it.

    Through their offsets, `out` or `left` can be an image's patches without those being cut out.
    A block has eight rows, and two vectors of columns where the registers allow.
    """
    (c, (c_rows, c_columns)), (a, (a_rows, a_columns)), b = out, left, address(right)
    depth, columns = right.shape
    paired = columns - columns % (2 * WIDTH) if _HAS_32_REGISTERS else 0
    for i in range(0, len(c_rows), 8):
        sources, targets = _eight_rows(a, a_rows, i), _eight_rows(c, c_rows, i)
        count = len(c_rows) - i
        for j in range(0, paired, 2 * WIDTH):
            first = second = _eight_zeros()
            for k in range(depth):
                first = _fma_eight(sources, a_columns[k], load(b, k * columns + j), first)
                second = _fma_eight(sources, a_columns[k], load(b, k * columns + j + WIDTH), second)
            _put_eight(targets, count, c_columns[j], first, add)
            _put_eight(targets, count, c_columns[j + WIDTH], second, add)
        for j in range(paired, columns, WIDTH):
            sums = _eight_zeros()
            for k in range(depth):
                sums = _fma_eight(sources, a_columns[k], load(b, k * columns + j), sums)
            _put_eight(targets, count, c_columns[j], sums, add)


@kernel
def convolve(
    scratch: np.ndarray,
    sums: np.ndarray,  # (images, places, units)
    images: np.ndarray,
    biases: np.ndarray,  # (images, units)
    lanes: np.ndarray,  # (images,)
    weights: np.ndarray,  # (lanes, patch, units)
    frame: Frame,
    sum_offsets: Offsets,
) -> None:
    """Convolve each image with the weights of its lane, and add its bias."""
    patches = frame.places, frame.patch
    for n in range(len(images)):
        framed, out = _framed(images[n], scratch, frame), address(sums[n])
        _product((out, sum_offsets), (framed, patches), weights[lanes[n]], False)
        for j in range(0, sums.shape[2], WIDTH):
            bias = load(address(biases[n]), j)
            for start in sum_offsets[0]:
                store(out, start + j, load(out, start + j) + bias)


@kernel
def convolve_backward(
    scratch: np.ndarray,
    gradients: np.ndarray,  # (images, pixels, channels)
    deltas: np.ndarray,  # (images, places, units)
    lanes: np.ndarray,  # (images,)
    weights: np.ndarray,  # (lanes, units, patch)
    frame: Frame,
    delta_offsets: Offsets,
) -> None:
    """Find the gradients in a convolution's images from those in its sums."""
    patches = frame.places, frame.patch
    for n in range(len(deltas)):
        framed = _zeros_for(gradients[n], scratch, frame)
        _product((framed, patches), (address(deltas[n]), delta_offsets), weights[lanes[n]], True)
        _crop(gradients[n], framed, frame)


@kernel
def weight_gradients(
    scratch: np.ndarray,
    gradients: np.ndarray,  # (rows, patch, units)
    squared_norms: np.ndarray,  # (rows,)
    images: np.ndarray,  # (rows, a row's images, pixels, channels)
    deltas: np.ndarray,  # (rows, a row's images, places, units)
    frame: Frame,
    gradient_offsets: Offsets,
) -> None:
    """Find each row's gradient in a convolution's weight, and the square of its norm.

    A gradient whose square is not finite is set to zeros, so that a factor of zero cancels it.
    """
    for row in range(len(images)):
        out, size = address(gradients[row]), gradients[row].size
        for n in range(images.shape[1]):
            framed = _framed(images[row, n], scratch, frame)
            for first in range(0, len(frame.places), _PLACES_IN_CACHE):
                last = first + _PLACES_IN_CACHE
                transposed_patches = framed, (frame.patch, frame.places[first:last])
                add = n > 0 or first > 0
                _product(
                    (out, gradient_offsets), transposed_patches, deltas[row, n, first:last], add
                )
        squared_norms[row] = squared_norm(out, size)
        square = splat(squared_norms[row])
        for j in range(0, size, WIDTH):
            store(out, j, where_finite(square, load(out, j)))


@inlined
def _largest_in_window(corner: Pointer, taps: np.ndarray) -> Vector:
    largest = load(corner, taps[0])
    for tap in range(1, len(taps)):
        largest = maximum_or_nan(largest, load(corner, taps[tap]))
    return largest


@kernel
def max_pool(scratch: np.ndarray, maxima: np.ndarray, images: np.ndarray, frame: Frame) -> None:
    """Find each channel's largest value at each place, as (images, places, channels)."""
    channels = images.shape[2]
    _fill(address(scratch), frame.size, -np.inf)
    for n in range(len(images)):
        framed = _framed(images[n], scratch, frame)
        for j in range(0, channels, WIDTH):
            for place, corner in enumerate(frame.places):
                largest = _largest_in_window(at(framed, corner + j), frame.taps)
                store(address(maxima[n]), place * channels + j, largest)


@kernel
def max_pool_backward(
    scratch: np.ndarray, gradients: np.ndarray, images: np.ndarray, deltas: np.ndarray, frame: Frame
) -> None:
    """Pass each delta to the first pixel that has its window's maximum, as PyTorch does.

    `scratch` has room for two frames.
    """
    channels = images.shape[2]
    _fill(address(scratch), frame.size, -np.inf)
    for n in range(len(images)):
        framed = _framed(images[n], scratch, frame)
        sums = _zeros_for(gradients[n], scratch[frame.size :], frame)
        for j in range(0, channels, WIDTH):
            for place, corner in enumerate(frame.places):
                window, out = at(framed, corner + j), at(sums, corner + j)
                largest = _largest_in_window(window, frame.taps)
                delta = load(address(deltas[n]), place * channels + j)
                for tap in frame.taps:
                    unclaimed = where_positive(largest - load(window, tap), delta)
                    store(out, tap, load(out, tap) + (delta - unclaimed))
                    delta = unclaimed
        _crop(gradients[n], sums, frame)


@inlined
def _average_groups(sums: Pointer, channels: int, groups: int, pixels: int) -> None:
    """Replace each channel's sum over the pixels by the mean over all of its group."""
    size = channels // groups
    for first in range(0, channels, size):
        total = 0.0
        for channel in range(first, first + size):
            total += sums[channel]
        for channel in range(first, first + size):
            sums[channel] = total / (size * pixels)


@kernel
def group_norm(
    scratch: np.ndarray,
    results: np.ndarray,  # (images, pixels, channels)
    moments: np.ndarray,  # (images, 2, channels): the group's mean, and 1 / its deviation
    images: np.ndarray,
    weights: np.ndarray,  # (images, channels)
    biases: np.ndarray,
    channels: int,  # without the padding
    groups: int,
    eps: np.float32,
) -> None:
    """Normalise each image's groups of channels (Wu and He 2018), then scale and shift them."""
    _, pixels, width = images.shape
    variances = address(scratch)
    for n in range(len(images)):
        x, out = address(images[n]), address(results[n])
        means, scales = address(moments[n, 0]), address(moments[n, 1])
        for j in range(0, width, WIDTH):
            total = splat(0.0)
            for pixel in range(pixels):
                total = total + load(x, pixel * width + j)
            store(means, j, total)
        _average_groups(means, channels, groups, pixels)
        for j in range(0, width, WIDTH):
            mean, squares = load(means, j), splat(0.0)
            for pixel in range(pixels):
                centred = load(x, pixel * width + j) - mean
                squares = fma(centred, centred, squares)
            store(variances, j, squares)
        _average_groups(variances, channels, groups, pixels)
        for j in range(0, width, WIDTH):
            mean, scale = load(means, j), splat(1.0) / root(load(variances, j) + splat(eps))
            store(scales, j, scale)
            slope, bias = scale * load(address(weights[n]), j), load(address(biases[n]), j)
            for pixel in range(pixels):
                place = pixel * width + j
                store(out, place, fma(load(x, place) - mean, slope, bias))


@kernel
def group_norm_backward(
    scratch: np.ndarray,
    gradients: np.ndarray,  # (images, pixels, channels)
    affine_gradients: np.ndarray,  # (images, 2, channels): in the weight, and in the bias
    images: np.ndarray,
    deltas: np.ndarray,
    moments: np.ndarray,
    weights: np.ndarray,
    channels: int,
    groups: int,
) -> None:
    """Find the gradients in the arguments of `group_norm` from those in its results.

    With z the normalised image and g = weight · delta, an image's gradient is
    scale · (g − mean(g) − z · mean(g · z)), where the means are over a group.
    """
    _, pixels, width = images.shape
    mean_g, mean_gz = address(scratch), at(address(scratch), width)
    for n in range(len(images)):
        x, delta, out = address(images[n]), address(deltas[n]), address(gradients[n])
        means, scales, weight = address(moments[n, 0]), address(moments[n, 1]), address(weights[n])
        for j in range(0, width, WIDTH):
            mean, of_weight, of_bias = load(means, j), splat(0.0), splat(0.0)
            for pixel in range(pixels):
                place = pixel * width + j
                of_weight = fma(load(delta, place), load(x, place) - mean, of_weight)
                of_bias = of_bias + load(delta, place)
            of_weight = of_weight * load(scales, j)
            store(address(affine_gradients[n, 0]), j, of_weight)
            store(address(affine_gradients[n, 1]), j, of_bias)
            store(mean_gz, j, of_weight * load(weight, j))
            store(mean_g, j, of_bias * load(weight, j))
        _average_groups(mean_g, channels, groups, pixels)
        _average_groups(mean_gz, channels, groups, pixels)
        for j in range(0, width, WIDTH):
            mean, scale = load(means, j), load(scales, j)
            for pixel in range(pixels):
                place = pixel * width + j
                g, z = load(weight, j) * load(delta, place), (load(x, place) - mean) * scale
                store(out, place, scale * (g - load(mean_g, j) - z * load(mean_gz, j)))
