"""The counts that every metric is computed from."""

from dataclasses import dataclass

import numpy as np

from fl_dp.data.dataset import POSITIVE, Dataset


@dataclass(frozen=True, eq=False)
class Tally:
    confusion: np.ndarray  # (label, prediction)
    outcomes: np.ndarray  # (group, label is positive, prediction is positive)
    loss: float  # summed over the rows


def count_outcomes(
    groups: np.ndarray, labels: np.ndarray, predictions: np.ndarray, group_count: int
) -> np.ndarray:
    cells = 4 * groups + 2 * (labels == POSITIVE) + (predictions == POSITIVE)
    return np.bincount(cells, minlength=4 * group_count).reshape(group_count, 2, 2)


def tally(data: Dataset, predictions: np.ndarray, loss: float) -> Tally:
    """Count one model's predictions for the held-out rows."""
    classes, labels = len(data.classes), data.test.labels
    confusion = np.bincount(labels * classes + predictions, minlength=classes**2)
    outcomes = count_outcomes(data.test.groups, labels, predictions, max(len(data.groups), 1))
    return Tally(confusion.reshape(classes, classes), outcomes, loss)


def ratio(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    """top / bottom, and NaN where that is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(bottom > 0, top / bottom, np.nan)
