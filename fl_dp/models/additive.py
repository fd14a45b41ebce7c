"""`model=additive`: a linear model in which each number's effect is a piecewise-linear curve."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.errors import require
from fl_dp.models.dense import Logistic

_MOST_KNOTS = 64
_MOST_AUTOMATIC_KNOTS = 16
# The weight of the roughness beside a row's mean loss, and the most that it may have in a round.
_ROUGHNESS, _MOST_AUTOMATIC_SMOOTHING = 0.004, 0.05


@dataclass(frozen=True)
class Additive(Logistic):
    """A linear model whose encoding turns each number into hat functions, one for each knot."""

    knots: int | Literal["auto"]
    smoothing: float | Literal["auto"] = 0.0  # the weight of the roughness, in each round
    # Whether rare levels are stretched, and knots that read no row crowd where rows are likely.
    balance: bool = field(default=False, metadata={"neutral": True})

    def __post_init__(self) -> None:
        valid = self.smoothing == "auto" or 0 <= self.smoothing < math.inf
        require(valid, "model.smoothing", self.smoothing, "give zero, a positive number, or auto.")
        valid = self.knots == "auto" or 2 <= self.knots <= _MOST_KNOTS
        require(valid, "model.knots", self.knots, f"give 2 to {_MOST_KNOTS}, or auto.")

    def knots_for(self, rows: int, noise: float) -> int:
        """Choose how many knots each curve has. Two knots make a straight line.

        With `knots=auto`, it is the cube root of a count's signal-to-noise ratio. `noise` is the
        standard deviation of the noise on a count over all the `rows`, at the job's whole budget.
        """
        if self.knots != "auto":
            return self.knots
        sampling_error = math.sqrt(rows) / 8
        signal_to_noise = rows / math.hypot(noise, sampling_error)
        return min(max(round(signal_to_noise ** (1 / 3)), 2), _MOST_AUTOMATIC_KNOTS)

    def smoothing_for(self, path: float) -> float:
        """Choose the penalty's weight for a round whose steps' rates add up to `path`.

        With `smoothing=auto` it is in proportion to that path. Noise calls for short steps, and a
        fixed weight would then flatten a curve faster than the rows can bend it.
        """
        if self.smoothing != "auto":
            return self.smoothing
        return min(_ROUGHNESS * path, _MOST_AUTOMATIC_SMOOTHING)


class Smoother:
    """Smooths an additive model's curves, as in Eilers and Marx (1996).

    It takes a proximal step for a penalty on the sum of the curves' squared second differences. It
    reads no row, so it costs no privacy.
    """

    def __init__(self, curves: Sequence[range], inputs: int, weight: float) -> None:
        """Prepare the step for a linear model with this many `inputs`.

        `curves` has, for each curve, the indices of its hat functions among those inputs. `weight`
        is the strength of the penalty.
        """
        by_length = defaultdict(list)
        for curve in curves:
            by_length[len(curve)].append(list(curve))
        self._width = inputs + 1  # one output's weights and its bias
        self._steps = []
        for length, indices in by_length.items():
            differences = np.diff(np.eye(length), 2, axis=0)
            matrix = np.linalg.inv(np.eye(length) + weight * differences.T @ differences)
            self._steps.append((np.array(indices), matrix))

    def __call__(self, weights: Array) -> Array:
        """Return a smoothed copy of the float64 weights of one model or of several."""
        by_output = weights.reshape(-1, self._width) + 0  # a copy, in NumPy and in PyTorch alike
        for indices, matrix in self._steps:
            indices = beside(by_output, indices)
            by_output[:, indices] = by_output[:, indices] @ beside(by_output, matrix)
        return by_output.reshape(weights.shape)
