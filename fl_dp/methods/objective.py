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
from scipy.special import ndtri

from fl_dp.accounting import gaussian
from fl_dp.accounting.ledger import Ledger
from fl_dp.engines.lane import Lane
from fl_dp.engines.schedule import ClientPlan, Schedule
from fl_dp.federated.job import Job
from fl_dp.federated.run import Federation
from fl_dp.methods.convex import ConvexMechanism
from fl_dp.methods.solver import minimise
from fl_dp.models import losses

_SOLVER_SHARE = 0.01  # of a fit's ε and δ
_JACOBIAN_SHARE = 0.25  # of its ε, at most; the ridge is raised until this suffices


@dataclass(frozen=True)
class Objective(ConvexMechanism):
    neighbours: ClassVar = "replace"
    reads: ClassVar = ("epsilon", "delta")

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        releases = job.rounds * (1 if classes == 2 else classes)
        ridge, tolerance = job.training.l2 + self.pull(job), 1e-4 * self.bound / rows
        details = {"sensitivity": 2 * self.bound, "ridge": ridge, "tolerance": tolerance}
        ledger = Ledger.unprotected(1.0, releases, job.rounds)
        if not job.budget.noiseless:
            fit = job.budget.share(1 / releases)
            beta = self.bound**2 * (0.5 / losses.HINGE_WIDTH if job.model.hinge else 0.25)
            ridge = max(ridge, beta / (rows * math.expm1(min(_JACOBIAN_SHARE * fit.epsilon, 50))))
            shift = fit.epsilon * (1 - _SOLVER_SHARE) - math.log1p(beta / (rows * ridge))
            t = -ndtri(fit.delta * (1 - _SOLVER_SHARE) / 4)
            sigma = (math.sqrt(t * t + 2 * shift) + t) / (2 * shift)
            solver = fit.share(_SOLVER_SHARE)
            spread = 2 * tolerance / ridge * gaussian.multiplier(solver.epsilon, solver.delta)
            details |= {"ridge": ridge, "output_noise": spread}
            spent = tuple(job.budget.epsilon * ((i + 1) / job.rounds) for i in range(job.rounds))
            ledger = Ledger(1.0, releases, sigma, job.budget.delta, "basic", spent)
        return ClientPlan(Schedule(rows, 1.0, 1), replace(ledger, details=details))

    def solve(self, federation: Federation, lane: Lane) -> np.ndarray:
        ledger, hinge = federation.plans[lane.streams.client].ledger, federation.job.model.hinge
        loss = losses.hinge if hinge else losses.sigmoid
        problem = self.problem(federation, lane, loss, ledger.details["ridge"])
        # Two classes need one fit. Its score is the hinge's own, or the gap between two logits.
        binary, part = len(problem.tilt) == 2, 1.0 if hinge else 0.5
        if binary:
            problem = replace(problem, targets=problem.targets[:, 1:], tilt=problem.tilt[1:] / part)
        generator = lane.streams.generator("release")
        spread = ledger.noise_multiplier * ledger.details["sensitivity"] / len(lane.rows)
        problem = replace(problem, tilt=generator.normal(problem.tilt, spread))
        # The fits are independent, so a joint gradient within γ has each of them within γ.
        solution = minimise(problem, ledger.details["tolerance"])
        solution = generator.normal(solution, ledger.details.get("output_noise", 0.0))
        return self.as_weights(np.vstack([-solution, solution]) * part if binary else solution)
