"""Plug-ins as release b20e0ed documented them: every hook, and every name in `fl_dp.extend`.

Stored jobs are known by this file's text, so it must never change.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from torch import nn

from fl_dp import FlDpError
from fl_dp.extend import (
    ClientPlan,
    DpSgd,
    Engine,
    FedAvg,
    Federation,
    Lane,
    Mechanism,
    Partition,
    Source,
    gaussian_ledger,
    sampled_ledger,
)


@dataclass(frozen=True, kw_only=True)
class Head(Source):
    rows: int
    synthetic: ClassVar = True

    def read(self):
        return pd.read_csv("people.csv").head(self.rows)


@dataclass(frozen=True)
class Growing(Partition):
    def owners(self, data, nodes, generator):
        odds = np.arange(1, nodes + 1)
        return generator.choice(nodes, len(data.train), p=odds / odds.sum())


@dataclass(frozen=True)
class EveryHook(Mechanism):
    shrink: float

    guarantee: ClassVar = "nominal"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")
    changes_rows: ClassVar = True

    def check(self, job):
        if job.nodes < 2 or job.algorithm.pull > 1:
            raise FlDpError("every_hook needs two nodes and a weak pull.")

    def plan(self, job, rows, classes):
        schedule = job.training.schedule(rows, job.budget.clip_norm)
        ledger = sampled_ledger(job.budget, schedule.sample_rate, schedule.steps, job.rounds)
        return ClientPlan(replace(schedule, noise_multiplier=ledger.noise_multiplier), ledger)

    def prepare(self, federation: Federation):
        data = federation.data
        return replace(data, train=replace(data.train, features=data.train.features * self.shrink))

    def participants(self, federation: Federation):
        resting = federation.streams().generator("resting").integers(len(federation.holders))
        return [client for client in federation.holders if client != resting]

    def release(self, federation: Federation, lane: Lane, weights):
        sigma = federation.plans[lane.streams.client].ledger.noise_multiplier
        spread = sigma * lane.lr * lane.schedule.sample_rate / len(lane.rows)
        return lane.streams.generator("jitter").normal((weights + lane.start) / 2, spread)

    def aggregate(self, federation: Federation, models, shares):
        memory, weights = federation.state.memory, federation.state.weights
        memory["velocity"] = 0.5 * memory.get("velocity", 0.0) + shares @ models - weights
        return weights + memory["velocity"] / (1 + 0.1 * federation.rounds_done)


@dataclass(frozen=True)
class Rounded(DpSgd):
    decimals: int

    def release(self, federation, lane, weights):
        return super().release(federation, lane, weights).round(self.decimals)


@dataclass(frozen=True)
class ByErrors(FedAvg):
    proximal: float

    @property
    def pull(self):
        return self.proximal

    @property
    def budget_share(self):
        return 0.25

    def ledger(self, job):
        return gaussian_ledger(job.privacy.share(self.budget_share), job.rounds)

    def shares(self, federation: Federation, engine: Engine):
        weights, memory = federation.state.weights, federation.state.memory
        wrong = engine.predict(weights, held_out=False) != federation.data.train.labels
        errors = [wrong[rows].sum() for rows in federation.clients]
        sigma = federation.statistics.noise_multiplier
        noisy = federation.streams().generator("errors").normal(errors, sigma)
        memory["shares"] = memory.get("shares", 0.0) + np.abs(noisy)
        return memory["shares"] + super().shares(federation, engine)


@dataclass(frozen=True)
class LookingAhead(FedAvg):
    """Calls the rest of the engine, and makes lanes of its own."""

    def shares(self, federation: Federation, engine: Engine):
        lanes = [replace(lane, lr=lane.lr / 2) for lane in federation.lanes()]
        tallies = engine.evaluate(engine.train(lanes))
        past = sum(metrics["loss"] for metrics in federation.state.history)
        scores = federation.architecture.scores(lanes[0].start, federation.source.test.features)
        return np.array([t.loss + t.outcomes.sum() + past + scores.std() for t in tallies])


class Net(nn.Module):
    def __init__(self, in_features, out_features, hidden=(4,)):
        super().__init__()
        self.first = nn.Linear(in_features, hidden[0])
        self.rest = nn.Sequential(nn.Tanh(), nn.Dropout(0.1), nn.Linear(hidden[0], out_features))

    def forward(self, rows):
        return self.rest(self.first(rows))
