"""Fills the tensor engine's buffers with each step's batches and noise."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import Protocol

import numpy as np
from torch import Tensor

from fl_dp.arrays import beside
from fl_dp.engines.draws import batch_of, dropout_coins, noise_of
from fl_dp.engines.lane import Lane


class Draws(Protocol):
    def load(self, lanes: Sequence[Lane]) -> None:
        """Draw for these lanes from now on."""

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        """For the first lanes: rows as (lanes, room), padded with -1, and (lanes, weights)."""


class HostDraws:
    """Drawn on the host, once for the lanes that share their draws, and uploaded."""

    def load(self, lanes: Sequence[Lane]) -> None:
        firsts: dict[Hashable, int] = {}
        self._lanes = lanes
        self._like = [firsts.setdefault((x.draws, x.secret), i) for i, x in enumerate(lanes)]

    def fill(self, step: int, batches: Tensor, noise: Tensor) -> None:
        (count, room), size = batches.shape, noise.shape[1]
        rows = np.full((count, room), -1)
        normals = np.zeros((count, size), np.float32)
        noised: dict[int, int] = {}
        for index, (lane, like) in enumerate(zip(self._lanes[:count], self._like, strict=False)):
            if like == index:
                taken = batch_of(lane, step)[:room]
                rows[index, : len(taken)] = taken
            rows[index] = rows[like]
            if lane.schedule.noise_multiplier:
                first = noised.setdefault(like, index)
                normals[index] = noise_of(lane, step, size) if first == index else normals[first]
        self._step, self.sizes = step, (rows >= 0).sum(axis=1).tolist()
        batches.copy_(beside(batches, rows))
        noise.copy_(beside(noise, normals))
        self._rows = rows

    @property
    def fillers(self) -> np.ndarray:
        """(lanes, 1): the first row of each batch, or of the client if the batch is empty."""
        firsts = [lane.rows[0] for lane in self._lanes[: len(self._rows)]]
        return np.where(self._rows[:, 0] < 0, firsts, self._rows[:, 0])[:, None]

    def masks(
        self, lanes: slice, rows: slice, dropouts: Sequence[tuple[tuple[int, ...], float]]
    ) -> list[np.ndarray]:
        """For this step, each dropout's factors as (lanes, rows, *its shape)."""
        if not dropouts:
            return []
        likes, ends = (
            self._like[: len(self.sizes)][lanes],
            np.cumsum([prod(s) for s, _ in dropouts]),
        )
        distinct, places = np.unique(likes, return_inverse=True)
        coins = np.stack(
            [dropout_coins(self._lanes[i], self._step, rows, ends[-1]) for i in distinct]
        )
        return [
            (own >= round(rate * 2**16))[places].reshape(len(likes), -1, *shape)
            * np.float32(1 / (1 - rate))
            for own, (shape, rate) in zip(np.split(coins, ends[:-1], axis=2), dropouts, strict=True)
        ]
