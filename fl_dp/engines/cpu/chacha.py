"""ChaCha20 (RFC 8439), with one block in each lane of a vector.

Numba widens integers to 64 bits, so the rounds are written as LLVM operations on 32-bit vectors.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from fl_dp.engines.cpu.simd import INTS, WIDTH, broadcast, kernel, kernel_intrinsic

CONSTANTS = tuple(np.frombuffer(b"expand 32-byte k", "<u4").tolist())

_COLUMNS = (0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15)
_DIAGONALS = (0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14)


def _twenty_rounds(builder: Any, start: list[Any]) -> list[Any]:
    x = list(start)
    for a, b, c, d in 10 * (_COLUMNS + _DIAGONALS):
        for total, term, mixed, bits in ((a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7)):
            x[total] = builder.add(x[total], x[term])
            word = builder.xor(x[mixed], x[total])
            left, right = INTS([bits] * WIDTH), INTS([32 - bits] * WIDTH)
            x[mixed] = builder.or_(builder.shl(word, left), builder.lshr(word, right))
    return [builder.add(*pair) for pair in zip(x, start, strict=True)]


@kernel_intrinsic
def _store_blocks(
    context: Any, out: Any, offset: Any, stride: Any, key: Any, counter: Any, nonce: Any
) -> Any:
    """Store word j of WIDTH blocks, from `counter` on, at `offset` + j · `stride` of `out`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words, offset, stride, key_words, counter, nonce = values
        words = context.make_array(out)(context, builder, words).data
        key_words = context.make_array(key)(context, builder, key_words).data
        scalars = [INTS.element(constant) for constant in CONSTANTS]
        scalars += [builder.load(builder.gep(key_words, [INTS.element(i)])) for i in range(8)]
        scalars += [counter, *(builder.extract_value(nonce, i) for i in range(3))]
        state = [broadcast(builder, scalar) for scalar in scalars]
        state[12] = builder.add(state[12], INTS(list(range(WIDTH))))
        for j, vector in enumerate(_twenty_rounds(builder, state)):
            place = builder.add(offset, builder.mul(stride, ir.IntType(64)(j)))
            pointer = builder.bitcast(builder.gep(words, [place]), INTS.as_pointer())
            builder.store(vector, pointer, align=4)

    index, word = types.int64, types.uint32
    return types.void(out, index, index, key, word, types.UniTuple(word, 3)), emit


@kernel
def keystream(out: np.ndarray, key: np.ndarray, first: int, step: int, stream: int) -> None:
    """Fill `out`, as (16 words, blocks), with ChaCha20's blocks from number `first` on.

    The nonce is (step, stream, 0), and `key` is eight 32-bit words. The number of blocks must be a
    multiple of 16.
    """
    blocks, nonce = len(out) // 16, (np.uint32(step), np.uint32(stream), np.uint32(0))
    for block in range(0, blocks, WIDTH):
        _store_blocks(out, block, blocks, key, np.uint32(first + block), nonce)
