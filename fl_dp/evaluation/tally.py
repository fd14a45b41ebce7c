"""Counts of predictions, from which the metrics of utility and fairness are computed."""

from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import Array, count, namespace
from fl_dp.data.dataset import POSITIVE, Split


@dataclass(frozen=True, eq=False)
class Tally:
    confusion: np.ndarray  # (label, prediction)
    outcomes: np.ndarray  # (group, label is positive, prediction is positive)
    loss: float  # summed over the rows


def count_outcomes(groups: Array, labels: Array, predictions: Array, group_count: int) -> Array:
    """(models, group, label is positive, prediction is positive), for (models, rows)."""
    cells = 4 * groups + 2 * (labels == POSITIVE) + (predictions == POSITIVE)
    return count(cells, 4 * group_count).reshape(-1, group_count, 2, 2)


def fewest_rows(rows: Split, group_count: int, by_label: bool) -> int:
    """In any group, or else among any group's positives or its other rows; at least 1."""
    cells = count_outcomes(rows.groups + 1, rows.labels, rows.labels[None], group_count + 1)
    sizes = cells[0, 1:].sum(axis=-1)
    return max(int((sizes if by_label else sizes.sum(axis=-1)).min()), 1)


def ratio(top: Array, bottom: Array) -> Array:
    """top / bottom, and NaN where that is undefined."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return namespace(bottom).where(bottom > 0, top / bottom, np.nan)
