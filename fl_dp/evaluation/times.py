"""The metrics of predicted risks over time, allowing for censoring.

The concordance is Harrell's. The Brier score (Graf et al. 1999) and the calibration slope weigh
each row by one over its chance of still being followed, and the mean error is against the
Kaplan–Meier estimate. All assume that censoring does not depend on a row's risk.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fl_dp.arrays import Array
from fl_dp.evaluation.metric import SHARE, Metric
from fl_dp.evaluation.rows import PredictedRows

_RISK_PREFIX = "risk at "


def risk_name(time: float) -> str:
    """Return the name of the column that has each row's risk by this time."""
    return f"{_RISK_PREFIX}{time:.10g}"


@dataclass(frozen=True, eq=False)
class TimedRows(PredictedRows):
    """Rows that were followed until their `time`, when those that are positive had the event.

    A row's `score` is its risk by the last of the `horizons`.
    """

    horizons: tuple[float, ...] = ()

    @property
    def outcomes(self) -> np.ndarray:
        """Whether each row had the event by the horizon."""
        return self.positive & (self["time"] <= self._horizon)

    @cached_property
    def outcome_weights(self) -> np.ndarray:
        """One over each row's chance of being followed so long, or 0 if it was censored earlier.

        Of an event and a censoring at one time, the event comes first. The weights are NaN where
        no row was followed as far as the horizon.
        """
        times, at_risk, events, censored = self._life_table
        followed = _chance_of_lasting(censored, at_risk - events)
        chances = followed[np.searchsorted(times, np.minimum(self["time"], self._horizon))]
        seen = self.outcomes | (self["time"] >= self._horizon)
        weights = seen / np.where(chances, chances, np.inf)  # only a row of no weight has no chance
        return weights if self.mean(weights) > 0.999 else np.full(len(self), np.nan)

    @property
    def observed(self) -> float:
        """The Kaplan–Meier estimate of the risk by the horizon."""
        return float(self.observed_by(self._horizon))

    @property
    def by_horizon(self) -> dict[float, PredictedRows]:
        *earlier, last = self.horizons
        rows: dict[float, PredictedRows] = {}
        for horizon in earlier:
            columns = {**self.columns, "score": self[risk_name(horizon)]}
            rows[horizon] = replace(self, columns=columns, horizons=(horizon,))
        return rows | {last: self}

    @property
    def risks_by_time(self) -> dict[float, np.ndarray]:
        names = (name for name in self.columns if name.startswith(_RISK_PREFIX))
        return {float(name.removeprefix(_RISK_PREFIX)): self[name] for name in names}

    def observed_by(self, times: Array) -> np.ndarray:
        """Estimate the risk by each time as Kaplan and Meier do; NaN beyond the last follow-up."""
        distinct, at_risk, events, _ = self._life_table
        risks = 1 - _chance_of_lasting(events, at_risk)[np.searchsorted(distinct, times, "right")]
        return np.where((times <= distinct.max(initial=-1)) | (risks == 1), risks, np.nan)

    @property
    def _horizon(self) -> np.float32:
        """The last horizon, rounded as the rows' times are."""
        return np.float32(self.horizons[-1])

    @cached_property
    def _life_table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The distinct times, and at each the weight at risk, of the events and of the censored."""
        times, level = np.unique(self["time"], return_inverse=True)
        events = np.bincount(level, self.weights * self.positive)
        censored = np.bincount(level, self.weights * ~self.positive)
        return times, (events + censored)[::-1].cumsum()[::-1], events, censored


def _chance_of_lasting(leaving: np.ndarray, at_risk: np.ndarray) -> np.ndarray:
    """Return the product-limit estimate before the first time, and after each time."""
    return np.append(1, np.cumprod(1 - leaving / np.where(at_risk > 0, at_risk, 1)))


def _count_later(
    order: np.ndarray,
    ranks: np.ndarray,
    earlier: np.ndarray,
    later: np.ndarray,
    weights: np.ndarray | None = None,
) -> np.ndarray:
    """Count for each `earlier` row the `later` rows that follow it, and those that rank lower too.

    Both are masks. The result is (2, rows), and a tie in rank counts half. It compares the halves
    of ever larger spans of the order, as a merge sort does.
    """
    counts, size = np.zeros((2, len(order))), ranks.max() + 1
    for bit in range(int(order.max()).bit_length()):
        span = order >> bit
        keys, in_first_half = (span * size + ranks)[later], earlier & (span % 2 == 0)
        second_half, rank = (span[in_first_half] + 1) * size, ranks[in_first_half]
        rising = np.sort(keys)
        places = [np.searchsorted(rising, second_half + step) for step in (0, rank, rank + 1, size)]
        if weights is not None:
            weight_before = np.append(0, weights[later][np.argsort(keys)].cumsum())
            places = [weight_before[place] for place in places]
        start, low, high, end = places
        counts[:, in_first_half] += end - start, (low + high) / 2 - start
    return counts


class _Concordance(Metric):
    """Two rows can be compared if one had its event before the other's follow-up ended."""

    pooled_as_log_odds = True  # Snell et al. 2018

    def value(self, rows: PredictedRows) -> float:
        if not len(rows):
            return np.nan
        comparable, concordant = self._as_the_earlier(rows, self._order(rows)) @ rows.weights
        return concordant / (comparable or np.nan)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        order, everyone = self._order(rows), np.ones(len(rows), bool)
        backwards = order.max() - order, rows.ranks.max() - rows.ranks
        as_the_later = _count_later(*backwards, everyone, rows.positive)
        comparable, concordant = self._as_the_earlier(rows, order) + as_the_later
        total = comparable.sum() or np.nan  # which has each pair twice
        return 2 * (concordant - concordant.sum() / total * comparable) / total

    def _order(self, rows: PredictedRows) -> np.ndarray:
        """Number the rows by their time, with an event before a censoring at the same time."""
        return 2 * np.unique(rows["time"], return_inverse=True)[1] + ~rows.positive

    def _as_the_earlier(self, rows: PredictedRows, order: np.ndarray) -> np.ndarray:
        """Count the pairs in which each row's event came first, and those where it ranks higher."""
        everyone = np.ones(len(rows), bool)
        return _count_later(order, rows.ranks, rows.positive, everyone, rows.uneven_weights)


C_INDEX = _Concordance(
    "c_index",
    "C-index",
    "higher",
    "The chance that the row whose event came first had the higher risk. Higher is better.",
    SHARE,
    by_group="fairness/c_index",
    heading="C-index",
    figure="utility",
    listed_in=("cost", "real sites"),
)
