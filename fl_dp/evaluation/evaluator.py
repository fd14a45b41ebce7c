"""The evaluator: from an engine's scores to a round's metrics."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, count, namespace
from fl_dp.data.dataset import Dataset
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.tally import Tally, count_outcomes
from fl_dp.evaluation.utility import utility
from fl_dp.models.losses import Loss


@dataclass(frozen=True, eq=False)
class HeldOut:
    """The truth about the held-out rows, on the engine's device."""

    labels: Array  # (rows,), indices into `class_names`
    groups: Array  # (rows,), indices into `group_names`
    one_hot: Array  # (rows, classes), true at each row's label
    class_names: tuple[str, ...]
    group_names: tuple[str, ...]  # empty without a protected attribute
    privileged: int
    loss: Loss

    @classmethod
    def of(cls, data: Dataset, loss: Loss, put: Callable[[np.ndarray], Array]) -> "HeldOut":
        labels, groups = (a.astype(np.int64) for a in (data.test.labels, data.test.groups))
        # Classes are the slow axis, as in the CPU's scores: NumPy is slow along a short one.
        one_hot = (np.arange(len(data.classes))[:, None] == labels).T
        arrays = put(labels), put(groups), put(one_hot)
        return cls(*arrays, data.classes, data.groups, data.privileged, loss)


@dataclass(frozen=True)
class Evaluator:
    """Utility and fairness. To add a metric, extend what both methods return."""

    revision: ClassVar[int] = 1

    def summarise(self, scores: Array, held_out: HeldOut) -> dict[str, Array]:
        """Small arrays of (models, ...) from scores of (models, rows, classes), on the device."""
        xp, classes = namespace(scores), len(held_out.class_names)
        labels, predictions = held_out.labels, predict(scores)
        group_count = max(len(held_out.group_names), 1)
        confusion = count(labels * classes + predictions, classes**2)
        return {
            "confusion": confusion.reshape(-1, classes, classes),
            "outcomes": count_outcomes(held_out.groups, labels, predictions, group_count),
            "loss": held_out.loss.value(scores, held_out.one_hot).sum(axis=-1, dtype=xp.float64),
        }

    def metrics(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        """One model's metrics from its part of the summary, on the host."""
        found = utility(Tally(summary["confusion"], summary["outcomes"], float(summary["loss"])))
        if held_out.group_names:
            found |= fairness(summary["outcomes"], held_out.group_names, held_out.privileged)
        return found


def predict(scores: Array) -> Array:
    """The class with the highest score; of several, the first."""
    if scores.shape[-1] == 2:  # many times faster than NumPy's argmax
        return 1 * (scores[..., 1] > scores[..., 0])
    return scores.argmax(axis=-1)
