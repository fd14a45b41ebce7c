"""The batches and noise of `engines.cpu.draws`, computed on a GPU from the same Philox words."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from fl_dp.engines.cpu.draws import FURTHER, RARE_WORD, noise_blocks
from fl_dp.engines.gpu.table import RowPool
from fl_dp.engines.lane import Lane

_RADIANS = tl.constexpr(math.pi * 2.0**-31)
_RARE_WORD, _FURTHER = tl.constexpr(RARE_WORD), tl.constexpr(FURTHER)
_BLOCK = 256


@triton.jit
def _philox(key, blocks, step):
    """Four words for each block. `key` points to the lane's four."""
    zero, words = (blocks * 0).to(tl.uint32), ()
    for i in tl.static_range(4):
        words += (tl.load(key + i).to(tl.uint32, bitcast=True),)
    counter, steps = blocks.to(tl.uint32), (blocks * 0 + step).to(tl.uint32)
    return tl.philox_impl(counter, steps, zero + words[2], zero + words[3], words[0], words[1])


@triton.jit
def next_positions(draws, lane, step, drawn, last, COUNT: tl.constexpr):
    """The next COUNT of a batch's positions among the client's rows, after `drawn` that ended at
    `last`. They rise, and those beyond the client's rows are past the batch's end."""
    rows, gap_scale = tl.load(draws.rows + lane), tl.load(draws.gap_scale + lane)
    slots = drawn + tl.arange(0, COUNT)
    a, b, c, d = _philox(draws.batch_key + 4 * lane, slots // 2, step)
    high, low = tl.where(slots % 2 == 0, a, c), tl.where(slots % 2 == 0, b, d)
    bits = (high.to(tl.uint64) << 20) | (low >> 12).to(tl.uint64)
    uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
    gaps = tl.minimum(tl.log(uniform) * gap_scale, rows.to(tl.float64)).to(tl.int64)
    in_turn = tl.where(slots == 0, step % rows, rows).to(tl.int64)
    return tl.where(tl.load(draws.in_order + lane) != 0, in_turn, last + tl.cumsum(gaps + 1, 0))


@triton.jit
def _box_muller(radius_word, fraction, angle_word):
    radius = tl.sqrt(-2.0 * tl.log((radius_word.to(tl.float32) + fraction) * 2.0**-32))
    angle = angle_word.to(tl.int32, bitcast=True).to(tl.float32) * _RADIANS
    return radius * tl.cos(angle), radius * tl.sin(angle)


@triton.jit
def _fraction(word, high, low):
    fine = (high.to(tl.float32) + (low.to(tl.float32) + 0.5) * 2.0**-32) * 2.0**-32
    return tl.where(word < _RARE_WORD, fine, 0.5)


@triton.jit
def normals(draws, lane, step, blocks):
    """Four standard normals for each Philox block: one in each quarter of the step's noise."""
    key = draws.noise_key + 4 * lane
    a, b, c, d = _philox(key, blocks, step)
    of_a, of_b = tl.full(a.shape, 0.5, tl.float32), tl.full(a.shape, 0.5, tl.float32)
    if tl.min(tl.minimum(a, b)) < _RARE_WORD:
        e, f, g, h = _philox(key, blocks.to(tl.int64) + _FURTHER, step)
        of_a, of_b = _fraction(a, e, g), _fraction(b, f, h)
    first, third = _box_muller(a, of_a, c)
    second, fourth = _box_muller(b, of_b, d)
    return first, second, third, fourth


@triton.jit(do_not_specialize=["step", "width"], do_not_specialize_on_alignment=["noise"])
def fill_draws(
    table,
    batches,
    noise,
    step,
    width,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program draws BLOCK blocks of one lane's noise. Each lane's first also draws its batch."""
    lane, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    blocks = part * BLOCK + tl.arange(0, BLOCK)
    quarters = normals(table, lane, step, blocks)
    for quarter in tl.static_range(4):
        places = quarter * BLOCKS + blocks
        within = (blocks < BLOCKS) & (places < SIZE)
        tl.store(noise + lane * SIZE + places, quarters[quarter], within)
    if part == 0:
        rows, pool = tl.load(table.rows + lane), table.pool + tl.load(table.first + lane)
        last, drawn = tl.full((), -1, tl.int64), 0
        while drawn < width:
            positions = next_positions(table, lane, step, drawn, last, BLOCK)
            slots = drawn + tl.arange(0, BLOCK)
            taken = tl.load(pool + positions, positions < rows, -1)
            tl.store(batches + lane * width + slots, taken.to(tl.int64), slots < width)
            last = tl.max(positions)
            drawn += BLOCK


class DeviceDraws:
    """The tensor engine's draws, in one launch a step."""

    def __init__(self, put: Callable[[np.ndarray], Tensor]) -> None:
        self._pool = RowPool(put)

    def load(self, lanes: Sequence[Lane]) -> None:
        self._table = self._pool.table(lanes)

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        (lanes, width), size = batches.shape, noise.shape[1]
        blocks = noise_blocks(size)
        grid = lanes, math.ceil(blocks / _BLOCK)
        sizes = size, blocks, _BLOCK
        fill_draws[grid](self._table, batches, noise, step, width, *sizes, enable_fp_fusion=True)
