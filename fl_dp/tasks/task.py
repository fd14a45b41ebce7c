"""The interface of a task. Each is one module, and a YAML file in conf/task/."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.arrays import Array
from fl_dp.data.labels import Outcome
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.models.losses import Loss


@dataclass(frozen=True)
class Task:
    """Scores are (models, rows, outputs), on the engine's device."""

    revision: ClassVar[int] = 1
    loss: ClassVar[Loss]
    evaluator: ClassVar[Evaluator]  # what `metrics=standard` means for it

    def read(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        """The target's cells as what a model learns. The split is stratified by their labels."""
        raise NotImplementedError

    def outputs(self, classes: Sequence[str]) -> int:
        """How many scores a model gives a row."""
        raise NotImplementedError

    def predict(self, scores: Array) -> Array:
        """(models, rows): the predictions that the evaluator is given."""
        raise NotImplementedError

    def score(self, scores: Array) -> Array:
        """(models, rows): the number by which rows are ranked."""
        return self.predict(scores)

    def decode(self, predictions: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """One model's predictions, in the terms of the user's column."""
        return predictions
