"""A lane's batch and noise in one step, on the host.

A seeded lane gets Philox's, as in the fused kernels. A secret one gets a cryptographic generator's.
"""

import numpy as np

from fl_dp.engines.cpu.draws import noise_blocks, poisson_batch, unit_noise
from fl_dp.engines.lane import Lane


def batch_of(lane: Lane, step: int) -> np.ndarray:
    """The step's batch, as indices into the training rows."""
    rows, rate = lane.schedule.rows, lane.schedule.sample_rate
    if lane.schedule.in_order:
        return lane.rows[[step % rows]]
    if lane.secret:  # a subset of binomial size takes each row independently
        generator = lane.streams.generator(f"batch {step}")
        return lane.rows[generator.choice(rows, generator.binomial(rows, rate), replace=False)]
    taken = np.empty(rows, np.int64)
    return lane.rows[taken[: poisson_batch(taken, rows, rate, lane.streams.key("batches"), step)]]


def noise_of(lane: Lane, step: int, size: int) -> np.ndarray:
    """Standard normals, in float32."""
    if lane.secret:  # drawn in float64, whose tail is the longer
        return lane.streams.generator(f"noise {step}").standard_normal(size).astype(np.float32)
    normals = np.empty(4 * noise_blocks(size), np.float32)
    unit_noise(normals, np.empty(len(normals), np.uint32), lane.streams.key("noise"), step)
    return normals[:size]


def dropout_uniforms(lane: Lane, step: int, rows: slice, count: int) -> np.ndarray:
    """`count` uniform 16-bit numbers for each of these places in the batch. No ε rests on them."""
    words, bits = -(-int(count) // 4), np.random.PCG64(lane.streams.key(f"dropout {step}"))
    bits.advance(rows.start * words)
    return bits.random_raw((rows.stop - rows.start, words)).view(np.uint16)[:, :count]
