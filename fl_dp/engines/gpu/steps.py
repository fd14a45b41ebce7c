"""A whole round of DP-SGD in one launch: one program for each lane.

A batch is taken ROWS rows at a time until it ends, so none is ever cut. The lane's weights and the
batch's clipped sum stay in global memory, where the first-level cache holds them. Barriers order
each thread's writes before the others' reads.

The network has FEATURES inputs, hidden layers of FIRST and SECOND units (0 where there is none),
and CLASSES outputs.
"""

import triton
import triton.language as tl

from fl_dp.data import dataset
from fl_dp.engines import lane as contract
from fl_dp.engines.gpu.descent import descend
from fl_dp.engines.gpu.draws import load_key, next_positions
from fl_dp.engines.gpu.layers import (
    add_first_gradient,
    add_gradient,
    backward,
    first_forward,
    forward,
)
from fl_dp.models import losses

_POSITIVE = tl.constexpr(dataset.POSITIVE)
_BETA1, _BETA2 = map(tl.constexpr, contract.ADAM_BETAS)
_CANARY_GRADIENT = tl.constexpr(contract.CANARY_GRADIENT)
_HINGE = tl.constexpr(contract.FUSED_LOSSES.index(losses.HINGE))
_HINGE_WIDTH = tl.constexpr(losses.HINGE_WIDTH)


@triton.jit
def _loss_slope(scores, labels, real, CLASSES: tl.constexpr, LOSS: tl.constexpr):
    classes = tl.arange(0, scores.shape[1])[None, :]
    own = classes == labels[:, None]
    if LOSS == _HINGE:
        signs = tl.where(own, 1.0, -1.0)
        gaps = 1 + _HINGE_WIDTH - signs * scores
        slope = -signs * tl.minimum(tl.maximum(gaps / (2 * _HINGE_WIDTH), 0.0), 1.0)
    else:
        logits = tl.where(classes < CLASSES, scores, -float("inf"))
        odds = tl.exp(logits - tl.max(logits, 1)[:, None])
        slope = odds / tl.sum(odds, 1)[:, None] - tl.where(own, 1.0, 0.0)
    return tl.where((classes < CLASSES) & real[:, None], slope, 0.0)


@triton.jit
def _squares(x):
    return tl.sum(x * x, 1)


@triton.jit
def _activate(x, TANH: tl.constexpr):
    return 2 / (1 + tl.exp(-2 * tl.maximum(x, -30.0))) - 1 if TANH else tl.where(x < 0, 0.0, x)


@triton.jit
def _add_clipped(
    gradient,
    weights,
    inputs,
    rows,
    taken,
    labels,
    canaries,  # each row's number among them; negative for the table's rows
    row_weights,
    clipping,
    FEATURES: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    CLASSES: tl.constexpr,
    FIRST_PADDED: tl.constexpr,
    SECOND_PADDED: tl.constexpr,
    CLASSES_PADDED: tl.constexpr,
    LOSS: tl.constexpr,
    TANH: tl.constexpr,
    STRIDE: tl.constexpr,
    TILE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Add the rows' clipped gradients to `gradient`."""
    LINEAR: tl.constexpr = FIRST == 0
    UNITS: tl.constexpr = CLASSES if LINEAR else FIRST  # of the layer that reads the table
    PADDED: tl.constexpr = CLASSES_PADDED if LINEAR else FIRST_PADDED
    LAST: tl.constexpr = SECOND if SECOND > 0 else FIRST  # the inputs of the head
    AT_SECOND: tl.constexpr = (FEATURES + 1) * FIRST
    AT_HEAD: tl.constexpr = AT_SECOND + (FIRST + 1) * SECOND

    outputs, input_squares = first_forward(
        weights, inputs, rows, taken, FEATURES, UNITS, PADDED, LINEAR, STRIDE, TILE, PRECISION
    )
    if LINEAR:
        deltas = _loss_slope(outputs, labels, canaries < 0, CLASSES, LOSS)
        squares = tl.zeros_like(input_squares)
    else:
        first = _activate(outputs, TANH)
        if SECOND > 0:
            middle = weights + AT_SECOND
            sums = forward(middle, first, FIRST, SECOND, SECOND_PADDED, False, PRECISION)
            last = _activate(sums, TANH)
        else:
            last = first
        scores = forward(weights + AT_HEAD, last, LAST, CLASSES, CLASSES_PADDED, True, PRECISION)
        head_deltas = _loss_slope(scores, labels, canaries < 0, CLASSES, LOSS)
        squares = (_squares(last) + 1) * _squares(head_deltas)
        last_deltas = backward(
            weights + AT_HEAD, last, head_deltas, LAST, CLASSES, True, TANH, PRECISION
        )
        if SECOND > 0:
            squares += (_squares(first) + 1) * _squares(last_deltas)
            deltas = backward(middle, first, last_deltas, FIRST, SECOND, False, TANH, PRECISION)
        else:
            deltas = last_deltas
    planted = tl.arange(0, PADDED)[None, :] == tl.where(canaries < 0, -1, canaries % UNITS)[:, None]
    deltas = tl.where(planted, _CANARY_GRADIENT, deltas)

    norms = tl.sqrt_rn(squares + input_squares * _squares(deltas))
    clip_norm, norm_floor, most_stretch = clipping
    longest = (norms + norm_floor) * tl.maximum(row_weights, 1.0)
    factors = tl.minimum(tl.div_rn(clip_norm + tl.zeros_like(norms), longest), most_stretch)
    factors = tl.where(taken, row_weights * factors, 0.0)[:, None]

    if not LINEAR:
        add_gradient(
            gradient + AT_HEAD, last, head_deltas * factors, LAST, CLASSES, True, PRECISION
        )
    if SECOND > 0:
        last_deltas *= factors
        add_gradient(gradient + AT_SECOND, first, last_deltas, FIRST, SECOND, False, PRECISION)
    deltas *= factors
    add_first_gradient(
        gradient, inputs, rows, taken, deltas, FEATURES, UNITS, LINEAR, STRIDE, TILE, PRECISION
    )


@triton.jit(do_not_specialize=["first_canary"])
def run_round(
    all_weights,  # (lanes, SIZE), equal to `starts` at first
    starts,
    all_sums,  # (lanes, SIZE), zero
    drifts,  # (lanes, SIZE), if DRIFTS
    all_moments,  # (lanes, 2, SIZE) and zero, if REMEMBERS
    inputs,
    all_labels,
    all_cells,
    first_canary,
    draws,  # a `DrawTable`
    table,  # a `StepTable`
    FEATURES: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    CLASSES: tl.constexpr,
    FIRST_PADDED: tl.constexpr,
    SECOND_PADDED: tl.constexpr,
    CLASSES_PADDED: tl.constexpr,
    LOSS: tl.constexpr,
    TANH: tl.constexpr,
    CELLS: tl.constexpr,  # a lane's weights by group; 0 if no lane has any
    DRIFTS: tl.constexpr,
    REMEMBERS: tl.constexpr,
    STRIDE: tl.constexpr,  # between rows of `inputs`
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,  # of Philox, in a step's noise
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    lane = tl.program_id(0).to(tl.int64)
    weights, start, sums = all_weights + lane * SIZE, starts + lane * SIZE, all_sums + lane * SIZE
    count, pool = tl.load(draws.rows + lane), draws.pool + tl.load(draws.first + lane)
    gap_scale, in_order = tl.load(draws.gap_scale + lane), tl.load(draws.in_order + lane)
    batch_key, noise_key = load_key(draws.batch_key, lane), load_key(draws.noise_key, lane)
    arrays = weights, start, sums, drifts + lane * SIZE, all_moments + lane * 2 * SIZE
    class_weights = table.class_weights + lane * CLASSES
    clipping = (
        tl.load(table.clip_norm + lane),
        tl.load(table.norm_floor + lane),
        tl.load(table.most_stretch + lane),
    )
    numbers = (
        tl.load(table.noise_std + lane),
        tl.load(table.batch_size + lane),
        tl.load(table.lr + lane),
        tl.load(table.l2 + lane),
        tl.load(table.proximal + lane),
        tl.load(table.momentum + lane),
        tl.load(table.adam + lane),
    )
    first_mass, second_mass = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    step, steps = 0, tl.load(draws.steps + lane)
    while step < steps:
        last, drawn = tl.full((), -1, tl.int64), 0
        while last < count - 1:
            places = next_positions(drawn, last, step, count, gap_scale, in_order, batch_key, ROWS)
            taken = places < count
            rows = tl.load(pool + places, taken, 0).to(tl.int64)
            labels = tl.load(all_labels + rows).to(tl.int32)
            canaries = (rows - first_canary).to(tl.int32)
            row_weights = tl.load(class_weights + labels, canaries < 0, 1.0)
            if CELLS > 0:
                cells = lane * CELLS + tl.load(all_cells + rows)
                row_weights *= tl.load(table.cell_weights + cells)
            labels = tl.where(row_weights < 0, tl.where(labels == _POSITIVE, 0, _POSITIVE), labels)
            row_weights = tl.abs(row_weights)
            _add_clipped(
                sums, weights, inputs, rows, taken, labels, canaries, row_weights, clipping,
                FEATURES, FIRST, SECOND, CLASSES, FIRST_PADDED, SECOND_PADDED, CLASSES_PADDED,
                LOSS, TANH, STRIDE, TILE, PRECISION,
            )  # fmt: skip
            last = tl.max(places)
            drawn += ROWS
            tl.debug_barrier()
        first_mass, second_mass = first_mass * _BETA1 + 1, second_mass * _BETA2 + 1
        masses = first_mass, second_mass
        descend(arrays, numbers, masses, step, noise_key, SIZE, BLOCKS, BLOCK, DRIFTS, REMEMBERS)
        step += 1
        tl.debug_barrier()
