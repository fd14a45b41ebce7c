"""How much each row moves a ranking metric: its derivative by the row's weight, at weights of 1.

A reweighting's effect then takes one product, where the metric itself would take a sort.
"""

from typing import NamedTuple

import numpy as np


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
