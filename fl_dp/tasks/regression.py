"""The target is a quantity. A model learns it standardised, and is scored in its own units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.quantities import read_quantity
from fl_dp.evaluation.errors import LINEAR_SLOPE, MAE, MAE_DIFFERENCE, MSE, R2, QuantityRows
from fl_dp.evaluation.fairness import gap
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.histograms import (
    Axis,
    Counts,
    binned_axis,
    estimates_from,
    histogram_of,
    middles,
)
from fl_dp.evaluation.metric import Metric, values_of
from fl_dp.evaluation.risks import MEAN_ERROR
from fl_dp.models.losses import SQUARED_ERROR
from fl_dp.tasks.task import Coefficients, Effect, Task


@dataclass(frozen=True)
class Regression(Task):
    """A row's targets are its standardised value, and then the value itself."""

    centre: float = 0.0
    scale: float = 1.0

    loss: ClassVar = SQUARED_ERROR
    unused_settings: ClassVar = *Task.unused_settings, "favourable", "positive"
    derivative_bounds: ClassVar = 4.0, 1.0
    metrics: ClassVar = MSE, MAE, R2, LINEAR_SLOPE, MEAN_ERROR
    headline: ClassVar = MSE.name
    export_key: ClassVar = "quantity"
    export_rule: ClassVar = (
        "The prediction is `quantity.centre` + `quantity.scale` times the output."
    )

    read = staticmethod(read_quantity)

    def fitted(self, data: Dataset) -> "Regression":
        assert data.scale
        return Regression(data.scale.centre, data.scale.scale)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.column_stack([(values - self.centre) / self.scale, values])

    def describe(self, data: Dataset) -> list[str]:
        return [f"regression: the centre is {self.centre:.4g} and the scale {self.scale:.3g}"]

    def outputs(self, classes: Sequence[str]) -> int:
        return 1

    def most_rate(self, squared_norm: float, linear: bool) -> float:
        """A linear model's curvature is up to a row's squared norm, and a rate of 2 over that
        diverges. Hidden layers start with less curvature."""
        return min((1.5 if linear else 6) / squared_norm, 0.25)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        return scores, self.loss.slope(scores, targets), namespace(scores).ones_like(scores)

    def predict(self, scores: Array) -> Array:
        return self.centre + self.scale * cast(scores[..., 0], "float64")

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        return {"target": targets[:, 1]}

    def predicted_rows(self, columns: Mapping[str, Array], has_positive: bool) -> QuantityRows:
        return QuantityRows({**columns, "target": cast(columns["target"], "float64")})

    def main_metrics(self, has_positive: bool) -> tuple[Metric, ...]:
        return MSE, MAE

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        rows = self.predicted_rows({"score": predictions, **self.truth(held_out.targets)}, False)
        members = (indices for indices, _ in held_out.rows_of_group)
        groups = dict(zip(held_out.group_names, members, strict=True))
        values = values_of(self.metrics, rows, groups)
        stacked = namespace(scores).stack([values[name] for name in self._names(held_out)], 1)
        return super().summarise(scores, predictions, held_out) | {"metrics": stacked}

    def measure(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        metrics = dict(zip(self._names(held_out), summary["metrics"].tolist(), strict=True))
        if errors := [metrics[f"{MAE.by_group}/{group}"] for group in held_out.group_names]:
            metrics[MAE_DIFFERENCE.name] = float(gap(np.array(errors)))
        return metrics | super().measure(summary, held_out)

    def _names(self, held_out: HeldOut) -> list[str]:
        """Name the values in a summary, which travel from the device as one array."""
        families = [metric.by_group for metric in self.metrics if metric.by_group]
        of_groups = [f"{family}/{group}" for family in families for group in held_out.group_names]
        return [metric.name for metric in self.metrics] + of_groups

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        targets = rows.targets(1)[:, 0]
        with np.errstate(all="ignore"):
            distances = abs(outputs[:, 0] - targets)
        return {
            "errors": histogram_of(rows, outputs, binned_axis(distances, _distance_edges(bins))),
            "targets": histogram_of(rows, outputs, binned_axis(targets, _target_edges(bins))),
        }

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        """No metric here depends on which error goes with which target, so each goes with each."""
        bins = len(counts["errors"])
        distances, targets = np.meshgrid(
            middles(_distance_edges(bins)), middles(_target_edges(bins))
        )
        columns = {"target": targets, "score": targets + distances}
        rows = QuantityRows({name: self.scale * cells.ravel() for name, cells in columns.items()})
        weights = np.outer(counts["targets"], counts["errors"]).ravel()
        return estimates_from(rows.reweighted(weights), MSE, MAE, R2)

    def coefficients(
        self, weights: np.ndarray, biases: np.ndarray, about: Mapping[str, Any]
    ) -> Coefficients:
        intercepts, title = biases * self.scale + self.centre, f"effect on {about['target']}"
        return Coefficients(weights * self.scale, intercepts, [title], "The sum is the prediction.")

    def effect(
        self, weights: np.ndarray, target: str, classes: Sequence[str], has_positive: bool
    ) -> Effect:
        return Effect(f"effect on {target}", weights[:, 0] * self.scale)


def _distance_edges(bins: int) -> np.ndarray:
    """Return edges for the standardised absolute errors. The bins are narrowest near zero."""
    return 3 * np.linspace(0, 1, bins + 1) ** 2


def _target_edges(bins: int) -> np.ndarray:
    """Return edges for the standardised targets.

    Cutting off the tails lowers R², so more bins reach further: ten to ±2, and forty to ±4.
    """
    return np.linspace(-2, 2, bins + 1) * np.sqrt(bins / 10)
