"""The fast path of a classifier's metrics, which a sweep computes for every model in every round.

The device reduces many models' scores to a few counts and sums, and the host makes the metrics of
those. Each agrees with its `Metric.value`, but for the calibration slope, which is fitted to fine
bins of the log-odds.
"""

import numpy as np

from fl_dp.arrays import Array, beside, cast, count, namespace, ranks
from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.fairness import fairness, named_by_group
from fl_dp.evaluation.held_out import HeldOut
from fl_dp.evaluation.metrics import LOSS
from fl_dp.evaluation.ranking import (
    AVERAGE_PRECISION,
    MACRO_ROC_AUC,
    ROC_AUC,
    Ranking,
    probabilities,
)
from fl_dp.evaluation.risks import BRIER, MEAN_ERROR, SLOPE, logistic_line, logit
from fl_dp.evaluation.tally import count_outcomes, ratio
from fl_dp.evaluation.utility import (
    ACCURACY,
    COUNT_METRICS,
    ClassCounts,
    class_metrics,
    mean_of_defined,
)
from fl_dp.models.losses import HINGE

CLASS_METRICS = *COUNT_METRICS, ROC_AUC, AVERAGE_PRECISION, BRIER, SLOPE, MEAN_ERROR
_BINS = 1024


def summarise_classes(scores: Array, predictions: Array, held_out: HeldOut) -> dict[str, Array]:
    """Reduce logits of (models, rows, classes) and predicted classes to arrays of (models, ...)."""
    xp, classes = namespace(scores), len(held_out.class_names)
    labels, groups = held_out.labels, held_out.groups + 1  # the first is for rows of no group
    group_count = max(len(held_out.group_names), 1) + 1
    confusion = count(labels * classes + predictions, classes**2)
    right = count(2 * groups + (predictions == labels), 2 * group_count)
    chances = probabilities(scores)
    return {
        "confusion": confusion.reshape(-1, classes, classes),
        "outcomes": count_outcomes(groups, labels, predictions, group_count)[:, 1:],
        "right": right.reshape(-1, group_count, 2)[:, 1:],
        "loss": held_out.loss.value(scores, held_out.one_hot).sum(axis=-1, dtype=xp.float64),
        **_rankings_by_class(chances, held_out),
        **_rankings_by_group(chances[..., POSITIVE], held_out),
    }


def _rankings_by_class(chances: Array, held_out: HeldOut) -> dict[str, Array]:
    """Rank each class against the rest. Of two classes, only the positive one is ranked."""
    xp, classes = namespace(chances), len(held_out.class_names)
    aucs, precisions, squared_errors, of_positive = [], [], [], {}
    for label in [POSITIVE] if classes == 2 else range(classes):
        risks = chances[..., label]
        members = risks[:, held_out.rows_of_class[label]]
        ranking = Ranking.of(risks, members)
        aucs.append(ranking.roc_auc())
        precisions.append(ranking.average_precision())
        squared_errors.append((risks**2).sum(axis=1) - 2 * members.sum(axis=1) + members.shape[1])
        if label == POSITIVE:
            of_positive = {"bins": _binned(ranking), "risks": risks.sum(axis=1)}
    return of_positive | {
        ROC_AUC.name: xp.stack(aucs, 1),
        AVERAGE_PRECISION.name: xp.stack(precisions, 1),
        "squares": xp.stack(squared_errors, 1),
    }


def _rankings_by_group(risks: Array, held_out: HeldOut) -> dict[str, Array]:
    if not held_out.group_names:
        return {}
    xp = namespace(risks)
    rankings = [
        Ranking.of(risks[:, members], risks[:, positives])
        for members, positives in held_out.rows_of_group
    ]
    return {
        "group_auc": xp.stack([ranking.roc_auc() for ranking in rankings], 1),
        "group_risks": xp.stack([ranking.everyone.sum(axis=1) for ranking in rankings], 1),
    }


def _binned(ranking: Ranking) -> Array:
    """Cut the log-odds into even steps, as (models, 3, bins): the middles, rows and positives."""
    xp = namespace(ranking.everyone)
    ends = logit(ranking.everyone[:, :: max(ranking.rows - 1, 1)])
    low, width = ends[:, :1], ends[:, -1:] - ends[:, :1]
    edges = low + width * beside(low, np.linspace(0, 1, _BINS + 1))
    cuts = 1 / (1 + xp.exp(-edges))
    cuts[:, 0] = -1  # so that rounding cannot leave out the lowest risk or the highest
    cuts[:, -1] = 2
    below = [cast(ranks(risks, cuts, "left"), "float64") for risks in ranking]
    counts = [running[:, 1:] - running[:, :-1] for running in below]
    return xp.stack([(edges[:, 1:] + edges[:, :-1]) / 2, *counts], 1)


def measure_classes(summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, float]:
    """Compute one model's metrics from its part of what `summarise_classes` gave."""
    counts = ClassCounts.of_confusion(summary["confusion"], held_out.has_positive)
    metrics = class_metrics(counts) | {
        LOSS: summary["loss"] / counts.actual.sum(),
        "classes_predicted": np.count_nonzero(counts.predicted),
    }
    many_classes = len(held_out.class_names) > 2
    for name in (ROC_AUC.name, AVERAGE_PRECISION.name):
        metrics[name] = counts.overall(summary[name]) if many_classes else summary[name][0]
    if many_classes:
        metrics[MACRO_ROC_AUC.name] = mean_of_defined(summary[ROC_AUC.name])
    if held_out.loss != HINGE:  # which gives no probabilities
        metrics |= _calibration(summary, held_out)
    if groups := held_out.group_names:
        metrics |= fairness(summary["outcomes"], groups, held_out.privileged, held_out.favourable)
        accuracies = ratio(summary["right"][:, 1], summary["right"].sum(axis=1))
        by_group = {ACCURACY.by_group: accuracies, ROC_AUC.by_group: summary["group_auc"]}
        metrics |= named_by_group(by_group, groups)
    return {name: float(value) for name, value in metrics.items()}


def _calibration(summary: dict[str, np.ndarray], held_out: HeldOut) -> dict[str, Array]:
    """Measure the positive class's risks. Without one, the classes' Brier scores are summed."""
    rows, squares = len(held_out.on_host), summary["squares"]
    if not held_out.has_positive:
        return {BRIER.name: squares.sum() / rows}
    odds, rows_in_bin, positives_in_bin = summary["bins"]
    metrics = {
        BRIER.name: squares[min(POSITIVE, len(squares) - 1)] / rows,
        MEAN_ERROR.name: (summary["risks"] - positives_in_bin.sum()) / rows,
        SLOPE.name: logistic_line(odds, rows_in_bin, positives_in_bin)[1],
    }
    if groups := held_out.group_names:
        sizes = held_out.group_sizes
        errors = ratio(summary["group_risks"] - sizes[:, 1], sizes.sum(axis=1))
        metrics |= named_by_group({MEAN_ERROR.by_group: errors}, groups)
    return metrics
