"""The metrics' view of rows that were followed only from some time on.

Such rows are no sample of the population at time 0: those who had an event early are missing, and
one person may have several rows. So every mean is over the outcomes that were seen, each weighed by
the chance that the product-limit estimate gives it. That assumes that neither entry nor censoring
depends on a row's risk.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fl_dp.arrays import Array
from fl_dp.evaluation.times import LifeTable, TimedRows, is_followed


@dataclass(frozen=True, eq=False)
class LateRows(TimedRows):
    """Rows that were at risk after their `entry`, and until their `time`."""

    @cached_property
    def life_table(self) -> LifeTable:
        """The life table in which a row is at risk only after its entry."""
        weights = self.weights * self._followed
        table = TimedRows(self.columns, uneven_weights=weights).life_table
        entering = np.bincount(self._first_at_risk(table.times), weights, len(table.times) + 1)
        yet_to_enter = entering[:0:-1].cumsum()[::-1]
        return table._replace(at_risk=table.at_risk - yet_to_enter)

    @cached_property
    def outcome_weights(self) -> np.ndarray:
        """The number of rows that each outcome stands for, or 0 where none was seen.

        The weights are NaN where some would last to the horizon, and no row was followed there.
        """
        table = self.life_table
        lasting = table.lasting[np.searchsorted(table.times, self._horizon, "right")]
        lasted = self.weights @ self._lasted
        chances = self._ended_by_horizon * table.chance_by_weight[self._places]
        chances += self._lasted * lasting / (lasted or 1)
        if self.weights @ chances > 0.999:
            return chances * self.weights.sum()
        return np.full(len(self), np.nan)

    def expected(self, predictions: Array) -> Array:
        return self.mean(self.outcome_weights * predictions)

    @property
    def influence_on_mean_error(self) -> np.ndarray:
        return self.influence_on_outcome_mean(self.errors)

    def influence_on_outcome_mean(self, values: np.ndarray) -> np.ndarray:
        """This allows for each row's part in the weights, which is large where few are at risk.

        At each time, the rows at risk decide how much of the mean comes from those who end then,
        and how much from later outcomes.
        """
        table, chances = self.life_table, self.outcome_weights / len(self)
        size = len(table.times)
        places = np.where(self._lasted, size, self._places)  # the horizon comes after every time
        chance, total = (
            np.bincount(places, part, size + 1)[::-1].cumsum()[::-1]
            for part in (chances, chances * values)
        )
        onward = total / np.where(chance > 0, chance, 1)  # the mean of the outcomes from then on
        by_time = np.append(0, np.cumsum(table.chance_by_weight * (onward[:-1] - onward[1:])))
        while_at_risk = by_time[self._places + 1] - by_time[self._first_at_risk(table.times)]
        own_outcome = chances * (values - onward[np.minimum(places + 1, size)])
        return own_outcome - self._followed * while_at_risk

    @cached_property
    def _followed(self) -> np.ndarray:
        return is_followed(self["entry"], self["time"])

    @cached_property
    def _places(self) -> np.ndarray:
        """The place of each row's time in the life table."""
        return self.life_table.times.searchsorted(np.asarray(self["time"]))

    def _first_at_risk(self, times: np.ndarray) -> np.ndarray:
        """Return the place of the first of these rising times at which each row had entered."""
        return np.where(self["entry"] > 0, np.searchsorted(times, self["entry"], "right"), 0)

    @cached_property
    def _ended_by_horizon(self) -> np.ndarray:
        return self._followed & self.ended & (self["time"] <= self._horizon)

    @cached_property
    def _lasted(self) -> np.ndarray:
        """Whether each row was at risk at the horizon, and had no event by then."""
        at_risk = (self["entry"] < self._horizon) & (self["time"] >= self._horizon)
        return at_risk & ~self._ended_by_horizon
