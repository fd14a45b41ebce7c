"""The target is one of several classes, and a model gives a score for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.data.labels import read_classes
from fl_dp.evaluation.decision import predict
from fl_dp.evaluation.evaluator import Evaluator
from fl_dp.evaluation.fairness import fairness
from fl_dp.evaluation.histograms import Axis, Counts, binned_axis, histogram_of, middles, risk_edges
from fl_dp.evaluation.ranking import pairs_above, probabilities
from fl_dp.models.losses import CROSS_ENTROPY, softmax
from fl_dp.tasks.task import Task


@dataclass(frozen=True)
class Classification(Task):
    has_classes: ClassVar = True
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

    def score_histograms(
        self, data: Dataset, rows: Split, outputs: np.ndarray, bins: int
    ) -> dict[str, list[Axis]]:
        with np.errstate(all="ignore"):
            predicted, risks = self.predict(outputs), self.columns(outputs)["score"]
        positive = rows.labels == POSITIVE, 2
        axes = {}
        if data.has_positive:
            axes["risks"] = [positive, binned_axis(risks, risk_edges(bins))]
        if len(data.classes) > 2:
            axes["right"] = [(predicted == rows.labels, 2)]
        if data.groups:
            axes["groups"] = [(rows.groups, len(data.groups)), positive, (predicted == POSITIVE, 2)]
        return {name: histogram_of(rows, outputs, *axes[name]) for name in axes}

    def metrics_from_histograms(self, data: Dataset, counts: Counts) -> dict[str, float]:
        metrics = {}
        if "risks" in counts:
            (no, yes), rows = counts["risks"], counts["risks"].sum()
            risks = middles(risk_edges(len(yes)))
            shares = {
                "roc_auc": pairs_above(yes, no) / (yes.sum() * no.sum()),
                "brier": (yes @ (1 - risks) ** 2 + no @ risks**2) / rows,
            }
            if "right" not in counts:
                called = risks > 0.5
                shares["accuracy"] = (yes @ called + no @ ~called) / rows
                shares["f1"] = 2 * (yes @ called) / (yes.sum() + (yes + no) @ called)
            metrics = {name: np.clip(share, 0, 1) for name, share in shares.items()}
            metrics["calibration/mean_error"] = ((yes + no) @ risks - yes.sum()) / rows
        if "right" in counts:
            metrics["accuracy"] = np.clip(counts["right"][1] / counts["right"].sum(), 0, 1)
        if "groups" in counts:
            outcomes = counts["groups"].clip(min=0)  # its rates must be shares
            metrics |= fairness(outcomes, data.groups, data.privileged, data.favourable)
        return metrics
