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
from fl_dp.evaluation.risks import binned, logistic_line
from fl_dp.evaluation.tally import Tally, count_outcomes, ratio
from fl_dp.evaluation.utility import mean_of_defined, utility
from fl_dp.models.losses import HINGE


@dataclass(frozen=True)
class Evaluator:
    """The utility, calibration and fairness of predicted classes.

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
        tally = Tally(summary["confusion"], summary["outcomes"], float(summary["loss"]))
        found = utility(tally, held_out.has_positive)
        own = POSITIVE if held_out.has_positive and len(held_out.class_names) > 2 else slice(None)
        for name in ("roc_auc", "average_precision"):
            found[name] = mean_of_defined(np.atleast_1d(summary[name][own]))
        if len(held_out.class_names) > 2:
            found["macro_roc_auc"] = mean_of_defined(summary["roc_auc"])
        if held_out.loss != HINGE:  # which gives no probabilities
            found |= _calibration(summary, held_out)
        if groups := held_out.group_names:
            found |= fairness(summary["outcomes"], groups, held_out.privileged, held_out.favourable)
            accuracies = ratio(summary["right"][:, 1], summary["right"].sum(axis=1))
            for name, values in (("accuracy", accuracies), ("roc_auc", summary["group_auc"])):
                found |= {f"fairness/{name}/{g}": v for g, v in zip(groups, values, strict=True)}
        return found


def _rankings(chances: Array, held_out: HeldOut) -> dict[str, Array]:
    """By class, each against the rest; of two classes, for the positive one. And by group."""
    xp, classes = namespace(chances), len(held_out.class_names)
    by_class, found = [], {}
    for each in [POSITIVE] if classes == 2 else range(classes):
        own = chances[..., each]
        ranking = Ranking.of(own, positives := own[:, held_out.rows_of_class[each]])
        squares = (own**2).sum(axis=1) - 2 * positives.sum(axis=1) + positives.shape[1]
        by_class.append((ranking.roc_auc(), ranking.average_precision(), squares))
        if each == POSITIVE:
            found = {"bins": binned(ranking), "risks": own.sum(axis=1)}
    names = "roc_auc", "average_precision", "squares"
    found |= {
        n: xp.stack(each, 1) for n, each in zip(names, zip(*by_class, strict=True), strict=True)
    }
    if held_out.group_names:
        own = chances[..., POSITIVE]
        by_group = [Ranking.of(own[:, a], own[:, b]) for a, b in held_out.rows_of_group]
        found["group_auc"] = xp.stack([ranking.roc_auc() for ranking in by_group], 1)
        found["group_risks"] = xp.stack([ranking.everyone.sum(axis=1) for ranking in by_group], 1)
    return found


def _calibration(summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
    """Of the positive class's risk. Without one, only the Brier score, summed over the classes."""
    rows, squares, bins = len(held_out.on_host), summary["squares"], summary["bins"]
    if not held_out.has_positive:
        return {"brier": squares.sum() / rows}
    found = {
        "brier": squares[min(POSITIVE, len(squares) - 1)] / rows,
        "calibration/mean_error": (summary["risks"] - bins[2].sum()) / rows,
        "calibration/slope": logistic_line(*bins)[1],
    }
    if groups := held_out.group_names:
        sizes = held_out.group_sizes
        errors = ratio(summary["group_risks"] - sizes[:, 1], sizes.sum(axis=1))
        found |= {f"calibration/mean_error/{g}": e for g, e in zip(groups, errors, strict=True)}
    return found
