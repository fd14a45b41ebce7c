"""A decision's thresholds, chosen on the validation rows or on one noisy histogram of them.

With `decision.private=true`, the decision never sees those rows. It gets the counts of group, label
and score, at the least ε of any client. No client holds the rows, so training keeps its whole
budget.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import Array, beside, fetch
from fl_dp.evaluation.decision import log_odds
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.federated.plan import THRESHOLDS, THRESHOLDS_ON_THE_WAY
from fl_dp.federated.run import Run
from fl_dp.gate.client import SERVER
from fl_dp.gate.private_sum import noise_std
from fl_dp.gate.query import Arrays, Axis, Histogram, Public
from fl_dp.gate.rows import FixedRows, ScoredRows
from fl_dp.gate.sums import sensitivity_of


@dataclass(frozen=True, eq=False)
class CountsAroundCuts(Histogram):
    """The rows whose log-odds lie below, between and above the cuts, as (groups, label, bins)."""

    cuts: np.ndarray
    by_group: bool
    purpose: str = THRESHOLDS

    key = "decision"

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """Without `by_group`, all rows are counted as one group."""
        groups = (rows.groups, rows.group_count) if self.by_group else (0 * rows.groups, 1)
        odds = np.nan_to_num(log_odds(rows.scores).astype(float))
        return groups, (rows.labels, 2), (np.searchsorted(self.cuts, odds), len(self.cuts) + 1)


def choose(run: Run, outputs: Array, validation: HeldOut) -> dict[str, Array]:
    """What the run's decision chooses in this round, for outputs of (models, rows, outputs).

    With noise there is one model, and this waits for the device.
    """
    decision, entry = run.job.decision, run.plan.ledger.find(THRESHOLDS)
    if not entry:
        return decision.choose(outputs, validation)
    rows, number = validation.on_host, run.rounds_done + 1
    columns = {"labels": rows.labels, "groups": rows.groups, "scores": fetch(outputs[0])}
    scored = ScoredRows(columns.__getitem__, len(rows), run.data.privileged, len(run.data.groups))
    repeated = ~np.asarray(run.data.validation_firsts) if entry.unit == "person" else None
    run.simulation.gate.hold("validation", FixedRows(SERVER, scored, blank=repeated))

    purpose = THRESHOLDS if number == run.job.rounds else THRESHOLDS_ON_THE_WAY
    query = CountsAroundCuts(decision.cuts, decision.by_group, purpose)
    counts = nearest_counts(run.clients.ask(query, Public(number)).total)
    chosen = decision.choose_from_counts(counts, validation.group_names)
    return {name: beside(outputs, np.array([value])) for name, value in chosen.items()}


def noise_in_a_count(run: Run) -> float:
    """The standard deviation of the noise in each count, or 0 if the rows are read exactly."""
    if not (entry := run.plan.ledger.find(THRESHOLDS)):
        return 0.0
    query = CountsAroundCuts(run.job.decision.cuts, run.job.decision.by_group)
    return noise_std(entry, sensitivity_of(query, run.job.mechanism.neighbours), 1.0, True)


def nearest_counts(noisy: np.ndarray) -> np.ndarray:
    """The counts that are not negative, and whose running sums are nearest to the noisy ones'."""
    from scipy.optimize import isotonic_regression

    rising = np.apply_along_axis(lambda sums: isotonic_regression(sums).x, -1, noisy.cumsum(-1))
    return np.diff(rising.clip(min=0), prepend=0)
