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
from fl_dp.accounting.entry import Entry
from fl_dp.errors import FlDpError

# A run spends between these parts of its budget.
_LEAST, _MOST = 0.995, 0.999
_LEAST_BY_PLD = 0.991  # whose evaluations are slow


@cache
def sampled_entry(budget: Privacy, rate: float, steps: int, rounds: int) -> Entry:
    """For `steps` Poisson-sampled Gaussian releases in each of `rounds`."""
    if budget.noiseless:
        return Entry.unprotected(rate, steps * rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(sampled_entry(budget.share(1 / rounds), rate, steps, 1), rounds)
    if budget.noise_multiplier:
        return _entry_for(budget.noise_multiplier, budget, rate, steps, rounds)
    if budget.accountant == "pld" and (tight := _pld_entry(budget, rate, steps, rounds)):
        return tight
    total, delta = steps * rounds, budget.delta
    sigma = _rdp_sigma(budget.epsilon, delta, rate, total)
    if budget.accountant == "prv" and (tighter := _prv_entry(budget, rate, steps, rounds, sigma)):
        return tighter
    return _rdp_entry(sigma, delta, rate, steps, rounds)


def _rdp_entry(sigma: float, delta: float, rate: float, steps: int, rounds: int) -> Entry:
    spent = [rdp.epsilon(sigma, rate, steps * done, delta) for done in range(1, rounds + 1)]
    return Entry(rate, steps * rounds, sigma, delta, "rdp", tuple(spent))


def _entry_for(sigma: float, budget: Privacy, rate: float, steps: int, rounds: int) -> Entry:
    """What a given σ spends. The budget's ε is ignored."""
    loose = _rdp_entry(sigma, budget.delta, rate, steps, rounds)
    about, total = replace(budget, epsilon=max(loose.epsilon, 1e-3)), steps * rounds
    if budget.accountant == "pld" and pld.reaches(about, total):
        releases = pld.Composition(sigma, rate, steps, rounds, None, budget.delta, about.epsilon)
        return min(loose, _entry_of(releases, rate), key=lambda entry: entry.epsilon)
    if budget.accountant == "prv" and about.epsilon <= prv.LARGEST_BUDGET:
        error = prv.affordable_error(about.epsilon, total, budget.delta)
        if (spent := prv.epsilon(sigma, rate, total, budget.delta, error)) < loose.epsilon:
            curve = tuple(min(each, spent) for each in loose.spent)
            return replace(loose, accountant="prv", spent=curve)
    return loose


def _entry_of(releases: pld.Composition, rate: float) -> Entry:
    spent, total = releases.epsilon(), releases.steps * releases.rounds
    early = (_by_rdp(releases, done) for done in range(1, releases.rounds))
    curve = (*(min(each, spent) for each in early), spent)
    return Entry(rate, total, releases.sigma, releases.delta, "pld", curve, trace=releases.by_round)


def _rdp_sigma(epsilon: float, delta: float, rate: float, steps: int) -> float:
    sigma = _solve(lambda sigma: rdp.epsilon(sigma, rate, steps, delta), epsilon, 1.0, 4.0)
    if sigma is None:
        raise FlDpError(f"epsilon: a budget of {epsilon:g} is beyond the accountant's range.")
    return sigma


@cache
def joint_entries(
    budget: Privacy, share: float, rate: float, steps: int, rounds: int
) -> tuple[Entry, Entry] | None:
    """The entries of training and of one Gaussian statistic a round; None beyond the PLD's reach.

    With σ(ε) the noise of one Gaussian release, the statistics together get the precision
    1/σ(ε)² − 1/σ((1 − share)·ε)². Training then fills the budget, unless its σ is given.
    """
    parts = 1, 1 - share
    whole, rest = (gaussian.multiplier(budget.epsilon * part, budget.delta) for part in parts)
    statistics = gaussian_rounds(math.sqrt(rounds / (whole**-2 - rest**-2)), budget.delta, rounds)
    if budget.noise_multiplier and pld.reaches(budget, steps * rounds):
        both = budget.noise_multiplier, rate, steps, rounds, statistics.noise_multiplier
        releases = pld.Composition(*both, budget.delta, budget.epsilon)
        training: Entry | None = _entry_of(releases, rate)
    else:
        training = _pld_entry(budget, rate, steps, rounds, statistics.noise_multiplier, share)
    return (replace(training, covers=("statistics",)), statistics) if training else None


@cache
def epsilon_with_more_noise(
    factor: float, sigma: float, rate: float, steps: int, precision: float, spent: Privacy
) -> float:
    """What releases that have `spent` so much would spend with `factor` times their noise.

    They are `steps` sampled ones, and others over all the rows whose 1/σ² add up to `precision`.
    """
    sigma, precision, delta = sigma * factor, precision / factor**2, spent.delta
    bounds = [spent.epsilon, rdp.epsilon(sigma, rate, steps, delta, precision / 2)]
    if pld.reaches(spent, steps):
        others = precision**-0.5 if precision else None
        bounds.append(
            pld.Composition(sigma, rate, steps, 1, others, delta, spent.epsilon).epsilon()
        )
    return min(bounds)


def _pld_entry(
    budget: Privacy,
    rate: float,
    steps: int,
    rounds: int,
    statistics_sigma: float | None = None,
    share: float = 0.0,
) -> Entry | None:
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
        releases = pld.Composition(sigma, bound, steps, rounds, statistics_sigma, delta, target)
        spent = releases.epsilon()
        if _LEAST_BY_PLD <= spent / target <= _MOST:
            return _entry_of(releases, rate)
        if last and last[0] != sigma and 0 < spent < math.inf:
            slope = math.log(spent / last[1]) / math.log(sigma / last[0])
        if not (0 < spent < math.inf and slope < 0):
            break
        last = sigma, spent
        sigma *= math.exp(np.clip(math.log((_LEAST + _MOST) / 2 * target / spent) / slope, -1, 1))
    return None


def _by_rdp(releases: pld.Composition, rounds: int) -> float:
    rho = rounds / (2 * releases.statistics_sigma**2) if releases.statistics_sigma else 0.0
    steps = releases.steps * rounds
    return rdp.epsilon(releases.sigma, releases.rate, steps, releases.delta, rho)


def _prv_entry(
    budget: Privacy, rate: float, steps: int, rounds: int, enough: float
) -> Entry | None:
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
    return Entry(rate, total, sigma, delta, "prv", tuple(spent.tolist()))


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
def gaussian_entry(budget: Privacy, rounds: int) -> Entry:
    """For one Gaussian release in each of `rounds`, which together act as one with σ/√rounds."""
    if budget.noiseless:
        return Entry.unprotected(1.0, rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(gaussian_entry(budget.share(1 / rounds), 1), rounds)
    sigma = gaussian.multiplier(budget.epsilon * (1 - 1e-9), budget.delta) * math.sqrt(rounds)
    return gaussian_rounds(sigma, budget.delta, rounds)


def gaussian_rounds(sigma: float, delta: float, rounds: int) -> Entry:
    spent = [gaussian.epsilon(sigma / math.sqrt(i + 1), delta) for i in range(rounds)]
    return Entry(1.0, rounds, sigma, delta, "gaussian", tuple(spent))


def repeat(once: Entry, rounds: int) -> Entry:
    """Basic composition: both ε and δ add up."""
    spent = tuple(once.epsilon * done for done in range(1, rounds + 1))
    steps, delta = once.steps * rounds, once.delta * rounds
    return replace(once, steps=steps, delta=delta, spent=spent, trace=None)
