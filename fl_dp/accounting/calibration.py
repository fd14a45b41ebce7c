"""Calibration: the least noise that keeps a whole run within its budget.

Results are cached on their exact arguments, so a cached σ is the one that would be computed.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np
from scipy.optimize import brentq

from fl_dp.accounting import gaussian, prv, rdp
from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.ledger import Charge
from fl_dp.errors import FlDpError

# A run spends between these parts of its budget.
_LEAST, _MOST = 0.995, 0.999


@cache
def sampled_charge(budget: Privacy, rate: float, steps: int, rounds: int) -> Charge:
    """For `steps` Poisson-sampled Gaussian releases in each of `rounds`."""
    if budget.noiseless:
        return Charge.unprotected(rate, steps * rounds, rounds)
    if budget.composition == "basic" and rounds > 1:
        return repeat(sampled_charge(budget.share(1 / rounds), rate, steps, 1), rounds)
    total, delta = steps * rounds, budget.delta
    sigma = _solve(lambda sigma: rdp.epsilon(sigma, rate, total, delta), budget.epsilon, 1.0, 4.0)
    if sigma is None:
        raise FlDpError(
            f"epsilon: a budget of {budget.epsilon:g} is beyond the accountant's range."
        )
    if budget.accountant == "prv" and (tighter := _prv_charge(budget, rate, steps, rounds, sigma)):
        return tighter
    spent = [rdp.epsilon(sigma, rate, steps * done, delta) for done in range(1, rounds + 1)]
    return Charge(rate, total, sigma, delta, "rdp", tuple(spent))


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
    spent = [gaussian.epsilon(sigma / math.sqrt(i + 1), budget.delta) for i in range(rounds)]
    return Charge(1.0, rounds, sigma, budget.delta, "gaussian", tuple(spent))


def repeat(once: Charge, rounds: int) -> Charge:
    """Basic composition: both ε and δ add up."""
    spent = tuple(once.spent[-1] * done for done in range(1, rounds + 1))
    return replace(once, steps=once.steps * rounds, delta=once.delta * rounds, spent=spent)
