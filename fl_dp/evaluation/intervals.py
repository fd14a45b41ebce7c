"""Means over seeds, with 95% intervals that cover the seeds and the held-out rows.

A sample has a row for each seed. Its first column is what was measured, and any others are what
each of the bootstrap's reweightings of the held-out rows gave. Arithmetic on samples therefore
pairs them both by seed and by reweighting.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit

TAIL = 0.025
_LOPSIDED = 1.25  # the ratio of an interval's sides beyond which ± would mislead


class Estimate(NamedTuple):
    mean: float
    low: float  # NaN where there is no interval
    high: float
    count: int  # type: ignore[assignment]

    @property
    def half(self) -> float:
        """The longer side."""
        return max(self.mean - self.low, self.high - self.mean)

    def text(self, with_ends: bool = False, digits: int | None = None) -> str:
        if not self.count:
            return "undefined"
        digits = digits or (5 if 0 < self.half < 0.001 else 3)
        if math.isnan(self.half):
            return f"{self.mean:z.{digits}f}"
        mean, low, high, half = (f"{number:z.{digits}f}" for number in (*self[:3], self.half))
        lopsided = self.half > _LOPSIDED * min(self.mean - self.low, self.high - self.mean)
        return f"{mean} [{low}, {high}]" if with_ends or lopsided else f"{mean} ± {half}"

    def in_words(self) -> str:
        """Such as "-0.010 (95% interval -0.012 to -0.008)". An end near zero shows its sign."""
        near_zero = any(0 < abs(end) < 5e-4 for end in (self.low, self.high))
        text = self.text(with_ends=True, digits=5 if near_zero else None)
        return text.replace("[", "(95% interval ").replace(", ", " to ").replace("]", ")")

    def __str__(self) -> str:
        return self.text()


class Uncertainty(NamedTuple):
    """The two sources of chance in a mean, apart."""

    mean: float
    seeds: int  # those whose value is defined
    deviation: float  # the standard deviation between them
    below: float  # the sides of the interval that the rows alone would give
    above: float

    @classmethod
    def of(cls, sample: ArrayLike) -> "Uncertainty":
        table = np.asarray(sample, float)
        table = table[:, None] if table.ndim == 1 else table
        if table.size:
            table = table[~np.isnan(table[:, 0])]
        if not table.size:
            return cls(math.nan, 0, 0.0, 0.0, 0.0)
        if not math.isfinite(mean := float(table[:, 0].mean())):
            return cls(mean, len(table), math.nan, 0.0, 0.0)
        deviation = float(table[:, 0].std(ddof=1)) if len(table) > 1 else 0.0
        low, high = np.nanquantile((table - table[:, :1]).mean(axis=0), [TAIL, 1 - TAIL])
        return cls(mean, len(table), deviation, max(-float(low), 0.0), max(float(high), 0.0))

    def from_seeds(self, seeds: int | np.ndarray) -> np.ndarray:
        """Half of Student's t interval, for this many seeds."""
        return stdtrit(seeds - 1, 1 - TAIL) * self.deviation / np.sqrt(seeds)


def estimate(sample: ArrayLike) -> Estimate:
    """Student's t over the seeds and the bootstrap's percentiles over the rows, in quadrature.

    The chance in how one seed's model meets these rows is in both, so this errs on the wide side.
    """
    found = Uncertainty.of(sample)
    if found.seeds > 1:
        from_seeds = float(found.from_seeds(found.seeds))
    else:
        from_seeds = 0.0 if found.below or found.above else math.nan
    below, above = (math.hypot(from_seeds, side) for side in (found.below, found.above))
    return Estimate(found.mean, found.mean - below, found.mean + above, found.seeds)
