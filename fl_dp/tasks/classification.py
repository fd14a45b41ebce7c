"""The target is one of several classes, and a model gives a score for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import POSITIVE
from fl_dp.data.labels import read_classes
from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.ranking import probabilities
from fl_dp.models.losses import CROSS_ENTROPY
from fl_dp.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    loss: ClassVar = CROSS_ENTROPY
    evaluator: ClassVar = Evaluator()

    read = staticmethod(read_classes)

    def outputs(self, classes: Sequence[str]) -> int:
        return len(classes)

    def predict(self, scores: Array) -> Array:
        return predict(scores)

    def score(self, scores: Array) -> Array:
        return probabilities(scores)[..., POSITIVE]

    def decode(self, predictions: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        return np.array(classes, object)[predictions]
