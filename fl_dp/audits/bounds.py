"""Lower bounds on ε, at 95% confidence, from guessing which canaries one run had.

The attacker ranks the canaries by how far their weights moved. It guesses that those at the top
were present and those at the bottom absent, and makes no guess about the rest. Throughout, `ranked`
says whether each canary was really present, in the order of that ranking from the bottom up.
"""

import numpy as np

_RISK = 0.05  # the chance that a bound is above the true ε
# The share of the canaries that is guessed at each end of the ranking. The Gaussian bound tries
# several shares, and divides the risk among them.
_GENERIC_SHARE = 0.05
_GAUSSIAN_SHARES = 0.01, 0.05, 0.2, 0.5


def _count_guesses(ranked: np.ndarray, share: float) -> tuple[int, int]:
    """Guess `share` of the canaries at each end, and count the guesses and the right ones."""
    at_each_end = max(int(share * len(ranked)), 1)
    right_at_top = ranked[-at_each_end:].sum()
    right_at_bottom = (~ranked[:at_each_end]).sum()
    return 2 * at_each_end, int(right_at_top + right_at_bottom)


def generic_bound(ranked: np.ndarray, delta: float) -> float:
    """Bound ε from below, with no assumption about the mechanism."""
    guesses, right = _count_guesses(ranked, _GENERIC_SHARE)
    return lower_bound(len(ranked), guesses, right, delta)


def lower_bound(canaries: int, guesses: int, right: int, delta: float) -> float:
    """Find the largest ε that `right` right guesses of `guesses` rule out, for any mechanism.

    This is Corollary 5.4 of Steinke, Nasr and Jagielski (2023).
    """
    from scipy.optimize import brentq
    from scipy.special import bdtrc, expit

    def excess_chance(epsilon: float) -> float:
        """Bound the chance of so many right guesses under (ε, δ)-DP, and subtract the risk."""
        # The binomial chance of at least `right` successes, then of `right - 1`, down to 0.
        at_least = bdtrc(np.arange(right - 1, -2, -1), guesses, expit(epsilon))
        slope = np.max((at_least[1:] - at_least[0]) / np.arange(1, right + 1), initial=0.0)
        return at_least[0] + 2 * canaries * delta * slope - _RISK

    return brentq(excess_chance, 0.0, 30.0) if excess_chance(0.0) < 0 else 0.0


def gaussian_bound(ranked: np.ndarray, delta: float) -> float:
    """Bound ε from below, assuming that the mechanism's trade-off curve is Gaussian.

    It returns the ε, at this δ, of the largest μ for which the guesses rule out μ-GDP.
    """
    from fl_dp.accounting import gaussian

    risk = _RISK / len(_GAUSSIAN_SHARES)
    counts = [_count_guesses(ranked, share) for share in _GAUSSIAN_SHARES]
    mu = max(_largest_mu(len(ranked), guesses, right, risk) for guesses, right in counts)
    return gaussian.epsilon(1 / mu, delta) if mu else 0.0


def _largest_mu(canaries: int, guesses: int, right: int, risk: float) -> float:
    """Find by bisection the largest μ that the guesses rule out, or 0 if they rule out none."""
    low, high = 0.0, 16.0
    for _ in range(16):
        mu = (low + high) / 2
        if _ruled_out(mu, canaries, guesses, right, risk):
            low = mu
        else:
            high = mu
    return low


def _ruled_out(mu: float, canaries: int, guesses: int, right: int, risk: float) -> bool:
    """Tell whether a μ-GDP run gives so many right guesses only with a chance below `risk`.

    This is Algorithm 3 of Mahloujifar, Melis and Chaudhuri (2024). Suppose that the chance were
    `risk`. The trade-off curve then forces some chance of each smaller number of right guesses too.
    If these chances add up to more than is possible, the supposition was false.
    """
    from scipy.special import ndtr, ndtri

    hits = risk * right / canaries
    misses = risk * (guesses - right) / canaries
    for count in range(right - 1, -1, -1):
        forced = float(ndtr(ndtri(hits) - mu)) - misses
        if forced <= 1e-12 * misses:
            return False
        hits += forced * count / (guesses - count)
        misses += forced
        if hits + misses > guesses / canaries:
            return True
    return False
