"""Opacus's accountant of privacy random variables (Gopi, Lee and Wutschitz 2021)."""

import math
import warnings

import numpy as np

LARGEST_BUDGET = 100.0  # beyond this, its exponentials overflow
_GRID_POINTS = 2**21  # bounds the time and memory of one evaluation


def epsilon(sigma: float, rate: float, steps: int, delta: float, error: float) -> float:
    """Bound the ε of `steps` Gaussian releases on Poisson samples, to within about `error`.

    The bound is from above. It is infinite if the accountant cannot compute one.
    """
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = [(sigma, rate, steps)]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            bound = float(accountant.get_epsilon(delta, eps_error=error))
        except (RuntimeError, ValueError):  # Opacus raises these if δ is below its rounding error
            return math.inf
    return bound if bound >= 0 else math.inf


def affordable_error(budget: float, steps: int, delta: float) -> float:
    """Choose the error in ε to ask of the accountant, for releases that spend about `budget`.

    It is a 200th of the budget, or more where the accountant's grid would grow too large.
    """
    span = 2 * (1.5 * budget + 3)
    return max(budget / 200, span * math.sqrt(steps * math.log(12e3 / delta) / 2) / _GRID_POINTS)
