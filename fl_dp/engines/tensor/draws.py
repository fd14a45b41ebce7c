"""Fills the tensor engine's buffers with each step's batches and noise."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Protocol

import numpy as np
from torch import Tensor

from fl_dp.arrays import beside
from fl_dp.engines.draws import batch_of, dropout_uniforms, noise_of
from fl_dp.engines.lane import Lane


class Draws(Protocol):
    def load(self, lanes: Sequence[Lane]) -> None:
        """Draw for these lanes from now on."""

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """Fill the first lanes' `batches`, (lanes, rows) padded with -1, and their `noise`."""


class HostDraws:
    """Draws on the host, once for the lanes that share their draws, and uploads."""

    def load(self, lanes: Sequence[Lane]) -> None:
        firsts: dict[Hashable, int] = {}
        self._lanes = lanes
        # For each lane, the first that has the same draws.
        self._leaders = [firsts.setdefault(x.draws, i) for i, x in enumerate(lanes)]

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        (count, max_batch), size = batches.shape, noise.shape[1]
        rows = np.full((count, max_batch), -1)
        normals = np.zeros((count, size), np.float32)
        noised: dict[int, int] = {}
        for index, lane in enumerate(self._lanes[:count]):
            if (leader := self._leaders[index]) == index:
                taken = batch_of(lane, step)[:max_batch]
                rows[index, : len(taken)] = taken
            rows[index] = rows[leader]
            if lane.schedule.noise_multiplier:
                first = noised.setdefault(leader, index)
                normals[index] = noise_of(lane, step, size) if first == index else normals[first]
        self._step, self.sizes = step, (rows >= 0).sum(axis=1).tolist()
        batches.copy_(beside(batches, rows))
        noise.copy_(beside(noise, normals))
        self._rows = rows

    @property
    def padding_rows(self) -> np.ndarray:
        """(lanes, 1): the first row of each batch, or of the client if the batch is empty."""
        firsts = [lane.rows[0] for lane in self._lanes[: len(self._rows)]]
        return np.where(self._rows[:, 0] < 0, firsts, self._rows[:, 0])[:, None]

    def masks(
        self, lanes: slice, rows: slice, dropouts: Sequence[tuple[tuple[int, ...], float]]
    ) -> list[np.ndarray]:
        """For this step, each dropout's factors as (lanes, rows, *its shape)."""
        if not dropouts:
            return []
        leaders = self._leaders[: len(self.sizes)][lanes]
        ends = np.cumsum([prod(shape) for shape, _ in dropouts])
        distinct, places = np.unique(leaders, return_inverse=True)
        uniforms = np.stack(
            [dropout_uniforms(self._lanes[i], self._step, rows, ends[-1]) for i in distinct]
        )
        by_dropout = np.split(uniforms, ends[:-1], axis=2)
        return [
            (own >= round(rate * 2**16))[places].reshape(len(leaders), -1, *shape)
            * np.float32(1 / (1 - rate))
            for own, (shape, rate) in zip(by_dropout, dropouts, strict=True)
        ]
