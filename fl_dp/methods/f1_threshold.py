"""`decision=f1`: the threshold that gives the highest F1 on the validation rows.

Those rows are the server's and no client's, so this spends none of the clients' budgets, and ε does
not cover them.
"""

from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import Array, beside, cast, namespace
from fl_dp.data.dataset import POSITIVE, Dataset
from fl_dp.errors import require
from fl_dp.evaluation.decision import Decision, Noise, log_odds
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.ranking import Ranking


@dataclass(frozen=True)
class F1Threshold(Decision):
    def check(self, data: Dataset) -> None:
        advice = f"a threshold needs two classes, and there are {len(data.classes):,}; use argmax."
        require(len(data.classes) == 2, "decision", "f1", advice)
        advice = "it needs validation rows of both classes; raise dataset.validation_fraction."
        require(len(set(data.validation.labels)) == 2, "decision", "f1", advice)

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
