"""Calibration: the least noise that keeps a whole run within its budget.

Results are cached on their exact arguments, so a cached σ is the one that would be computed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.optimize import brentq

from fl_dp.accounting import gaussian, pld, prv, rdp
from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.ledger import Charge, Ledger
from fl_dp.errors import FlDpError

# A run spends between these parts of its budget.
_LEAST, _MOST = 0.995, 0.999
_LEAST_BY_PLD = 0.991  # whose evaluations are slow


@cache
def sampled_charge(budget: Privacy, rate: float, steps: int, rounds: int) -> Charge:
    """For `steps` Poisson-sampled Gaussian releases in each of `rounds`."""
    if budget.noiseless:
        return Charge.unprotected(rate, steps * rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(sampled_charge(budget.share(1 / rounds), rate, steps, 1), rounds)
    if budget.noise_multiplier:
        return _charge_for(budget.noise_multiplier, budget, rate, steps, rounds)
    if budget.accountant == "pld" and (tight := _pld_charge(budget, rate, steps, rounds)):
        return tight
    total, delta = steps * rounds, budget.delta
    sigma = _rdp_sigma(budget.epsilon, delta, rate, total)
    if budget.accountant == "prv" and (tighter := _prv_charge(budget, rate, steps, rounds, sigma)):
        return tighter
    return _rdp_charge(sigma, delta, rate, steps, rounds)


def _rdp_charge(sigma: float, delta: float, rate: float, steps: int, rounds: int) -> Charge:
    spent = [rdp.epsilon(sigma, rate, steps * done, delta) for done in range(1, rounds + 1)]
    return Charge(rate, steps * rounds, sigma, delta, "rdp", tuple(spent))


def _charge_for(sigma: float, budget: Privacy, rate: float, steps: int, rounds: int) -> Charge:
    """What a given σ spends. The budget's ε is ignored."""
    loose = _rdp_charge(sigma, budget.delta, rate, steps, rounds)
    about, total = replace(budget, epsilon=max(loose.spent[-1], 1e-3)), steps * rounds
    if budget.accountant == "pld" and pld.reaches(about, total):
        releases = pld.Releases(sigma, rate, steps, rounds, None, budget.delta, about.epsilon)
        return min(loose, _charge_of(releases, rate), key=lambda charge: charge.spent[-1])
    if budget.accountant == "prv" and about.epsilon <= prv.LARGEST_BUDGET:
        error = prv.affordable_error(about.epsilon, total, budget.delta)
        if (spent := prv.epsilon(sigma, rate, total, budget.delta, error)) < loose.spent[-1]:
            curve = tuple(min(each, spent) for each in loose.spent)
            return replace(loose, accountant="prv", spent=curve)
    return loose


def _charge_of(releases: pld.Releases, rate: float) -> Charge:
    spent, total = releases.epsilon(), releases.steps * releases.rounds
    early = (_by_rdp(releases, done) for done in range(1, releases.rounds))
    curve = (*(min(each, spent) for each in early), spent)
    return Charge(
        rate, total, releases.sigma, releases.delta, "pld", curve, trace=releases.by_round
    )


def _rdp_sigma(epsilon: float, delta: float, rate: float, steps: int) -> float:
    sigma = _solve(lambda sigma: rdp.epsilon(sigma, rate, steps, delta), epsilon, 1.0, 4.0)
    if sigma is None:
        raise FlDpError(f"epsilon: a budget of {epsilon:g} is beyond the accountant's range.")
    return sigma


@cache
def joint_ledger(
    budget: Privacy, share: float, rate: float, steps: int, rounds: int
) -> Ledger | None:
    """For sampled releases and one Gaussian statistic a round; None beyond the PLD's reach.

    The statistic gets what would be left beside one Gaussian release that spent all but `share` of
    ε. The sampled releases then fill the budget, unless their σ is given.
    """
    parts = 1, 1 - share
    whole, rest = (gaussian.multiplier(budget.epsilon * part, budget.delta) for part in parts)
    statistics = _gaussian_rounds(math.sqrt(rounds / (whole**-2 - rest**-2)), budget.delta, rounds)
    if budget.noise_multiplier and pld.reaches(budget, steps * rounds):
        both = budget.noise_multiplier, rate, steps, rounds, statistics.noise_multiplier
        releases = pld.Releases(*both, budget.delta, budget.epsilon)
        return Ledger(_charge_of(releases, rate), statistics, joint=True)
    training = _pld_charge(budget, rate, steps, rounds, statistics.noise_multiplier, share)
    return Ledger(training, statistics, joint=True) if training else None


def _pld_charge(
    budget: Privacy,
    rate: float,
    steps: int,
    rounds: int,
    statistics_sigma: float | None = None,
    share: float = 0.0,
) -> Charge | None:
    """By the secant method, from where RDP points. Two evaluations are mostly enough."""
    total, target, delta, bound = steps * rounds, budget.epsilon, budget.delta, pld.rounded_up(rate)
    if not pld.reaches(budget, total):
        return None
    # RDP overstates these releases by about as much as it does a single Gaussian one.
    overstated = rdp.epsilon(gaussian.multiplier(target * (1 - share), delta), 1.0, 1, delta)
    sigma = _rdp_sigma(overstated, delta, bound, total)
    near, far = (rdp.epsilon(sigma * factor, bound, total, delta) for factor in (1, 1.02))
    slope, last = math.log(far / near) / math.log(1.02), None
    for _ in range(12):
        sigma = float(f"{sigma:.6g}")  # so that every machine comes to the same
        releases = pld.Releases(sigma, bound, steps, rounds, statistics_sigma, delta, target)
        spent = releases.epsilon()
        if _LEAST_BY_PLD <= spent / target <= _MOST:
            return _charge_of(releases, rate)
        if last and last[0] != sigma and 0 < spent < math.inf:
            slope = math.log(spent / last[1]) / math.log(sigma / last[0])
        if not (0 < spent < math.inf and slope < 0):
            break
        last = sigma, spent
        sigma *= math.exp(np.clip(math.log((_LEAST + _MOST) / 2 * target / spent) / slope, -1, 1))
    return None


def _by_rdp(releases: pld.Releases, rounds: int) -> float:
    beside = rounds / (2 * releases.statistics_sigma**2) if releases.statistics_sigma else 0.0
    steps = releases.steps * rounds
    return rdp.epsilon(releases.sigma, releases.rate, steps, releases.delta, beside)


def _prv_charge(
    budget: Privacy, rate: float, steps: int, rounds: int, enough: float
) -> Charge | None:
    """None where this accountant cannot improve on the noise `enough`, which RDP asks for."""
    if budget.epsilon > prv.LARGEST_BUDGET:
        return None
    total, delta = steps * rounds, budget.delta
    error = prv.affordable_error(budget.epsilon, total, delta)
    spend = cache(partial(prv.epsilon, rate=rate, steps=total, delta=delta, error=error))
    sigma = _solve(spend, budget.epsilon, enough, 1.1) if spend(enough) < budget.epsilon else None
    if sigma is None:
        return None
    # The curve on the way is bounded more coarsely. A later bound also holds for an earlier round.
    early = [prv.epsilon(sigma, rate, steps * done, delta, 5 * error) for done in range(1, rounds)]
    spent = np.minimum.accumulate([spend(sigma), *reversed(early)])[::-1]
    return Charge(rate, total, sigma, delta, "prv", tuple(spent.tolist()))


def _solve(
    spend: Callable[[float], float], target: float, start: float, stride: float
) -> float | None:
    """A σ that spends just under `target`, checked to do so; None if there is none."""

    def excess(log_sigma: float) -> float:
        share = min(spend(math.exp(log_sigma)) / target, 1e6)
        return 0.0 if _LEAST <= share <= _MOST else share - (_LEAST + _MOST) / 2

    near = math.log(start)
    direction = math.copysign(math.log(stride), excess(near))
    for _ in range(20):
        if excess(near + direction) * direction <= 0:
            root = brentq(excess, near, near + direction, xtol=1e-10)
            return math.exp(root) if excess(root) == 0 else None
        near += direction
    return None


@cache
def gaussian_charge(budget: Privacy, rounds: int) -> Charge:
    """For one Gaussian release in each of `rounds`, which together act as one with σ/√rounds."""
    if budget.noiseless:
        return Charge.unprotected(1.0, rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(gaussian_charge(budget.share(1 / rounds), 1), rounds)
    sigma = gaussian.multiplier(budget.epsilon * (1 - 1e-9), budget.delta) * math.sqrt(rounds)
    return _gaussian_rounds(sigma, budget.delta, rounds)


def _gaussian_rounds(sigma: float, delta: float, rounds: int) -> Charge:
    spent = [gaussian.epsilon(sigma / math.sqrt(i + 1), delta) for i in range(rounds)]
    return Charge(1.0, rounds, sigma, delta, "gaussian", tuple(spent))


def repeat(once: Charge, rounds: int) -> Charge:
    """Basic composition: both ε and δ add up."""
    spent = tuple(once.spent[-1] * done for done in range(1, rounds + 1))
    steps, delta = once.steps * rounds, once.delta * rounds
    return replace(once, steps=steps, delta=delta, spent=spent, trace=None)
