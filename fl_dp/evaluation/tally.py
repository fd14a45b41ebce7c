"""Counts of predictions, from which the metrics of utility and fairness are computed."""

from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import Array, count, namespace
from fl_dp.data.dataset import POSITIVE


@dataclass(frozen=True, eq=False)
class Tally:
    confusion: np.ndarray  # (label, prediction)
    outcomes: np.ndarray  # (group, label is positive, prediction is positive)
    loss: float  # summed over the rows


def count_outcomes(groups: Array, labels: Array, predictions: Array, group_count: int) -> Array:
    """(models, group, label is positive, prediction is positive), for (models, rows)."""
    cells = 4 * groups + 2 * (labels == POSITIVE) + (predictions == POSITIVE)
    return count(cells, 4 * group_count).reshape(-1, group_count, 2, 2)


def ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, and NaN where that is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return namespace(bottom).where(bottom > 0, top / bottom, np.nan)
