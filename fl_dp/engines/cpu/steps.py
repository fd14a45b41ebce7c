"""DP-SGD (Abadi et al. 2016) for the lanes that share one client's batches and unit noise.

A dense layer's per-example gradient is input ⊗ delta, so its norm is ‖input‖·‖delta‖ (Goodfellow
2015), and the clipped sum is one product with the deltas scaled. No per-example gradient is built.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.data.dataset import POSITIVE
from fl_dp.engines.cpu.draws import poisson_batch, secret_batch, unit_noise
from fl_dp.engines.cpu.layout import Rows
from fl_dp.engines.cpu.optimisers import adam_step, momentum_step
from fl_dp.engines.cpu.passes import backward, columns_of, forward, input_of, loss_gradient
from fl_dp.engines.cpu.products import (
    product,
    scale,
    sparse_scatter,
    sparse_scatter_transposed,
    squared_norm,
)
from fl_dp.engines.cpu.simd import (
    WIDTH,
    Pointer,
    address,
    at,
    fma,
    inlined,
    kernel,
    load,
    prefetch,
    splat,
    store,
)
from fl_dp.engines.lane import CANARY_GRADIENT, StepTable

f32 = np.float32


class Group(NamedTuple):
    """The first six have a row for each lane; the rest is what the lanes share.

    `drifts`, `moments` and `cells` are empty where no lane needs them.
    """

    weights: np.ndarray
    starts: np.ndarray
    drifts: np.ndarray
    moments: np.ndarray
    changes: np.ndarray  # zeros, in which a step adds up unless it can go straight to the weights
    table: StepTable
    cells: np.ndarray  # of all the training rows
    targets: np.ndarray  # likewise; empty where they are classes
    first_canary: int
    rows: np.ndarray
    sample_rate: float
    in_order: bool
    steps: int
    secret: bool
    batch_key: np.ndarray
    noise_key: np.ndarray


class Scratch(NamedTuple):
    batch: Rows
    norms: np.ndarray  # of the batch's inputs, squared
    work: np.ndarray
    taken: np.ndarray
    noise: np.ndarray
    words: np.ndarray
    padded_noise: np.ndarray
    transposed: np.ndarray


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
def _gather(data: Rows, rows: np.ndarray, count: int, scratch: Scratch) -> None:
    batch, width = scratch.batch, data.values.shape[1]
    depth = data.places.shape[1]
    for i in range(count):  # rows are far apart, so fetch them all at once
        row = scratch.taken[i] = rows[scratch.taken[i]]
        prefetch(data.values, row * width)
        prefetch(data.places, row * depth)
        prefetch(data.labels, row)
    for i in range(count):
        row = scratch.taken[i]
        source, target = at(address(data.values), row * width), at(address(batch.values), i * width)
        for j in range(0, width, WIDTH):
            store(target, j, load(source, j))
        for k in range(depth):
            batch.places[i, k] = data.places[row, k]
        batch.labels[i] = data.labels[row]
    for i in range(count):
        scratch.norms[i] = squared_norm(at(address(batch.values), i * width), width)


@inlined
def _pad_noise(layers: np.ndarray, noise: Pointer, out: Pointer) -> None:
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
def _plant_canary(row: Pointer, layers: np.ndarray, unit: int) -> None:
    for layer in layers:
        for j in range(0, layer.units, WIDTH):
            store(row, layer.delta + j, splat(0.0))
    row[layers[0].delta + unit] = CANARY_GRADIENT


@inlined
def _weight(group: Group, lane: int, scratch: Scratch, i: int) -> np.float32:
    if scratch.taken[i] >= group.first_canary:
        return f32(1)
    weight = group.table.class_weights[lane, scratch.batch.labels[i]]
    if len(group.cells):
        weight *= group.table.cell_weights[lane, group.cells[scratch.taken[i]]]
    return weight


@inlined
def _clip(layers: np.ndarray, count: int, scratch: Scratch, group: Group, lane: int) -> None:
    """Scale each row's deltas, so that adding its gradient to the weights is its part of a step."""
    table = group.table
    floor, max_scale = table.norm_floor[lane], table.max_scale[lane]
    clip_norm, step_size = table.clip_norm[lane], -table.lr[lane] / table.batch_size[lane]
    work, width = address(scratch.work), scratch.work.shape[1]
    for i in range(count):
        row, canary = at(work, i * width), scratch.taken[i] - group.first_canary
        if canary >= 0:
            _plant_canary(row, layers, canary % layers[0].units)
        weight = abs(_weight(group, lane, scratch, i))
        factor = step_size * weight
        if clip_norm < np.inf:
            squared = scratch.norms[i] * squared_norm(at(row, layers[0].delta), layers[0].units)
            for index in range(1, len(layers)):
                layer = layers[index]
                inputs = squared_norm(at(row, layers[index - 1].output), layer.inputs)
                squared += inputs * squared_norm(at(row, layer.delta), layer.units)
            allowed = clip_norm / (np.sqrt(squared) + floor)
            factor *= min(max_scale, allowed / max(weight, f32(1)))
        for layer in layers:
            scale(at(row, layer.delta), layer.units, factor)


@kernel
def _add_gradients(
    weights: Pointer, layers: np.ndarray, batch: Rows, count: int, work: np.ndarray
) -> None:
    for index in range(len(layers)):
        layer = layers[index]
        matrix, deltas = (at(weights, layer.weights), layer.stride), columns_of(work, layer.delta)
        inputs = input_of(index, layers, batch, work)
        if index == 0 and batch.places.shape[1]:
            shape = (count, batch.places.shape[1], layer.units)
            if len(layers) == 1:
                sparse_scatter_transposed(matrix, inputs, batch.places, deltas, shape)
            else:
                sparse_scatter(matrix, inputs, batch.places, deltas, shape)
        else:
            left, right = (deltas, inputs) if index == len(layers) - 1 else (inputs, deltas)
            product(matrix, (left[0], 1, left[1]), right, (layer.rows, count, layer.columns), True)


@inlined
def _regularise_and_noise(out: Pointer, group: Group, lane: int, noise: Pointer) -> None:
    """Add the parts of a step that read no row: the penalties, the drift and the noise."""
    table, size = group.table, group.weights.shape[1]
    lr, l2, proximal = table.lr[lane], table.l2[lane], table.proximal[lane]
    noise_std, drifts = table.noise_std[lane], len(group.drifts)
    if not (l2 or proximal or noise_std or drifts):
        return
    weights, start = at(address(group.weights), lane * size), at(address(group.starts), lane * size)
    of_weights, of_start = splat(-lr * (l2 + proximal)), splat(lr * proximal)
    of_noise = splat(-lr * noise_std / table.batch_size[lane])
    for j in range(0, size, WIDTH):
        change = of_weights * load(weights, j)
        if proximal:
            change = fma(of_start, load(start, j), change)
        if noise_std:
            change = fma(of_noise, load(noise, j), change)
        if drifts:
            change = fma(splat(-lr), load(address(group.drifts), lane * size + j), change)
        store(out, j, load(out, j) + change)


@inlined
def _optimise(change: Pointer, group: Group, lane: int, step: int) -> None:
    """Move the weights by the optimiser's rule, and clear `change`."""
    table, size = group.table, group.weights.shape[1]
    weights = at(address(group.weights), lane * size)
    moments = at(address(group.moments), 2 * lane * size)
    if table.adam[lane]:
        noise_std = table.noise_std[lane] / table.batch_size[lane]
        adam_step(weights, change, moments, size, step, table.lr[lane], noise_std)
    elif table.momentum[lane]:
        momentum_step(weights, change, moments, size, table.momentum[lane])
    else:
        for j in range(0, size, WIDTH):
            store(weights, j, load(weights, j) + load(change, j))
    for j in range(0, size, WIDTH):
        store(change, j, splat(0.0))


@inlined
def _clipped_deltas(
    layers: np.ndarray, loss: int, count: int, group: Group, lane: int, scratch: Scratch
) -> None:
    """Leave in `work` what each of the gathered rows adds to the lane's step."""
    head, batch, work = layers[-1], scratch.batch, scratch.work
    weights = at(address(group.weights), lane * group.weights.shape[1])
    forward(weights, layers, batch, count, work)
    for i in range(count):
        row = at(address(work), i * work.shape[1])
        delta, scores = at(row, head.delta), at(row, head.output)
        label = batch.labels[i]
        if _weight(group, lane, scratch, i) < 0:
            label = 0 if label == POSITIVE else POSITIVE
        targets = at(address(group.targets), scratch.taken[i] * group.targets.shape[1])
        loss_gradient(delta, scores, head.units, label, targets, loss)
    if len(layers) > 1:
        backward(weights, layers, count, work, address(scratch.transposed))
    _clip(layers, count, scratch, group, lane)


@kernel
def run_steps(data: Rows, layers: np.ndarray, loss: int, group: Group, scratch: Scratch) -> None:
    """Take all the steps. A batch that outgrows `scratch` is added up a tile at a time."""
    size, tile, noise = group.weights.shape[1], len(scratch.work), address(scratch.padded_noise)
    noisy = False
    for noise_std in group.table.noise_std:
        noisy |= noise_std != 0
    for step in range(group.steps):
        whole = _sample(group, step, scratch)
        if noisy:
            unit_noise(scratch.noise, scratch.words, group.noise_key, step, group.secret)
            _pad_noise(layers, address(scratch.noise), noise)
        for first in range(0, max(whole, 1), tile):
            count = min(whole - first, tile)
            for i in range(count if first else 0):
                scratch.taken[i] = scratch.taken[first + i]
            _gather(data, group.rows, count, scratch)
            for lane in range(len(group.weights)):
                _clipped_deltas(layers, loss, count, group, lane, scratch)
                direct = whole <= tile and not (
                    group.table.adam[lane] or group.table.momentum[lane]
                )
                out = at(address(group.weights if direct else group.changes), lane * size)
                if first == 0:
                    _regularise_and_noise(out, group, lane, noise)
                _add_gradients(out, layers, scratch.batch, count, scratch.work)
                if not direct and first + count == whole:
                    _optimise(out, group, lane, step)
