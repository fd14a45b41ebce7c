"""A dataset, a mechanism, an algorithm and a metric, from outside the package."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from sklearn.datasets import load_breast_cancer

from fl_dp.extend import (
    Algorithm,
    DpSgd,
    Evaluator,
    Metric,
    Source,
    WeightedMean,
    namespace,
)


@dataclass(frozen=True, kw_only=True)
class Tumours(Source):
    """Breast Cancer Wisconsin (Wolberg, Mangasarian, Street and Street), from scikit-learn."""

    def read(self):
        return load_breast_cancer(as_frame=True).frame


@dataclass(frozen=True)
class Rounded(DpSgd):
    """DP-SGD whose clients send rounded weights. Rounding follows the noise, so ε stands."""

    decimals: int

    def protect(self, parts, job):
        return replace(parts, postprocessors=(*parts.postprocessors, self.send))

    def send(self, models, round):
        return models.round(decimals=self.decimals)


@dataclass(frozen=True)
class RootWeighted(Algorithm, WeightedMean):
    """Clients count by the square root of their size, which is public."""

    def configure(self, parts):
        return replace(parts, aggregator=self)

    def shares(self, round, memory):
        return np.sqrt(round.sizes), memory


@dataclass(frozen=True)
class WithBrier(Evaluator):
    """Adds the Brier score: the squared distance from the probabilities to the truth."""

    declared: ClassVar = (Metric("brier", "Brier score", better="lower"),)

    def summarise(self, scores, predictions, held_out):
        xp = namespace(scores)
        odds = xp.exp(scores - xp.amax(scores, axis=-1, keepdims=True))
        errors = odds / odds.sum(axis=-1, keepdims=True) - 1.0 * held_out.one_hot
        brier = (errors**2).sum(-1).mean(-1)
        return super().summarise(scores, predictions, held_out) | {"brier": brier}

    def metrics(self, summary, held_out):
        return super().metrics(summary, held_out) | {"brier": summary["brier"]}
