"""The metrics of a predicted quantity, in its own units.

Their values take scores of (models, rows) too, on any device, so they need no separate fast path.
"""

import math
from dataclasses import asdict

import numpy as np

from fl_dp.arrays import Array
from fl_dp.evaluation.metric import SIZE, Metric, influence_on_mean
from fl_dp.evaluation.risks import SLOPE
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.tally import ratio


class QuantityRows(PredictedRows):
    """Rows whose `score` predicts the quantity in their column `target`."""

    @property
    def outcomes(self) -> Array:
        return self["target"]


def _centred(rows: PredictedRows, values: Array) -> Array:
    mean = rows.mean(values)
    return values - (mean[:, None] if values.ndim > 1 else mean)


class _Mse(Metric):
    def value(self, rows: PredictedRows) -> Array:
        return rows.mean(rows.errors**2)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        return influence_on_mean(rows.errors**2)


class _Mae(Metric):
    def value(self, rows: PredictedRows) -> Array:
        return rows.mean(abs(rows.errors))

    def influence(self, rows: PredictedRows) -> np.ndarray:
        return influence_on_mean(abs(rows.errors))


class _R2(Metric):
    by_site = False

    def value(self, rows: PredictedRows) -> Array:
        # Noisy weights can make a variance negative, which would pass for a perfect fit.
        variance = abs(rows.mean(_centred(rows, rows.outcomes) ** 2))
        return 1 - ratio(MSE.value(rows), variance)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        squares = _centred(rows, rows.outcomes) ** 2
        on_variance = (1 - self.value(rows)) * influence_on_mean(squares)
        return (on_variance - MSE.influence(rows)) / (squares.mean() or np.nan)


class _LinearSlope(Metric):
    needs_many_rows = True

    def value(self, rows: PredictedRows) -> Array:
        scores = _centred(rows, rows.scores)
        return ratio(rows.mean(scores * rows.outcomes), rows.mean(scores**2))

    def influence(self, rows: PredictedRows) -> np.ndarray:
        scores = _centred(rows, rows.scores)
        unexplained = _centred(rows, rows.outcomes) - self.value(rows) * scores
        return scores * unexplained / (scores @ scores or np.nan)


MSE = _Mse(
    "mse",
    "MSE",
    "lower",
    "The mean squared error. Lower is better.",
    SIZE,
    by_group="fairness/mse",
    heading="MSE",
    figure="utility",
    listed_in=("cost", "real sites"),
)
MAE = _Mae(
    "mae",
    "MAE",
    "lower",
    "The mean absolute error. Lower is better.",
    SIZE,
    by_group="fairness/mae",
    heading="MAE",
    figure="utility",
)
MAE_DIFFERENCE = Metric(
    "fairness/mae_difference",
    "MAE difference",
    "lower",
    "The largest gap between groups in the MAE. Lower is fairer.",
    SIZE,
    heading="MAE diff",
    figure="fairness",
)
R2 = _R2(
    "r2",
    "R²",
    "higher",
    "The share of the variance that is explained. Higher is better.",
    (-math.inf, 1.0),
    heading="R²",
    figure="utility",
    listed_in=("cost", "real sites"),
)
LINEAR_SLOPE = _LinearSlope(**asdict(SLOPE))  # the calibration slope, for a quantity
