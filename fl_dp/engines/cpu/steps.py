"""DP-SGD (Abadi et al. 2016) for the lanes that share one client's batches and unit noise.

A dense layer's per-example gradient is input ⊗ delta, so its norm is ‖input‖·‖delta‖ (Goodfellow
2015), and the clipped sum is one product with the deltas scaled. No per-example gradient is built.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.engines.cpu.draws import poisson_batch, secret_batch, unit_noise
from fl_dp.engines.cpu.layout import Rows
from fl_dp.engines.cpu.optimisers import adam_direction, adam_shares, momentum_direction
from fl_dp.engines.cpu.passes import (
    backward,
    columns_of,
    expand_row,
    forward,
    input_of,
    loss_slopes,
)
from fl_dp.engines.cpu.products import (
    clear_rows,
    product,
    scale_rows,
    sparse_scatter,
    sparse_scatter_transposed,
    squared_norm,
    squared_norms,
)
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
    maximum,
    minimum,
    prefetch,
    root,
    splat,
    store,
    where_finite,
)
from fl_dp.engines.lane import CANARY_GRADIENT, SQUARE_FLOOR, StepTable

f32 = np.float32
_MOST_FETCHED = 256  # of a row's numbers; by then the processor fetches the rest unasked


class Outcomes(NamedTuple):
    """What a step reads of the training rows besides their features, with an entry for each."""

    labels: np.ndarray
    swapped_labels: np.ndarray
    cells: np.ndarray
    targets: np.ndarray  # empty where the targets are classes
    first_canary: int


class Group(NamedTuple):
    """Lanes that share their draws. The first six fields have a row for each lane."""

    weights: np.ndarray
    starts: np.ndarray
    drifts: np.ndarray  # empty if no lane has a drift
    moments: np.ndarray  # empty if no lane has momentum or Adam
    noisy_sums: np.ndarray  # unless this is empty, a step ends here and moves no weight
    table: StepTable
    rows: np.ndarray
    sample_rate: float
    in_order: bool
    steps: int
    secret: bool
    batch_key: np.ndarray
    noise_key: np.ndarray


class Scratch(NamedTuple):
    """One thread's buffers. A tile is the part of a batch that is worked on at a time."""

    tile: Rows
    labels: np.ndarray  # those that one lane trains the tile's rows towards
    targets: np.ndarray  # of the tile's rows
    input_squares: np.ndarray  # the squared norm of each of the tile's rows
    gradient_squares: np.ndarray  # the squared norm of each of their gradients
    layer_squares: np.ndarray  # (2, rows): the squared norms of one layer's inputs and deltas
    factors: np.ndarray  # what each of the tile's gradients is multiplied by
    work: np.ndarray  # the tile's outputs and deltas
    taken: np.ndarray  # the batch's rows
    sums: np.ndarray  # a clipped sum for each lane; zero between steps
    noise: np.ndarray
    words: np.ndarray  # of the random generator
    padded_noise: np.ndarray
    transposed: np.ndarray  # one layer's matrix, for the backward pass


@inlined
def _sample(group: Group, step: int, scratch: Scratch) -> int:
    """Write the batch's positions among the client's rows to `taken`, and return how many."""
    rows, rate, key = len(group.rows), group.sample_rate, group.batch_key
    if group.in_order:
        scratch.taken[0] = step % rows
        return 1
    if group.secret:
        return secret_batch(scratch.taken, rows, rate, key, step, scratch.words)
    return poisson_batch(scratch.taken, rows, rate, key, step)


@inlined
def _gather(data: Rows, outcomes: Outcomes, rows: np.ndarray, count: int, scratch: Scratch) -> None:
    """Copy the first `count` rows of `taken` into the tile, and turn their positions into indices.

    A row whose squared norm is not finite is copied as zeros, since even a delta of zero would
    turn an infinite input into NaN. Its entry in `input_squares` still tells.
    """
    tile, width, depth = scratch.tile, data.values.shape[1], data.places.shape[1]
    for i in range(count):  # rows are far apart, so fetch them all at once
        row = scratch.taken[i] = rows[scratch.taken[i]]
        for j in range(0, min(width, _MOST_FETCHED), WIDTH):
            prefetch(data.values, row * width + j)
        prefetch(data.places, row * depth)
        prefetch(outcomes.labels, row)
        prefetch(outcomes.cells, row)
        prefetch(outcomes.targets, row * outcomes.targets.shape[1])
    for i in range(count):
        row = scratch.taken[i]
        source, target = at(address(data.values), row * width), at(address(tile.values), i * width)
        if len(data.ragged.biases):
            expand_row(data.ragged, row, tile.values[i])
            source = target
        squared = scratch.input_squares[i] = squared_norm(source, width)
        for j in range(0, width, WIDTH):
            store(target, j, where_finite(splat(squared), load(source, j)))
        for k in range(depth):
            tile.places[i, k] = data.places[row, k]
        for k in range(outcomes.targets.shape[1]):
            scratch.targets[i, k] = outcomes.targets[row, k]


@inlined
def _pad_noise(layers: np.ndarray, noise: Pointer, out: Pointer) -> None:
    """Copy noise from the order of the flat weights into the padded layout."""
    for layer in layers:
        columns = layer.columns
        whole = columns // WIDTH * WIDTH
        for i in range(layer.rows):
            row = at(out, layer.weights + i * layer.stride)
            for j in range(0, whole, WIDTH):
                store(row, j, load(noise, j))
            for j in range(whole, columns):
                row[j] = noise[j]
            noise = at(noise, columns)


@inlined
def _plant_canary(work_row: Pointer, layers: np.ndarray, unit: int) -> None:
    """Replace a row's deltas by a canary's, which are zero but at one unit of the first layer."""
    for layer in layers:
        for j in range(0, layer.units, WIDTH):
            store(work_row, layer.delta + j, splat(0.0))
    work_row[layers[0].delta + unit] = CANARY_GRADIENT


@inlined
def _row_weight(outcomes: Outcomes, row: int, table: StepTable, lane: int) -> np.float32:
    weight = table.cell_weights[lane, outcomes.cells[row]]
    if row < outcomes.first_canary:
        weight *= table.class_weights[lane, outcomes.labels[row]]
    return weight


@inlined
def _measure_gradients(layers: np.ndarray, count: int, scratch: Scratch) -> None:
    """Fill `gradient_squares`. A row whose scores overflow gets infinity."""
    work, squares, head = scratch.work, scratch.gradient_squares, layers[-1]
    squared_norms(address(squares), columns_of(work, head.output), count, head.units)
    for i in range(count):
        squares[i] = f32(0) if squares[i] < np.inf else f32(np.inf)
    of_inputs, of_deltas = address(scratch.input_squares), address(scratch.layer_squares[1])
    for index in range(len(layers)):
        layer = layers[index]
        if index:
            of_inputs, below = address(scratch.layer_squares[0]), layers[index - 1]
            squared_norms(of_inputs, columns_of(work, below.output), count, layer.inputs)
        squared_norms(of_deltas, columns_of(work, layer.delta), count, layer.units)
        for i in range(count):
            squares[i] += of_inputs[i] * (of_deltas[i] + f32(SQUARE_FLOOR))


@inlined
def _clip_factors(
    layers: np.ndarray, count: int, table: StepTable, lane: int, scratch: Scratch
) -> None:
    """Turn `factors` from the sizes of the rows' weights into what multiplies their gradients."""
    factors, clip_norm = scratch.factors, table.clip_norm[lane]
    if clip_norm == np.inf:
        for i in range(count):
            if factors[i] and not scratch.input_squares[i] < np.inf:
                factors[i] = np.nan  # `_gather` cleared the row, but it must spoil this step
        return
    _measure_gradients(layers, count, scratch)
    floor, max_scale = splat(table.norm_floor[lane]), splat(table.max_scale[lane])
    for i in range(0, count, WIDTH):
        weights, squares = load(address(factors), i), load(address(scratch.gradient_squares), i)
        allowed = splat(clip_norm) / ((root(squares) + floor) * maximum(weights, splat(1.0)))
        store(address(factors), i, where_finite(squares, weights * minimum(allowed, max_scale)))


@inlined
def _scale_gradients(layers: np.ndarray, count: int, scratch: Scratch) -> None:
    """Scale the rows' deltas. A factor of zero clears the hidden outputs too, as 0 · ∞ is NaN."""
    work, factors = scratch.work, address(scratch.factors)
    for index in range(len(layers)):
        layer = layers[index]
        scale_rows(columns_of(work, layer.delta), factors, count, layer.units)
        if index < len(layers) - 1:
            clear_rows(columns_of(work, layer.output), factors, count, layer.units)


@inlined
def _clipped_deltas(
    outcomes: Outcomes,
    layers: np.ndarray,
    loss: int,
    count: int,
    group: Group,
    lane: int,
    scratch: Scratch,
) -> None:
    """Leave in `work` the outputs and deltas whose products are the tile's clipped gradients."""
    work, width = address(scratch.work), scratch.work.shape[1]
    weights = at(address(group.weights), lane * group.weights.shape[1])
    for i in range(count):
        row = scratch.taken[i]
        weight = _row_weight(outcomes, row, group.table, lane)
        scratch.labels[i] = outcomes.swapped_labels[row] if weight < 0 else outcomes.labels[row]
        scratch.factors[i] = abs(weight)
    forward(weights, layers, scratch.tile, count, scratch.work)
    loss_slopes(loss, layers, count, scratch.work, scratch.labels, scratch.targets)
    if len(layers) > 1:
        backward(weights, layers, count, scratch.work, address(scratch.transposed))
    for i in range(count):
        canary = scratch.taken[i] - outcomes.first_canary
        if canary >= 0:
            _plant_canary(at(work, i * width), layers, canary % layers[0].units)
    _clip_factors(layers, count, group.table, lane, scratch)
    _scale_gradients(layers, count, scratch)


@kernel
def _add_gradients(
    sums: Pointer, layers: np.ndarray, tile: Rows, count: int, work: np.ndarray
) -> None:
    """Add each layer's product of inputs and deltas to `sums`."""
    for index in range(len(layers)):
        layer = layers[index]
        matrix, deltas = (at(sums, layer.weights), layer.stride), columns_of(work, layer.delta)
        inputs = input_of(index, layers, tile, work)
        if index == 0 and tile.places.shape[1]:
            shape = (count, tile.places.shape[1], layer.units)
            if len(layers) == 1:
                sparse_scatter_transposed(matrix, inputs, tile.places, deltas, shape)
            else:
                sparse_scatter(matrix, inputs, tile.places, deltas, shape)
        else:
            left, right = (deltas, inputs) if index == len(layers) - 1 else (inputs, deltas)
            product(matrix, (left[0], 1, left[1]), right, (layer.rows, count, layer.columns), True)


@inlined
def _take_noisy_sum(sums: Pointer, noise: Pointer, noise_std: np.float32, j: int) -> Vector:
    """Return one vector of the clipped sum with its noise, and clear it for the next step."""
    noisy_sum = fma(splat(noise_std), load(noise, j), load(sums, j))
    store(sums, j, splat(0.0))
    return noisy_sum


@inlined
def _move_weights(sums: Pointer, noise: Pointer, group: Group, lane: int, step: int) -> None:
    """End a lane's step: from its clipped sum to its new weights, in one pass over them."""
    table, size = group.table, group.weights.shape[1]
    weights, start = at(address(group.weights), lane * size), at(address(group.starts), lane * size)
    drift, has_drift = at(address(group.drifts), lane * size), len(group.drifts) > 0
    moments = at(address(group.moments), 2 * lane * size)
    lr, l2, proximal = table.lr[lane], table.l2[lane], table.proximal[lane]
    momentum, adam = table.momentum[lane], table.adam[lane]
    noise_std, per_row = table.noise_std[lane], f32(1) / table.batch_size[lane]
    noise_variance = (noise_std * per_row) * (noise_std * per_row)
    shares = adam_shares(step) if adam else (f32(0), f32(0))
    for j in range(0, size, WIDTH):
        old = load(weights, j)
        gradient = _take_noisy_sum(sums, noise, noise_std, j) * splat(per_row)
        gradient = fma(splat(l2), old, gradient)
        if proximal:
            gradient = fma(splat(proximal), old - load(start, j), gradient)
        if has_drift:
            gradient = gradient + load(drift, j)
        if adam:
            means, squares = at(moments, j), at(moments, size + j)
            gradient = adam_direction(gradient, means, squares, shares, noise_variance)
        elif momentum:
            gradient = momentum_direction(gradient, at(moments, j), momentum)
        store(weights, j, fma(splat(-lr), gradient, old))


@inlined
def _write_noisy_sum(sums: Pointer, noise: Pointer, group: Group, lane: int) -> None:
    size = group.noisy_sums.shape[1]
    out = at(address(group.noisy_sums), lane * size)
    for j in range(0, size, WIDTH):
        store(out, j, _take_noisy_sum(sums, noise, group.table.noise_std[lane], j))


@kernel
def run_steps(
    data: Rows, outcomes: Outcomes, layers: np.ndarray, loss: int, group: Group, scratch: Scratch
) -> None:
    """Take all of a group's steps. A batch that outgrows the tile is added up a tile at a time."""
    size, tile_rows = group.weights.shape[1], len(scratch.work)
    noise, noisy = address(scratch.padded_noise), False
    for noise_std in group.table.noise_std:
        noisy |= noise_std != 0
    for step in range(group.steps):
        batch_rows = _sample(group, step, scratch)
        if noisy:
            unit_noise(scratch.noise, scratch.words, group.noise_key, step, group.secret)
            _pad_noise(layers, address(scratch.noise), noise)
        for first in range(0, max(batch_rows, 1), tile_rows):  # an empty batch is noised too
            count = min(batch_rows - first, tile_rows)
            if first:
                for i in range(count):
                    scratch.taken[i] = scratch.taken[first + i]
            _gather(data, outcomes, group.rows, count, scratch)
            for lane in range(len(group.weights)):
                _clipped_deltas(outcomes, layers, loss, count, group, lane, scratch)
                # Lanes that end their step in this one tile share a sum, which stays in the cache.
                sums = at(address(scratch.sums), lane * size if batch_rows > tile_rows else 0)
                _add_gradients(sums, layers, scratch.tile, count, scratch.work)
                if first + count < batch_rows:
                    continue
                if len(group.noisy_sums):
                    _write_noisy_sum(sums, noise, group, lane)
                else:
                    _move_weights(sums, noise, group, lane, step)
