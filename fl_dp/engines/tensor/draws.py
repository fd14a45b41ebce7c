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
    """A source of the lanes' batches and noise, on the host or on a GPU."""

    def load(self, lanes: Sequence[Lane]) -> None:
        """Draw for these lanes until others are loaded."""

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """Fill the first lanes' `batches`, (lanes, rows) padded with -1, and their `noise`."""


class HostDraws:
    """`Draws` that are made on the host, once for all lanes that share them, and uploaded."""

    def load(self, lanes: Sequence[Lane]) -> None:
        """Draw for these lanes until others are loaded."""
        firsts: dict[Hashable, int] = {}
        self._lanes = lanes
        # For each lane, the first that has the same draws.
        self._leaders = [firsts.setdefault(lane.draws, i) for i, lane in enumerate(lanes)]

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """Fill the first lanes' `batches` and `noise`, and note the batches' sizes in `sizes`."""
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
        self._step = step
        self.sizes = (rows >= 0).sum(axis=1).tolist()
        batches.copy_(beside(batches, rows))
        noise.copy_(beside(noise, normals))
        self._rows = rows

    @property
    def padding_rows(self) -> np.ndarray:
        """The first row of each lane's batch, or of its client if that is empty, as (lanes, 1)."""
        firsts = [lane.rows[0] for lane in self._lanes[: len(self._rows)]]
        return np.where(self._rows[:, 0] < 0, firsts, self._rows[:, 0])[:, None]

    def masks(
        self, lanes: slice, rows: slice, dropouts: Sequence[tuple[tuple[int, ...], float]]
    ) -> list[np.ndarray]:
        """Return each dropout's factors in this step, as (lanes, rows, *the dropout's shape)."""
        if not dropouts:
            return []
        leaders = self._leaders[: len(self.sizes)][lanes]
        ends = np.cumsum([prod(shape) for shape, _ in dropouts])
        distinct, places = np.unique(leaders, return_inverse=True)
        uniforms = np.stack(
            [dropout_uniforms(self._lanes[i], self._step, rows, ends[-1]) for i in distinct]
        )
        masks = []
        for numbers, (shape, rate) in zip(np.split(uniforms, ends[:-1], 2), dropouts, strict=True):
            kept = (numbers >= round(rate * 2**16))[places].reshape(len(leaders), -1, *shape)
            masks.append(kept * np.float32(1 / (1 - rate)))
        return masks
