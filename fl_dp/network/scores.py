"""The exact histograms of a site's held-out rows, to which each row adds one."""

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.evaluation.histograms import Counts as Histograms
from fl_dp.evaluation.histograms import bins_for
from fl_dp.evaluation.histograms import metrics_from_counts as metrics_of
from fl_dp.tasks.task import Task

__all__ = ["Histograms", "bins_for", "histograms", "metrics_of"]


def histograms(
    task: Task, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
) -> Histograms:
    """Count the rows in the task's histograms. Without rows, that gives their shapes."""
    counts = {}
    for name, axes in task.score_histograms(data, rows[: len(outputs)], outputs, bins).items():
        counts[name] = np.zeros([length for _, length in axes])
        np.add.at(counts[name], tuple(indices[indices >= 0] for indices, _ in axes), 1)
    return counts
