"""Poisson batches and Gaussian noise, from Philox4x32-10 (Salmon et al. 2011) or from ChaCha20.

A draw is a pure function of (key, step, position). A GPU computes the same function. A secret
lane's words are ChaCha20's, and everything after the words is the same for both generators.
"""

import math

import numpy as np

from fl_dp.engines.cpu.chacha import keystream
from fl_dp.engines.cpu.simd import inlined, kernel

MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
# A 32-bit word would end the Gaussian at 6.8. One below RARE_WORD, which comes once in 17 million,
# gets 64 more bits from a second stream, and the tail then reaches 11.6. Philox's second stream
# starts FURTHER blocks on, and ChaCha20's has a nonce of its own.
RARE_WORD, FURTHER = 256, 2**31
BATCH_WORDS = 256  # of scratch, for a secret batch

f32, u64 = np.float32, np.uint64


def noise_blocks(size: int, secret: bool) -> int:
    """Return how many of the generator's blocks make `size` normals, as a multiple of 16."""
    return 16 * math.ceil(size / (256 if secret else 64))


def noise_length(size: int, secret: bool) -> int:
    """Return how many normals are drawn for `size` weights: one for each word of their blocks."""
    return noise_blocks(size, secret) * (16 if secret else 4)


@inlined
def philox(block: int, step: int, key: tuple) -> tuple:
    """Return four random 32-bit words. Half of `key` is Philox's key; half extends its counter."""
    low, shift = u64(0xFFFFFFFF), u64(32)
    a, b, c, d = u64(block) & low, u64(step) & low, u64(key[2]), u64(key[3])
    first, second = u64(key[0]), u64(key[1])
    for _ in range(10):
        p, q = (a & low) * u64(MULTIPLIERS[0]), (c & low) * u64(MULTIPLIERS[1])
        a, b, c, d = (q >> shift) ^ b ^ first, q, (p >> shift) ^ d ^ second, p
        first, second = first + u64(KEY_STEPS[0]), second + u64(KEY_STEPS[1])
    return a & low, b & low, c & low, d & low


@inlined
def _gap(high: int, low: int, scale: float) -> int:
    """Return a geometric number of rows to skip, from 52 random bits."""
    uniform = (np.int64(high) * 2.0**20 + (np.int64(low) >> 12) + 0.5) * 2.0**-52
    return int(math.log(uniform) * scale)


@kernel
def poisson_batch(out: np.ndarray, rows: int, rate: float, key: np.ndarray, step: int) -> int:
    """Take each of `rows` with probability `rate`; write them to `out`, and return how many.

    The gaps between taken rows are geometric, so the cost follows the batch, not the client.
    """
    words = (key[0], key[1], key[2], key[3])
    scale = 1 / math.log1p(-rate) if rate < 1 else 0.0
    count, row = 0, -1
    while True:
        a, b, c, d = philox(count // 2, step, words)
        for high, low in ((a, b), (c, d)):
            row += 1 + _gap(high, low, scale)
            if row >= rows:
                return count
            out[count] = row
            count += 1


@kernel
def secret_batch(
    out: np.ndarray, rows: int, rate: float, key: np.ndarray, step: int, words: np.ndarray
) -> int:
    """Draw a batch as `poisson_batch` does. Gap i takes two words of ChaCha20's block i."""
    scale = 1 / math.log1p(-rate) if rate < 1 else 0.0
    count, row = 0, -1
    while True:
        keystream(words[:BATCH_WORDS], key, count, step, 0)
        for block in range(16):
            row += 1 + _gap(words[block], words[16 + block], scale)
            if row >= rows:
                return count
            out[count] = row
            count += 1


@inlined
def _log(x: np.float32) -> np.float32:
    """Return ln x to float32's precision, in operations that vectorise, as libm's call does not."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - 0x3F3504F3) >> 23)
    mantissa = np.int32(bits - (exponent << 23)).view(f32)  # between √½ and √2
    s = (mantissa - f32(1)) / (mantissa + f32(1))
    t = s * s
    series = f32(2) + t * (f32(2 / 3) + t * (f32(2 / 5) + t * (f32(2 / 7) + t * f32(2 / 9))))
    return s * series + f32(exponent) * f32(math.log(2))


@inlined
def _cos_sin(half: np.float32) -> tuple:
    """Return the cosine and sine of twice an angle that lies between -π/2 and π/2."""
    t = half * half
    sine = cosine = f32(1)
    for n in (12, 10, 8, 6, 4, 2):
        sine = f32(1) - sine * t * f32(1 / (n * (n + 1)))
        cosine = f32(1) - cosine * t * f32(1 / (n * (n - 1)))
    sine *= half
    return f32(1) - f32(2) * sine * sine, f32(2) * sine * cosine


@inlined
def radius_of(word: np.uint32, fraction: np.float32) -> np.float32:
    """Return Box–Muller's radius, for the uniform number (word + fraction) / 2³²."""
    return np.sqrt(f32(-2) * _log((f32(word) + fraction) * f32(2.0**-32)))


@inlined
def fraction_of(high: np.uint32, low: np.uint32) -> np.float32:
    """Turn two more words into a fraction between 0 and 1, which refines a rare word."""
    return (f32(high) + (f32(low) + f32(0.5)) * f32(2.0**-32)) * f32(2.0**-32)


@kernel
def _noise_words(words: np.ndarray, key: np.ndarray, step: int, stream: int, secret: bool) -> None:
    """Fill `words` as (a block's words, blocks), from the first or the second stream."""
    if secret:
        keystream(words, key, 0, step, stream)
        return
    blocks, fixed = len(words) // 4, (key[0], key[1], key[2], key[3])
    w0, w1 = words[:blocks], words[blocks : 2 * blocks]
    w2, w3 = words[2 * blocks : 3 * blocks], words[3 * blocks :]
    for block in range(blocks):
        w0[block], w1[block], w2[block], w3[block] = philox(block + stream * FURTHER, step, fixed)


@kernel
def unit_noise(
    out: np.ndarray, scratch: np.ndarray, key: np.ndarray, step: int, secret: bool
) -> None:
    """Fill `out` with standard normals by Box–Muller. `scratch` has twice as many uint32."""
    words, more, pairs = scratch[: len(out)], scratch[len(out) :], len(out) // 2
    _noise_words(words, key, step, 0, secret)
    angles, sines = words[pairs:], out[pairs:]
    least = np.uint32(RARE_WORD)
    for i in range(pairs):
        radius, least = radius_of(words[i], f32(0.5)), min(least, words[i])
        cosine, sine = _cos_sin(f32(np.int32(angles[i])) * f32(math.pi * 2.0**-32))
        out[i], sines[i] = radius * cosine, radius * sine
    if least == RARE_WORD:
        return
    _noise_words(more, key, step, 1, secret)
    for i in range(pairs):
        if words[i] < RARE_WORD:
            radius = radius_of(words[i], fraction_of(more[i], more[pairs + i]))
            cosine, sine = _cos_sin(f32(np.int32(angles[i])) * f32(math.pi * 2.0**-32))
            out[i], sines[i] = radius * cosine, radius * sine
