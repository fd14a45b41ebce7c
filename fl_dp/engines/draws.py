"""A lane's batch and noise in one step, on the host. They are those of the fused kernels."""

import math

import numpy as np

from fl_dp.engines.cpu import draws
from fl_dp.engines.lane import Lane


def batch_of(lane: Lane, step: int) -> np.ndarray:
    """Return the batch of one of a lane's steps, as indices into the training rows."""
    rows, rate = lane.schedule.rows, float(lane.schedule.sample_rate)
    if lane.parts.noise and (chosen := lane.parts.noise.batch(lane, step)) is not None:
        return lane.rows[chosen]
    if lane.schedule.in_order:
        return lane.rows[[step % rows]]
    return lane.rows[poisson_positions(lane, step, rows, rate)]


def poisson_positions(lane: Lane, step: int, rows: int, rate: float) -> np.ndarray:
    """Take each of so many rows at this rate, by the lane's coins for this step."""
    positions, key = np.empty(rows, np.int64), lane.key("batches")
    if lane.secret:
        words = np.empty(draws.BATCH_WORDS, np.uint32)
        count = draws.secret_batch(positions, rows, rate, key, step, words)
    else:
        count = draws.poisson_batch(positions, rows, rate, key, step)
    return positions[:count]


def noise_of(lane: Lane, step: int, size: int) -> np.ndarray:
    """Return the `size` standard normals of one of a lane's steps, in float32."""
    normals = np.empty(draws.noise_length(size, lane.secret), np.float32)
    scratch = np.empty(2 * len(normals), np.uint32)
    draws.unit_noise(normals, scratch, lane.key("noise"), step, lane.secret)
    return normals[:size]


def dropout_uniforms(lane: Lane, step: int, rows: slice, count: int) -> np.ndarray:
    """Return `count` uniform 16-bit numbers for each of these positions in a step's batch.

    They only decide dropout. No ε rests on them, so they need no cryptographic generator.
    """
    words = math.ceil(count / 4)  # of 64 bits, for each row
    bits = np.random.PCG64(lane.streams.key(f"dropout {step}"))
    bits.advance(rows.start * words)
    return bits.random_raw((rows.stop - rows.start, words)).view(np.uint16)[:, :count]
