"""Plug-ins as the docs of 8306eec showed them.

Stored jobs are known by this file's text, so it must never change.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from torch import nn

from fl_dp.extend import (
    Algorithm,
    Evaluator,
    Gaussian,
    Participation,
    PrivacyMechanism,
    SampledGaussian,
    ServerOptimizer,
    WeightedMean,
    beside,
    namespace,
)


class Residual(nn.Module):
    def __init__(self, in_features, out_features, width=4):
        super().__init__()
        self.first, self.inner = nn.Linear(in_features, width), nn.Linear(width, width)
        self.head = nn.Linear(width, out_features)

    def forward(self, rows):
        hidden = self.first(rows).tanh()
        return self.head(hidden + self.inner(hidden).tanh())


@dataclass(frozen=True)
class HeavyBall(Algorithm, ServerOptimizer):
    momentum: float

    def configure(self, parts):
        return replace(parts, server_optimizer=self)

    def init(self, weights):
        return {"velocity": np.zeros(len(weights))}

    def update(self, weights, update, round, memory):
        velocity = self.momentum * memory["velocity"] + update
        return weights + velocity, {"velocity": velocity}


class OneRests(Participation):
    def sample(self, round):
        resting = round.streams().generator("resting").choice(round.scheduled)
        return [client for client in round.scheduled if client != resting]


class Errors:
    budget_share = 0.25

    def sensitivity(self, neighbours):
        return 1.0

    def answer(self, rows):
        return (rows.scores.argmax(axis=1) != rows.labels).sum()[None]


@dataclass(frozen=True)
class ByErrors(Algorithm, WeightedMean):
    def configure(self, parts):
        return replace(parts, aggregator=self, query=Errors(), participation=OneRests())

    def shares(self, round, memory):
        return abs(round.statistics[:, 0]) + beside(round.statistics, round.sizes), memory


@dataclass(frozen=True)
class Coarse(PrivacyMechanism):
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def clips(self, epsilon):
        return epsilon < math.inf

    def cost(self, job, schedule, classes):
        return SampledGaussian(schedule.sample_rate, schedule.steps)

    def protect(self, parts, job):
        return replace(parts, postprocessors=(lambda models, _: models.round(decimals=4),))


@dataclass(frozen=True)
class NoisyUpdates(PrivacyMechanism):
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "composition")

    def cost(self, job, schedule, classes):
        return Gaussian()

    def protect(self, parts, job):
        return replace(parts, postprocessors=(self.send,))

    def send(self, models, round):
        updates = (models - round.weights).clip(-0.1, 0.1)
        size = updates.shape[1]
        noise = [
            round.streams(i)
            .generator("update")
            .normal(0, round.clients[i].ledger.training.noise_multiplier, size)
            for i in round.participants
        ]
        return round.weights + updates + beside(models, 0.2 * math.sqrt(size) * np.array(noise))


@dataclass(frozen=True)
class WithMargin(Evaluator):
    def summarise(self, scores, predictions, held_out):
        margin = namespace(scores).where(held_out.one_hot, scores, -scores).sum(-1).mean(-1)
        return super().summarise(scores, predictions, held_out) | {"margin": margin}

    def metrics(self, summary, held_out):
        return super().metrics(summary, held_out) | {"margin": summary["margin"]}
