"""The `decision` group: how scores become predictions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.data.dataset import Split
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.needs import Need

# A group's rule. A row is positive above `high`, negative up to `low`, and otherwise positive with
# the chance of the highest threshold that it is above.
GROUP_RULE = "low", "middle", "high", "chance_above_low", "chance_above_middle"


class Noise(NamedTuple):
    """For counts of the validation rows, in which each row is counted once."""

    std: float
    release: Callable[[np.ndarray], np.ndarray]  # one model's counts, with that noise
    counted: np.ndarray | None = None  # which rows count, if not all: one for each person

    def counts(self, odds: np.ndarray, rows: Split, groups: int, cuts: np.ndarray) -> np.ndarray:
        """(groups, label, bins): the rows below, between and above the cuts. They are the nearest
        counts to the noisy ones, in their running sums, that are not negative."""
        from scipy.optimize import isotonic_regression

        places = rows.groups if groups else np.zeros(len(rows), int)
        shape = max(groups, 1), 2, len(cuts) + 1
        cells = (2 * places + rows.labels) * shape[-1] + np.searchsorted(cuts, odds)
        kept = (places >= 0) & (True if self.counted is None else self.counted)
        exact = np.bincount(cells[kept], minlength=np.prod(shape)).reshape(shape)
        sums = self.release(exact.astype(float)).cumsum(axis=-1)
        rising = np.array([[isotonic_regression(each).x for each in own] for own in sums])
        return np.diff(rising.clip(min=0), prepend=0)


@dataclass(frozen=True)
class Decision:
    """The class with the highest score."""

    revision: ClassVar[int] = 1
    needs: ClassVar[tuple[Need, ...]] = ()

    @property
    def charged(self) -> bool:
        """Whether it reads the validation rows through noise only, in a run that has an ε."""
        return False

    def choose(
        self, scores: Array, validation: HeldOut, noise: Noise | None = None
    ) -> dict[str, Array]:
        """Numbers for each model, from its scores of the validation rows. A run logs them as
        decision/NAME, and stores the last with its model."""
        return {}

    def predict(self, scores: Array, chosen: dict[str, Array], rows: HeldOut) -> Array:
        return predict(scores, chosen)

    def metrics(self, validation: HeldOut, noise: Noise | None) -> dict[str, float]:
        return {}


def predict(scores: Array, chosen: dict[str, Array] | None = None) -> Array:
    """Each row's class, for (models, rows, classes). Of equal scores, the first class wins.

    A chosen `threshold` is the log-odds above which a row of a two-class model is positive.
    """
    if scores.shape[-1] > 2:
        return scores.argmax(axis=-1)
    threshold = chosen["threshold"][:, None] if chosen else 0.0
    return 1 * (log_odds(scores) > threshold)


def predict_by_group(
    scores: Array, chosen: dict[str, Array], names: Sequence[str], groups: Array, coins: Array
) -> Array:
    """By each group's `GROUP_RULE`, with a uniform coin for each row. Group -1 has threshold 0."""
    xp, odds = namespace(scores), cast(log_odds(scores), "float64")
    low, middle, high, of_low, of_middle = (
        xp.stack([chosen[f"{part}/{name}"] for name in names], 1)[:, groups] for part in GROUP_RULE
    )
    threshold = xp.where(coins < of_low, low, xp.where(coins < of_middle, middle, high))
    return 1 * (odds > xp.where(groups < 0, 0.0, threshold))


def log_odds(scores: Array) -> Array:
    return scores[..., 1] - scores[..., 0]
