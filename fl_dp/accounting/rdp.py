"""Rényi DP of the Poisson-sampled Gaussian mechanism (Mironov, Talwar and Zhang 2019).

Opacus computes the same bound, and the tests hold the two together. This one is compiled and
searches the orders by bisection, because a sweep calibrates hundreds of clients.
"""

import math
from functools import cache

import numpy as np

from fl_dp.cache import compiled

# The usual orders, extended down for large budgets and up for small ones.
ORDERS = np.concatenate(
    [
        1 + np.arange(1, 10) / 100,
        1 + np.arange(1, 100) / 10,
        np.arange(11, 64),
        np.round(2 ** np.arange(6, 22.1, 0.25)),
    ]
)


@compiled
def _log_tail(z: float) -> float:
    """ln P(Z > z) for a standard normal Z."""
    if z < 30:
        return math.log(0.5 * math.erfc(z / math.sqrt(2)))
    t = 1 / (z * z)
    series = 1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))
    return -z * z / 2 + math.log(series / (z * math.sqrt(2 * math.pi)))


@compiled
def _log_moment(rate: float, sigma: float, order: float) -> float:
    """ln A_α of the paper: a binomial sum, which for a fractional order is an infinite series."""
    curvature = 1 / (2 * sigma * sigma)
    if rate >= 1:
        return order * (order - 1) * curvature
    log_in, log_out = math.log(rate), math.log1p(-rate)
    crossing = sigma * sigma * (log_out - log_in) + 0.5
    whole = order == math.floor(order)
    log_binomial, sign, top, total, i = 0.0, 1.0, -math.inf, 0.0, 0
    while True:
        j = order - i
        low, high = log_binomial + i * log_in + j * log_out + i * (i - 1) * curvature, -math.inf
        if not whole:
            low += _log_tail((i - crossing) / sigma)
            high = log_binomial + j * log_in + i * log_out + j * (j - 1) * curvature
            high += _log_tail((crossing - j) / sigma)
        term = max(low, high)
        if term > top:
            total, top = total * math.exp(top - term), term
        total += sign * (math.exp(low - top) + math.exp(high - top))
        # Past the order the terms alternate and shrink, so ending on a positive one errs upwards.
        if j == 0 or (j < 0 and sign > 0 and term < top - 30):
            return top + math.log(total)
        log_binomial += math.log(abs(j) / (i + 1))
        sign, i = sign if j > 0 else -sign, i + 1


@compiled
def _conversion(delta: float, order: float) -> float:
    """What ε exceeds the divergence by (Balle et al. 2020, Theorem 21)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@compiled
def _bound(
    sigma: float, rate: float, steps: int, delta: float, other_rho: float, order: float
) -> float:
    divergence = steps * _log_moment(rate, sigma, order) / (order - 1) + other_rho * order
    return divergence + _conversion(delta, order)


@compiled
def _least_bound(sigma: float, rate: float, steps: int, delta: float, other_rho: float) -> float:
    """The bound is quasi-convex in the order, and valid at each."""
    low, high = 0, len(ORDERS) - 1
    while low < high:
        middle = (low + high) // 2
        here = _bound(sigma, rate, steps, delta, other_rho, ORDERS[middle])
        if here <= _bound(sigma, rate, steps, delta, other_rho, ORDERS[middle + 1]):
            high = middle
        else:
            low = middle + 1
    return max(_bound(sigma, rate, steps, delta, other_rho, ORDERS[low]), 0.0)


def epsilon(sigma: float, rate: float, steps: int, delta: float, other_rho: float = 0.0) -> float:
    """`other_rho` is the ρ, in zero-concentrated DP, of other releases of the same rows."""
    return _least_bound(sigma, rate, steps, delta, other_rho)


CURVE_ORDERS = ORDERS[ORDERS <= 4096]  # a whole order's sum has as many terms


@cache
def curve(sigma: float, rate: float, steps: int) -> np.ndarray:
    """The divergence at each of `CURVE_ORDERS`."""
    moments = [_log_moment(float(rate), float(sigma), order) for order in CURVE_ORDERS]
    return steps * np.array(moments) / (CURVE_ORDERS - 1)


def to_epsilon(divergences: np.ndarray, delta: float) -> float:
    slack = [_conversion(delta, order) for order in CURVE_ORDERS]
    return max(float(np.min(divergences + slack)), 0.0)
