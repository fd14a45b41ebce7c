"""The analytic Gaussian mechanism (Balle and Wang 2018), in log space so that any ε works."""

import math

from scipy.optimize import brentq
from scipy.special import log_ndtr


def _excess(epsilon: float, multiplier: float, delta: float) -> float:
    """Positive where the mechanism's δ at `epsilon` is above `delta`."""
    half, shift = 0.5 / multiplier, epsilon * multiplier
    allowed, offset = math.log(delta), epsilon + log_ndtr(-half - shift)
    top = max(allowed, offset)
    return log_ndtr(half - shift) - top - math.log1p(math.exp(min(allowed, offset) - top))


def multiplier(epsilon: float, delta: float) -> float:
    """The standard deviation, over the sensitivity, of one (ε, δ) release."""
    root = brentq(lambda log: _excess(epsilon, math.exp(log), delta), -30, 25, xtol=1e-12)
    return math.exp(root) * (1 + 1e-8)


def epsilon(multiplier: float, delta: float) -> float:
    if _excess(0.0, multiplier, delta) <= 0:
        return 0.0
    ceiling = 1 / multiplier**2 + math.sqrt(2 * math.log(1 / delta)) / multiplier
    return brentq(_excess, 0.0, ceiling, args=(multiplier, delta), xtol=1e-15, rtol=1e-12)
