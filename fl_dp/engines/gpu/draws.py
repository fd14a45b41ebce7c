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
def load_key(keys, lane):
    key = keys + 4 * lane
    return (
        tl.load(key).to(tl.uint32, bitcast=True),
        tl.load(key + 1).to(tl.uint32, bitcast=True),
        tl.load(key + 2).to(tl.uint32, bitcast=True),
        tl.load(key + 3).to(tl.uint32, bitcast=True),
    )


@triton.jit
def _philox(blocks, step, key):
    counter = blocks.to(tl.uint32)
    zero = counter * 0
    steps = (blocks * 0 + step).to(tl.uint32)
    return tl.philox_impl(counter, steps, zero + key[2], zero + key[3], key[0], key[1])


@triton.jit
def next_positions(drawn, last, step, rows, gap_scale, in_order, key, COUNT: tl.constexpr):
    """The next COUNT of a batch's positions among the client's rows, after `drawn` that ended at
    `last`. They rise, and those from `rows` on are past the batch's end."""
    slots = drawn + tl.arange(0, COUNT)
    a, b, c, d = _philox(slots // 2, step, key)
    high, low = tl.where(slots % 2 == 0, a, c), tl.where(slots % 2 == 0, b, d)
    bits = (high.to(tl.uint64) << 20) | (low >> 12).to(tl.uint64)
    uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
    gaps = tl.minimum(tl.log(uniform) * gap_scale, rows.to(tl.float64)).to(tl.int64)
    in_turn = tl.where(slots == 0, step % rows, rows).to(tl.int64)
    return tl.where(in_order != 0, in_turn, last + tl.cumsum(gaps + 1, 0))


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
def normals(blocks, step, key):
    """Four for each Philox block: one in each quarter of the step's noise."""
    a, b, c, d = _philox(blocks, step, key)
    of_a, of_b = tl.full(a.shape, 0.5, tl.float32), tl.full(a.shape, 0.5, tl.float32)
    if tl.min(tl.minimum(a, b)) < _RARE_WORD:
        e, f, g, h = _philox(blocks.to(tl.int64) + _FURTHER, step, key)
        of_a, of_b = _fraction(a, e, g), _fraction(b, f, h)
    first, third = _box_muller(a, of_a, c)
    second, fourth = _box_muller(b, of_b, d)
    return first, second, third, fourth


@triton.jit(do_not_specialize=["step", "room"], do_not_specialize_on_alignment=["noise"])
def fill_draws(
    table, batches, noise, step, room, SIZE: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
):
    """A program draws BLOCK blocks of one lane's noise. Each lane's first also draws its batch."""
    lane, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    blocks = part * BLOCK + tl.arange(0, BLOCK)
    quarters = normals(blocks, step, load_key(table.noise_key, lane))
    for quarter in tl.static_range(4):
        places = quarter * BLOCKS + blocks
        within = (blocks < BLOCKS) & (places < SIZE)
        tl.store(noise + lane * SIZE + places, quarters[quarter], within)
    if part == 0:
        rows, pool = tl.load(table.rows + lane), table.pool + tl.load(table.first + lane)
        gap_scale, in_order = tl.load(table.gap_scale + lane), tl.load(table.in_order + lane)
        key, last, drawn = load_key(table.batch_key, lane), tl.full((), -1, tl.int64), 0
        while drawn < room:
            positions = next_positions(drawn, last, step, rows, gap_scale, in_order, key, BLOCK)
            slots = drawn + tl.arange(0, BLOCK)
            taken = tl.load(pool + positions, positions < rows, -1)
            tl.store(batches + lane * room + slots, taken.to(tl.int64), slots < room)
            last = tl.max(positions)
            drawn += BLOCK


class DeviceDraws:
    """The tensor engine's draws, in one launch a step."""

    def __init__(self, put: Callable[[np.ndarray], Tensor]) -> None:
        self._pool = RowPool(put)

    def load(self, lanes: Sequence[Lane]) -> None:
        self._table = self._pool.table(lanes)

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        (lanes, room), size = batches.shape, noise.shape[1]
        blocks = noise_blocks(size)
        grid = lanes, math.ceil(blocks / _BLOCK)
        sizes = size, blocks, _BLOCK
        fill_draws[grid](self._table, batches, noise, step, room, *sizes, enable_fp_fusion=True)
