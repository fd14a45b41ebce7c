"""DP-FedAvg (McMahan et al. 2018): a trusted server clips and noises whole updates."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.calibration import sampled_ledger
from fl_dp.engines.schedule import ClientPlan
from fl_dp.errors import require
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation


@dataclass(frozen=True)
class ClientLevel(Mechanism):
    sample_rate: float

    unit: ClassVar = "client"
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def __post_init__(self) -> None:
        advice = "give a number above 0 and at most 1."
        require(0 < self.sample_rate <= 1, "mechanism.sample_rate", self.sample_rate, advice)

    def check(self, job: Job) -> None:
        advice = "mechanism=client_level weights all clients equally"
        require(not job.algorithm.budget_share, "algorithm", "fairfed", f"{advice}; use fedavg.")
        weighting = job.algorithm.weighting
        require(weighting == "equal", "algorithm.weighting", weighting, f"{advice}; use equal.")
        advice = "local models are outside the guarantee of mechanism=client_level."
        require(not job.local_metrics, "local_metrics", "true", advice)

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        ledger = sampled_ledger(job.budget, self.sample_rate, 1, job.rounds)
        return replace(super().plan(job, rows, classes), ledger=ledger)

    def participants(self, federation: Federation) -> list[int]:
        draws = federation.streams().generator("participants").random(len(federation.sizes))
        return [client for client in federation.holders if draws[client] < self.sample_rate]

    def aggregate(
        self, federation: Federation, models: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        budget, start = federation.job.budget, federation.state.weights
        holders = federation.holders
        updates = models.astype(float) - start
        total = updates.sum(axis=0)
        if not budget.noiseless:
            # A client that diverges must not show in the result, so it contributes nothing.
            updates = updates[np.isfinite(updates).all(axis=1)]
            norms = np.linalg.norm(updates, axis=1)
            total = (budget.clip_norm / np.maximum(norms, budget.clip_norm)) @ updates
            spread = federation.plans[holders[0]].ledger.noise_multiplier * budget.clip_norm
            total = federation.streams().generator("server").normal(total, spread)
        return start + total / (self.sample_rate * len(holders))
