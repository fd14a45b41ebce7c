"""Triton kernels that only the tests launch."""

import triton
import triton.language as tl

from fl_dp.engines.gpu.generators import chacha20


@triton.jit
def write_chacha20(out, key, first, step, STREAM: tl.constexpr):
    blocks = tl.arange(0, 32)
    words = chacha20(key, first + blocks, step, STREAM)
    for i in tl.static_range(16):
        tl.store(out + 16 * blocks + i, words[i].to(tl.int32, bitcast=True))
