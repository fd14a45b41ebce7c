"""`model=additive`: a linear model in which each number's effect is a piecewise-linear curve."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.errors import require
from fl_dp.models.dense import Logistic

_MOST_KNOTS, _MOST_BY_DEFAULT = 64, 16


@dataclass(frozen=True)
class Additive(Logistic):
    """The curves are inputs, which the encoding adds. Training is that of a linear model."""

    knots: int | Literal["auto"]
    smoothing: float = 0.0  # the weight of the penalty on roughness, in each round

    def __post_init__(self) -> None:
        advice = "give zero or a positive number."
        require(0 <= self.smoothing < math.inf, "model.smoothing", self.smoothing, advice)
        valid = self.knots == "auto" or 2 <= self.knots <= _MOST_KNOTS
        require(valid, "model.knots", self.knots, f"give 2 to {_MOST_KNOTS}, or auto.")

    def knots_for(self, rows: int, noise: float) -> int:
        """`noise` is the standard deviation on a count over all the rows, at the job's whole
        budget. Two knots make a straight line."""
        if self.knots != "auto":
            return self.knots
        signal = rows / math.hypot(noise, math.sqrt(rows) / 8)  # against noise and chance together
        return min(max(round(signal ** (1 / 3)), 2), _MOST_BY_DEFAULT)


class Smoother:
    """A proximal step for the sum of the curves' squared second differences (Eilers and Marx 1996).
    It reads no row, so it costs no privacy."""

    def __init__(self, curves: Sequence[range], inputs: int, weight: float) -> None:
        """`curves` has the places of each one's hat functions among a linear model's inputs."""
        by_length = defaultdict(list)
        for curve in curves:
            by_length[len(curve)].append(list(curve))
        self._inputs, self._steps = inputs + 1, []
        for length, places in by_length.items():
            bends = np.diff(np.eye(length), 2, axis=0)
            self._steps.append(
                (np.array(places), np.linalg.inv(np.eye(length) + weight * bends.T @ bends))
            )

    def __call__(self, weights: Array) -> Array:
        """For float64 weights of one model or of several."""
        rows = weights.reshape(-1, self._inputs) + 0
        for places, matrix in self._steps:
            places = beside(rows, places)
            rows[:, places] = rows[:, places] @ beside(rows, matrix)
        return rows.reshape(weights.shape)
