"""Banded Toeplitz strategies, for amplified banded matrix factorisation (Choquette-Choo et al.
2023).

The strategy's first column is c, of norm at most 1, and each later column is that one shifted down.
c is chosen to put the least noise into the running sums of the steps, which is what reaches the
weights (McKenna 2024). The guarantee does not depend on how well it is chosen.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from fl_dp.accounting.correlation import Correlation

_DECIMALS = 4  # of a coefficient, so that every machine comes to the same strategy
_ROUNDING = 1e-6  # in float32 weights, and in a sampling rate


@dataclass(frozen=True)
class Banded(Correlation):
    """Noise that is correlated over `bands` steps, with a group of rows for each band."""

    bands: int

    def fitted(self, sample_rate: float, steps: int) -> Correlation:
        """Return the best strategy with at most as many bands as a client has whole batches."""
        bands = min(self.bands, math.floor(1 / sample_rate + _ROUNDING), steps)
        return Toeplitz(best_column(bands, steps))


@dataclass(frozen=True)
class Toeplitz(Correlation):
    """The noise n for which Σ column[k]·n[t − k] is step t's own Gaussian."""

    column: tuple[float, ...]

    def gaussians(self, step: int) -> Mapping[int, float]:
        """Return the weight of the step's own Gaussian, which is the only one that it reads."""
        return {step: 1 / self.column[0]}

    def earlier_noise(self, step: int) -> Mapping[int, float]:
        """Return the weights that take part of the last steps' noise away again."""
        lags = range(1, min(len(self.column), step + 1))
        return {step - lag: -self.column[lag] / self.column[0] for lag in lags}

    def batching(self, sample_rate: float) -> tuple[int, float]:
        """Return a group for each band, and the rate that keeps the batches' expected size."""
        return len(self.column), min(sample_rate * len(self.column), 1.0)


@cache
def best_column(bands: int, steps: int) -> tuple[float, ...]:
    """Find the column of so many bands that puts the least noise into `steps` running sums."""
    from scipy.optimize import minimize
    from scipy.signal import lfilter

    # The noise that is k steps old is in this share of all the running sums.
    shares = np.arange(steps, 0, -1) / steps

    def log_error(column: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the logarithm of the mean squared error at a norm of 1, and its gradient."""
        remaining = lfilter([1], column, np.ones(steps))  # of a Gaussian, by its age
        error, squared_norm = shares @ remaining**2, column @ column
        slopes, weighted = lfilter([1], column, remaining), shares * remaining
        gradient = np.array([-weighted[lag:] @ slopes[: steps - lag] for lag in range(bands)])
        return math.log(error * squared_norm), 2 * (gradient / error + column / squared_norm)

    def by_drops(drops: np.ndarray) -> tuple[float, np.ndarray]:
        """Describe the column by its drops. A column that never rises has a stable recurrence."""
        value, gradient = log_error(np.cumsum(drops[::-1])[::-1])
        return value, np.cumsum(gradient)

    # The search starts from the bands of the running sum's square root (Kalinin and Lampert 2024).
    root = np.cumprod([1.0, *(1 - 0.5 / np.arange(1, bands))])
    bounds = [(1e-3, None)] + [(0, None)] * (bands - 1)
    drops = minimize(by_drops, -np.diff(root, append=0), jac=True, bounds=bounds).x
    column = np.cumsum(drops[::-1])[::-1]
    column = np.round(column / column[0], _DECIMALS)
    return tuple((column / np.linalg.norm(column) / (1 + _ROUNDING)).tolist())
