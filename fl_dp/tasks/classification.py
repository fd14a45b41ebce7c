"""The target is one of several classes, and a model gives a score for each."""

import math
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
from fl_dp.models.losses import CROSS_ENTROPY, softmax
from fl_dp.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    loss: ClassVar = CROSS_ENTROPY
    evaluator: ClassVar = Evaluator()
    headline: ClassVar = "roc_auc"
    derivative_bounds: ClassVar = math.sqrt(2), math.sqrt(0.5)

    read = staticmethod(read_classes)

    def outputs(self, classes: Sequence[str]) -> int:
        return len(classes)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        chances, centred = softmax(scores), scores - scores.mean(axis=-1, keepdims=True)
        return centred, self.loss.slope(scores, targets), 2 * chances * (1 - chances)

    def predict(self, scores: Array) -> Array:
        return predict(scores)

    def columns(self, scores: Array) -> dict[str, Array]:
        return {"score": probabilities(scores)[..., POSITIVE]}

    def decode(self, predictions: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        return np.array(classes, object)[predictions]
