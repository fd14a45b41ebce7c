"""What a fairness gap can and cannot show on a given set of held-out rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.evaluation.fairness import FPR, ODDS_DIFFERENCE, PARITY_DIFFERENCE, TPR
from fl_dp.evaluation.tally import is_positive

_FEW_ROWS = 50  # a rate near one half is then known to about ±0.14
_FEW_POSITIVES = 0.1  # predicted, as a share of the true number
_DRAWS = 4000


@dataclass(frozen=True, eq=False)
class GroupSizes:
    """How many of the held-out rows each group has."""

    names: Sequence[str]
    sizes: np.ndarray  # (group, label is positive)

    @classmethod
    def of(cls, names: Sequence[str], groups: np.ndarray, labels: np.ndarray) -> "GroupSizes":
        """Count rows with these indices of groups and classes. A row of no group is left out."""
        cells = (2 * groups + is_positive(labels))[groups >= 0]
        counts = np.bincount(cells, minlength=2 * len(names))
        return cls(names, counts.reshape(-1, 2))

    def too_small(self) -> list[str]:
        """Name the groups with too few rows of either label, as in "Other (31 positives)"."""
        small = []
        for name, (negatives, positives) in zip(self.names, self.sizes.tolist(), strict=True):
            rows, kind = min((positives, "positive"), (negatives, "negative"))
            if rows < _FEW_ROWS:
                small.append(f"{name} ({rows} {kind}{'' if rows == 1 else 's'})")
        return small

    def _predicted(self, metrics: Mapping[str, float]) -> np.ndarray:
        """Count the negative rows and the positive rows that a model predicted to be positive."""
        rates = [[metrics[f"{rate.name}/{name}"] for rate in (FPR, TPR)] for name in self.names]
        return np.nansum(rates * self.sizes, axis=0)

    def predicts_few_positives(self, metrics: Mapping[str, float]) -> bool:
        """Tell whether a model hardly predicts the positive class. Its small gaps mean little."""
        return bool(self._predicted(metrics).sum() < _FEW_POSITIVES * self.sizes[:, 1].sum())

    def gaps_if_fair(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Find the gaps that chance alone would open between groups of these sizes.

        They are the means over many draws, for a model with this one's overall rates in each group.
        """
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
            ODDS_DIFFERENCE.name: float(odds.mean()),
            PARITY_DIFFERENCE.name: float(parity.mean()),
        }
