"""One estimate from many sites' own: a random-effects meta-analysis (DerSimonian and Laird 1986).

The interval is Hartung and Knapp's (2001), never narrower than the plain one. The range for a new
site is the prediction interval of Higgins, Thompson and Spiegelhalter (2009).
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit

from fl_dp.evaluation.intervals import TAIL, Estimate


class Pooled(NamedTuple):
    """The mean over sites, and the range that a new site can expect."""

    mean: Estimate
    new_site: Estimate  # it has no interval with fewer than three sites


def pooled(values: np.ndarray, errors: np.ndarray) -> Pooled:
    """Pool two or more sites' estimates, given their standard errors."""
    count, weights = len(values), errors**-2.0
    heterogeneity = weights @ (values - np.average(values, weights=weights)) ** 2
    between = max(
        (heterogeneity - count + 1) / (weights.sum() - weights @ weights / weights.sum()), 0
    )
    weights = 1 / (errors**2 + between)
    mean = float(np.average(values, weights=weights))
    variance = max(weights @ (values - mean) ** 2 / (count - 1), 1) / weights.sum()

    def around(freedom: int, variance: float) -> Estimate:
        half = float(stdtrit(freedom, 1 - TAIL)) * math.sqrt(variance) if freedom else math.nan
        return Estimate(mean, mean - half, mean + half, count)

    return Pooled(around(count - 1, variance), around(count - 2, variance + between))
