"""The evaluator: from an engine's scores to a round's metrics."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, count, namespace
from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metrics import Metric
from fl_dp.evaluation.ranking import Ranking, probabilities
from fl_dp.evaluation.tally import Tally, count_outcomes, ratio
from fl_dp.evaluation.utility import mean_of_defined, utility


@dataclass(frozen=True)
class Evaluator:
    """The utility and fairness of predicted classes.

    To add a metric, extend what both methods return, and list it in `declared`.
    """

    revision: ClassVar[int] = 1
    declared: ClassVar[tuple[Metric, ...]] = ()  # its metrics that are not built in

    def summarise(self, scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
        """Small arrays of (models, ...) on the device, from scores of (models, rows, classes) and
        predictions of (models, rows)."""
        xp, classes = namespace(scores), len(held_out.class_names)
        labels, groups = held_out.labels, held_out.groups + 1  # the first is for rows of no group
        group_count = max(len(held_out.group_names), 1) + 1
        confusion = count(labels * classes + predictions, classes**2)
        right = count(2 * groups + (predictions == labels), 2 * group_count)
        return {
            "confusion": confusion.reshape(-1, classes, classes),
            "outcomes": count_outcomes(groups, labels, predictions, group_count)[:, 1:],
            "right": right.reshape(-1, group_count, 2)[:, 1:],
            "loss": held_out.loss.value(scores, held_out.one_hot).sum(axis=-1, dtype=xp.float64),
            **_rankings(probabilities(scores), held_out),
        }

    def metrics(self, summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
        """One model's metrics from its part of the summary, on the host."""
        found = utility(Tally(summary["confusion"], summary["outcomes"], float(summary["loss"])))
        found |= {name: mean_of_defined(summary[name]) for name in ("roc_auc", "average_precision")}
        if groups := held_out.group_names:
            found |= fairness(summary["outcomes"], groups, held_out.privileged, held_out.favourable)
            accuracies = ratio(summary["right"][:, 1], summary["right"].sum(axis=1))
            for name, values in (("accuracy", accuracies), ("roc_auc", summary["group_auc"])):
                found |= {f"fairness/{name}/{g}": v for g, v in zip(groups, values, strict=True)}
        return found


def _rankings(chances: Array, held_out: HeldOut) -> dict[str, Array]:
    """By class, each against the rest; of two classes, for the positive one. And by group."""
    xp, classes = namespace(chances), len(held_out.class_names)
    by_class = []
    for each in [POSITIVE] if classes == 2 else range(classes):
        own = chances[..., each]
        ranking = Ranking.of(own, own[:, held_out.rows_of_class[each]])
        by_class.append((ranking.roc_auc(), ranking.average_precision()))
    aucs, precisions = zip(*by_class, strict=True)
    found = {"roc_auc": xp.stack(aucs, 1), "average_precision": xp.stack(precisions, 1)}
    if held_out.group_names:
        own = chances[..., POSITIVE]
        by_group = [Ranking.of(own[:, a], own[:, b]).roc_auc() for a, b in held_out.rows_of_group]
        found["group_auc"] = xp.stack(by_group, 1)
    return found
