"""The `decision` group: how scores become predictions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, cast, namespace
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.needs import Need, Requirement, name_of

# A group's rule. A row is positive above `high`, negative up to `low`, and otherwise positive with
# the chance of the highest threshold that it is above.
GROUP_RULE = "low", "middle", "high", "chance_above_low", "chance_above_middle"


@dataclass(frozen=True)
class Decision:
    """Predicts the class with the highest score. A subclass chooses thresholds."""

    revision: ClassVar[int] = 1
    needs: ClassVar[tuple[Need, ...]] = ()
    # The histogram that `choose_from_counts` is given: the log-odds between its bins, and whether
    # each group is counted apart.
    cuts: ClassVar[np.ndarray] = np.zeros(0)
    by_group: ClassVar[bool] = False

    @property
    def charged(self) -> bool:
        """Whether it sees the validation rows only through noisy counts, if the run has an ε."""
        return False

    def requirements(self, private: bool) -> Iterator[Requirement]:
        """What any decision needs, besides its `needs`, in a job that is `private` or not."""
        if type(self) is not Decision:  # its choice is stored with the shared model
            yield Requirement("decision", name_of(self), [Need.PRIVATE_MODELS])
        if self.charged and private:
            yield Requirement("decision.private", "true", [Need.OWN_NOISE])

    def choose(self, scores: Array, validation: HeldOut) -> dict[str, Array]:
        """Numbers for each model, from its scores of the validation rows.

        A run logs them as decision/NAME, and stores the last round's with its model.
        """
        return {}

    def choose_from_counts(self, counts: np.ndarray, groups: Sequence[str]) -> dict[str, float]:
        """The same numbers for one model, from noisy counts of (groups, label, bins)."""
        raise NotImplementedError

    def predict(self, scores: Array, chosen: dict[str, Array], rows: HeldOut) -> Array:
        """Each row's class under what was chosen, as (models, rows)."""
        return predict(scores, chosen)

    def metrics(self, validation: HeldOut, noise: float) -> dict[str, float]:
        """The numbers to log about the choice, given the standard deviation in a noisy count."""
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
    """Each row's class by its group's `GROUP_RULE`, given a uniform coin for each row.

    A row of no known group has the threshold 0.
    """
    xp, odds = namespace(scores), cast(log_odds(scores), "float64")
    low, middle, high, of_low, of_middle = (
        xp.stack([chosen[f"{part}/{name}"] for name in names], 1)[:, groups] for part in GROUP_RULE
    )
    threshold = xp.where(coins < of_low, low, xp.where(coins < of_middle, middle, high))
    return 1 * (odds > xp.where(groups < 0, 0.0, threshold))


def log_odds(scores: Array) -> Array:
    """The log-odds of the second of two classes."""
    return scores[..., 1] - scores[..., 0]
