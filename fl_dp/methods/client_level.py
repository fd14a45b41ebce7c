"""DP-FedAvg (McMahan et al. 2018): a trusted server clips and noises whole updates.

Each round releases a noisy sum over a Poisson sample of the clients, which one client moves by at
most the clip norm.
"""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.costs import Cost, SampledGaussian
from fl_dp.arrays import Array, beside, namespace
from fl_dp.engines.schedule import Schedule
from fl_dp.errors import FlDpError, require
from fl_dp.federated.context import Memory, Round
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Participation, Parts, WeightedMean


@dataclass(frozen=True)
class ClientLevel(PrivacyMechanism):
    sample_rate: float

    unit: ClassVar = "client"
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def __post_init__(self) -> None:
        advice = "give a number above 0 and at most 1."
        require(0 < self.sample_rate <= 1, "mechanism.sample_rate", self.sample_rate, advice)

    def check(self, job: Job) -> None:
        wanted, weighting = job.unprotected, job.algorithm.weighting
        advice = "mechanism=client_level weights all clients equally"
        own_choice = type(wanted.participation) is not Participation
        if wanted.query or own_choice or type(wanted.aggregator) is not WeightedMean:
            name = type(job.algorithm).__name__.lower()
            raise FlDpError(f"algorithm={name}: {advice}, and samples them itself; use fedavg.")
        require(weighting == "equal", "algorithm.weighting", weighting, f"{advice}; use equal.")
        advice = "local models are outside the guarantee of mechanism=client_level."
        require(not job.local_metrics, "local_metrics", "true", advice)

    def cost(self, job: Job, schedule: Schedule, classes: int) -> Cost:
        return SampledGaussian(self.sample_rate, 1)

    def protect(self, parts: Parts, job: Job) -> Parts:
        clip_norm = None if job.budget.noiseless else job.budget.clip_norm
        aggregator = NoisyMean(self.sample_rate, clip_norm)
        return replace(parts, participation=Poisson(self.sample_rate), aggregator=aggregator)


@dataclass(frozen=True)
class Poisson(Participation):
    sample_rate: float

    def sample(self, round: Round) -> list[int]:
        draws = round.streams().generator("participants").random(len(round.clients))
        return [client for client in super().sample(round) if draws[client] < self.sample_rate]


@dataclass(frozen=True)
class NoisyMean:
    sample_rate: float
    clip_norm: float | None

    def init(self, sizes: np.ndarray) -> Memory:
        return {}

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        xp, holders = namespace(updates), [client for client in round.clients if client.size]
        expected = self.sample_rate * len(holders)
        if self.clip_norm is None:
            return updates.sum(axis=0) / expected, memory
        # A client that diverges must not show in the result, so it contributes nothing.
        updates = xp.where(xp.isfinite(updates).all(axis=1)[:, None], updates, 0.0)
        norms = xp.sqrt((updates**2).sum(axis=1))
        clipped_sum = (self.clip_norm / norms.clip(min=self.clip_norm)) @ updates
        noise_std = holders[0].ledger.training.noise_multiplier * self.clip_norm
        noise = round.streams().generator("server").normal(0, noise_std, len(clipped_sum))
        return (clipped_sum + beside(clipped_sum, noise)) / expected, memory
