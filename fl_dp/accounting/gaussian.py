"""The analytic Gaussian mechanism (Balle and Wang 2018), in log space so that any ε works."""

import math

from scipy.optimize import brentq
from scipy.special import log_ndtr


def _excess_delta(epsilon: float, multiplier: float, delta: float) -> float:
    """Return a number that is positive if the mechanism's δ at `epsilon` exceeds `delta`.

    With σ the multiplier, that δ is Φ(1/2σ − εσ) − e^ε·Φ(−1/2σ − εσ). The result is the logarithm
    of the first term, less the logarithm of `delta` plus the second term.
    """
    half, shift = 0.5 / multiplier, epsilon * multiplier
    log_delta = math.log(delta)
    log_first = log_ndtr(half - shift)
    log_second = epsilon + log_ndtr(-half - shift)
    larger, smaller = max(log_delta, log_second), min(log_delta, log_second)
    return log_first - larger - math.log1p(math.exp(smaller - larger))


def multiplier(epsilon: float, delta: float) -> float:
    """Return the least noise multiplier with which one Gaussian release is (ε, δ)-DP.

    A noise multiplier is the noise's standard deviation divided by the L2 sensitivity.
    """
    root = brentq(
        lambda log_sigma: _excess_delta(epsilon, math.exp(log_sigma), delta), -30, 25, xtol=1e-12
    )
    return math.exp(root) * (1 + 1e-8)  # so that the solver's error cannot leave too little noise


def epsilon(multiplier: float, delta: float) -> float:
    """Return the ε at `delta` of one Gaussian release with this noise multiplier."""
    if _excess_delta(0.0, multiplier, delta) <= 0:
        return 0.0
    ceiling = 1 / multiplier**2 + math.sqrt(2 * math.log(1 / delta)) / multiplier
    return brentq(_excess_delta, 0.0, ceiling, args=(multiplier, delta), xtol=1e-15, rtol=1e-12)
