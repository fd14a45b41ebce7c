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
        return f"{self.mean:.3f}" + ("" if math.isnan(self.half) else f" ± {self.half:.3f}")


def estimate(values: Iterable[float]) -> Estimate:
    """Student's t interval, over the values that are defined."""
    sample = np.array([value for value in values if not math.isnan(value)], float)
    count = len(sample)
    mean = float(sample.mean()) if count else math.nan
    if count < 2 or not math.isfinite(mean):
        return Estimate(mean, math.nan, count)
    return Estimate(mean, float(stdtrit(count - 1, 0.975) * sample.std(ddof=1) / count**0.5), count)
