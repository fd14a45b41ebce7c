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
    """A mean with its 95% interval, and the number of values that it is the mean of."""

    mean: float
    low: float  # NaN where there is no interval
    high: float
    count: int  # type: ignore[assignment]

    @property
    def half(self) -> float:
        """The length of the interval's longer side."""
        return max(self.mean - self.low, self.high - self.mean)

    def text(self, with_ends: bool = False, digits: int | None = None) -> str:
        """Write it as "0.200 ± 0.100", or with its ends if asked or if it is lopsided."""
        if not self.count:
            return "undefined"
        digits = digits or (5 if 0 < self.half < 0.001 else 3)
        if math.isnan(self.half):
            return f"{self.mean:z.{digits}f}"
        mean, low, high, half = (f"{number:z.{digits}f}" for number in (*self[:3], self.half))
        lopsided = self.half > _LOPSIDED * min(self.mean - self.low, self.high - self.mean)
        return f"{mean} [{low}, {high}]" if with_ends or lopsided else f"{mean} ± {half}"

    def in_words(self, digits: int | None = None) -> str:
        """Write it for a sentence, as in "-0.010 (95% interval -0.012 to -0.008)".

        By default, an end near zero gets more digits, so that its sign shows.
        """
        near_zero = any(0 < abs(end) < 5e-4 for end in (self.low, self.high))
        text = self.text(with_ends=True, digits=digits or (5 if near_zero else None))
        return text.replace("[", "(95% interval ").replace(", ", " to ").replace("]", ")")

    def __str__(self) -> str:
        return self.text()


class Uncertainty(NamedTuple):
    """The two sources of chance in a mean, the seeds and the held-out rows, kept apart."""

    mean: float
    seeds: int  # those whose value is defined
    deviation: float  # the standard deviation between them
    below: float  # the sides of the interval that the rows alone would give
    above: float

    @classmethod
    def of(cls, sample: ArrayLike) -> "Uncertainty":
        """Measure both in a sample, or in a plain list of the seeds' values."""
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
        """Return half the width of Student's t interval, for this many seeds."""
        return stdtrit(seeds - 1, 1 - TAIL) * self.deviation / np.sqrt(seeds)


def estimate(sample: ArrayLike) -> Estimate:
    """Add in quadrature Student's t over the seeds and the bootstrap's percentiles over the rows.

    The chance in how one seed's model meets these rows is in both, so this errs on the wide side.
    """
    chance = Uncertainty.of(sample)
    if chance.seeds > 1:
        from_seeds = float(chance.from_seeds(chance.seeds))
    else:
        from_seeds = 0.0 if chance.below or chance.above else math.nan
    below, above = (math.hypot(from_seeds, side) for side in (chance.below, chance.above))
    return Estimate(chance.mean, chance.mean - below, chance.mean + above, chance.seeds)
