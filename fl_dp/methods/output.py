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
from fl_dp.federated.mechanism import JobView
from fl_dp.gate.client import Client
from fl_dp.methods.convex import ConvexMechanism
from fl_dp.methods.solver import minimise
from fl_dp.models.losses import HINGE
from fl_dp.streams import Streams


@dataclass(frozen=True)
class Output(ConvexMechanism):
    """Each client minimises its loss, and adds noise to the minimiser."""

    reads: ClassVar = ("epsilon", "delta", "composition")

    @property
    def sums_clients(self) -> bool:  # type: ignore[override]
        """Whether the clients can share the noise, which need not hold for a subclass.

        The sensitivity falls as one over a client's rows, so in a mean that is weighted by size
        every row has the same.
        """
        return type(self) is Output

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """One Gaussian release a round, with the sensitivity that is derived above."""
        gradient = self.bound * math.sqrt(classes if self.loss(job) == HINGE else 2)
        ridge, tolerance = job.training.l2 + self.rho(job), 0.005 * gradient / schedule.rows
        sensitivity = (gradient / schedule.rows + 2 * tolerance) / ridge
        return Gaussian({"sensitivity": sensitivity, "ridge": ridge, "tolerance": tolerance})

    def solve(
        self, job: JobView, rows: Split, start: np.ndarray, client: Client, streams: Streams
    ) -> np.ndarray:
        """The minimiser, with this client's noise or its share of the noise."""
        entry = client.ledger.training
        problem = self.problem(job, rows, start, self.loss(job), entry.details["ridge"])
        solution = minimise(problem, entry.details["tolerance"])
        sensitivity = entry.details["sensitivity"]
        return self.as_weights(client.private_sum.release(solution, sensitivity, one_client=True))
