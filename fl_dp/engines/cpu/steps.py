"""DP-SGD (Abadi et al. 2016) for the lanes that share one client's batches and unit noise.

A dense layer's per-example gradient is input ⊗ delta, so its norm is ‖input‖·‖delta‖ (Goodfellow
2015), and the clipped sum is one product with the deltas scaled. No per-example gradient is built.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.engines.cpu.draws import poisson_batch, secret_batch, unit_noise
from fl_dp.engines.cpu.layout import Rows
from fl_dp.engines.cpu.optimisers import adam_direction, adam_shares, momentum_direction
from fl_dp.engines.cpu.passes import backward, columns_of, forward, input_of, loss_gradient
from fl_dp.engines.cpu.products import (
    product,
    sparse_scatter,
    sparse_scatter_transposed,
    squared_norm,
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
    prefetch,
    splat,
    store,
    where_nonzero,
)
from fl_dp.engines.lane import CANARY_GRADIENT, SQUARE_FLOOR, StepTable

f32 = np.float32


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
    input_squares: np.ndarray  # the squared norm of each of the tile's rows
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
        prefetch(data.values, row * width)
        prefetch(data.places, row * depth)
        prefetch(outcomes.labels, row)
        prefetch(outcomes.cells, row)
    for i in range(count):
        row = scratch.taken[i]
        source, target = at(address(data.values), row * width), at(address(tile.values), i * width)
        scratch.input_squares[i] = squared_norm(source, width)
        is_finite = splat(f32(scratch.input_squares[i] < np.inf))
        for j in range(0, width, WIDTH):
            store(target, j, where_nonzero(is_finite, load(source, j)))
        for k in range(depth):
            tile.places[i, k] = data.places[row, k]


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
def _squared_gradient(work_row: Pointer, layers: np.ndarray, inputs: np.float32) -> np.float32:
    """Return the squared norm of a row's gradient. `inputs` is that of its features."""
    squared = f32(0)
    for index in range(len(layers)):
        layer = layers[index]
        if index:
            inputs = squared_norm(at(work_row, layers[index - 1].output), layer.inputs)
        deltas = squared_norm(at(work_row, layer.delta), layer.units)
        squared += inputs * (deltas + f32(SQUARE_FLOOR))
    return squared


@inlined
def _clip_factor(
    work_row: Pointer,
    layers: np.ndarray,
    input_square: np.float32,
    weight: np.float32,
    table: StepTable,
    lane: int,
) -> np.float32:
    """Return what a row's gradient is multiplied by, given the size of the row's weight."""
    clip_norm = table.clip_norm[lane]
    if clip_norm == np.inf:  # a row that `_gather` has cleared must still spoil this step
        return weight if weight == 0 or input_square < np.inf else f32(np.nan)
    squared = _squared_gradient(work_row, layers, input_square)
    of_scores = squared_norm(at(work_row, layers[-1].output), layers[-1].units)
    allowed = clip_norm / (np.sqrt(squared) + table.norm_floor[lane])
    factor = weight * min(table.max_scale[lane], allowed / max(weight, f32(1)))
    return factor if (squared < np.inf) & (of_scores < np.inf) else f32(0)


@inlined
def _scale_gradient(work_row: Pointer, layers: np.ndarray, factor: Vector) -> None:
    """Scale a row's deltas. A factor of zero clears them and the hidden outputs, even if NaN."""
    for index in range(len(layers)):
        layer = layers[index]
        for j in range(layer.delta, layer.delta + layer.units, WIDTH):
            store(work_row, j, where_nonzero(factor, factor * load(work_row, j)))
        if index < len(layers) - 1:
            for j in range(layer.output, layer.output + layer.units, WIDTH):
                store(work_row, j, where_nonzero(factor, load(work_row, j)))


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
    head, work, width = layers[-1], address(scratch.work), scratch.work.shape[1]
    weights, factors = at(address(group.weights), lane * group.weights.shape[1]), scratch.factors
    forward(weights, layers, scratch.tile, count, scratch.work)
    for i in range(count):
        work_row, row = at(work, i * width), scratch.taken[i]
        weight = _row_weight(outcomes, row, group.table, lane)
        label = outcomes.swapped_labels[row] if weight < 0 else outcomes.labels[row]
        targets = at(address(outcomes.targets), row * outcomes.targets.shape[1])
        delta, scores = at(work_row, head.delta), at(work_row, head.output)
        loss_gradient(delta, scores, head.units, label, targets, loss)
        factors[i] = abs(weight)
    if len(layers) > 1:
        backward(weights, layers, count, scratch.work, address(scratch.transposed))
    for i in range(count):
        work_row, canary = at(work, i * width), scratch.taken[i] - outcomes.first_canary
        if canary >= 0:
            _plant_canary(work_row, layers, canary % layers[0].units)
        input_square = scratch.input_squares[i]
        factors[i] = _clip_factor(work_row, layers, input_square, factors[i], group.table, lane)
    for i in range(count):
        _scale_gradient(at(work, i * width), layers, splat(factors[i]))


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
