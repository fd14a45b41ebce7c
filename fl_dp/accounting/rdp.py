"""Rényi DP of the Poisson-sampled Gaussian mechanism (Mironov, Talwar and Zhang 2019).

Opacus computes the same bound, and the tests hold the two together. This one is compiled and
searches the orders by bisection, because a sweep calibrates hundreds of clients.
"""

import math
from functools import cache

import numpy as np

from fl_dp.compiling import compiled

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
    """Return ln P(Z > z) for a standard normal Z."""
    if z < 30:
        return math.log(0.5 * math.erfc(z / math.sqrt(2)))
    # Further out, erfc underflows, so use its asymptotic series.
    t = 1 / (z * z)
    series = 1 - t * (1 - 3 * t * (1 - 5 * t * (1 - 7 * t)))
    return -z * z / 2 + math.log(series / (z * math.sqrt(2 * math.pi)))


@compiled
def _log_moment(rate: float, sigma: float, order: float) -> float:
    """Return the paper's ln A_α, which is α − 1 times one step's Rényi divergence of order α.

    For a whole order, A_α is a binomial sum. For a fractional one it is two infinite series, from
    the integrals below and above the point at which the mixture's two parts have equal density.
    """
    curvature = 1 / (2 * sigma * sigma)
    if rate >= 1:
        return order * (order - 1) * curvature
    log_sampled, log_left_out = math.log(rate), math.log1p(-rate)
    crossing = sigma * sigma * (log_left_out - log_sampled) + 0.5
    whole_order = order == math.floor(order)
    log_binomial, sign = 0.0, 1.0  # the binomial coefficient of term i is sign·exp(log_binomial)
    total, largest = 0.0, -math.inf  # the sum so far is total·exp(largest), to avoid overflow
    i = 0
    while True:
        j = order - i
        below = log_binomial + i * log_sampled + j * log_left_out + i * (i - 1) * curvature
        above = -math.inf
        if not whole_order:
            below += _log_tail((i - crossing) / sigma)
            above = log_binomial + j * log_sampled + i * log_left_out + j * (j - 1) * curvature
            above += _log_tail((crossing - j) / sigma)
        term = max(below, above)
        if term > largest:
            total *= math.exp(largest - term)
            largest = term
        total += sign * (math.exp(below - largest) + math.exp(above - largest))
        # Past the order the terms alternate and shrink, so ending on a positive one errs upwards.
        if j == 0 or (j < 0 and sign > 0 and term < largest - 30):
            return largest + math.log(total)
        log_binomial += math.log(abs(j) / (i + 1))
        sign = sign if j > 0 else -sign
        i += 1


@compiled
def _conversion(delta: float, order: float) -> float:
    """Return what is added to a Rényi divergence to get ε (Balle et al. 2020, Theorem 21)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@compiled
def _bound(
    sigma: float, rate: float, steps: int, delta: float, other_rho: float, order: float
) -> float:
    """Return the bound on ε that one Rényi order gives."""
    divergence = steps * _log_moment(rate, sigma, order) / (order - 1) + other_rho * order
    return divergence + _conversion(delta, order)


@compiled
def _least_bound(sigma: float, rate: float, steps: int, delta: float, other_rho: float) -> float:
    """Return the least bound on ε over `ORDERS`.

    Bisection finds it, since the bound is quasi-convex in the order. Every order's bound is valid.
    """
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
    """Bound the ε at `delta` of `steps` Gaussian releases on Poisson samples.

    `sigma` is their noise multiplier and `rate` their sampling rate. `other_rho` is the ρ, in
    zero-concentrated DP, of any other releases of the same rows, which the bound then includes.
    """
    return _least_bound(sigma, rate, steps, delta, other_rho)


# A curve evaluates every order, and order α takes about α terms, so the largest are left out.
CURVE_ORDERS = ORDERS[ORDERS <= 4096]


@cache
def curve(sigma: float, rate: float, steps: int) -> np.ndarray:
    """Return the Rényi divergence of `steps` releases at each of `CURVE_ORDERS`."""
    moments = [_log_moment(float(rate), float(sigma), order) for order in CURVE_ORDERS]
    return steps * np.array(moments) / (CURVE_ORDERS - 1)


def to_epsilon(divergences: np.ndarray, delta: float) -> float:
    """Convert Rényi divergences at `CURVE_ORDERS` to the least ε that they prove at `delta`."""
    conversions = [_conversion(delta, order) for order in CURVE_ORDERS]
    return max(float(np.min(divergences + conversions)), 0.0)
