"""The metrics that follow from counts of predicted classes: accuracy, F1, precision and recall."""

from typing import NamedTuple

import numpy as np

from fl_dp.evaluation.metric import SHARE, Metric, influence_on_mean
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.tally import of_positive, ratio


def mean_of_defined(values: np.ndarray) -> float:
    """Take the mean of the values that are not NaN. It is NaN if there are none."""
    return float(_mean_over_classes(values))


def _mean_over_classes(values: np.ndarray) -> np.ndarray:
    defined = ~np.isnan(values)
    return ratio(values.sum(axis=-1, where=defined), defined.sum(axis=-1))


def _share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide, with NaN where the whole is 0. A negative noisy count is used as it is."""
    return part / np.where(whole == 0, np.nan, whole)


class ClassCounts(NamedTuple):
    """The weight of the rows of each class, as arrays of (..., classes)."""

    hits: np.ndarray  # the rows that have the class and are predicted to
    actual: np.ndarray
    predicted: np.ndarray
    has_positive: bool

    @classmethod
    def of(cls, rows: PredictedRows) -> "ClassCounts":
        """Count weighted rows."""
        labels, predictions, weights = rows.labels, rows.predictions, rows.weights
        classes = 1 + max(labels.max(initial=1), predictions.max(initial=1))
        return cls(
            np.bincount(labels, weights * (labels == predictions), classes),
            np.bincount(labels, weights, classes),
            np.bincount(predictions, weights, classes),
            rows.has_positive,
        )

    @classmethod
    def of_confusion(cls, confusion: np.ndarray, has_positive: bool) -> "ClassCounts":
        """Take the counts from an array of (..., label, prediction)."""
        hits = confusion.diagonal(axis1=-2, axis2=-1)
        return cls(hits, confusion.sum(axis=-1), confusion.sum(axis=-2), has_positive)

    def overall(self, by_class: np.ndarray) -> np.ndarray:
        """Take the positive class's value or, without one, the mean of those that are defined."""
        return of_positive(by_class) if self.has_positive else _mean_over_classes(by_class)


class CountMetric(Metric):
    """A metric that needs only counts, so that many tables of them can be measured at once."""

    by_site = False

    def of_counts(self, counts: ClassCounts) -> np.ndarray:
        """Compute the metric for each table of counts."""
        raise NotImplementedError

    def value(self, rows: PredictedRows) -> float:
        return float(self.of_counts(ClassCounts.of(rows)))


class _Accuracy(CountMetric):
    by_site = True

    def of_counts(self, counts: ClassCounts) -> np.ndarray:
        return _share(counts.hits.sum(axis=-1), counts.actual.sum(axis=-1))

    def influence(self, rows: PredictedRows) -> np.ndarray:
        return influence_on_mean(rows.labels == rows.predictions)


class _BalancedAccuracy(CountMetric):
    def of_counts(self, counts: ClassCounts) -> np.ndarray:
        return RECALL.of_counts(counts._replace(has_positive=False))


class _F1(CountMetric):
    def of_counts(self, counts: ClassCounts) -> np.ndarray:
        return counts.overall(_share(2 * counts.hits, counts.actual + counts.predicted))


class _Precision(CountMetric):
    def of_counts(self, counts: ClassCounts) -> np.ndarray:
        return counts.overall(_share(counts.hits, counts.predicted))


class _Recall(CountMetric):
    def of_counts(self, counts: ClassCounts) -> np.ndarray:
        return counts.overall(_share(counts.hits, counts.actual))


ACCURACY = _Accuracy(
    "accuracy",
    "accuracy",
    "higher",
    "The share of right predictions. Higher is better.",
    SHARE,
    by_group="fairness/accuracy",
    heading="accuracy",
    figure="utility",
    listed_in=("cost", "real sites"),
)
BALANCED_ACCURACY = _BalancedAccuracy(
    "balanced_accuracy",
    "balanced accuracy",
    "higher",
    "The mean of the classes' recalls. Higher is better.",
    SHARE,
)
F1 = _F1(
    "f1",
    "F1",
    "higher",
    "The harmonic mean of precision and recall. Higher is better.",
    SHARE,
    heading="F1",
    figure="utility",
    listed_in=("cost",),
)
PRECISION = _Precision(
    "precision",
    "precision",
    "higher",
    "The share of the predicted positives that are positive. Higher is better.",
    SHARE,
    figure="utility",
)
RECALL = _Recall(
    "recall",
    "recall",
    "higher",
    "The share of the positives that are found. Higher is better.",
    SHARE,
    figure="utility",
)
COUNT_METRICS = ACCURACY, BALANCED_ACCURACY, F1, PRECISION, RECALL


def class_metrics(counts: ClassCounts) -> dict[str, np.ndarray]:
    """Compute every metric of counts, by its name."""
    return {metric.name: metric.of_counts(counts) for metric in COUNT_METRICS}
