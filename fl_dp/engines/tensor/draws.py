"""Fills the tensor engine's buffers with each step's batches and noise."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from torch import Tensor

from fl_dp.arrays import beside
from fl_dp.engines.draws import batch_of, noise_of
from fl_dp.engines.lane import Lane


class Draws(Protocol):
    def load(self, lanes: Sequence[Lane]) -> None:
        """Draw for these lanes from now on."""

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """For the first lanes: rows as (lanes, room), padded with -1, and (lanes, weights)."""


class HostDraws:
    """Drawn on the host, and uploaded."""

    def load(self, lanes: Sequence[Lane]) -> None:
        self._lanes = lanes

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        (count, room), size = batches.shape, noise.shape[1]
        rows = np.full((count, room), -1)
        normals = np.zeros((count, size), np.float32)
        for index, lane in enumerate(self._lanes[:count]):
            taken = batch_of(lane, step)[:room]
            rows[index, : len(taken)] = taken
            if lane.schedule.noise_multiplier:
                normals[index] = noise_of(lane, step, size)
        batches.copy_(beside(batches, rows))
        noise.copy_(beside(noise, normals))
