"""The forward and backward passes of a dense network over one batch.

`work` has a row for each row of the batch, holding every layer's output and its gradient (delta).
"""

import numpy as np

from fl_dp.engines.cpu.layout import Ragged, Rows
from fl_dp.engines.cpu.products import Matrix, dots, product, sparse_dots, sparse_product
from fl_dp.engines.cpu.simd import (
    WIDTH,
    Pointer,
    address,
    at,
    exp_of_negative,
    inlined,
    kernel,
    largest,
    load,
    maximum,
    splat,
    store,
    tanh,
    total,
    where_positive,
)
from fl_dp.engines.lane import FUSED_LOSSES
from fl_dp.models.losses import (
    CROSS_ENTROPY,
    HAZARD,
    HAZARD_OWN,
    HAZARD_START,
    HINGE_WIDTH,
    SQUARED_ERROR,
)

f32 = np.float32
_CROSS_ENTROPY = FUSED_LOSSES.index(CROSS_ENTROPY)
_SQUARED_ERROR = FUSED_LOSSES.index(SQUARED_ERROR)
_HAZARD = FUSED_LOSSES.index(HAZARD)

# Loaded from WIDTH - n on, this leaves a vector's first n numbers and sends the rest to −∞.
_MASK = np.repeat(np.array([0, -np.inf], f32), WIDTH)
# Loaded from WIDTH - n on, this is 1 at place n and 0 elsewhere.
_ONE_AT = (np.arange(2 * WIDTH + 1) == WIDTH).astype(f32)


@inlined
def columns_of(work: np.ndarray, start: int) -> Matrix:
    """Return the matrix of an array's columns from `start` on."""
    return at(address(work), start), work.shape[1]


@inlined
def input_of(index: int, layers: np.ndarray, batch: Rows, work: np.ndarray) -> Matrix:
    """Return a layer's inputs, which are the batch's features or the outputs of the layer below."""
    return columns_of(work, layers[index - 1].output) if index else columns_of(batch.values, 0)


@inlined
def _activate(sums: Matrix, count: int, units: int, is_tanh: int) -> None:
    """Apply ReLU or tanh in place, and append the next layer's bias input to each row."""
    start, stride = sums
    for i in range(count):
        row = at(start, i * stride)
        for j in range(0, units, WIDTH):
            value = load(row, j)
            store(row, j, tanh(value) if is_tanh else maximum(splat(0.0), value))
        row[units] = 1


@kernel
def forward(
    weights: Pointer, layers: np.ndarray, batch: Rows, count: int, work: np.ndarray
) -> None:
    """Write each layer's outputs to `work`, for the batch's first `count` rows."""
    for index in range(len(layers)):
        layer = layers[index]
        units, matrix = layer.units, (at(weights, layer.weights), layer.stride)
        (x, x_stride), out = input_of(index, layers, batch, work), columns_of(work, layer.output)
        sparse = index == 0 and batch.places.shape[1] > 0
        shape = (count, batch.places.shape[1], units)
        if index == len(layers) - 1:
            if sparse:
                sparse_dots(out, (x, x_stride), batch.places, matrix, shape)
            else:
                dots(out, (x, x_stride), matrix, (count, layer.inputs, units))
            break
        if sparse:
            sparse_product(out, (x, x_stride), batch.places, matrix, shape)
        else:
            product(out, (x, x_stride, 1), matrix, (count, layer.inputs, units), False)
        _activate(out, count, units, layer.tanh)


@inlined
def _softmax_slopes(deltas: Matrix, scores: Matrix, labels: np.ndarray, shape: tuple) -> None:
    """Write each row's softmax, less 1 at its label.

    One row's operations each wait for the last. In three short loops, many rows' overlap.
    """
    (d, stride), s, (count, classes) = deltas, scores[0], shape
    last = (classes - 1) // WIDTH * WIDTH
    beyond_classes = load(address(_MASK), WIDTH - (classes - last))
    for row in range(0, count * stride, stride):
        tops = tail = load(s, row + last) + beyond_classes
        for j in range(row, row + last, WIDTH):
            tops = maximum(tops, load(s, j))
        top = splat(largest(tops))
        store(d, row + last, tail - top)
        for j in range(row, row + last, WIDTH):
            store(d, j, load(s, j) - top)
    for j in range(0, classes, WIDTH):
        for i in range(count):
            store(d, i * stride + j, exp_of_negative(load(d, i * stride + j)))
    for i in range(count):
        row, sums = at(d, i * stride), splat(0.0)
        for j in range(0, classes, WIDTH):
            sums = sums + load(row, j)
        share = splat(f32(1) / total(sums))
        for j in range(0, classes, WIDTH):
            target = load(address(_ONE_AT), WIDTH - min(max(labels[i] - j, -1), WIDTH))
            store(row, j, load(row, j) * share - target)


@inlined
def _hinge_slopes(delta: Pointer, scores: Pointer, classes: int, label: int) -> None:
    for j in range(classes):
        sign = f32(1) if j == label else f32(-1)
        slope = (f32(1 + HINGE_WIDTH) - sign * scores[j]) * f32(0.5 / HINGE_WIDTH)
        delta[j] = -sign * min(max(slope, f32(0)), f32(1))


@kernel
def _hazard_slopes(delta: Pointer, scores: Pointer, intervals: int, targets: Pointer) -> None:
    """Write one row's slopes, as `fl_dp.models.losses.Hazard` defines them."""
    separate = f32(HAZARD_OWN)
    common = (np.sqrt(f32(intervals)) - separate) / f32(intervals)
    of_scores = of_residuals = f32(0)  # their sums
    for j in range(intervals):
        of_scores += scores[j]
    for j in range(intervals):
        left = targets[0] - f32(j)
        odds = separate * scores[j] + common * of_scores + f32(HAZARD_START)
        # The chance is worked out past the row's time as well, so that all rows take equal work.
        exposure = min(max(left, f32(0)), f32(1))
        residual = exposure / (f32(1) + np.exp(min(-odds, f32(80))))
        residual -= targets[1] if left == 1 else f32(0)
        delta[j] = separate * residual
        of_residuals += residual
    for j in range(intervals):
        delta[j] += common * of_residuals


@inlined
def loss_slopes(
    loss: int,
    layers: np.ndarray,
    count: int,
    work: np.ndarray,
    labels: np.ndarray,
    targets: np.ndarray,
) -> None:
    """Write the last layer's deltas, which are the gradients of the rows' losses in their scores.

    A loss of classes reads the rows' `labels`, and the others read their `targets`.
    """
    head, outputs = layers[-1], layers[-1].units
    deltas, scores = columns_of(work, head.delta), columns_of(work, head.output)
    if loss == _CROSS_ENTROPY:
        _softmax_slopes(deltas, scores, labels, (count, outputs))
        return
    for i in range(count):
        delta, row_scores = at(deltas[0], i * deltas[1]), at(scores[0], i * scores[1])
        store(delta, (outputs - 1) // WIDTH * WIDTH, splat(0.0))  # a diverged lane leaves NaN here
        if loss == _SQUARED_ERROR:
            delta[0] = row_scores[0] - targets[i, 0]
        elif loss == _HAZARD:
            _hazard_slopes(delta, row_scores, outputs, at(address(targets), i * targets.shape[1]))
        else:
            _hinge_slopes(delta, row_scores, outputs, labels[i])


@kernel
def backward(
    weights: Pointer, layers: np.ndarray, count: int, work: np.ndarray, transposed: Pointer
) -> None:
    """Carry the last layer's deltas back to the first. `transposed` is scratch for one matrix."""
    for index in range(len(layers) - 1, 0, -1):
        layer, below = layers[index], layers[index - 1]
        units, outputs = below.units, layer.units
        matrix, stride = at(weights, layer.weights), layer.stride
        if index < len(layers) - 1:
            wide = below.stride
            for j in range(outputs):  # another layer may have left numbers in the padding
                store(transposed, (j + 1) * wide - WIDTH, splat(0.0))
            for j in range(outputs):
                for i in range(units):
                    transposed[j * wide + i] = matrix[i * stride + j]
            matrix, stride = transposed, wide
        (above, width), out = columns_of(work, layer.delta), columns_of(work, below.delta)
        product(out, (above, width, 1), (matrix, stride), (count, outputs, units), False)
        activations, is_tanh = columns_of(work, below.output)[0], below.tanh
        for i in range(count):
            delta, active = at(out[0], i * width), at(activations, i * width)
            for j in range(0, units, WIDTH):
                output, slope = load(active, j), load(delta, j)
                if is_tanh:
                    store(delta, j, slope * (splat(1.0) - output * output))
                else:
                    store(delta, j, where_positive(output, slope))
            delta[units] = 0


@kernel
def expand_row(rows: Ragged, row: int, out: np.ndarray) -> None:
    """Write a ragged row to `out` as a dense one, with its bias's input and zeros after that."""
    out[:] = 0
    width = rows.offsets.shape[1]
    for k in range(len(rows.offsets)):
        weight, offset = rows.weights[row, k], rows.offsets[k]
        for j in range(width):
            out[j] += weight * offset[j]
    for k in range(rows.starts[row], rows.starts[row + 1]):
        out[rows.places[k]] += rows.terms[k]
    out[width] = rows.biases[row]


@kernel
def score_rows(
    weights: np.ndarray,
    layers: np.ndarray,
    rows: Rows,
    span: tuple[int, int],
    work: np.ndarray,
    spare: Rows,
    out: np.ndarray,
) -> None:
    """Write the scores of the rows in `span` to `out`, which is (classes, rows).

    `spare` has as many rows as `work`, and takes ragged rows in their dense form.
    """
    head = layers[-1]
    for first in range(span[0], span[1], len(work)):
        count = min(len(work), span[1] - first)
        if len(rows.ragged.biases):
            tile = spare
            for i in range(count):
                expand_row(rows.ragged, first + i, tile.values[i])
        else:
            tile = Rows(rows.values[first:], rows.places[first:], rows.ragged)
        forward(address(weights), layers, tile, count, work)
        for j in range(head.units):
            for i in range(count):
                out[j, first + i] = work[i, head.output + j]
