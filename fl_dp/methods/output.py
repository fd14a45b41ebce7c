"""Output perturbation (Chaudhuri, Monteleoni and Sarwate 2011), with Gaussian noise.

If no row's gradient exceeds G, blanking one of n rows moves the minimiser of a λ-strongly convex
mean loss by at most G/(nλ). Stopping at a gradient of norm γ adds γ/λ on each side.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.calibration import gaussian_ledger
from fl_dp.engines.lane import Lane
from fl_dp.engines.schedule import ClientPlan, Schedule
from fl_dp.federated.job import Job
from fl_dp.federated.run import Federation
from fl_dp.methods.convex import ConvexMechanism
from fl_dp.methods.solver import minimise
from fl_dp.models import losses


@dataclass(frozen=True)
class Output(ConvexMechanism):
    reads: ClassVar = ("epsilon", "delta", "composition")

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        gradient = self.bound * math.sqrt(classes if job.model.hinge else 2)
        ridge, tolerance = job.training.l2 + self.pull(job), 0.005 * gradient / rows
        details = {
            "sensitivity": (gradient / rows + 2 * tolerance) / ridge,
            "ridge": ridge,
            "tolerance": tolerance,
        }
        ledger = replace(gaussian_ledger(job.budget, job.rounds), details=details)
        return ClientPlan(Schedule(rows, 1.0, 1), ledger)

    def solve(self, federation: Federation, lane: Lane) -> np.ndarray:
        ledger = federation.plans[lane.streams.client].ledger
        loss = losses.hinge if federation.job.model.hinge else losses.softmax
        problem = self.problem(federation, lane, loss, ledger.details["ridge"])
        solution = minimise(problem, ledger.details["tolerance"])
        spread = ledger.noise_multiplier * ledger.details["sensitivity"]
        return self.as_weights(lane.streams.generator("release").normal(solution, spread))
