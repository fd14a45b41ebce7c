"""Metrics that need no threshold. They are exact, and treat ties as scikit-learn does."""

from typing import NamedTuple

import numpy as np

from fl_dp.arrays import Array, cast, ranks, sort
from fl_dp.evaluation.metric import SHARE, Metric
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.models.losses import softmax


def probabilities(scores: Array) -> Array:
    """Take the softmax in float64, so that confident rows stay apart."""
    return softmax(cast(scores, "float64"))


def _share_below(weights: np.ndarray) -> np.ndarray:
    """Return the share of the weight that lies below each rank. That at the rank counts half."""
    return (weights.cumsum() - weights / 2) / (weights.sum() or np.nan)


def _at_or_above(weights: np.ndarray) -> np.ndarray:
    return weights[::-1].cumsum()[::-1]


class _Auc(Metric):
    needs_positive = True
    pooled_as_log_odds = True  # Snell et al. 2018

    def value(self, rows: PredictedRows) -> float:
        positives, negatives = rows.weights_by_rank
        return positives @ _share_below(negatives) / (positives.sum() or np.nan)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        """These are the components of DeLong et al. 1988."""
        positives, negatives = rows.weights_by_rank
        auc = self.value(rows)
        as_positive = (_share_below(negatives) - auc) / (positives.sum() or np.nan)
        as_negative = (1 - _share_below(positives) - auc) / (negatives.sum() or np.nan)
        return np.where(rows.positive, as_positive[rows.ranks], as_negative[rows.ranks])


class _AveragePrecision(Metric):
    needs_positive = True
    by_site = False

    def value(self, rows: PredictedRows) -> float:
        positives, _, precision = self._curve(rows)
        return positives @ precision / (positives.sum() or np.nan)

    def influence(self, rows: PredictedRows) -> np.ndarray:
        positives, predicted, precision = self._curve(rows)
        # A row also enters the precision at every positive row that ranks no higher.
        as_a_hit = precision - self.value(rows) + (positives / predicted).cumsum()
        as_a_row = (positives * precision / predicted).cumsum()
        moves = rows.positive * as_a_hit[rows.ranks] - as_a_row[rows.ranks]
        return moves / (positives.sum() or np.nan)

    def _curve(self, rows: PredictedRows) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return for each rank its positives, the rows at or above it, and their precision."""
        positives, negatives = rows.weights_by_rank
        predicted = _at_or_above(positives + negatives)
        return positives, predicted, _at_or_above(positives) / np.where(predicted, predicted, 1)


ROC_AUC = _Auc(
    "roc_auc",
    "AUC",
    "higher",
    "The chance that a positive row scores above a negative one. Higher is better.",
    SHARE,
    by_group="fairness/roc_auc",
    heading="AUC",
    figure="utility",
    listed_in=("cost", "real sites"),
)
MACRO_ROC_AUC = Metric(
    "macro_roc_auc",
    "mean AUC",
    "higher",
    "The mean of each class's AUC against the rest. Higher is better.",
    SHARE,
    heading="mean AUC",
)
AVERAGE_PRECISION = _AveragePrecision(
    "average_precision",
    "average precision",
    "higher",
    "The area under the curve of precision against recall. Higher is better.",
    SHARE,
)


class Ranking(NamedTuple):
    """The fast path of both metrics, for many models at once on their device.

    They follow from where the positive rows' scores fall among all the scores, once sorted.
    """

    everyone: Array  # (models, rows), rising
    positives: Array  # (models, positive rows), rising

    @classmethod
    def of(cls, everyone: Array, positives: Array) -> "Ranking":
        """Sort the scores of all the rows, and those of the positive rows."""
        return cls(sort(everyone), sort(positives))

    @property
    def rows(self) -> int:
        """The number of rows."""
        return self.everyone.shape[1]

    def at_or_above(self) -> tuple[Array, Array]:
        """Count, for each positive row, the positive rows and all the rows that rank as high."""
        return tuple(
            cast(among.shape[1] - ranks(among, self.positives, "left"), "float64")
            for among in (self.positives, self.everyone)
        )

    def roc_auc(self) -> Array:
        """Compute each model's Mann–Whitney statistic. It is NaN without rows of both kinds."""
        positives = self.positives.shape[1]
        sides = sum(ranks(self.everyone, self.positives, side) for side in ("left", "right"))
        beaten = (cast(sides, "float64").sum(axis=1) - positives**2) / 2
        return beaten / (positives * (self.rows - positives) or np.nan)

    def average_precision(self) -> Array:
        """Compute each model's mean precision at its positive rows."""
        hits, predicted = self.at_or_above()
        return (hits / predicted).sum(axis=1) / (self.positives.shape[1] or np.nan)
