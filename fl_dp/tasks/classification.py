"""The target is one of several classes, and a model gives a score for each."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.data.labels import read_classes
from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.histograms import Axis, Counts, estimates_from, histogram_of
from fl_dp.evaluation.metric import Metric
from fl_dp.evaluation.ranking import ROC_AUC, probabilities
from fl_dp.evaluation.risks import BRIER
from fl_dp.evaluation.rows import PredictedRows
from fl_dp.evaluation.utility import ACCURACY
from fl_dp.models.losses import CROSS_ENTROPY, softmax
from fl_dp.tasks.task import Coefficients, Effect, Task


@dataclass(frozen=True)
class Classification(Task):
    """A row's `score` is the probability of the positive class."""

    loss: ClassVar = CROSS_ENTROPY
    has_classes: ClassVar = True
    predicts_risks: ClassVar = True
    derivative_bounds: ClassVar = math.sqrt(2), math.sqrt(0.5)
    headline: ClassVar = ROC_AUC.name
    export_rule: ClassVar = "The prediction is the class with the highest score."

    read = staticmethod(read_classes)

    def outputs(self, classes: Sequence[str]) -> int:
        return len(classes)

    def derivatives(self, scores: Array, targets: Array) -> tuple[Array, Array, Array]:
        chances = softmax(scores)
        centred = scores - scores.mean(axis=-1, keepdims=True)
        return centred, self.loss.slope(scores, targets), 2 * chances * (1 - chances)

    def predict(self, scores: Array) -> Array:
        return predict(scores)

    def columns(self, scores: Array) -> dict[str, Array]:
        return {"score": probabilities(scores)[..., POSITIVE]}

    def decode(self, predictions: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        return np.array(classes, object)[predictions]

    def predicted_rows(self, columns: Mapping[str, Array], has_positive: bool) -> PredictedRows:
        return PredictedRows(columns, has_positive)

    def main_metrics(self, has_positive: bool) -> tuple[Metric, ...]:
        return (ROC_AUC, BRIER) if has_positive else (ACCURACY,)

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        """They leave out the risks of a positive class, which `evaluation.validation` counts."""
        with np.errstate(all="ignore"):
            predicted = self.predict(outputs)
        positive = rows.labels == POSITIVE, 2
        axes = {}
        if len(data.classes) > 2:
            axes["right"] = [(predicted == rows.labels, 2)]
        if data.groups:
            axes["groups"] = [(rows.groups, len(data.groups)), positive, (predicted == POSITIVE, 2)]
        return {name: histogram_of(rows, outputs, *axes[name]) for name in axes}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        metrics: dict[str, float] = {}
        if "right" in counts:
            wrong_and_right = {"label": np.array([0, 0]), "prediction": np.array([1, 0])}
            rows = PredictedRows(wrong_and_right).reweighted(counts["right"])
            metrics |= estimates_from(rows, ACCURACY)
        if "groups" in counts:
            outcomes = counts["groups"].clip(min=0)  # its rates must be shares
            metrics |= fairness(outcomes, data.groups, data.privileged, data.favourable)
        return metrics

    def coefficients(
        self, weights: np.ndarray, biases: np.ndarray, about: Mapping[str, Any]
    ) -> Coefficients:
        """Of two classes, only the difference between their scores matters."""
        if len(about["classes"]) > 2:
            titles = [f"score of {name}" for name in about["classes"]]
            meaning = "The class with the highest sum is predicted."
            if about["probabilities"]:
                meaning = "The softmax of the sums gives the probabilities."
            return Coefficients(weights, biases, titles, meaning)
        title, meaning = f"margin of {about['positive']}", "A margin gives no probability."
        if about["probabilities"]:
            title = f"log-odds of {about['positive']}"
            meaning = "The probability is 1 / (1 + exp(−sum))."
        return Coefficients(np.diff(weights), np.diff(biases), [title], meaning)

    def effect(
        self, weights: np.ndarray, target: str, classes: Sequence[str], has_positive: bool
    ) -> Effect | None:
        """It is the positive class's score, less the mean of the others'."""
        if not has_positive:
            return None
        others = np.delete(weights, POSITIVE, axis=1).mean(axis=1)
        return Effect(f"log-odds of {target} = {classes[POSITIVE]}", weights[:, POSITIVE] - others)
