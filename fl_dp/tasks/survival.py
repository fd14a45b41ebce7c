"""The target is the time to an event, or to the end of a row's follow-up.

Time is cut into intervals, and a model gives the log-odds of the event in each, for a row that has
reached it (a discrete-time hazard; Prentice and Gloeckler 1978, Gensheimer and Narasimhan 2019).
Unlike the Cox loss, a row's loss then depends on no other row, so it can be clipped.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.quantities import read_quantity
from fl_dp.evaluation.histograms import Axis, Counts, binned_axis, histogram_of, risk_edges
from fl_dp.evaluation.ranking import pairs_above
from fl_dp.evaluation.times import Times, risk_name
from fl_dp.models.losses import HAZARD, sigmoid
from fl_dp.tasks.task import Task

_INTERVALS = 6


@dataclass(frozen=True)
class Survival(Task):
    """A row's targets are those of `Hazard`, and then its time and event as they were read."""

    horizons: tuple[float, ...] = ()  # rising
    ends: tuple[float, ...] = ()  # of the intervals; every horizon is one

    loss: ClassVar = HAZARD
    evaluator: ClassVar = Times()
    headline: ClassVar = "c_index"
    derivative_bounds: ClassVar = 1.25, 0.4

    read = staticmethod(read_quantity)

    def fitted(self, data: Dataset) -> "Survival":
        """The intervals grow longer, as events mostly grow rarer. They cover most follow-ups."""
        time = data.scale
        assert time
        horizons = self.horizons or (_rounded(time.centre),)
        last = max(*horizons, _rounded(min(time.high, time.centre + 2 * time.scale)))
        even = np.linspace(0, 1, _INTERVALS + 1)[1:]
        near = abs(even[:, None] - np.sqrt(np.array(horizons) / last)).min(axis=1) < even[0] / 2
        ends = {*horizons, *(_rounded(last * place**2) for place in even[~near])}
        return replace(self, horizons=horizons, ends=tuple(sorted(ends)))

    def encode(self, values: np.ndarray) -> np.ndarray:
        time, event = values.T
        lasted: Array = np.interp(time, [0, *self.ends], range(len(self.ends) + 1))
        event_inside = event * (time <= self.ends[-1])
        lasted = np.where(event_inside, np.ceil(lasted).clip(min=1), lasted)
        return np.column_stack([lasted, event_inside, time, event])

    def outputs(self, classes: Sequence[str]) -> int:
        return len(self.ends)

    def link(self, scores: Array) -> Array:
        return HAZARD.log_odds(scores)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        hazards, (exposed, events) = sigmoid(scores), HAZARD.exposure(scores, targets)
        return scores, exposed * hazards - events, exposed * hazards * (1 - hazards)

    def risks(self, scores: Array) -> Array:
        """The chance of the event by the end of each interval."""
        return 1 - namespace(scores).cumprod(sigmoid(-cast(scores, "float64")), -1)

    def predict(self, scores: Array) -> Array:
        """The risk by the last horizon."""
        return self.risks(scores)[..., self.ends.index(self.horizons[-1])]

    def columns(self, scores: Array) -> dict[str, Array]:
        risks = self.risks(scores)
        by_end = {risk_name(end): risks[..., place] for place, end in enumerate(self.ends)}
        return super().columns(scores) | by_end

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        return {"time": targets[:, 2]}

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        lasted, event = rows.targets(0)[:, :2].T
        with np.errstate(all="ignore"):
            survived = np.floor(lasted) - event, len(self.ends) + 1  # whole intervals
            risks = binned_axis(self.predict(outputs), risk_edges(bins))
        return {"times": histogram_of(rows, outputs, survived, (event, 2), risks)}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        events, everyone = counts["times"][:, 1], counts["times"].sum(axis=1)
        later = everyone[::-1].cumsum(axis=0)[::-1] - everyone
        ordered = sum(pairs_above(*both) for both in zip(events, later, strict=True))
        return {"c_index": np.clip(ordered / (events.sum(axis=1) @ later.sum(axis=1)), 0, 1)}


def _rounded(time: float) -> float:
    return float(f"{time:.2g}")
