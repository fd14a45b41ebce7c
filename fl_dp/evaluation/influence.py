"""How much each row moves a metric: its derivative by the row's weight, at weights of 1.

A reweighting's effect then takes one product, where the metric itself would take a sort or a fit.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.evaluation.risks import logistic_line, logit
from fl_dp.evaluation.times import pairs
from fl_dp.models.losses import sigmoid


class Influence(NamedTuple):
    value: float
    of_rows: np.ndarray


def ranking_influences(scores: np.ndarray, positive: np.ndarray) -> dict[str, Influence]:
    """For `roc_auc` (DeLong et al. 1988) and `average_precision`; none without both classes."""
    if positive.all() or not positive.any():
        return {}
    distinct, level = np.unique(scores, return_inverse=True)
    positives, negatives = (
        np.bincount(level[rows], minlength=len(distinct)) for rows in (positive, ~positive)
    )
    total = positives.sum()

    beats = (negatives.cumsum() - negatives / 2) / negatives.sum()
    beaten = 1 - (positives.cumsum() - positives / 2) / total
    auc = positives @ beats / total
    on_auc = np.where(
        positive, (beats[level] - auc) / total, (beaten[level] - auc) / negatives.sum()
    )

    predicted = (positives + negatives)[::-1].cumsum()[::-1]
    precision = positives[::-1].cumsum()[::-1] / predicted
    average = positives @ precision / total
    # A row also enters the precision at every positive row that ranks no higher.
    as_a_hit = precision - average + (positives / predicted).cumsum()
    as_a_row = (positives * precision / predicted).cumsum()
    on_average = (positive * as_a_hit[level] - as_a_row[level]) / total
    return {"roc_auc": Influence(auc, on_auc), "average_precision": Influence(average, on_average)}


def _of_mean(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / len(values)


def risk_influences(
    risks: np.ndarray, had: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """For the metrics of `risks`. The rows' weights against censoring are taken as known."""
    observed, odds = np.mean(weights * had), logit(risks)
    inputs = np.stack([np.ones_like(odds), odds])
    found = {
        "brier": _of_mean(weights * (risks - had) ** 2),
        "calibration/mean_error": _of_mean(risks - weights * (had - observed)),
    }
    if np.isfinite(line := logistic_line(odds, weights, weights * had)).all():
        fitted = sigmoid(line @ inputs)
        curvature = (inputs * (weights * fitted * (1 - fitted))) @ inputs.T
        found["calibration/slope"] = (
            np.linalg.pinv(curvature)[1] @ inputs * weights * (had - fitted)
        )
    return found


def error_influences(predictions: np.ndarray, truth: np.ndarray) -> dict[str, np.ndarray]:
    errors, spread, varied = predictions - truth, _of_mean(predictions), truth - truth.mean()
    mse, variance = _of_mean(errors**2), varied.var() or np.nan
    squares = spread @ predictions or np.nan
    unexplained = varied - spread @ truth / squares * (predictions - predictions.mean())
    return {
        "mse": mse,
        "mae": _of_mean(abs(errors)),
        "r2": (np.mean(errors**2) / variance * _of_mean(varied**2) - mse) / variance,
        "calibration/mean_error": _of_mean(errors),
        "calibration/slope": spread * unexplained / squares,
    }


def concordance_influence(time: np.ndarray, event: np.ndarray, risks: np.ndarray) -> np.ndarray:
    comparable, concordant = pairs(time, event, risks) + pairs(time, event, risks, True)
    total = comparable.sum() or np.nan  # which has each pair twice
    return 2 * (concordant - concordant.sum() / total * comparable) / total
