"""Fills the tensor engine's buffers with each step's batches and noise."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from fl_dp.arrays import beside
from fl_dp.engines.cpu.draws import noise_blocks, poisson_batch, unit_noise
from fl_dp.engines.lane import Lane


class Draws(Protocol):
    def load(self, lanes: Sequence[Lane]) -> None:
        """Draw for these lanes from now on."""

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """For the first lanes: rows as (lanes, room), padded with -1, and (lanes, weights)."""


class HostDraws:
    """Drawn by the CPU's kernels, and uploaded."""

    def load(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        (count, room), size = batches.shape, noise.shape[1]
        rows = np.full((count, room), -1)
        normals = np.zeros((count, 4 * noise_blocks(size)), np.float32)
        words = np.empty(normals.shape[1], np.uint32)
        for index, lane in enumerate(self._lanes[:count]):
            taken = _batch(lane, step)[:room]
            rows[index, : len(taken)] = lane.rows[taken]
            if lane.schedule.noise_multiplier:
                unit_noise(normals[index], words, lane.streams.key("noise"), step)
        batches.copy_(beside(batches, rows))
        noise.copy_(beside(noise, normals[:, :size]))


def _batch(lane: Lane, step: int) -> np.ndarray:
    schedule = lane.schedule
    if schedule.in_order:
        return np.array([step % schedule.rows])
    taken, key = np.empty(schedule.rows, np.int64), lane.streams.key("batches")
    return taken[: poisson_batch(taken, schedule.rows, schedule.sample_rate, key, step)]
