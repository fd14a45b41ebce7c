"""Output perturbation as Pustozerova et al. 2023 published it. Its ε is nominal."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, namespace
from fl_dp.errors import require
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Round
from fl_dp.needs import Need


@dataclass(frozen=True)
class OutputPaper(PrivacyMechanism):
    """Each client trains by plain SGD, and adds the paper's noise to its model."""

    name: ClassVar = "output_paper"
    needs: ClassVar = Need.CONVEX_LOSS, Need.CLASSES
    guarantee: ClassVar = "nominal"
    neighbours: ClassVar = "replace"
    reads: ClassVar = ("epsilon", "delta")
    warning: ClassVar = (
        "mechanism=output_paper does not give its stated ε. Its σ is proved only for ε ≤ 1, and "
        "its sensitivity only for two classes, rows of norm at most 1 and an exact minimiser. "
        "mechanism=output is the sound version."
    )

    def check(self, job: JobView) -> None:
        """The paper's sensitivity divides by the L2 penalty."""
        require(job.training.l2 > 0, "training.l2", 0, "output_paper divides by it; try 1e-4.")

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """One release a round, with the paper's sensitivity of 2/(nλ)."""
        if job.budget.noiseless:
            return super().cost(job, schedule, classes)
        return AsPublished(2 / (schedule.rows * job.training.l2))

    def protect(self, parts: Parts, job: JobView) -> Parts:
        """The noise is added before any other postprocessor runs."""
        if job.budget.noiseless:
            return parts
        return replace(parts, postprocessors=(_add_noise, *parts.postprocessors))


@dataclass(frozen=True)
class AsPublished:
    """The cost as the paper counts it."""

    sensitivity: float

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """The classical Gaussian mechanism's σ, for an equal part of ε in each round."""
        sigma = math.sqrt(2 * math.log(1.25 / budget.delta)) / (budget.epsilon / rounds)
        spent = tuple(budget.epsilon * (done / rounds) for done in range(1, rounds + 1))
        details = {"sensitivity": self.sensitivity}
        return Entry(1.0, rounds, sigma, budget.delta, "published", spent, details)


def _add_noise(models: Array, round: Round) -> Array:
    sent = []
    for model, client in zip(models, round.participants, strict=True):
        entry = round.clients[client].ledger.training
        sent.append(round.private_sum(client).release(model, entry.details["sensitivity"]))
    return namespace(models).stack(sent)
