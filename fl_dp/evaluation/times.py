"""The metrics of predicted risks over time, allowing for censoring.

The concordance is Harrell's. The Brier score (Graf et al. 1999) and the calibration slope weigh
each row by one over its chance of still being followed, and the mean error is against the
Kaplan–Meier estimate. All assume that censoring does not depend on a row's risk.

A row with a competing event is known never to have the event. The estimate is then Aalen and
Johansen's, and the concordance takes such a row as followed for ever.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.events import CENSORED, COMPETING
from fl_dp.evaluation.metric import SHARE, Metric
from fl_dp.evaluation.rows import PredictedRows

_RISK_PREFIX = "risk at "


def risk_name(time: float) -> str:
    """Return the name of the column that has each row's risk by this time."""
    return f"{_RISK_PREFIX}{time:.10g}"


def is_followed(entries: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Whether each row was ever at risk: from time 0 itself, or else after its entry."""
    return (entries == 0) | (entries < times)


class LifeTable(NamedTuple):
    """The rows' distinct times, and at each the weight of some of the rows."""

    times: np.ndarray
    at_risk: np.ndarray
    events: np.ndarray
    endings: np.ndarray  # the events and the competing ones
    censored: np.ndarray

    @property
    def lasting(self) -> np.ndarray:
        """The chance of no event of any kind: before the first time, and after each time."""
        return _chance_of_lasting(self.endings, self.at_risk)

    @property
    def chance_by_weight(self) -> np.ndarray:
        """The chance of lasting until each time, for each unit of the weight at risk then."""
        return self.lasting[:-1] / np.where(self.at_risk > 0, self.at_risk, 1)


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

    @property
    def ended(self) -> np.ndarray:
        """Whether each row's follow-up ended in the event or in a competing one."""
        return self.labels != CENSORED

    @cached_property
    def outcome_weights(self) -> np.ndarray:
        """One over each row's chance of being followed so long, or 0 if it was censored earlier.

        Of an event and a censoring at one time, the event comes first. The weights are NaN where
        no row was followed as far as the horizon.
        """
        table, times = self.life_table, self["time"]
        followed = _chance_of_lasting(table.censored, table.at_risk - table.endings)
        chances = followed[np.searchsorted(table.times, np.minimum(times, self._horizon))]
        seen = self.ended | (times >= self._horizon)
        weights = seen / np.where(chances, chances, np.inf)  # only a row of no weight has no chance
        return weights if self.mean(weights) > 0.999 else np.full(len(self), np.nan)

    @property
    def observed(self) -> float:
        """The estimate of the risk by the horizon."""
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
        """Estimate the risk by each time as Aalen and Johansen do; NaN beyond the last follow-up.

        Without competing events, that is Kaplan and Meier's estimate.
        """
        table = self.life_table
        places = np.searchsorted(table.times, times, "right")
        risks = np.append(0, np.cumsum(table.chance_by_weight * table.events))[places]
        is_known = (times <= table.times.max(initial=-1)) | (table.lasting[places] == 0)
        return np.where(is_known, risks, np.nan)

    @property
    def _horizon(self) -> np.float32:
        """The last horizon, rounded as the rows' times are."""
        return np.float32(self.horizons[-1])

    @cached_property
    def life_table(self) -> LifeTable:
        """The weights of the rows that are at risk, and that end, at each of their times."""
        times, level = np.unique(self["time"], return_inverse=True)
        events, endings, censored = (
            np.bincount(level, self.weights * mask)
            for mask in (self.positive, self.ended, ~self.ended)
        )
        at_risk = (endings + censored)[::-1].cumsum()[::-1]
        return LifeTable(times, at_risk, events, endings, censored)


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
    """Two rows can be compared if one had its event while the other was being followed.

    A row that entered late is followed until its end, less until its entry. So it takes part once
    more, as if censored at its entry, and those pairs are subtracted.
    """

    pooled_as_log_odds = True  # Snell et al. 2018

    def value(self, rows: PredictedRows) -> float:
        if not len(rows):
            return np.nan
        marks = _Marks.of(rows)
        comparable, concordant = marks.as_the_earlier(rows) @ rows.weights[marks.rows]
        return concordant / (comparable or np.nan)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        marks = _Marks.of(rows)
        backwards = marks.order.max() - marks.order, marks.ranks.max() - marks.ranks
        as_the_later = _count_later(*backwards, np.ones_like(marks.events), marks.events)
        counts = marks.as_the_earlier(rows) + marks.signs * as_the_later
        comparable, concordant = (np.bincount(marks.rows, count) for count in counts)
        total = comparable.sum() or np.nan  # which has each pair twice
        return 2 * (concordant - concordant.sum() / total * comparable) / total


class _Marks(NamedTuple):
    """The end of each row's follow-up, and then each late entry."""

    rows: np.ndarray  # the index of each mark's row
    signs: np.ndarray  # 1 for an end, and -1 for an entry
    events: np.ndarray  # whether each is the event
    order: np.ndarray  # by time, with an event before anything else at the same time
    ranks: np.ndarray  # of the rows' scores

    @classmethod
    def of(cls, rows: PredictedRows) -> "_Marks":
        entries = rows.columns.get("entry", np.zeros(len(rows)))
        followed = np.flatnonzero(is_followed(entries, rows["time"]))
        ends = np.where(rows.labels == COMPETING, np.inf, rows["time"])
        late = followed[entries[followed] > 0]
        indices = np.append(np.arange(len(rows)), late)
        signs, events = np.zeros(len(indices)), np.zeros(len(indices), bool)
        signs[followed], signs[len(rows) :] = 1, -1
        events[followed] = rows.positive[followed]
        order = 2 * np.unique(np.append(ends, entries[late]), return_inverse=True)[1] + ~events
        return cls(indices, signs, events, order, rows.ranks[indices])

    def as_the_earlier(self, rows: PredictedRows) -> np.ndarray:
        """Count the pairs in which a mark's event came first, and those where it ranks higher."""
        weights = self.signs * rows.weights[self.rows]
        uneven = None if (weights == 1).all() else weights
        return _count_later(self.order, self.ranks, self.events, np.ones_like(self.events), uneven)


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
