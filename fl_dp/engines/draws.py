"""A lane's batch and noise in one step, on the host. They are those of the fused kernels."""

import numpy as np

from fl_dp.engines.cpu import draws
from fl_dp.engines.lane import Lane


def batch_of(lane: Lane, step: int) -> np.ndarray:
    """The step's batch, as indices into the training rows."""
    rows, rate, key = lane.schedule.rows, float(lane.schedule.sample_rate), lane.key("batches")
    if lane.schedule.in_order:
        return lane.rows[[step % rows]]
    taken = np.empty(rows, np.int64)
    if lane.secret:
        words = np.empty(draws.BATCH_WORDS, np.uint32)
        return lane.rows[taken[: draws.secret_batch(taken, rows, rate, key, step, words)]]
    return lane.rows[taken[: draws.poisson_batch(taken, rows, rate, key, step)]]


def noise_of(lane: Lane, step: int, size: int) -> np.ndarray:
    """Standard normals, in float32."""
    normals = np.empty(draws.noise_length(size, lane.secret), np.float32)
    scratch = np.empty(2 * len(normals), np.uint32)
    draws.unit_noise(normals, scratch, lane.key("noise"), step, lane.secret)
    return normals[:size]


def dropout_uniforms(lane: Lane, step: int, rows: slice, count: int) -> np.ndarray:
    """`count` uniform 16-bit numbers for each of these places in the batch. No ε rests on them."""
    words, bits = -(-int(count) // 4), np.random.PCG64(lane.streams.key(f"dropout {step}"))
    bits.advance(rows.start * words)
    return bits.random_raw((rows.stop - rows.start, words)).view(np.uint16)[:, :count]
