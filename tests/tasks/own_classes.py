"""A task from outside the package that predicts classes, and is no `Classification`."""

from dataclasses import dataclass

import numpy as np

from fl_dp.extend import Evaluator, Outcome, Task
from fl_dp.models.losses import CROSS_ENTROPY, softmax


@dataclass(frozen=True)
class YesOrNo(Task):
    loss, evaluator = CROSS_ENTROPY, Evaluator()

    def read(self, column, positive, notes):
        return Outcome(("no", "yes"), (column == "yes").to_numpy(int))

    def outputs(self, classes):
        return 2

    def predict(self, scores):
        return scores.argmax(-1)

    def columns(self, scores):
        return {"score": softmax(scores)[..., 1]}

    def decode(self, predictions, classes):
        return np.array(["no", "yes"])[predictions]
