"""What a fairness gap can and cannot show on a given set of held-out rows.

`sizes` counts those rows as (group, label is positive).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.data.dataset import POSITIVE

_FEW_ROWS = 50  # a rate near one half is then known to about ±0.14
_FEW_POSITIVES = 0.1  # predicted, as a share of the true number
_DRAWS = 4000


@dataclass(frozen=True, eq=False)
class GroupSizes:
    names: Sequence[str]
    sizes: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str], groups: np.ndarray, labels: np.ndarray) -> "GroupSizes":
        cells = (2 * groups + (labels == POSITIVE))[groups >= 0]
        counts = np.bincount(cells, minlength=2 * len(names))
        return cls(names, counts.reshape(-1, 2))

    def too_small(self) -> list[str]:
        """Such as "Other (31 positives)"."""
        return [
            f"{name} ({rows} {kind}{'s' * (rows != 1)})"
            for name, (negatives, positives) in zip(self.names, self.sizes.tolist(), strict=True)
            for rows, kind in [min((positives, "positive"), (negatives, "negative"))]
            if rows < _FEW_ROWS
        ]

    def _predicted(self, metrics: Mapping[str, float]) -> np.ndarray:
        """How many negative and how many positive rows a model predicted to be positive."""
        rates = [[metrics[f"fairness/{r}/{name}"] for r in ("fpr", "tpr")] for name in self.names]
        return np.nansum(rates * self.sizes, axis=0)

    def predicts_few_positives(self, metrics: Mapping[str, float]) -> bool:
        """Such a model has small gaps, and is of little use."""
        return bool(self._predicted(metrics).sum() < _FEW_POSITIVES * self.sizes[:, 1].sum())

    def gaps_if_fair(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """The mean gaps, over draws of these rows, of a model with this one's overall rates in
        every group."""
        predicted, generator = self._predicted(metrics), np.random.default_rng(0)

        def ranges(rows: np.ndarray, selected: float) -> np.ndarray:
            rows = rows[rows > 0]
            if len(rows) < 2:
                return np.full(_DRAWS, np.nan)
            drawn = generator.binomial(rows, min(selected / rows.sum(), 1), (_DRAWS, len(rows)))
            return np.ptp(drawn / rows, axis=1)

        odds = np.maximum(*map(ranges, self.sizes.T, predicted))
        parity = ranges(self.sizes.sum(axis=1), predicted.sum())
        return {
            "fairness/equalized_odds_difference": float(odds.mean()),
            "fairness/demographic_parity_difference": float(parity.mean()),
        }
