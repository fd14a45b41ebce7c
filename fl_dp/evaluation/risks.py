"""Whether predicted risks are right: the Brier score, the mean error and the calibration slope."""

import math
from collections.abc import Mapping

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.evaluation.metric import SIZE, Metric, influence_on_mean
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.tally import is_positive
from fl_dp.models.losses import sigmoid

_SUREST = 1e-12  # how near a risk may come to 0 or 1
_USEFUL_AUC = 0.55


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


def about_mean_risk(metrics: Mapping[str, float], labels: np.ndarray) -> str:
    """Say "risks too low" or "risks too high" of a run, or nothing.

    Its mean risk must be off by a fifth of the rarer label's share, and beyond chance.
    """
    if BRIER.name not in metrics:  # only risks have a Brier score
        return ""
    error = metrics.get(MEAN_ERROR.name, 0.0)
    positive_share = float(is_positive(labels).mean())
    share = min(positive_share, 1 - positive_share)
    if abs(error) > max(share / 5, 3 * math.sqrt(share / len(labels))):
        return f"risks too {'low' if error < 0 else 'high'}"
    return ""


def about_one_class(metrics: Mapping[str, float]) -> str:
    """Say that a run gives every row the same class, or nothing if it does not.

    Where events are rare, a model whose risks rank the rows well may put none above one half. That
    is said in other words, since only the metrics that need a threshold suffer from it.
    """
    if metrics.get("classes_predicted") != 1:
        return ""
    ranks_rows = BRIER.name in metrics and metrics.get("roc_auc", 0) >= _USEFUL_AUC
    if ranks_rows and metrics.get("recall") == 0:
        return "no risk reaches the threshold"
    return "predicts one class"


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


class _ObservedToExpected(Metric):
    needs_positive = True

    def value(self, rows: PredictedRows) -> float:
        return rows.observed / (rows.expected(rows.scores) or np.nan)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        on_expected = influence_on_mean(rows.scores)
        on_observed = on_expected - rows.influence_on_mean_error
        expected = rows.expected(rows.scores) or np.nan
        return (on_observed - self.value(rows) * on_expected) / expected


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
# No run logs this one. A report computes it from the stored predictions.
OBSERVED_TO_EXPECTED = _ObservedToExpected(
    "calibration/observed_to_expected",
    "observed-to-expected ratio",
    meaning="The events that happened over those predicted. Above 1 the risks are too low.",
    limits=SIZE,
    figure="risks",
)
SLOPE = _LogisticSlope(
    "calibration/slope",
    "calibration slope",
    meaning="It should be 1. Below 1 the predictions are too extreme, and above 1 too alike.",
    figure="risks",
)
