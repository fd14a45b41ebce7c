"""Lower bounds on ε, at 95% confidence, from guessing which canaries one run had."""

import numpy as np

_RISK = 0.05
_GUESSED = 0.05  # of the canaries, at each end of the ranking
_TRIED = 0.01, 0.05, 0.2, 0.5  # such shares for the Gaussian bound, which split the risk


def _right(ranked: np.ndarray, share: float) -> tuple[int, int]:
    """The guesses, and the right ones. `ranked` says whether each canary was present."""
    each_end = max(int(share * len(ranked)), 1)
    return 2 * each_end, int(ranked[-each_end:].sum() + (~ranked[:each_end]).sum())


def generic_bound(ranked: np.ndarray, delta: float) -> float:
    return lower_bound(len(ranked), *_right(ranked, _GUESSED), delta)


def lower_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """The largest ε that so many right guesses rule out, whatever the mechanism (Steinke, Nasr and
    Jagielski 2023, Corollary 5.4)."""
    from scipy.optimize import brentq
    from scipy.special import bdtrc, expit

    def excess_chance(epsilon: float) -> float:
        at_least = bdtrc(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slope = np.max((at_least[1:] - at_least[0]) / np.arange(1, right + 1), initial=0.0)
        return at_least[0] + 2 * canaries * delta * slope - _RISK

    return brentq(excess_chance, 0.0, 30.0) if excess_chance(0.0) < 0 else 0.0


def gaussian_bound(ranked: np.ndarray, delta: float) -> float:
    """The ε, at this δ, of the least private Gaussian trade-off curve that the guesses rule out."""
    from fl_dp.accounting import gaussian

    risk = _RISK / len(_TRIED)
    mu = max(largest_mu(len(ranked), *_right(ranked, share), risk) for share in _TRIED)
    return gaussian.epsilon(1 / mu, delta) if mu else 0.0


def largest_mu(canaries: int, guesses: int, right: int, risk: float) -> float:
    low, high = 0.0, 16.0
    for _ in range(16):
        mu = (low + high) / 2
        low, high = (mu, high) if _ruled_out(mu, canaries, guesses, right, risk) else (low, mu)
    return low


def _ruled_out(mu: float, canaries: int, guesses: int, right: int, risk: float) -> bool:
    """Whether a μ-GDP run gives so many right guesses with a chance below `risk` (Mahloujifar,
    Melis and Chaudhuri 2024, Algorithm 3).

    Suppose that it did not. The curve then forces some chance of each smaller count too, and these
    add up to more than there is.
    """
    from scipy.special import ndtr, ndtri

    hits, misses = risk * right / canaries, risk * (guesses - right) / canaries
    for count in range(right - 1, -1, -1):
        forced = float(ndtr(ndtri(hits) - mu)) - misses
        if forced <= 1e-12 * misses:
            return False
        hits, misses = hits + forced * count / (guesses - count), misses + forced
        if hits + misses > guesses / canaries:
            return True
    return False
