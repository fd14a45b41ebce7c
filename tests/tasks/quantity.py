"""A task from outside the package, and metrics with and without a direction."""

from dataclasses import dataclass

import numpy as np

from fl_dp.extend import Evaluator, Metric, Outcome, Task


@dataclass(frozen=True)
class SquaredError:
    def value(self, scores, targets):
        return ((scores - targets) ** 2).sum(axis=-1) / 2

    def slope(self, scores, targets):
        return scores - targets


@dataclass(frozen=True)
class Errors(Evaluator):
    declared = (Metric("error", "mean error", "lower"),)

    def summarise(self, scores, predictions, held_out):
        error = abs(predictions - held_out.targets[:, 0]).mean(axis=-1)
        return {"error": error, "undeclared": error}

    def metrics(self, summary, held_out):
        return dict(summary)


@dataclass(frozen=True)
class Quantity(Task):
    scale: float

    loss, evaluator = SquaredError(), Errors()

    def read(self, column, positive, notes):
        values = column.to_numpy(np.float32)[:, None] / np.float32(self.scale)
        return Outcome(("all",), np.zeros(len(column), int), values)

    def outputs(self, classes):
        return 1

    def predict(self, scores):
        return scores[..., 0]

    def decode(self, predictions, classes):
        return predictions * self.scale
