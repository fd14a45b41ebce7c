"""Objective perturbation (Chaudhuri, Monteleoni and Sarwate 2011), for a solver that stops early
(Approximate Minima Perturbation, Iyengar et al. 2019).

Each class is fitted against the rest, and every fit of every round has an equal part of the budget.
A fit minimises Σ loss + Λ/2·‖w‖² + b·w with Gaussian b, and pays for three things:

- The map from b to w. Replacing a row changes its Jacobian by a factor of at most 1 + β/Λ, since
  a row's Hessian has rank one and norm at most β.
- The shift in b, which is at most 2B and lies along the two rows. With μ = 2B/σ the privacy loss
  is at most μ²/2 + μt, unless b passes tσ along either row, which has probability 4Φ(-t).
  Iyengar et al. state a simpler σ, which is too small once ε passes about 10.
- The solver's error, at most nγ/Λ on each side, which Gaussian noise on w covers.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Split
from fl_dp.federated.mechanism import JobView
from fl_dp.gate.client import Client
from fl_dp.methods.convex import ConvexMechanism
from fl_dp.methods.solver import minimise
from fl_dp.models.losses import HINGE, HINGE_WIDTH, BinaryCrossEntropy, HuberHinge, Loss
from fl_dp.streams import Streams

_SOLVER_SHARE = 0.01  # of a fit's ε and δ
_JACOBIAN_SHARE = 0.25  # of its ε, at most; the ridge is raised until this suffices


@dataclass(frozen=True)
class TiltedFits:
    """The cost of `fits` fits a round on `rows` rows of norm at most `bound`."""

    fits: int
    rows: int
    bound: float
    curvature: float  # of the loss, at most
    ridge: float  # at least

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """The σ of b, with the ridge and the noise on w that the proof above needs."""
        from scipy.special import ndtri

        from fl_dp.accounting import gaussian

        releases, rows, tolerance = rounds * self.fits, self.rows, 1e-4 * self.bound / self.rows
        details = {"sensitivity": 2 * self.bound, "ridge": self.ridge, "tolerance": tolerance}
        if budget.noiseless:
            return replace(Entry.unprotected(1.0, releases, rounds), details=details)
        fit, beta = budget.share(1 / releases), self.bound**2 * self.curvature
        ridge = max(self.ridge, beta / (rows * math.expm1(min(_JACOBIAN_SHARE * fit.epsilon, 50))))
        shift = fit.epsilon * (1 - _SOLVER_SHARE) - math.log1p(beta / (rows * ridge))
        t = -ndtri(fit.delta * (1 - _SOLVER_SHARE) / 4)
        sigma = (math.sqrt(t * t + 2 * shift) + t) / (2 * shift)
        solver = fit.share(_SOLVER_SHARE)
        output_noise = 2 * tolerance / ridge * gaussian.multiplier(solver.epsilon, solver.delta)
        details |= {"ridge": ridge, "output_noise": output_noise}
        spent = tuple(budget.epsilon * ((i + 1) / rounds) for i in range(rounds))
        return Entry(1.0, releases, sigma, budget.delta, "basic", spent, details)


@dataclass(frozen=True)
class Objective(ConvexMechanism):
    """Each client minimises its loss with a random linear term added."""

    neighbours: ClassVar = "replace"
    reads: ClassVar = ("epsilon", "delta")

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """One fit a round for two classes, and otherwise one for each class."""
        curvature = 0.5 / HINGE_WIDTH if self.loss(job) == HINGE else 0.25
        fits, ridge = 1 if classes == 2 else classes, job.training.l2 + self.rho(job)
        return TiltedFits(fits, schedule.rows, self.bound, curvature, ridge)

    def solve(
        self, job: JobView, rows: Split, start: np.ndarray, client: Client, streams: Streams
    ) -> np.ndarray:
        """The minimiser of the tilted loss, with the noise that covers the solver's error."""
        entry, hinge = client.ledger.training, self.loss(job) == HINGE
        loss: Loss = HuberHinge() if hinge else BinaryCrossEntropy()
        problem = self.problem(job, rows, start, loss, entry.details["ridge"])
        # Two classes need one fit. Its score is the hinge's own, or the gap between two logits.
        binary, part = len(problem.tilt) == 2, 1.0 if hinge else 0.5
        if binary:
            problem = replace(problem, one_hot=problem.one_hot[:, 1:], tilt=problem.tilt[1:] / part)
        private, sensitivity = client.private_sum, entry.details["sensitivity"] / len(rows)
        problem = replace(problem, tilt=private.release(problem.tilt, sensitivity))
        # The fits are independent, so a joint gradient within γ has each of them within γ.
        solution = minimise(problem, entry.details["tolerance"])
        if std := entry.details.get("output_noise"):  # the entry's proof covers this release too
            solution = private.release(solution, std / entry.noise_multiplier)
        return self.as_weights(np.vstack([-solution, solution]) * part if binary else solution)
