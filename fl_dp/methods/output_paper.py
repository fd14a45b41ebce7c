"""Output perturbation as Pustozerova et al. 2023 published it. Its ε is nominal."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.engines.lane import Lane
from fl_dp.engines.schedule import ClientPlan
from fl_dp.errors import require
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation


@dataclass(frozen=True)
class OutputPaper(Mechanism):
    guarantee: ClassVar = "nominal"
    neighbours: ClassVar = "replace"
    reads: ClassVar = ("epsilon", "delta")
    warning: ClassVar = (
        "mechanism=output_paper does not give its stated ε. Its σ is proved only for ε ≤ 1, and "
        "its sensitivity only for two classes, rows of norm at most 1 and an exact minimiser. "
        "mechanism=output is the sound version."
    )

    def check(self, job: Job) -> None:
        job.require_linear("output_paper")
        require(job.training.l2 > 0, "training.l2", 0, "output_paper divides by it; try 1e-4.")

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        plain, budget = super().plan(job, rows, classes), job.budget
        if budget.noiseless:
            return plain
        sigma = math.sqrt(2 * math.log(1.25 / budget.delta)) / (budget.epsilon / job.rounds)
        spent = tuple(budget.epsilon * (done / job.rounds) for done in range(1, job.rounds + 1))
        details = {"sensitivity": 2 / (rows * job.training.l2)}
        ledger = Ledger(1.0, job.rounds, sigma, budget.delta, "published", spent, details)
        return replace(plain, ledger=ledger)

    def release(self, federation: Federation, lane: Lane, weights: np.ndarray) -> np.ndarray:
        ledger = federation.plans[lane.streams.client].ledger
        spread = ledger.noise_multiplier * ledger.details.get("sensitivity", 0.0)
        return lane.streams.generator("release").normal(weights, spread)
