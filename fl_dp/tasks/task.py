"""The interface of a task. Each is one module, and a YAML file in conf/task/."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.labels import Outcome
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.histograms import Axis, Counts
from fl_dp.models.losses import Loss


@dataclass(frozen=True)
class Task:
    """Scores are (models, rows, outputs), on the engine's device."""

    revision: ClassVar[int] = 1
    has_classes: ClassVar[bool] = False  # whether a prediction is one of the table's classes
    loss: ClassVar[Loss]
    evaluator: ClassVar[Evaluator]  # what `metrics=standard` means for it
    headline: ClassVar[str] = "loss"  # the metric by which tuning chooses, unless told otherwise
    # The usual norms of a row's `derivatives`, beyond which they are clipped. A task without them
    # is not recalibrated.
    derivative_bounds: ClassVar[tuple[float, ...]] = ()

    def read(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        """The target's cells as what a model learns. The split is stratified by their labels."""
        raise NotImplementedError

    def fitted(self, data: Dataset) -> "Task":
        """The task with what it takes from the table's schema. It is stored with the model."""
        return self

    def encode(self, values: np.ndarray) -> np.ndarray:
        """What the loss is given, from the `values` that were read."""
        return values

    def outputs(self, classes: Sequence[str]) -> int:
        """How many scores a model gives a row."""
        raise NotImplementedError

    def most_rate(self, squared_norm: float, linear: bool) -> float:
        """The most that `training.lr=auto` may be, for rows of about this squared norm."""
        return 0.5

    def link(self, scores: Array) -> Array:
        """An affine map of each row's scores. It becomes part of the stored model, and all the
        methods below are given its result."""
        return scores

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        """The scores without any part that has no effect, and in each of them the slope of a row's
        loss and a bound on its curvature."""
        raise NotImplementedError

    def predict(self, scores: Array) -> Array:
        """(models, rows): the predictions that the evaluator is given."""
        raise NotImplementedError

    def columns(self, scores: Array) -> dict[str, Array]:
        """What predictions.parquet keeps besides, as (models, rows). Rows are ranked by `score`."""
        return {"score": self.predict(scores)}

    def truth(self, targets: np.ndarray) -> dict[str, np.ndarray]:
        """What it keeps of each row's target, besides the label."""
        return {}

    def decode(self, predictions: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """One model's predictions, in the terms of the user's column."""
        return predictions

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        """Describe the histograms from which real sites' metrics are estimated.

        Each is a list of axes: every row's index along the axis, and its length. `outputs` is
        (rows, outputs), and only what is public may be read from `data`. A row's indices must
        depend on that row alone, and no value may raise an error. -1 leaves the row uncounted.
        """
        return {}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        """Estimate metrics from the noisy counts of `score_histograms`, which may be negative."""
        return {}
