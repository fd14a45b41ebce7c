"""The `decision` group: how scores become predictions."""

from dataclasses import dataclass
from typing import ClassVar

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.evaluation.held_out import HeldOut


@dataclass(frozen=True)
class Decision:
    """The class with the highest score."""

    revision: ClassVar[int] = 1

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use."""

    def choose(self, scores: Array, validation: HeldOut) -> dict[str, Array]:
        """Numbers for each model, from its scores of the validation rows. A run logs them as
        decision/NAME, and stores the last with its model."""
        return {}


def predict(scores: Array, chosen: dict[str, Array] | None = None) -> Array:
    """Each row's class, for (models, rows, classes). Of equal scores, the first class wins.

    A chosen `threshold` is the log-odds above which a row of a two-class model is positive.
    """
    if scores.shape[-1] > 2:
        return scores.argmax(axis=-1)
    threshold = chosen["threshold"][:, None] if chosen else 0.0
    return 1 * (log_odds(scores) > threshold)


def log_odds(scores: Array) -> Array:
    return scores[..., 1] - scores[..., 0]
