"""`decision=f1`: the threshold that gives the highest F1 on the validation rows.

With `private`, it sees those rows only through one Gaussian histogram of label and score.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, beside, cast, namespace
from fl_dp.evaluation.decision import Decision, log_odds
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.ranking import Ranking
from fl_dp.needs import Need


@dataclass(frozen=True)
class F1Threshold(Decision):
    """Calls a row positive above one threshold of the log-odds."""

    private: bool = field(default=False, metadata={"neutral": True})

    name: ClassVar = "f1"
    needs: ClassVar = Need.CLASSES, Need.TWO_CLASSES, Need.VALIDATION
    cuts: ClassVar = np.linspace(-4, 2, 25)

    @property
    def charged(self) -> bool:
        """Whether `private` is set."""
        return self.private

    def choose(self, scores: Array, validation: HeldOut) -> dict[str, Array]:
        """Each model's best threshold, among all that its scores allow."""
        odds = cast(log_odds(scores), "float64")
        _, positives = validation.rows_of_class
        ranking = Ranking.of(odds, odds[:, positives])
        hits, predicted = ranking.at_or_above()  # the best cut lies just below some positive row
        best = (hits / (predicted + hits.shape[1])).argmax(axis=1)
        models = beside(odds, np.arange(len(odds)))
        below = odds.shape[1] - 1 - cast(predicted[models, best], "int64")
        lowest_in = ranking.positives[models, best]
        # Halfway to the next row, so that rounding moves neither across it.
        highest_out = namespace(odds).where(
            below < 0, lowest_in - 1, ranking.everyone[models, below]
        )
        return {"threshold": (lowest_in + highest_out) / 2}

    def choose_from_counts(self, counts: np.ndarray, groups: Sequence[str]) -> dict[str, float]:
        """The cut that gives the highest F1 in the counts."""
        (by_label,) = counts
        false_alarms, hits = by_label[:, :0:-1].cumsum(axis=1)[:, ::-1]
        half_f1 = hits / (hits + false_alarms + by_label[1].sum()).clip(min=1)
        return {"threshold": float(self.cuts[np.argmax(half_f1)])}
