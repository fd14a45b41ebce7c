"""A whole round of DP-SGD in one launch: one program for each lane.

A batch is taken a tile of rows at a time until it ends, so none is ever cut. The lane's weights and
the batch's clipped sum stay in global memory, where the first-level cache holds them. Barriers
order each thread's writes before the others' reads. A lane's settings and keys are loaded where
they are used, so that they hold no registers during the products.
"""

import triton
import triton.language as tl

from fl_dp.engines import lane as contract
from fl_dp.engines.gpu.draws import next_positions
from fl_dp.engines.gpu.layers import (
    add_first_gradient,
    add_gradient,
    backward,
    first_forward,
    forward,
)
from fl_dp.engines.gpu.losses import loss_slopes
from fl_dp.engines.gpu.update import update_weights

_BETA1, _BETA2 = map(tl.constexpr, contract.ADAM_BETAS)
_CANARY_GRADIENT = tl.constexpr(contract.CANARY_GRADIENT)
_SQUARE_FLOOR = tl.constexpr(contract.SQUARE_FLOOR)


@triton.jit
def _squares(x):
    return tl.sum(x * x, 1)


@triton.jit
def _activate(x, TANH: tl.constexpr):
    return 2 / (1 + tl.exp(-2 * tl.maximum(x, -30.0))) - 1 if TANH else tl.where(x < 0, 0.0, x)


@triton.jit
def _clip_factors(squares, score_squares, row_weights, table, lane):
    """Return what each row's gradient is multiplied by, given its squared norm and its scores'.

    For a row that overflows, that is 0 in a clipped lane and NaN in an unclipped one.
    """
    clip_norm = tl.load(table.clip_norm + lane) + tl.zeros_like(squares)
    norms = tl.sqrt_rn(squares) + tl.load(table.norm_floor + lane)
    allowed = tl.div_rn(clip_norm, norms * tl.maximum(row_weights, 1.0))
    factors = row_weights * tl.minimum(allowed, tl.load(table.max_scale + lane))
    is_finite = (squares < float("inf")) & (score_squares < float("inf"))
    on_overflow = tl.where((clip_norm < float("inf")) | (row_weights == 0), 0.0, float("nan"))
    return tl.where(is_finite, factors, on_overflow)


@triton.jit
def _add_clipped(sums, weights, data, rows, taken, table, lane, SPEC: tl.constexpr):
    """Add the clipped gradients of the rows that are `taken` to `sums`."""
    FIRST: tl.constexpr = SPEC.layers[0]
    inputs, targets, all_labels, swapped_labels, cells, first_canary = data
    outputs, input_squares = first_forward(weights, inputs, rows, taken, FIRST, SPEC)
    hidden = ()
    for i in tl.static_range(1, SPEC.depth):
        hidden += (_activate(outputs, SPEC.tanh),)
        outputs = forward(weights, hidden[i - 1], SPEC.layers[i])
    score_squares = _squares(outputs)

    labels = tl.load(all_labels + rows).to(tl.int32)
    canaries = (rows - first_canary).to(tl.int32)  # each row's number among them, or negative
    row_weights = tl.load(table.class_weights + lane * SPEC.classes + labels, canaries < 0, 1.0)
    row_weights *= tl.load(table.cell_weights + lane * SPEC.cells + tl.load(cells + rows))
    labels = tl.where(row_weights < 0, tl.load(swapped_labels + rows).to(tl.int32), labels)
    row_weights = tl.where(taken, tl.abs(row_weights), 0.0)

    slopes = loss_slopes(outputs, labels, targets + rows * SPEC.target_columns, SPEC)
    deltas = (tl.where(canaries[:, None] < 0, slopes, 0.0),)
    squares = tl.zeros_like(input_squares)
    for i in tl.static_range(SPEC.depth - 1, 0, -1):
        squares += (_squares(hidden[i - 1]) + 1) * (_squares(deltas[0]) + _SQUARE_FLOOR)
        below = (backward(weights, hidden[i - 1], deltas[0], SPEC.layers[i], SPEC.tanh),)
        deltas = below + deltas
    canary_units = tl.where(canaries < 0, -1, canaries % FIRST.units)
    planted = tl.arange(0, FIRST.padded)[None, :] == canary_units[:, None]
    first_deltas = tl.where(planted, _CANARY_GRADIENT, deltas[0])
    squares += input_squares * (_squares(first_deltas) + _SQUARE_FLOOR)

    # A row whose factor is zero is cleared on both sides of each product, since 0 · ∞ is NaN.
    factors = _clip_factors(squares, score_squares, row_weights, table, lane)
    counts = ~(factors == 0)
    for i in tl.static_range(SPEC.depth - 1, 0, -1):
        scaled = tl.where(counts[:, None], deltas[i] * factors[:, None], 0.0)
        add_gradient(sums, tl.where(counts[:, None], hidden[i - 1], 0.0), scaled, SPEC.layers[i])
    first_deltas = tl.where(counts[:, None], first_deltas * factors[:, None], 0.0)
    add_first_gradient(sums, inputs, rows, counts, first_deltas, FIRST, SPEC)


@triton.jit(do_not_specialize=["first_canary"])
def run_round(
    all_weights,  # (lanes, weights), equal to `starts` at first
    starts,
    all_sums,  # (lanes, weights), zero
    drifts,  # (lanes, weights), if the spec has drifts
    moments,  # (lanes, 2, weights) and zero, if the spec has moments
    inputs,
    targets,  # (rows, target_columns), if the spec has any
    labels,
    swapped_labels,
    cells,
    first_canary,
    draws,  # a `DrawTable`
    table,  # a `StepTable`
    SPEC: tl.constexpr,  # a `KernelSpec`
):
    """Take all the steps of the lane whose index is the program's."""
    lane = tl.program_id(0).to(tl.int64)
    offset = lane * SPEC.size
    weights, sums = all_weights + offset, all_sums + offset
    arrays = weights, starts + offset, sums, drifts + offset, moments + 2 * offset
    data = inputs, targets, labels, swapped_labels, cells, first_canary
    count, pool = tl.load(draws.rows + lane), draws.pool + tl.load(draws.first + lane)
    beta1_sum, beta2_sum = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    is_ours = (tl.load(draws.secret + lane) != 0) == SPEC.secret  # the others have their own launch
    step, steps = 0, tl.where(is_ours, tl.load(draws.steps + lane), 0)
    while step < steps:
        last, drawn = tl.full((), -1, tl.int64), 0
        while last < count - 1:
            places = next_positions(draws, lane, step, drawn, last, SPEC.tile_rows, SPEC.secret)
            taken, last = places < count, tl.max(places)
            rows = tl.load(pool + places, taken, 0).to(tl.int64)
            _add_clipped(sums, weights, data, rows, taken, table, lane, SPEC)
            drawn += SPEC.tile_rows
            tl.debug_barrier()
        beta1_sum, beta2_sum = beta1_sum * _BETA1 + 1, beta2_sum * _BETA2 + 1
        update_weights(arrays, draws, table, lane, step, (beta1_sum, beta2_sum), SPEC)
        step += 1
        tl.debug_barrier()
