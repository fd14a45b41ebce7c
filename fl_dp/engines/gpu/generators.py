"""Philox and ChaCha20 in Triton, word for word as in `engines.cpu`.

Each takes a pointer to a lane's key and a tensor of block numbers, and returns a tuple with a
tensor for each word of a block. STREAM is 0, or 1 for the further bits of the Gaussian's tail.
"""

# mypy: ignore-errors

import triton
import triton.language as tl

from fl_dp.engines.cpu.chacha import CONSTANTS
from fl_dp.engines.cpu.draws import FURTHER

_FURTHER = tl.constexpr(FURTHER)
_C0, _C1, _C2, _C3 = map(tl.constexpr, CONSTANTS)


@triton.jit
def _load_key(key, zero, WORDS: tl.constexpr):
    words = ()
    for i in tl.static_range(WORDS):
        words += (zero + tl.load(key + i).to(tl.uint32, bitcast=True),)
    return words


@triton.jit
def philox(key, blocks, step, STREAM: tl.constexpr):
    """Return the four words of each of these blocks of Philox4x32-10."""
    zero = tl.zeros(blocks.shape, tl.uint32)
    k0, k1, k2, k3 = _load_key(key, zero, 4)
    counter = (blocks.to(tl.int64) + STREAM * _FURTHER).to(tl.uint32)
    return tl.philox_impl(counter, (zero + step).to(tl.uint32), k2, k3, k0, k1)


@triton.jit
def _mix(total, term, mixed, BITS: tl.constexpr):
    total += term
    mixed ^= total
    return total, (mixed << BITS) | (mixed >> (32 - BITS))


@triton.jit
def _quarter_round(a, b, c, d):
    a, d = _mix(a, b, d, 16)
    c, b = _mix(c, d, b, 12)
    a, d = _mix(a, b, d, 8)
    c, b = _mix(c, d, b, 7)
    return a, b, c, d


@triton.jit
def chacha20(key, blocks, step, STREAM: tl.constexpr):
    """Return the sixteen words of each of these blocks of ChaCha20."""
    zero = tl.zeros(blocks.shape, tl.uint32)
    start = zero + _C0, zero + _C1, zero + _C2, zero + _C3
    start += _load_key(key, zero, 8)
    start += blocks.to(tl.uint32), (zero + step).to(tl.uint32), zero + STREAM, zero
    x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x14, x15 = start
    for _ in range(10):
        x0, x4, x8, x12 = _quarter_round(x0, x4, x8, x12)
        x1, x5, x9, x13 = _quarter_round(x1, x5, x9, x13)
        x2, x6, x10, x14 = _quarter_round(x2, x6, x10, x14)
        x3, x7, x11, x15 = _quarter_round(x3, x7, x11, x15)
        x0, x5, x10, x15 = _quarter_round(x0, x5, x10, x15)
        x1, x6, x11, x12 = _quarter_round(x1, x6, x11, x12)
        x2, x7, x8, x13 = _quarter_round(x2, x7, x8, x13)
        x3, x4, x9, x14 = _quarter_round(x3, x4, x9, x14)
    end, words = (x0, x1, x2, x3, x4, x5, x6, x7, x8, x9, x10, x11, x12, x13, x14, x15), ()
    for i in tl.static_range(16):
        words += (start[i] + end[i],)
    return words
