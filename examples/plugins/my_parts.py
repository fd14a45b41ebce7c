"""A dataset, two mechanisms, an algorithm and a metric, from outside the package."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from sklearn.datasets import load_breast_cancer

from fl_dp.extend import (
    Algorithm,
    Controller,
    DpSgd,
    Evaluator,
    Metric,
    Source,
    WeightedMean,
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


class Misses(Metric):
    """The number of positive rows that the model misses."""

    def value(self, rows):
        return rows.weights @ ((rows.labels == 1) & (rows.predictions != 1))


@dataclass(frozen=True)
class WithMisses(Evaluator):
    """Adds that metric. It is logged in each round, and gets intervals and results by site."""

    declared: ClassVar = (Misses("misses", "missed positives", better="lower"),)


class Tighten(Controller):
    """Halves the clip norm while a noisy count shows that most training rows are right."""

    setting = "mechanism", "tightening"  # names it in errors and checkpoints
    budget_share = 0.1  # of ε; training gets the rest

    def init(self, clients, groups):
        return {"factor": np.ones(())}

    def answer(self, rows, memory):
        return (rows.scores.argmax(axis=1) == rows.labels).sum()[None]

    def update(self, answers, memory):
        accuracy = answers.values.sum() / sum(client.size for client in answers.clients)
        return {"factor": np.where(accuracy > 0.8, 0.5, 1.0)}

    def steer(self, steering, memory):
        return replace(steering, clip_norm=steering.clip_norm * float(memory["factor"]))


@dataclass(frozen=True)
class Tightening(DpSgd):
    def controllers(self, privacy):
        return *super().controllers(privacy), Tighten()
