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

# A search for σ ends when the run spends between these fractions of its budget.
_LEAST, _MOST = 0.995, 0.999
_AIM = (_LEAST + _MOST) / 2
_LEAST_BY_PLD = 0.991  # the PLD accountant is slow, so its search accepts a wider range


@cache
def sampled_entry(budget: Privacy, rate: float, steps: int, rounds: int) -> Entry:
    """Calibrate `steps` Gaussian releases on Poisson samples in each of `rounds`, as in DP-SGD.

    The entry has the noise multiplier and the ε spent after each round. Where the budget's
    accountant cannot give an answer, RDP does. If the budget fixes the noise multiplier, the entry
    has the ε that follows from it.
    """
    if budget.noiseless:
        return Entry.unprotected(rate, steps * rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(sampled_entry(budget.share(1 / rounds), rate, steps, 1), rounds)
    if budget.noise_multiplier:
        return _fixed_sigma_entry(budget.noise_multiplier, budget, rate, steps, rounds)
    if budget.accountant == "pld" and (tight := _calibrate_by_pld(budget, rate, steps, rounds)):
        return tight
    sigma = _rdp_sigma(budget.epsilon, budget.delta, rate, steps * rounds)
    if budget.accountant == "prv" and (
        tighter := _calibrate_by_prv(budget, rate, steps, rounds, sigma)
    ):
        return tighter
    return _rdp_entry(sigma, budget.delta, rate, steps, rounds)


def _rdp_entry(sigma: float, delta: float, rate: float, steps: int, rounds: int) -> Entry:
    """Make the entry of releases with the noise multiplier `sigma`, accounted by RDP."""
    spent = [rdp.epsilon(sigma, rate, steps * done, delta) for done in range(1, rounds + 1)]
    return Entry(rate, steps * rounds, sigma, delta, "rdp", tuple(spent))


def _fixed_sigma_entry(
    sigma: float, budget: Privacy, rate: float, steps: int, rounds: int
) -> Entry:
    """Make the entry of releases whose σ the user has fixed. The budget's ε is ignored.

    It has the smaller ε of RDP's and that of the budget's accountant.
    """
    by_rdp = _rdp_entry(sigma, budget.delta, rate, steps, rounds)
    total_steps = steps * rounds
    # The tighter accountants need a rough ε to size their grids.
    rough = replace(budget, epsilon=max(by_rdp.epsilon, 1e-3))
    if budget.accountant == "pld" and pld.reaches(rough, total_steps):
        releases = pld.Composition(sigma, rate, steps, rounds, None, budget.delta, rough.epsilon)
        return min(by_rdp, _composition_entry(releases, rate), key=lambda entry: entry.epsilon)
    if budget.accountant == "prv" and rough.epsilon <= prv.LARGEST_BUDGET:
        error = prv.affordable_error(rough.epsilon, total_steps, budget.delta)
        spent = prv.epsilon(sigma, rate, total_steps, budget.delta, error)
        if spent < by_rdp.epsilon:
            curve = tuple(min(bound, spent) for bound in by_rdp.spent)
            return replace(by_rdp, accountant="prv", spent=curve)
    return by_rdp


def _composition_entry(releases: pld.Composition, rate: float) -> Entry:
    """Make the entry of releases that are accounted by their privacy loss distribution.

    Only the final ε is tight. Earlier rounds get RDP's quicker bound, until `Entry.traced` is
    called. `rate` is the true sampling rate, which `releases` may have rounded up.
    """
    spent = releases.epsilon()
    total_steps = releases.steps * releases.rounds
    early = (_rdp_epsilon_after(releases, done) for done in range(1, releases.rounds))
    curve = (*(min(bound, spent) for bound in early), spent)
    return Entry(
        rate, total_steps, releases.sigma, releases.delta, "pld", curve, trace=releases.by_round
    )


def _rdp_sigma(epsilon: float, delta: float, rate: float, steps: int) -> float:
    """Find the noise multiplier with which `steps` releases spend just under `epsilon` by RDP."""
    sigma = search_sigma(lambda sigma: rdp.epsilon(sigma, rate, steps, delta), epsilon, 1.0, 4.0)
    if sigma is None:
        raise FlDpError(f"epsilon: a budget of {epsilon:g} is beyond the accountant's range.")
    return sigma


def statistics_entry(budget: Privacy, share: float, rounds: int) -> Entry:
    """Calibrate one Gaussian statistic a round, which is to be composed jointly with training.

    With σ(ε) the noise of one Gaussian release, the statistics together get the precision 1/σ(ε)² −
    1/σ((1 − share)·ε)².
    """
    sigma_of_all = gaussian.multiplier(budget.epsilon, budget.delta)
    sigma_of_rest = gaussian.multiplier(budget.epsilon * (1 - share), budget.delta)
    sigma = math.sqrt(rounds / (sigma_of_all**-2 - sigma_of_rest**-2))
    return gaussian_rounds(sigma, budget.delta, rounds)


@cache
def joint_entries(
    budget: Privacy, share: float, rate: float, steps: int, rounds: int
) -> tuple[Entry, Entry] | None:
    """Calibrate training together with one Gaussian statistic a round, and return both entries.

    Training fills what `statistics_entry` leaves of the budget, unless its σ is fixed. The training
    entry comes first, and its ε includes the statistics. The result is None if the PLD accountant
    cannot give an answer.
    """
    statistics = statistics_entry(budget, share, rounds)
    statistics_sigma = statistics.noise_multiplier
    training: Entry | None
    if budget.noise_multiplier and pld.reaches(budget, steps * rounds):
        releases = pld.Composition(
            budget.noise_multiplier,
            rate,
            steps,
            rounds,
            statistics_sigma,
            budget.delta,
            budget.epsilon,
        )
        training = _composition_entry(releases, rate)
    else:
        training = _calibrate_by_pld(budget, rate, steps, rounds, statistics_sigma, share)
    if training is None:
        return None
    return replace(training, covers=("statistics",)), statistics


@cache
def epsilon_with_more_noise(
    factor: float, sigma: float, rate: float, steps: int, precision: float, spent: Privacy
) -> float:
    """Return the ε that some releases would spend if their noise were `factor` times as large.

    The releases are `steps` sampled ones with the noise multiplier `sigma`, and others over all the
    rows whose 1/σ² add up to `precision`. `spent` is what they cost with their own noise.
    """
    sigma = sigma * factor
    precision = precision / factor**2
    delta = spent.delta
    bounds = [spent.epsilon, rdp.epsilon(sigma, rate, steps, delta, precision / 2)]
    if pld.reaches(spent, steps):
        others_sigma = precision**-0.5 if precision else None
        bounds.append(
            pld.Composition(sigma, rate, steps, 1, others_sigma, delta, spent.epsilon).epsilon()
        )
    return min(bounds)


def _calibrate_by_pld(
    budget: Privacy,
    rate: float,
    steps: int,
    rounds: int,
    statistics_sigma: float | None = None,
    share: float = 0.0,
) -> Entry | None:
    """Search for the σ that fills the budget by the PLD accountant, or return None.

    The search is the secant method on ln ε against ln σ, from a first guess by RDP. Two evaluations
    are mostly enough. `share` is the part of ε that the statistics take.
    """
    total_steps = steps * rounds
    target, delta = budget.epsilon, budget.delta
    rounded_rate = pld.rounded_up(rate)
    if not pld.reaches(budget, total_steps):
        return None
    # RDP overstates these releases by about as much as it does a single Gaussian one.
    overstated = rdp.epsilon(gaussian.multiplier(target * (1 - share), delta), 1.0, 1, delta)
    sigma = _rdp_sigma(overstated, delta, rounded_rate, total_steps)
    at_guess = rdp.epsilon(sigma, rounded_rate, total_steps, delta)
    with_more_noise = rdp.epsilon(sigma * 1.02, rounded_rate, total_steps, delta)
    slope = math.log(with_more_noise / at_guess) / math.log(1.02)
    previous: tuple[float, float] | None = None
    for _ in range(12):
        sigma = float(f"{sigma:.6g}")  # so that every machine comes to the same σ
        releases = pld.Composition(
            sigma, rounded_rate, steps, rounds, statistics_sigma, delta, target
        )
        spent = releases.epsilon()
        if _LEAST_BY_PLD <= spent / target <= _MOST:
            return _composition_entry(releases, rate)
        if previous:
            previous_sigma, previous_spent = previous
            if previous_sigma != sigma and 0 < spent < math.inf:
                slope = math.log(spent / previous_spent) / math.log(sigma / previous_sigma)
        if not (0 < spent < math.inf and slope < 0):
            break
        previous = sigma, spent
        sigma *= math.exp(np.clip(math.log(_AIM * target / spent) / slope, -1, 1))
    return None


def _rdp_epsilon_after(releases: pld.Composition, rounds: int) -> float:
    """Bound by RDP the ε that the first `rounds` rounds of the releases spend."""
    rho = rounds / (2 * releases.statistics_sigma**2) if releases.statistics_sigma else 0.0
    steps = releases.steps * rounds
    return rdp.epsilon(releases.sigma, releases.rate, steps, releases.delta, rho)


def _calibrate_by_prv(
    budget: Privacy, rate: float, steps: int, rounds: int, rdp_sigma: float
) -> Entry | None:
    """Search for the σ that fills the budget by the PRV accountant.

    The result is None if this accountant cannot improve on `rdp_sigma`, the noise that RDP needs.
    """
    if budget.epsilon > prv.LARGEST_BUDGET:
        return None
    total_steps = steps * rounds
    delta = budget.delta
    error = prv.affordable_error(budget.epsilon, total_steps, delta)
    spend = cache(partial(prv.epsilon, rate=rate, steps=total_steps, delta=delta, error=error))
    if spend(rdp_sigma) >= budget.epsilon:
        return None
    sigma = search_sigma(spend, budget.epsilon, rdp_sigma, 1.1)
    if sigma is None:
        return None
    # Earlier rounds are bounded more coarsely. A later round's bound also holds for them.
    early = [prv.epsilon(sigma, rate, steps * done, delta, 5 * error) for done in range(1, rounds)]
    spent = np.minimum.accumulate([spend(sigma), *reversed(early)])[::-1]
    return Entry(rate, total_steps, sigma, delta, "prv", tuple(spent.tolist()))


def search_sigma(
    spend: Callable[[float], float], target: float, start: float, stride: float
) -> float | None:
    """Find a σ for which `spend(σ)` is just under `target`, or return None if there is none.

    From `start`, σ moves by factors of `stride` until it brackets the target. Brent's method then
    finds it, and the result is checked to be within the accepted range.
    """

    def excess(log_sigma: float) -> float:
        share = min(spend(math.exp(log_sigma)) / target, 1e6)
        return 0.0 if _LEAST <= share <= _MOST else share - _AIM

    log_start = math.log(start)
    log_step = math.copysign(math.log(stride), excess(log_start))
    for _ in range(20):
        if excess(log_start + log_step) * log_step <= 0:
            root = brentq(excess, log_start, log_start + log_step, xtol=1e-10)
            return math.exp(root) if excess(root) == 0 else None
        log_start += log_step
    return None


@cache
def gaussian_entry(budget: Privacy, rounds: int) -> Entry:
    """Calibrate one Gaussian release over all the rows in each of `rounds`.

    Together they are exactly one release with σ/√rounds, so no numerical accountant is needed.
    """
    if budget.noiseless:
        return Entry.unprotected(1.0, rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(gaussian_entry(budget.share(1 / rounds), 1), rounds)
    sigma = gaussian.multiplier(budget.epsilon * (1 - 1e-9), budget.delta) * math.sqrt(rounds)
    return gaussian_rounds(sigma, budget.delta, rounds)


def gaussian_rounds(sigma: float, delta: float, rounds: int) -> Entry:
    """Make the entry of one Gaussian release in each of `rounds`, with the multiplier `sigma`."""
    spent = [gaussian.epsilon(sigma / math.sqrt(done), delta) for done in range(1, rounds + 1)]
    return Entry(1.0, rounds, sigma, delta, "gaussian", tuple(spent))


def repeat(once: Entry, rounds: int) -> Entry:
    """Repeat one round's entry for `rounds` by basic composition, in which ε and δ add up."""
    spent = tuple(once.epsilon * done for done in range(1, rounds + 1))
    steps, delta = once.steps * rounds, once.delta * rounds
    return replace(once, steps=steps, delta=delta, spent=spent, trace=None, repeats=rounds)
