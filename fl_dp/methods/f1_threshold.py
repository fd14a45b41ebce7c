"""`decision=f1`: the threshold that gives the highest F1 on the validation rows.

With `private`, it sees those rows only through one Gaussian histogram of label and score, at the
least ε of any client. No client holds them, so training keeps its whole budget.
"""

from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, beside, cast, fetch, namespace
from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.decision import Decision, Noise, log_odds
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.ranking import Ranking
from fl_dp.needs import Need

_CUTS = np.linspace(-4, 2, 25)


@dataclass(frozen=True)
class F1Threshold(Decision):
    private: bool = field(default=False, metadata={"neutral": True})

    name: ClassVar = "f1"
    needs: ClassVar = Need.CLASSES, Need.TWO_CLASSES, Need.VALIDATION

    @property
    def charged(self) -> bool:
        return self.private

    def choose(
        self, scores: Array, validation: HeldOut, noise: Noise | None = None
    ) -> dict[str, Array]:
        odds = cast(log_odds(scores), "float64")
        if noise:  # which waits for the device
            counts = (
                noise.counts(own, validation.on_host, 0, _CUTS)[0]
                for own in np.nan_to_num(fetch(odds))
            )
            return {"threshold": beside(odds, np.array([_best_cut(own) for own in counts]))}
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


def _best_cut(counts: np.ndarray) -> float:
    """From (label, bins) counts of the rows below, between and above the cuts."""
    wrong, hits = counts[:, :0:-1].cumsum(axis=1)[:, ::-1]
    return float(_CUTS[np.argmax(hits / (hits + wrong + counts[1].sum()).clip(min=1))])
