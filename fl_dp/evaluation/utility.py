"""Accuracy, F1, precision, recall and loss."""

import numpy as np

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.tally import Tally, ratio


def mean_of_defined(values: np.ndarray) -> float:
    return float(_macro(values))


def _macro(values: np.ndarray) -> np.ndarray:
    defined = ~np.isnan(values)
    return ratio(values.sum(axis=-1, where=defined), defined.sum(axis=-1))


def class_metrics(
    hits: np.ndarray, actual: np.ndarray, predicted: np.ndarray, has_positive: bool
) -> dict[str, np.ndarray]:
    """From counts of (..., classes). F1, precision and recall are the positive class's. Without
    one, they are the mean over the classes where a value is defined."""
    by_class = {
        "f1": ratio(2 * hits, actual + predicted),
        "precision": ratio(hits, predicted),
        "recall": ratio(hits, actual),
    }
    return {
        "accuracy": hits.sum(axis=-1) / actual.sum(axis=-1),
        "balanced_accuracy": _macro(by_class["recall"]),
        **{name: v[..., POSITIVE] if has_positive else _macro(v) for name, v in by_class.items()},
    }


def utility(counts: Tally, has_positive: bool) -> dict[str, float]:
    confusion = counts.confusion
    actual, predicted = confusion.sum(axis=1), confusion.sum(axis=0)
    found = class_metrics(confusion.diagonal(), actual, predicted, has_positive)
    return {name: float(value) for name, value in found.items()} | {
        "loss": float(counts.loss / actual.sum()),
        "classes_predicted": float(np.count_nonzero(predicted)),
    }
