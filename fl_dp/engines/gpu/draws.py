"""The batches and noise of `engines.cpu.draws`, computed on a GPU from the same words."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from fl_dp.engines.cpu.draws import RARE_WORD, noise_blocks
from fl_dp.engines.gpu.generators import chacha20, philox
from fl_dp.engines.gpu.table import RowPool
from fl_dp.engines.lane import Lane

_RADIANS = tl.constexpr(math.pi * 2.0**-31)
_RARE_WORD = tl.constexpr(RARE_WORD)
_BLOCK = tl.constexpr(256)


@triton.jit
def next_positions(draws, lane, step, drawn, last, COUNT: tl.constexpr, SECRET: tl.constexpr):
    """Return the next COUNT of a batch's positions among the client's rows.

    `drawn` positions came before, and the last of them was `last`. Positions rise, and one beyond
    the client's rows is past the batch's end.
    """
    rows, gap_scale = tl.load(draws.rows + lane), tl.load(draws.gap_scale + lane)
    slots, key = drawn + tl.arange(0, COUNT), draws.batch_key + 8 * lane
    if SECRET:
        words = chacha20(key, slots, step, 0)
        high, low = words[0], words[1]
    else:
        a, b, c, d = philox(key, slots // 2, step, 0)
        high, low = tl.where(slots % 2 == 0, a, c), tl.where(slots % 2 == 0, b, d)
    bits = (high.to(tl.uint64) << 20) | (low >> 12).to(tl.uint64)
    uniform = (bits.to(tl.float64) + 0.5) * 2.0**-52
    gaps = tl.minimum(tl.log(uniform) * gap_scale, rows.to(tl.float64)).to(tl.int64)
    in_turn = tl.where(slots == 0, step % rows, rows).to(tl.int64)
    return tl.where(tl.load(draws.in_order + lane) != 0, in_turn, last + tl.cumsum(gaps + 1, 0))


@triton.jit
def _words(key, blocks, step, STREAM: tl.constexpr, SECRET: tl.constexpr):
    return chacha20(key, blocks, step, STREAM) if SECRET else philox(key, blocks, step, STREAM)


@triton.jit
def normals(draws, lane, step, blocks, SECRET: tl.constexpr):
    """Return a standard normal for each word of each block, by Box–Muller.

    The first half of a block's words give the radii, and the second half the angles.
    """
    PAIRS: tl.constexpr = 8 if SECRET else 2
    key = draws.noise_key + 8 * lane
    words = _words(key, blocks, step, 0, SECRET)
    least, fractions = words[0], ()
    for i in tl.static_range(PAIRS):
        least = tl.minimum(least, words[i])
        fractions += (tl.full(blocks.shape, 0.5, tl.float32),)
    if tl.min(least) < _RARE_WORD:
        more, finer = _words(key, blocks, step, 1, SECRET), ()
        for i in tl.static_range(PAIRS):
            low = (more[PAIRS + i].to(tl.float32) + 0.5) * 2.0**-32
            fine = (more[i].to(tl.float32) + low) * 2.0**-32
            finer += (tl.where(words[i] < _RARE_WORD, fine, 0.5),)
        fractions = finer
    cosines, sines = (), ()
    for i in tl.static_range(PAIRS):
        radius = tl.sqrt(-2.0 * tl.log((words[i].to(tl.float32) + fractions[i]) * 2.0**-32))
        angle = words[PAIRS + i].to(tl.int32, bitcast=True).to(tl.float32) * _RADIANS
        cosines += (radius * tl.cos(angle),)
        sines += (radius * tl.sin(angle),)
    return cosines + sines


@triton.jit
def _fill(table, buffers, step, SIZE: tl.constexpr, BLOCKS: tl.constexpr, SECRET: tl.constexpr):
    batches, width, noise = buffers
    lane, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * _BLOCK
    if first < BLOCKS:
        blocks = first + tl.arange(0, _BLOCK)
        parts = normals(table, lane, step, blocks, SECRET)
        for part in tl.static_range(len(parts)):
            places = part * BLOCKS + blocks
            tl.store(noise + lane * SIZE + places, parts[part], (blocks < BLOCKS) & (places < SIZE))
    if first == 0:
        rows, pool = tl.load(table.rows + lane), table.pool + tl.load(table.first + lane)
        last, drawn = tl.full((), -1, tl.int64), tl.zeros((), tl.int32)
        while drawn < width:
            positions = next_positions(table, lane, step, drawn, last, _BLOCK, SECRET)
            slots = drawn + tl.arange(0, _BLOCK)
            taken = tl.load(pool + positions, positions < rows, -1)
            tl.store(batches + lane * width + slots, taken.to(tl.int64), slots < width)
            last = tl.max(positions)
            drawn += _BLOCK


@triton.jit(do_not_specialize=["step", "width"], do_not_specialize_on_alignment=["noise"])
def fill_draws(
    table,
    batches,
    noise,
    step,
    width,
    SIZE: tl.constexpr,
    BLOCKS: tl.constexpr,
    SECRET_BLOCKS: tl.constexpr,
):
    """Draw one step's batches and noise for the tensor engine.

    A program draws some blocks of one lane's noise. Each lane's first program also draws its batch.
    """
    if tl.load(table.secret + tl.program_id(0)) != 0:
        _fill(table, (batches, width, noise), step, SIZE, SECRET_BLOCKS, True)
    else:
        _fill(table, (batches, width, noise), step, SIZE, BLOCKS, False)


class DeviceDraws:
    """The tensor engine's `Draws` on a GPU, which take one launch a step."""

    def __init__(self, put: Callable[[np.ndarray], Tensor]) -> None:
        self._pool = RowPool(put)

    def load(self, lanes: Sequence[Lane]) -> None:
        """Upload these lanes' keys, and draw for them until others are loaded."""
        self._table = self._pool.table(lanes)

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """Fill the first lanes' `batches`, (lanes, rows) padded with -1, and their `noise`."""
        (lanes, width), size = batches.shape, noise.shape[1]
        blocks = noise_blocks(size, secret=False), noise_blocks(size, secret=True)
        launch = fill_draws[lanes, math.ceil(max(blocks) / _BLOCK.value)]
        launch(self._table, batches, noise, step, width, size, *blocks, enable_fp_fusion=True)
