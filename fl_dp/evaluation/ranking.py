"""Metrics that need no threshold. They are exact, and treat ties as scikit-learn does.

Both follow from where the positive rows' probabilities fall among all of them, once sorted.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.arrays import Array, cast, ranks, sort
from fl_dp.models.losses import softmax


def probabilities(scores: Array) -> Array:
    """The softmax in float64, so that confident rows stay apart."""
    return softmax(cast(scores, "float64"))


class Ranking(NamedTuple):
    everyone: Array  # (models, rows), rising
    positives: Array  # (models, positive rows), rising

    @classmethod
    def of(cls, everyone: Array, positives: Array) -> "Ranking":
        return cls(sort(everyone), sort(positives))

    @property
    def rows(self) -> int:
        return self.everyone.shape[1]

    def at_or_above(self) -> tuple[Array, Array]:
        """For each positive row, how many positive rows and how many rows rank at least as high."""
        return tuple(
            cast(among.shape[1] - ranks(among, self.positives, "left"), "float64")
            for among in (self.positives, self.everyone)
        )

    def roc_auc(self) -> Array:
        """The Mann–Whitney statistic; NaN without rows of both kinds."""
        positives, rows = self.positives.shape[1], self.everyone.shape[1]
        sides = sum(ranks(self.everyone, self.positives, side) for side in ("left", "right"))
        beaten = (cast(sides, "float64").sum(axis=1) - positives**2) / 2
        return beaten / (positives * (rows - positives) or np.nan)

    def average_precision(self) -> Array:
        hits, predicted = self.at_or_above()
        return (hits / predicted).sum(axis=1) / (self.positives.shape[1] or np.nan)


def pairs_above(higher: np.ndarray, lower: np.ndarray) -> float:
    """Count the ordered pairs between two histograms of risks. A pair in one bin counts half."""
    return float(higher @ (lower.cumsum() - lower / 2))
