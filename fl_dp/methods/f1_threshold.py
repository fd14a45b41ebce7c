"""`decision=f1`: the threshold that gives the highest F1 on the validation rows.

Those rows are the server's and no client's, so this spends none of the clients' budgets, and ε does
not cover them.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, beside, cast, namespace
from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.decision import Decision, Noise, log_odds
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.ranking import Ranking
from fl_dp.needs import Need


@dataclass(frozen=True)
class F1Threshold(Decision):
    name: ClassVar = "f1"
    needs: ClassVar = Need.TWO_CLASSES, Need.VALIDATION

    def choose(
        self, scores: Array, validation: HeldOut, noise: Noise | None = None
    ) -> dict[str, Array]:
        odds = cast(log_odds(scores), "float64")
        ranking = Ranking.of(odds, odds[:, validation.rows_of_class[POSITIVE]])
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
