"""Means over seeds, with 95% intervals."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    mean: float
    half: float  # of the interval; NaN for fewer than two values
    count: int  # type: ignore[assignment]

    def __str__(self) -> str:
        if not self.count:
            return "undefined"
        if math.isnan(self.half):
            return f"{self.mean:.3f}"
        digits = 5 if 0 < self.half < 0.001 else 3
        return f"{self.mean:.{digits}f} ± {self.half:.{digits}f}"


def estimate(values: Iterable[float]) -> Estimate:
    """Student's t interval, over the values that are defined."""
    sample = np.array([value for value in values if not math.isnan(value)], float)
    count = len(sample)
    mean = float(sample.mean()) if count else math.nan
    if count < 2 or not math.isfinite(mean):
        return Estimate(mean, math.nan, count)
    return Estimate(mean, float(stdtrit(count - 1, 0.975) * sample.std(ddof=1) / count**0.5), count)
