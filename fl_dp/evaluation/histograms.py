"""A model's metrics on real sites' held-out rows, from histograms to which each row adds one.

A task says which histograms it needs, and reads their cells as weighted rows. The noisy counts are
used as they are, negative ones too, since cutting them off would bias every metric. Only the result
is held within its range.
"""

import math
from typing import Protocol

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.models.losses import sigmoid

Axis = tuple[np.ndarray, int]  # every row's index along one axis of a histogram, and its length
Counts = dict[str, np.ndarray]  # each histogram's counts, by its name

NOISE_PREFIX = "metric_noise/"  # before a metric's name: its standard error from the noise
ERROR_PREFIX = "metric_error/"  # and that from the noise and the chance in the rows together
Z_95 = 1.96  # standard errors on each side of a 95% interval
_DRAWS = 200
_FEWEST_BINS, _MOST_BINS = 10, 80


class ReadsHistograms(Protocol):
    """The part of a `Task` that this module needs."""

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]: ...


def bins_for(rows: int, std: float) -> int:
    """Choose how many bins this many rows can fill, under noise of this standard deviation.

    Wide bins lower an AUC, so it is as many as the noise allows. It is even, for an edge at 0.5.
    """
    bins = float(np.clip(math.sqrt(rows / std), _FEWEST_BINS, _MOST_BINS))
    return 2 * round(bins / 2)


def risk_edges(bins: int) -> np.ndarray:
    """Return edges for risks, at even steps of log-odds. More bins reach nearer to 0 and 1."""
    return np.r_[0, sigmoid(np.linspace(-1, 1, bins - 1) * 0.9 * math.sqrt(bins)), 1]


def middles(edges: np.ndarray) -> np.ndarray:
    """Return the middle of each bin, which stands for the values of its rows."""
    return (edges[1:] + edges[:-1]) / 2


def binned_axis(values: np.ndarray, edges: np.ndarray) -> Axis:
    """Put each value in its bin. The outer bins take everything beyond them, and NaN has none."""
    indices = np.searchsorted(edges[1:-1], values)
    return np.where(np.isnan(values), -1, indices), len(edges) - 1


def histogram_of(rows: Split, outputs: np.ndarray, *axes: Axis) -> list[Axis]:
    """Return the axes with whole indices, which are -1 on every axis for a row that cannot count.

    Such a row is blank, has no label, has an output that is not finite, or lies off some axis.
    """
    counted = np.isfinite(outputs).all(axis=1) & (rows.labels >= 0)
    if rows.blank is not None:
        counted &= ~rows.blank
    for indices, length in axes:
        counted &= (indices >= 0) & (indices < length)
    return [(np.where(counted, indices, -1).astype(np.int64), length) for indices, length in axes]


def estimates_from(rows: PredictedRows, *metrics: Metric) -> dict[str, float]:
    """Compute metrics of rows that noisy counts weigh, and hold each within its limits."""
    return {metric.name: float(np.clip(metric.value(rows), *metric.limits)) for metric in metrics}


def metrics_from_counts(
    task: ReadsHistograms, data: Dataset, counts: Counts, std: float
) -> dict[str, float]:
    """Compute the task's metrics from counts that have noise of standard deviation `std`.

    Each metric that is not of one group comes with `metric_noise/NAME`. That is its standard error
    from the noise, found by adding such noise again many times. For `metric_error/NAME`, each count
    also varies as a Poisson count would, which stands for the chance in the rows. A gap between
    groups has no such error, since noise also biases it.
    """
    generator = np.random.default_rng(0)

    def redrawn(with_chance: bool) -> dict[str, float]:
        moved = {}
        for name, cells in counts.items():
            variances = std**2 + cells.clip(min=0) if with_chance else std**2
            moved[name] = generator.normal(cells, np.sqrt(variances))
        return task.metrics_from_histograms(data, moved)

    errors = {}
    with np.errstate(all="ignore"):
        metrics = task.metrics_from_histograms(data, counts)
        for prefix, with_chance in ((NOISE_PREFIX, False), (ERROR_PREFIX, True)):
            draws = [redrawn(with_chance) for _ in range(_DRAWS)]
            for name in metrics:
                if name.count("/") > (0 if with_chance else 1):
                    continue
                deviation = np.ma.masked_invalid([draw[name] for draw in draws]).std()
                errors[prefix + name] = float(np.ma.filled(deviation, np.nan))
    return metrics | errors
