"""What a budget still allows for rows from which a schema was estimated.

A schema's counts are one Gaussian release, and its thresholds cost a further δ. Later Gaussian
releases of the same rows are composed jointly with the first part, at the δ that the second leaves.
"""

import math
from dataclasses import replace

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost, jointly
from fl_dp.accounting.entry import Entry

SCHEMA = "schema"  # the purpose of a schema's entry


def entry_after(schema: Entry | None, epsilon: float, delta: float) -> Entry:
    """Calibrate one Gaussian release that spends (ε, δ) together with the schema, if there is one.

    The entry's ε and δ include the schema's. It raises ValueError if the schema left nothing.
    """
    from fl_dp.accounting.gaussian import multiplier

    if schema is None:
        return Entry(1.0, 1, multiplier(epsilon, delta), delta, "gaussian", (epsilon,))
    precision = multiplier(epsilon, delta - schema.threshold_delta) ** -2
    left = precision - schema.noise_multiplier**-2
    if left <= 1e-6 * precision:
        raise ValueError("the schema has spent the whole budget of these rows")
    entry = Entry(1.0, 1, 1 / math.sqrt(left), delta, "gaussian", (epsilon,))
    return replace(entry, covers=(SCHEMA,))


def joint_entries_after(
    schema: Entry | None, budget: Privacy, share: float, cost: Cost, training: Entry
) -> tuple[Entry, Entry] | None:
    """Do as `costs.jointly` for a cost whose entry is `training`, on rows that a schema has read.

    The schema's precision, 1/σ², is added to that of the statistics, whose `share` may be 0.
    """
    from fl_dp.accounting import gaussian, rdp
    from fl_dp.accounting.calibration import gaussian_rounds

    if schema is None:
        return jointly(cost, training, budget, share)
    if not training.releases:
        return None
    delta = budget.delta - schema.threshold_delta
    of_rest = gaussian.multiplier(budget.epsilon * (1 - share), delta) ** -2
    of_statistics = gaussian.multiplier(budget.epsilon, delta) ** -2 - of_rest
    of_schema = schema.noise_multiplier**-2
    together = 1 - gaussian.epsilon((of_rest - of_schema) ** -0.5, delta) / budget.epsilon
    # A little more is set aside, so that the solvers' errors cannot leave the schema uncovered.
    together *= 1 + 1e-5
    if not (joint := jointly(cost, training, replace(budget, delta=delta), together)):
        return None
    # The schema is spent before the first round, so every round's ε has all of it.
    rounds, last = len(training.spent), joint[0].epsilon
    rho = (of_schema + of_statistics) / 2
    early = [rdp.epsilon(*joint[0].releases_in(done), delta, rho) for done in range(1, rounds)]
    spent = (*(min(bound, last) for bound in early), last)
    statistics = Entry.unused()
    if share:
        statistics = gaussian_rounds(math.sqrt(rounds / of_statistics), budget.delta, rounds)
    return replace(joint[0], delta=budget.delta, spent=spent, trace=None), statistics
