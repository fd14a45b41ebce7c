"""Calibration of costs that belong to a whole run, and cannot be split into its rounds.

These are correlated noise, and any event of `dp_accounting` that a mechanism states.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from fl_dp.accounting import calibration, gaussian, rdp
from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.correlation import Cycle
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.events import PlainEvent, Releases, Term, as_plain, composed, from_plain
from fl_dp.cache import remembered
from fl_dp.errors import FlDpError, require
from fl_dp.identity import digest

# A stated event is accounted under the first of these that the library supports for it. The second
# is zero-out adjacency, for which the first gives the same ε.
_RELATIONS = "ADD_OR_REMOVE_ONE", "REPLACE_SPECIAL", "REPLACE_ONE"
_ORDERS = [1 + x / 10 for x in range(1, 100)] + [round(2 ** (x / 8)) for x in range(28, 97)]
_LARGEST_FOR_PLD = 200.0  # its exponentials overflow not far beyond this ε
_COARSE_GRID = 0.01


def correlated_entry(budget: Privacy, cycle: Cycle, rounds: int) -> Entry:
    """Calibrate a cycle's steps, which are spread evenly over `rounds`."""
    if budget.noiseless:
        return Entry.unprotected(cycle.sample_rate, cycle.steps, rounds, cycle=cycle)
    _require_tight(budget)
    _, rate, turns = cycle.releases(1.0, cycle.steps)
    whole = calibration.sampled_entry(_for_unit_sensitivity(budget, cycle), rate, turns, 1)
    return _spread_over_rounds(whole, budget, cycle, rounds, 0.0)


def correlated_with_statistics(
    budget: Privacy, cycle: Cycle, share: float, statistics: Entry
) -> Entry | None:
    """Calibrate a cycle's steps to what the statistics leave, or return None if PLD cannot."""
    _, rate, turns = cycle.releases(1.0, cycle.steps)
    # A Gaussian statistic in each round costs exactly as much as one with their total precision.
    joint = calibration.joint_entries(_for_unit_sensitivity(budget, cycle), share, rate, turns, 1)
    if not joint:
        return None
    precision = statistics.noise_multiplier**-2
    return _spread_over_rounds(joint[0], budget, cycle, statistics.steps, precision)


def _require_tight(budget: Privacy) -> None:
    advice = "this mechanism's cost is that of the whole run, and not of each round; use tight."
    require(budget.composition == "tight", "privacy.composition", budget.composition, advice)


def _for_unit_sensitivity(budget: Privacy, cycle: Cycle) -> Privacy:
    """Divide a noise multiplier that the user has fixed by the cycle's sensitivity."""
    if not budget.noise_multiplier:
        return budget
    sigma = budget.noise_multiplier / cycle.sensitivity(cycle.steps)
    advice = "it is too little noise to account for, once that is correlated; give more."
    require(sigma >= 0.01, "privacy.noise_multiplier", budget.noise_multiplier, advice)
    return replace(budget, noise_multiplier=min(sigma, 1e6))


def _spread_over_rounds(
    whole: Entry, budget: Privacy, cycle: Cycle, rounds: int, precision: float
) -> Entry:
    """Make a cycle's entry from that of the independent releases which cost as much.

    `precision` is the 1/σ² of each round's statistics, if `whole` includes any.
    """
    sigma = budget.noise_multiplier or whole.noise_multiplier * cycle.sensitivity(cycle.steps)

    def spent_after(done: int) -> float:
        so_far = cycle.releases(sigma, cycle.steps // rounds * done)
        if so_far.sample_rate < 1:
            return rdp.epsilon(*so_far, whole.delta, done * precision / 2)
        return gaussian.epsilon(
            (so_far.noise_multiplier**-2 + done * precision) ** -0.5, whole.delta
        )

    early = (min(spent_after(done), whole.epsilon) for done in range(1, rounds))
    return replace(
        whole,
        sample_rate=cycle.sample_rate,
        steps=cycle.steps,
        noise_multiplier=sigma,
        spent=(*early, whole.epsilon),
        trace=None,
        cycle=cycle,
    )


def stated_entry(
    budget: Privacy, event: Callable[[float], Any], releases: Entry, statistics: Entry | None = None
) -> Entry:
    """Give `releases` the σ at which `event(σ)`, with any statistics, just fills the budget.

    The event says nothing of a shorter run, so every round shows the ε of the whole.
    """
    _require_tight(budget)
    others = []
    if statistics:
        others.append(Releases(statistics.noise_multiplier, 1.0, statistics.steps).event())

    def term_at(sigma: float) -> Term:
        stated = _checked(event(sigma))
        term = _accounted(composed([stated, *others]), budget, releases.steps)
        return term._replace(event=stated)

    sigma = budget.noise_multiplier or calibration.search_sigma(
        lambda sigma: term_at(sigma).epsilon, budget.epsilon, 4.0, 4.0
    )
    if sigma is None:
        raise FlDpError(
            f"epsilon: no noise multiplier makes the mechanism's event spend {budget.epsilon:g}. "
            "Its ε must fall smoothly as the noise grows."
        )
    term = term_at(sigma)
    return replace(
        releases,
        noise_multiplier=sigma,
        delta=budget.delta,
        accountant=term.accountant,
        spent=(term.epsilon,) * len(releases.spent),
        stated=(term,),
    )


def _checked(event: Any) -> PlainEvent:
    from dp_accounting import DpEvent

    if not isinstance(event, DpEvent):
        raise FlDpError(
            f"WholeRun's function must return a dp_accounting event, and gave {event!r}."
        )
    return as_plain(event)


def _accounted(event: PlainEvent, budget: Privacy, steps: int) -> Term:
    """Return the event with its ε, from the disk cache if it has been worked out before."""
    arguments = event, budget.delta, budget.accountant == "rdp", steps
    key = digest(arguments, _ORDERS, version("dp-accounting"))
    epsilon, accountant, relation = remembered(f"events/{key}", lambda: _least_epsilon(*arguments))
    return Term(event, epsilon, budget.delta, accountant, relation)


def _least_epsilon(
    plain: PlainEvent, delta: float, prefers_rdp: bool, steps: int
) -> tuple[float, str, str]:
    """Return the least ε that the library proves for an event, its accountant and its relation."""
    import dp_accounting as library

    event = from_plain(plain)
    for name in _RELATIONS:
        relation = library.NeighboringRelation[name]
        by_rdp = library.rdp.RdpAccountant(_ORDERS, relation)
        coarse = library.pld.PLDAccountant(relation, _COARSE_GRID)
        has_rdp = by_rdp.supports(event)
        # Under REPLACE_ONE, PLD would double a sensitivity that is already a replaced row's.
        has_pld = coarse.supports(event) and name != "REPLACE_ONE"
        if not (has_rdp or has_pld):
            continue
        rough = float((by_rdp if has_rdp else coarse).compose(event).get_epsilon(delta))
        bounds = [(rough, "rdp" if has_rdp else "pld", name)]
        if has_pld and not (has_rdp and prefers_rdp) and 0 < rough < _LARGEST_FOR_PLD:
            fine = library.pld.PLDAccountant(relation, rough * min(1e-3, 0.03 / math.sqrt(steps)))
            bounds.append((float(fine.compose(event).get_epsilon(delta)), "pld", name))
        return min(bounds)
    raise FlDpError(f"No accountant of dp_accounting supports the mechanism's event, {event}.")
