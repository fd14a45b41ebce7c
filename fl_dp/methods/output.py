"""Output perturbation (Chaudhuri, Monteleoni and Sarwate 2011), with Gaussian noise.

If no row's gradient exceeds G, zeroing out one of n rows moves the minimiser of a λ-strongly
convex mean loss by at most G/(nλ). Stopping at a gradient of norm γ adds γ/λ on each side.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.accounting.costs import Cost, Gaussian
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Split
from fl_dp.federated.context import Client
from fl_dp.federated.job import Job
from fl_dp.methods.convex import ConvexMechanism
from fl_dp.methods.solver import minimise
from fl_dp.models.losses import HINGE
from fl_dp.streams import Streams


@dataclass(frozen=True)
class Output(ConvexMechanism):
    reads: ClassVar = ("epsilon", "delta", "composition")

    def cost(self, job: Job, schedule: Schedule, classes: int) -> Cost:
        gradient = self.bound * math.sqrt(classes if (job.model.build(1, 2).loss == HINGE) else 2)
        ridge, tolerance = job.training.l2 + self.rho(job), 0.005 * gradient / schedule.rows
        sensitivity = (gradient / schedule.rows + 2 * tolerance) / ridge
        return Gaussian({"sensitivity": sensitivity, "ridge": ridge, "tolerance": tolerance})

    def solve(
        self, job: Job, rows: Split, start: np.ndarray, client: Client, streams: Streams
    ) -> np.ndarray:
        charge = client.ledger.training
        problem = self.problem(
            job, rows, start, job.model.build(1, 2).loss, charge.details["ridge"]
        )
        solution = minimise(problem, charge.details["tolerance"])
        noise_std = charge.noise_multiplier * charge.details["sensitivity"]
        return self.as_weights(streams.generator("release").normal(solution, noise_std))
