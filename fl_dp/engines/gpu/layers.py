"""One dense layer's products, on a tile of rows, with its weights in global memory.

A layer has INPUTS inputs, its bias as one more, and UNITS units, laid out as `Network.blocks` says.
Tiles are padded with zeros to powers of two.
"""

import triton
import triton.language as tl


@triton.jit
def _places(inputs, units, INPUTS: tl.constexpr, UNITS: tl.constexpr, HEAD: tl.constexpr):
    return units * (INPUTS + 1) + inputs if HEAD else inputs * UNITS + units


@triton.jit
def _input_tile(table, rows, taken, columns, STRIDE: tl.constexpr):
    within = taken[:, None] & (columns < STRIDE)[None, :]
    return tl.load(table + rows[:, None] * STRIDE + columns[None, :], within, 0.0)


@triton.jit
def first_forward(
    weights,
    table,
    rows,
    taken,
    INPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The first layer's outputs, and its inputs' squared norms. The table holds the bias's input,
    and is read TILE columns at a time, so that it may have any width."""
    units = tl.arange(0, PADDED)[None, :]
    outputs = tl.zeros((rows.shape[0], PADDED), tl.float32)
    squares = tl.zeros((rows.shape[0], TILE), tl.float32)
    for first in range(0, INPUTS + 1, TILE):
        columns = first + tl.arange(0, TILE)
        x = _input_tile(table, rows, taken, columns, STRIDE)
        places = _places(columns[:, None], units, INPUTS, UNITS, HEAD)
        matrix = tl.load(weights + places, (columns[:, None] <= INPUTS) & (units < UNITS), 0.0)
        outputs = tl.dot(x, matrix, outputs, input_precision=PRECISION)
        squares += x * x
    return outputs, tl.sum(squares, 1)


@triton.jit
def add_first_gradient(
    gradient,
    table,
    rows,
    taken,
    deltas,
    INPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    HEAD: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    units = tl.arange(0, deltas.shape[1])[None, :]
    for first in range(0, INPUTS + 1, TILE):
        columns = first + tl.arange(0, TILE)
        x = _input_tile(table, rows, taken, columns, STRIDE)
        places = gradient + _places(columns[:, None], units, INPUTS, UNITS, HEAD)
        within = (columns[:, None] <= INPUTS) & (units < UNITS)
        so_far = tl.load(places, within, 0.0)
        tl.store(places, so_far + tl.dot(tl.trans(x), deltas, input_precision=PRECISION), within)


@triton.jit
def forward(
    weights,
    x,
    INPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    PADDED: tl.constexpr,
    HEAD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    inputs, units = tl.arange(0, x.shape[1])[:, None], tl.arange(0, PADDED)[None, :]
    places = _places(inputs, units, INPUTS, UNITS, HEAD)
    matrix = tl.load(weights + places, (inputs < INPUTS) & (units < UNITS), 0.0)
    bias = tl.load(weights + _places(INPUTS, units, INPUTS, UNITS, HEAD), units < UNITS, 0.0)
    return tl.dot(x, matrix, input_precision=PRECISION) + bias


@triton.jit
def backward(
    weights,
    x,
    deltas,
    INPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    HEAD: tl.constexpr,
    TANH: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """The deltas of the layer below, whose activation gave `x`."""
    inputs, units = tl.arange(0, x.shape[1])[None, :], tl.arange(0, deltas.shape[1])[:, None]
    places = _places(inputs, units, INPUTS, UNITS, HEAD)
    matrix = tl.load(weights + places, (inputs < INPUTS) & (units < UNITS), 0.0)
    slopes = tl.dot(deltas, matrix, input_precision=PRECISION)
    return slopes * (1 - x * x) if TANH else tl.where(x > 0, slopes, 0.0)


@triton.jit
def add_gradient(
    gradient,
    x,
    deltas,
    INPUTS: tl.constexpr,
    UNITS: tl.constexpr,
    HEAD: tl.constexpr,
    PRECISION: tl.constexpr,
):
    inputs, units = tl.arange(0, x.shape[1])[:, None], tl.arange(0, deltas.shape[1])
    places = gradient + _places(inputs, units[None, :], INPUTS, UNITS, HEAD)
    within = (inputs < INPUTS) & (units[None, :] < UNITS)
    bias_places = gradient + _places(INPUTS, units, INPUTS, UNITS, HEAD)
    so_far, bias_so_far = tl.load(places, within, 0.0), tl.load(bias_places, units < UNITS, 0.0)
    tl.store(places, so_far + tl.dot(tl.trans(x), deltas, input_precision=PRECISION), within)
    tl.store(bias_places, bias_so_far + tl.sum(deltas, 0), units < UNITS)
