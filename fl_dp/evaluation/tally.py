"""Counts of predictions, and which of the classes is the positive one."""

import numpy as np

from fl_dp.arrays import Array, count, namespace
from fl_dp.data.dataset import POSITIVE, Split


def is_positive(classes: Array) -> Array:
    """Tell whether each of these indices of classes is the positive class's."""
    return classes == POSITIVE


def of_positive(by_class: Array) -> Array:
    """Take the positive class's part of an array whose last axis is the classes."""
    return by_class[..., POSITIVE]


def count_outcomes(groups: Array, labels: Array, predictions: Array, group_count: int) -> Array:
    """Count predictions of (models, rows) as (models, group, label is positive, prediction is)."""
    cells = 4 * groups + 2 * is_positive(labels) + is_positive(predictions)
    return count(cells, 4 * group_count).reshape(-1, group_count, 2, 2)


def fewest_rows(rows: Split, group_count: int, by_label: bool) -> int:
    """Count the rows of the smallest group, but return at least 1.

    With `by_label`, each group's positive rows and its other rows are counted apart.
    """
    cells = count_outcomes(rows.groups + 1, rows.labels, rows.labels[None], group_count + 1)
    sizes = cells[0, 1:].sum(axis=-1)
    return max(int((sizes if by_label else sizes.sum(axis=-1)).min()), 1)


def ratio(top: Array, bottom: Array) -> Array:
    """Divide `top` by `bottom`. The result is NaN wherever `bottom` is not positive."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return namespace(bottom).where(bottom > 0, top / bottom, np.nan)
