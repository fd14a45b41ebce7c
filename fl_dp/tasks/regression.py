"""The target is a quantity. A model learns it standardised, and is scored in its own units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.quantities import read_quantity
from fl_dp.evaluation.errors import Errors
from fl_dp.evaluation.histograms import Axis, Counts, binned_axis, histogram_of, middles
from fl_dp.models.losses import SQUARED_ERROR
from fl_dp.tasks.task import Task


@dataclass(frozen=True)
class Regression(Task):
    """A row's targets are its standardised value, and then the value itself."""

    centre: float = 0.0
    scale: float = 1.0

    loss: ClassVar = SQUARED_ERROR
    evaluator: ClassVar = Errors()
    headline: ClassVar = "mse"
    derivative_bounds: ClassVar = 4.0, 1.0

    read = staticmethod(read_quantity)

    def fitted(self, data: Dataset) -> "Regression":
        assert data.scale
        return Regression(data.scale.centre, data.scale.scale)

    def encode(self, values: np.ndarray) -> np.ndarray:
        return np.column_stack([(values - self.centre) / self.scale, values])

    def outputs(self, classes: Sequence[str]) -> int:
        return 1

    def most_rate(self, squared_norm: float, linear: bool) -> float:
        """A linear model's curvature is up to a row's squared norm, and a rate of 2 over that
        diverges. Hidden layers start with less."""
        return min((1.5 if linear else 6) / squared_norm, 0.25)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        return scores, self.loss.slope(scores, targets), namespace(scores).ones_like(scores)

    def predict(self, scores: Array) -> Array:
        return self.centre + self.scale * cast(scores[..., 0], "float64")

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        return {"target": targets[:, 1]}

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
        errors, targets = (counts[name] / counts[name].sum() for name in ("errors", "targets"))
        distances = middles(_distance_edges(len(errors)))
        squared, values = max(errors @ distances**2, 0), middles(_target_edges(len(targets)))
        return {
            "mse": squared * self.scale**2,
            "mae": max(errors @ distances, 0) * self.scale,
            "r2": 1 - squared / abs(targets @ values**2 - (targets @ values) ** 2),
        }


def _distance_edges(bins: int) -> np.ndarray:
    """Return edges for the standardised absolute errors. The bins are narrowest near zero."""
    return 3 * np.linspace(0, 1, bins + 1) ** 2


def _target_edges(bins: int) -> np.ndarray:
    return np.linspace(-2, 2, bins + 1)
