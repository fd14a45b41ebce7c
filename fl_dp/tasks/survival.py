"""The target is the time to an event, or to the end of a row's follow-up.

Time is cut into intervals, and a model gives the log-odds of the event in each, for a row that has
reached it (a discrete-time hazard; Prentice and Gloeckler 1978, Gensheimer and Narasimhan 2019).
Unlike the Cox loss, a row's loss then depends on no other row, so it can be clipped.

With late entry or competing events, it gives cause-specific hazards that are constant within each
interval, and a risk is the cumulative incidence that follows from them.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.events import CENSORED, COMPETING, ENDINGS, EVENT
from fl_dp.data.quantities import read_quantity
from fl_dp.data.settings import listed
from fl_dp.errors import require
from fl_dp.evaluation.binned_pairs import Endings, binned_concordance
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.histograms import Axis, Counts, binned_axis, histogram_of, risk_edges
from fl_dp.evaluation.late_entry import LateRows
from fl_dp.evaluation.metric import Metric, horizons_among, values_of
from fl_dp.evaluation.metrics import LOSS
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE
from fl_dp.evaluation.tally import is_positive
from fl_dp.evaluation.times import C_INDEX, TimedRows, risk_name
from fl_dp.models.losses import HAZARD, CauseHazards, Hazard, sigmoid, softplus
from fl_dp.tasks.task import Coefficients, Effect, Task

_INTERVALS = 6
_FIRST_MOMENT = 1e-6  # in intervals; where an event at time 0 is put
_LEAST_HAZARD = 1e-300
_FEW_WHOLE_TIMES = 40  # up to this last end, many events tie if the times are whole numbers
_MOSTLY_WHOLE = 0.75  # the share of the events at whole times, from which all are taken to be


@dataclass(frozen=True)
class Survival(Task):
    """A row's targets are those of its loss, and then its time, label and any entry as read."""

    horizons: tuple[float, ...] = ()  # rising; a metric that names none is at the last
    ends: tuple[float, ...] = ()  # of the intervals; every horizon is one
    # Whether it also has one hazard for all the events that rule this one out.
    competing: bool = field(default=False, metadata={"neutral": True})
    # Where the first interval starts, if rows may enter late. Risks are of a row that got so far.
    origin: float | None = field(default=None, metadata={"neutral": True})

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
        "product of 1 / (1 + exp(output)) over the intervals so far. If `times.competing` is true, "
        "a second half of the outputs is for the competing events. With a and b the values of "
        "log(1 + exp(output)) in the two halves, an interval then adds a / (a + b) of the fall in "
        "exp(−sum of a + b so far) to the risk. The first interval starts at `times.origin`, or 0."
    )

    read = staticmethod(read_quantity)

    @property
    def loss(self) -> Hazard | CauseHazards:  # type: ignore[override]
        """`Hazard`, which the fused kernels have, wherever it is enough."""
        if self.competing or self.origin is not None:
            return CauseHazards(self._causes)
        return HAZARD

    @property
    def _causes(self) -> int:
        return 2 if self.competing else 1

    def configured(self, schema: Schema) -> Self:
        advice = "dataset.task=survival needs the column that says whether the event was seen."
        require(schema.event is not None, "dataset.event", "null", advice)
        origin = 0.0 if schema.enters_late else None
        task = replace(self, competing=bool(listed(schema.competing)), origin=origin)
        if schema.horizons is not None:
            task = replace(task, horizons=tuple(np.unique(schema.horizons).tolist()))
        return task

    def fitted(self, data: Dataset) -> "Survival":
        """The intervals cover most follow-ups.

        They grow longer, as events mostly grow rarer. With late entry they are even, since a short
        first one would have few rows at risk.
        """
        time = data.scale
        assert time
        origin = None if self.origin is None else self._origin_for(time)
        start, power = (0.0, 2) if origin is None else (origin, 1)
        horizons = self.horizons or (_after(start, time.centre - start),)
        longest = _rounded(min(time.high, time.centre + 2 * time.scale) - start)
        lengths = np.array(horizons) - start
        last = max(*lengths.tolist(), longest)
        even = np.linspace(0, 1, _INTERVALS + 1)[1:]  # in that root of time
        to_a_horizon = abs(even[:, None] - (lengths / last) ** (1 / power)).min(axis=1)
        kept = even[to_a_horizon >= even[0] / 2]  # a horizon replaces an end that is near it
        ends = {*horizons, *(_after(start, last * root**power) for root in kept)}
        return replace(self, horizons=horizons, ends=tuple(sorted(ends)), origin=origin)

    def _origin_for(self, time: Number) -> float:
        """Start at the lowest time if that lies far from 0, since no row tells of earlier risks."""
        if time.low <= time.scale / 2 or time.low >= min(self.horizons, default=math.inf):
            return 0.0
        step = 10.0 ** (math.floor(math.log10(time.scale)) - 1)
        return float(f"{math.floor(time.low / step) * step:.10g}")

    def encode(self, values: np.ndarray) -> np.ndarray:
        time, label = values[:, :2].T
        lasted = self._intervals_until(time)
        cause = np.where(time <= self.ends[-1], label, 0)
        if self.loss == HAZARD:
            lasted = np.where(cause, np.ceil(lasted).clip(min=1), lasted)
            return np.column_stack([lasted, cause, values])
        entered = np.zeros(len(values))
        if self.origin is not None:
            entered = self._intervals_until(values[:, 2])
        if self.origin:
            cause = np.where(time > self.origin, cause, 0)
        return np.column_stack([lasted.clip(min=_FIRST_MOMENT), cause, entered, values])

    def _intervals_until(self, times: np.ndarray) -> np.ndarray:
        return np.interp(times, [self.origin or 0, *self.ends], range(len(self.ends) + 1))

    def describe(self, data: Dataset) -> list[str]:
        labels = data.held_out.labels
        shares = f"{is_positive(labels).mean():.1%} had the event"
        if self.competing:
            shares += f" and {np.mean(labels == COMPETING):.1%} a competing one"
        horizons = ", ".join(f"{horizon:g}" for horizon in self.horizons)
        lines = [f"survival: {shares}; dataset.horizons is {horizons}"]
        if self.origin:
            lines.append(f"risks are for those who reach {self.origin:g} without an event")
        return lines

    def outputs(self, classes: Sequence[str]) -> int:
        return self._causes * len(self.ends)

    def link(self, scores: Array) -> Array:
        return self.loss.log_odds(scores)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        return scores, *self.loss.derivatives(scores, targets)

    def risks_by_time(self, scores: Array) -> dict[float, Array]:
        xp, odds = namespace(scores), cast(scores, "float64")
        if self.competing:
            hazards = CauseHazards(self._causes).by_cause(softplus(odds))
            total = hazards.sum(axis=-2).clip(min=_LEAST_HAZARD)
            ended_there = xp.exp(total - total.cumsum(-1)) * -xp.expm1(-total)
            risks = (ended_there * hazards[..., 0, :] / total).cumsum(-1)
        else:
            risks = 1 - xp.cumprod(sigmoid(-odds), -1)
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
        if self.origin:
            by_end = {risk_name(self.origin): 0 * risks[self.ends[0]], **by_end}
        return {"score": risks[self.horizons[-1]], **by_end}

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        if self.origin is None:
            return {"time": targets[:, -2]}
        return {"time": targets[:, -3], "entry": targets[:, -1].clip(min=self.origin)}

    def predicted_rows(self, columns: Mapping[str, Array], has_positive: bool) -> TimedRows:
        kind = LateRows if "entry" in columns else TimedRows
        return kind(columns, has_positive=True, horizons=self.horizons)

    def main_metrics(self, has_positive: bool) -> tuple[Metric, ...]:
        return C_INDEX, BRIER

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        risks = self.risks_by_time(scores)
        return {
            "risks": namespace(scores).stack([risks[horizon] for horizon in self.horizons], 1),
            LOSS: self.loss.of_log_odds(scores, held_out.targets).mean(axis=-1),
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
        if self.origin is not None:  # its pairs would need an axis of entries too
            return {}
        targets, kinds = rows.targets(0), 1 + self._causes
        lasted, cause = targets[:, :2].T
        with np.errstate(all="ignore"):
            whole_intervals = np.where(cause > 0, np.ceil(lasted) - 1, np.floor(lasted))
            survived = whole_intervals, len(self.ends) + 1
            risks = binned_axis(self.predict(outputs), risk_edges(bins))
            if self.ends[-1] <= _FEW_WHOLE_TIMES:  # an event at a whole time is one more kind
                is_whole = self.truth(targets)["time"] % 1 == 0
                cause = np.where((cause == EVENT) & is_whole, kinds, cause)
                kinds += 1
        return {"times": histogram_of(rows, outputs, survived, (cause, kinds), risks)}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        if "times" not in counts:
            return {}
        cells, kinds = counts["times"], 1 + self._causes
        in_intervals = cells[:-1]  # a row that outlasts them counts as censored
        at_whole_times = in_intervals[:, kinds:].sum(axis=1)
        endings = Endings(
            events=in_intervals[:, EVENT] + at_whole_times,
            censored=cells[:, CENSORED],
            competing=in_intervals[:, COMPETING:kinds].sum(axis=1),
        )
        is_whole = at_whole_times.sum() > _MOSTLY_WHOLE * abs(endings.events.sum())
        concordance = binned_concordance(endings, self.ends, is_whole)
        return {C_INDEX.name: float(np.clip(concordance, *C_INDEX.limits))}

    @classmethod
    def from_logged(cls, metrics: Collection[str]) -> Self:
        return cls(horizons=horizons_among(metrics, BRIER))

    def coefficients(
        self, weights: np.ndarray, biases: np.ndarray, about: Mapping[str, Any]
    ) -> Coefficients:
        titles = [
            f"log-odds of the {ending} from time {start:g} to {end:g}"
            for ending in ENDINGS[1 : 1 + self._causes]
            for start, end in pairwise([self.origin or 0, *self.ends])
        ]
        meaning = (
            "1 / (1 + exp(−sum)) is the chance of the event in an interval, once it is reached"
        )
        if self.competing:
            meaning += ", if the other kind of event could not happen"
        return Coefficients(weights, biases, titles, f"{meaning}.")

    def effect(
        self, weights: np.ndarray, target: str, classes: Sequence[str], has_positive: bool
    ) -> Effect:
        """It is the mean over the intervals, of the event itself and not of a competing one."""
        intervals = weights.shape[1] // self._causes
        return Effect("log-odds of the event", weights[:, :intervals].mean(axis=1))


def _after(start: float, length: float) -> float:
    """Return the time that lies a rounded length after `start`."""
    return float(f"{start + _rounded(length):.10g}")


def _rounded(time: float) -> float:
    return float(f"{time:.2g}")
