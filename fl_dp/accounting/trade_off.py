"""How many members any attack can find, from a run's trade-off curve (Dong, Roth and Su 2022).

A run that is (ε, δ(ε))-DP for every ε lets a test with a share α of false alarms find at most
e^ε·α + δ(ε) of the members. The least of these bounds is a point on its trade-off curve. δ(ε) comes
from the privacy loss distribution of Google's `dp_accounting`, whose rounding is pessimistic.
"""

import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any

from fl_dp.accounting.events import from_plain
from fl_dp.cache import remembered
from fl_dp.identity import digest

Account = Sequence[Mapping[str, Any]]  # the terms of one set of rows, as privacy.json has them

_LARGEST_EPSILON = 50.0  # beyond which any attack may find nearly all, and the grid grows too long
_POINTS_IN_EPSILON = 5000  # of the grid of losses


def bound_from_budget(epsilon: float, delta: float, false_alarms: float) -> float:
    """Bound the share of members that are found, given only one (ε, δ)."""
    return min(math.exp(min(epsilon, 700)) * false_alarms + delta, 1.0)


def most_found(accounts: Sequence[Account], false_alarms: float) -> float:
    """Bound the share of members that are found, in the set of rows that is protected least."""
    key = digest(accounts, false_alarms, _POINTS_IN_EPSILON, version("dp-accounting"))
    return remembered(
        f"trade-off/{key}", lambda: max(_most_found(terms, false_alarms) for terms in accounts)
    )


def _most_found(account: Account, false_alarms: float) -> float:
    """Compose the terms that have events. The ε and δ of any others are added to the result."""
    from dp_accounting.pld import PLDAccountant
    from scipy.optimize import minimize_scalar

    epsilon, delta = _total(account)
    from_budget = bound_from_budget(epsilon, delta, false_alarms)
    if not 0 < epsilon <= _LARGEST_EPSILON:
        return from_budget
    accountant = PLDAccountant(value_discretization_interval=epsilon / _POINTS_IN_EPSILON)
    others = []
    for term in account:
        event = term["relation"] == "ADD_OR_REMOVE_ONE" and from_plain(term["event"])
        if event and accountant.supports(event):
            accountant.compose(event, term["times"])
        else:
            others.append(term)
    more_epsilon, more_delta = _total(others)

    def bound(at: float) -> float:  # not cut off at 1, which would leave the search no slope
        factor = math.exp(at + more_epsilon)
        return factor * false_alarms + accountant.get_delta(at) + more_delta

    best = minimize_scalar(bound, bounds=(0, -math.log(false_alarms)), method="bounded")
    return min(float(best.fun), from_budget)


def _total(terms: Account) -> tuple[float, float]:
    epsilons = (math.inf if t["epsilon"] is None else t["epsilon"] * t["times"] for t in terms)
    return sum(epsilons), sum(term["delta"] * term["times"] for term in terms)
