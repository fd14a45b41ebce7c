"""One dense layer's products, on a tile of rows, with its weights in global memory.

LAYER is a `shapes.Layer`, and SPEC a `shapes.KernelSpec`. Tiles are padded with zeros.
"""

import triton
import triton.language as tl


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a, b, total, input_precision="ieee")  # Triton's default is TF32


@triton.jit
def _places(inputs, units, LAYER: tl.constexpr):
    return LAYER.offset + inputs * LAYER.input_stride + units * LAYER.unit_stride


@triton.jit
def _input_tile(table, rows, taken, columns, SPEC: tl.constexpr):
    within = taken[:, None] & (columns < SPEC.row_stride)[None, :]
    return tl.load(table + rows[:, None] * SPEC.row_stride + columns[None, :], within, 0.0)


@triton.jit
def first_forward(weights, table, rows, taken, LAYER: tl.constexpr, SPEC: tl.constexpr):
    """Return the first layer's outputs before their activation, and its inputs' squared norms.

    `table` holds the training rows, with the bias's input. It is read a tile of columns at a time,
    so that it may have any width. A row that is not `taken` is read as zeros.
    """
    units = tl.arange(0, LAYER.padded)[None, :]
    outputs = tl.zeros((SPEC.tile_rows, LAYER.padded), tl.float32)
    squares = tl.zeros((SPEC.tile_rows, SPEC.tile_columns), tl.float32)
    for first in range(0, LAYER.inputs + 1, SPEC.tile_columns):
        columns = first + tl.arange(0, SPEC.tile_columns)
        x = _input_tile(table, rows, taken, columns, SPEC)
        within = (columns[:, None] <= LAYER.inputs) & (units < LAYER.units)
        matrix = tl.load(weights + _places(columns[:, None], units, LAYER), within, 0.0)
        outputs = _dot(x, matrix, outputs)
        squares += x * x
    return outputs, tl.sum(squares, 1)


@triton.jit
def add_first_gradient(sums, table, rows, taken, deltas, LAYER: tl.constexpr, SPEC: tl.constexpr):
    """Add the first layer's gradient to `sums`. A row that is not `taken` is read as zeros."""
    units = tl.arange(0, LAYER.padded)[None, :]
    for first in range(0, LAYER.inputs + 1, SPEC.tile_columns):
        columns = first + tl.arange(0, SPEC.tile_columns)
        x = _input_tile(table, rows, taken, columns, SPEC)
        places = sums + _places(columns[:, None], units, LAYER)
        within = (columns[:, None] <= LAYER.inputs) & (units < LAYER.units)
        tl.store(places, tl.load(places, within, 0.0) + _dot(tl.trans(x), deltas), within)


@triton.jit
def forward(weights, x, LAYER: tl.constexpr):
    """Return a later layer's outputs for the inputs `x`, before their activation."""
    inputs, units = tl.arange(0, x.shape[1])[:, None], tl.arange(0, LAYER.padded)[None, :]
    within = (inputs < LAYER.inputs) & (units < LAYER.units)
    matrix = tl.load(weights + _places(inputs, units, LAYER), within, 0.0)
    bias = tl.load(weights + _places(LAYER.inputs, units, LAYER), units < LAYER.units, 0.0)
    return _dot(x, matrix) + bias


@triton.jit
def backward(weights, x, deltas, LAYER: tl.constexpr, TANH: tl.constexpr):
    """Return the deltas of the layer below, whose activation gave `x`."""
    inputs, units = tl.arange(0, x.shape[1])[None, :], tl.arange(0, LAYER.padded)[:, None]
    within = (inputs < LAYER.inputs) & (units < LAYER.units)
    slopes = _dot(deltas, tl.load(weights + _places(inputs, units, LAYER), within, 0.0))
    return slopes * (1 - x * x) if TANH else tl.where(x > 0, slopes, 0.0)


@triton.jit
def add_gradient(sums, x, deltas, LAYER: tl.constexpr):
    """Add a later layer's gradient to `sums`, given its inputs `x` and its deltas."""
    inputs, units = tl.arange(0, x.shape[1])[:, None], tl.arange(0, LAYER.padded)
    matrix = sums + _places(inputs, units[None, :], LAYER)
    within = (inputs < LAYER.inputs) & (units[None, :] < LAYER.units)
    bias, has_bias = sums + _places(LAYER.inputs, units, LAYER), units < LAYER.units
    matrix_so_far, bias_so_far = tl.load(matrix, within, 0.0), tl.load(bias, has_bias, 0.0)
    tl.store(matrix, matrix_so_far + _dot(tl.trans(x), deltas), within)
    tl.store(bias, bias_so_far + tl.sum(deltas, 0), has_bias)
