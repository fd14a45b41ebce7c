"""Accuracy, F1, precision, recall and loss."""

import numpy as np

from fl_dp.data.dataset import POSITIVE
from fl_dp.evaluation.tally import Tally, ratio


def mean_of_defined(values: np.ndarray) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else np.nan


def utility(counts: Tally) -> dict[str, float]:
    """Of the positive class; beyond two classes, the mean over those where a value is defined."""
    confusion = counts.confusion
    hits, actual, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    by_class = {
        "f1": ratio(2 * hits, actual + predicted),
        "precision": ratio(hits, predicted),
        "recall": ratio(hits, actual),
    }
    binary = len(confusion) == 2
    return {
        "accuracy": float(hits.sum() / actual.sum()),
        "balanced_accuracy": mean_of_defined(by_class["recall"]),
        **{
            name: float(v[POSITIVE]) if binary else mean_of_defined(v)
            for name, v in by_class.items()
        },
        "loss": float(counts.loss / actual.sum()),
        "classes_predicted": float(np.count_nonzero(predicted)),
    }
