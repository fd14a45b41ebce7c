"""The target is the time to an event, or to the end of a row's follow-up.

Time is cut into intervals, and a model gives the log-odds of the event in each, for a row that has
reached it (a discrete-time hazard; Prentice and Gloeckler 1978, Gensheimer and Narasimhan 2019).
Unlike the Cox loss, a row's loss then depends on no other row, so it can be clipped.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.quantities import read_quantity
from fl_dp.errors import require
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.histograms import (
    Axis,
    Counts,
    binned_axis,
    estimates_from,
    histogram_of,
    middles,
    risk_edges,
)
from fl_dp.evaluation.metric import Metric, horizons_among, values_of
from fl_dp.evaluation.metrics import LOSS
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE
from fl_dp.evaluation.tally import is_positive
from fl_dp.evaluation.times import C_INDEX, TimedRows, risk_name
from fl_dp.models.losses import HAZARD, sigmoid
from fl_dp.tasks.task import Coefficients, Effect, Task

_INTERVALS = 6


@dataclass(frozen=True)
class Survival(Task):
    """A row's targets are those of `Hazard`, and then its time and event as they were read."""

    horizons: tuple[float, ...] = ()  # rising; a metric that names none is at the last
    ends: tuple[float, ...] = ()  # of the intervals; every horizon is one

    loss: ClassVar = HAZARD
    predicts_risks: ClassVar = True
    unused_settings: ClassVar = ("favourable",)
    derivative_bounds: ClassVar = 1.25, 0.4
    metrics: ClassVar = BRIER, C_INDEX, SLOPE, MEAN_ERROR
    headline: ClassVar = C_INDEX.name
    gives: ClassVar = "risks over time"
    export_key: ClassVar = "times"
    export_rule: ClassVar = (
        "Each output is the log-odds of the event in the interval up to the same place in "
        "`times.ends`, for a row that has reached that interval. The risk by an end is 1 less the "
        "product of 1 / (1 + exp(output)) over the intervals so far."
    )

    read = staticmethod(read_quantity)

    def configured(self, schema: Schema) -> Self:
        advice = "dataset.task=survival needs the column that says whether the event was seen."
        require(schema.event is not None, "dataset.event", "null", advice)
        if schema.horizons is None:
            return self
        return replace(self, horizons=tuple(np.unique(schema.horizons).tolist()))

    def fitted(self, data: Dataset) -> "Survival":
        """The intervals grow longer, as events mostly grow rarer. They cover most follow-ups."""
        time = data.scale
        assert time
        horizons = self.horizons or (_rounded(time.centre),)
        last = max(*horizons, _rounded(min(time.high, time.centre + 2 * time.scale)))
        even = np.linspace(0, 1, _INTERVALS + 1)[1:]  # in the square root of time
        to_a_horizon = abs(even[:, None] - np.sqrt(np.array(horizons) / last)).min(axis=1)
        kept = even[to_a_horizon >= even[0] / 2]  # a horizon replaces an end that is near it
        ends = {*horizons, *(_rounded(last * root**2) for root in kept)}
        return replace(self, horizons=horizons, ends=tuple(sorted(ends)))

    def encode(self, values: np.ndarray) -> np.ndarray:
        time, event = values.T
        lasted: Array = np.interp(time, [0, *self.ends], range(len(self.ends) + 1))
        event_inside = np.where(time <= self.ends[-1], event, 0)
        lasted = np.where(event_inside, np.ceil(lasted).clip(min=1), lasted)
        return np.column_stack([lasted, event_inside, time, event])

    def describe(self, data: Dataset) -> list[str]:
        horizons = ", ".join(f"{horizon:g}" for horizon in self.horizons)
        with_event = is_positive(data.held_out.labels).mean()
        return [f"survival: {with_event:.1%} had the event; dataset.horizons is {horizons}"]

    def outputs(self, classes: Sequence[str]) -> int:
        return len(self.ends)

    def link(self, scores: Array) -> Array:
        return HAZARD.log_odds(scores)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        hazards = sigmoid(scores)
        exposed, events = HAZARD.exposure(scores, targets)
        return scores, exposed * hazards - events, exposed * hazards * (1 - hazards)

    def risks_by_time(self, scores: Array) -> dict[float, Array]:
        risks = 1 - namespace(scores).cumprod(sigmoid(-cast(scores, "float64")), -1)
        return {end: risks[..., index] for index, end in enumerate(self.ends)}

    @property
    def last_horizon(self) -> float | None:
        return self.horizons[-1] if self.horizons else None

    def predict(self, scores: Array) -> Array:
        """A prediction is the risk by the last horizon."""
        return self.risks_by_time(scores)[self.horizons[-1]]

    def columns(self, scores: Array) -> dict[str, Array]:
        risks = self.risks_by_time(scores)
        by_end = {risk_name(end): risks[end] for end in self.ends}
        return {"score": risks[self.horizons[-1]], **by_end}

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        return {"time": targets[:, 2]}

    def predicted_rows(self, columns: Mapping[str, Array], has_positive: bool) -> TimedRows:
        return TimedRows(columns, has_positive=True, horizons=self.horizons)

    def main_metrics(self, has_positive: bool) -> tuple[Metric, ...]:
        return C_INDEX, BRIER

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        risks = self.risks_by_time(scores)
        return {
            "risks": namespace(scores).stack([risks[horizon] for horizon in self.horizons], 1),
            LOSS: HAZARD.of_log_odds(scores, held_out.targets).mean(axis=-1),
        }

    def measure(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        risks = dict(zip(map(risk_name, self.horizons), summary["risks"], strict=True))
        columns = held_out.true_columns | risks | {"score": summary["risks"][-1]}
        rows = self.predicted_rows(columns, True)
        values = values_of(self.metrics, rows, held_out.indices_by_group)
        return super().measure(summary, held_out) | {name: float(values[name]) for name in values}

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        lasted, event = rows.targets(0)[:, :2].T
        with np.errstate(all="ignore"):
            survived = np.floor(lasted) - event, len(self.ends) + 1  # whole intervals
            risks = binned_axis(self.predict(outputs), risk_edges(bins))
        return {"times": histogram_of(rows, outputs, survived, (event, 2), risks)}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        cells = counts["times"]
        survived, event, bins = np.indices(cells.shape).reshape(3, -1)
        # An event is compared only with rows that survived its interval, so it counts as the later
        # of the two where a row was censored in the same one.
        times = survived + event / 2
        risks = middles(risk_edges(cells.shape[2]))[bins]
        rows = self.predicted_rows({"time": times, "label": event, "score": risks}, True)
        return estimates_from(rows.reweighted(cells.ravel()), C_INDEX)

    @classmethod
    def from_logged(cls, metrics: Collection[str]) -> Self:
        return cls(horizons=horizons_among(metrics, BRIER))

    def coefficients(
        self, weights: np.ndarray, biases: np.ndarray, about: Mapping[str, Any]
    ) -> Coefficients:
        titles = [
            f"log-odds of the event from time {start:g} to {end:g}"
            for start, end in pairwise([0, *self.ends])
        ]
        meaning = (
            "1 / (1 + exp(−sum)) is the chance of the event in an interval, once it is reached."
        )
        return Coefficients(weights, biases, titles, meaning)

    def effect(
        self, weights: np.ndarray, target: str, classes: Sequence[str], has_positive: bool
    ) -> Effect:
        """It is the mean over the intervals."""
        return Effect("log-odds of the event", weights.mean(axis=1))


def _rounded(time: float) -> float:
    return float(f"{time:.2g}")
