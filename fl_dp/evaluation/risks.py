"""Whether predicted risks are right: the Brier score, the mean error and the calibration slope."""

import math

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.evaluation.metric import SIZE, Metric
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.tally import is_positive
from fl_dp.models.losses import sigmoid

_SUREST = 1e-12  # how near a risk may come to 0 or 1


def logit(risks: Array) -> Array:
    """Return the log-odds of risks, which stay finite at 0 and 1."""
    risks = risks.clip(min=_SUREST, max=1 - _SUREST)
    return namespace(risks).log(risks / (1 - risks))


def logistic_line(odds: np.ndarray, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Fit the intercept and the slope of a logistic regression on the log-odds (Cox 1958).

    `rows` and `events` are the weights of the rows and of the events at each of the `odds`. Both
    results are NaN where no finite line fits best.
    """
    from scipy.special import expit

    odds, rows, events = (values[rows > 0] for values in (odds, rows, events))
    with_event, without = odds[events > 0], odds[events < rows]
    if not (len(with_event) and len(without)):
        return np.full(2, np.nan)
    if not (with_event.min() < without.max() and without.min() < with_event.max()):
        return np.full(2, np.nan)
    inputs, line = np.stack([np.ones_like(odds), odds]), np.zeros(2)
    for _ in range(50):
        risks = expit(line @ inputs)
        curvature = (inputs * (rows * risks * (1 - risks))) @ inputs.T
        step = np.linalg.lstsq(curvature, inputs @ (events - rows * risks))[0]
        line += step
        if abs(step).max() < 1e-6:
            return line
    return np.full(2, np.nan)


def is_clearly_off(mean_error: float, labels: np.ndarray) -> bool:
    """Tell whether a mean risk is off by a fifth of the rarer label's share, and beyond chance."""
    positive_share = float(is_positive(labels).mean())
    share = min(positive_share, 1 - positive_share)
    return abs(mean_error) > max(share / 5, 3 * math.sqrt(share / len(labels)))


class _Brier(Metric):
    needs_positive = True
    by_horizon = True

    def value(self, rows: PredictedRows) -> float:
        return rows.mean(rows.outcome_weights * rows.errors**2)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        return rows.influence_on_outcome_mean(rows.errors**2)


class _MeanError(Metric):
    by_horizon = True

    def value(self, rows: PredictedRows) -> Array:
        return rows.expected(rows.scores) - rows.observed

    def influence(self, rows: PredictedRows) -> np.ndarray:
        return rows.influence_on_mean_error


class _LogisticSlope(Metric):
    needs_positive = True
    needs_many_rows = True
    by_horizon = True

    def value(self, rows: PredictedRows) -> float:
        return self._line(rows)[1]

    def influence(self, rows: PredictedRows) -> np.ndarray:
        line = self._line(rows)
        if not np.isfinite(line).all():
            return np.full(len(rows), np.nan)
        inputs = np.stack([np.ones(len(rows)), logit(rows.scores)])
        fitted, weights = sigmoid(line @ inputs), rows.outcome_weights
        curvature = (inputs * (weights * fitted * (1 - fitted))) @ inputs.T
        steps = np.linalg.pinv(curvature)[1] @ inputs * (rows.outcomes - fitted)
        return len(rows) * rows.influence_on_outcome_mean(steps)

    def _line(self, rows: PredictedRows) -> np.ndarray:
        weights = rows.weights * rows.outcome_weights
        return logistic_line(logit(rows.scores), weights, weights * rows.outcomes)


BRIER = _Brier(
    "brier",
    "Brier score",
    "lower",
    "The mean squared error of the predicted risks. Lower is better.",
    SIZE,
    heading="Brier",
    figure="risks",
    listed_in=("cost", "real sites"),
)
MEAN_ERROR = _MeanError(
    "calibration/mean_error",
    "mean error",
    meaning="The mean prediction minus the mean outcome. At 0 it is right on average.",
    by_group="calibration/mean_error",
    figure="risks",
)
SLOPE = _LogisticSlope(
    "calibration/slope",
    "calibration slope",
    meaning="It should be 1. Below 1 the predictions are too extreme, and above 1 too alike.",
    figure="risks",
)
