"""Output perturbation as Pustozerova et al. 2023 published it. Its ε is nominal."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost
from fl_dp.accounting.ledger import Charge
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, beside
from fl_dp.errors import require
from fl_dp.federated.context import Round
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import PrivacyMechanism
from fl_dp.federated.parts import Parts


@dataclass(frozen=True)
class OutputPaper(PrivacyMechanism):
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

    def cost(self, job: Job, schedule: Schedule, classes: int) -> Cost:
        if job.budget.noiseless:
            return super().cost(job, schedule, classes)
        return AsPublished(2 / (schedule.rows * job.training.l2))

    def protect(self, parts: Parts, job: Job) -> Parts:
        if job.budget.noiseless:
            return parts
        return replace(parts, postprocessors=(_add_noise, *parts.postprocessors))


@dataclass(frozen=True)
class AsPublished:
    sensitivity: float

    def calibrate(self, budget: Privacy, rounds: int) -> Charge:
        sigma = math.sqrt(2 * math.log(1.25 / budget.delta)) / (budget.epsilon / rounds)
        spent = tuple(budget.epsilon * (done / rounds) for done in range(1, rounds + 1))
        details = {"sensitivity": self.sensitivity}
        return Charge(1.0, rounds, sigma, budget.delta, "published", spent, details)


def _add_noise(models: Array, round: Round) -> Array:
    noise = np.empty(tuple(models.shape))
    for place, client in enumerate(round.participants):
        charge = round.clients[client].ledger.training
        noise_std = charge.noise_multiplier * charge.details["sensitivity"]
        noise[place] = round.streams(client).generator("release").normal(0, noise_std, len(noise.T))
    return models + beside(models, noise)
