"""The `mechanism` group: what makes training private, and what that costs."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost, Unprotected
from fl_dp.accounting.ledger import Charge
from fl_dp.accounting.schedule import Schedule
from fl_dp.federated.parts import Controller, Parts

if TYPE_CHECKING:
    from fl_dp.federated.job import Job


@dataclass(frozen=True)
class PrivacyMechanism:
    """Training with no privacy. A mechanism declares a cost, and adds the noise that it is told."""

    revision: ClassVar[int] = 1
    unit: ClassVar[str] = "record"  # or "client"
    guarantee: ClassVar[str] = "none"  # or "proved", or "nominal"
    neighbours: ClassVar[str] = "add_remove"  # or "replace"; see `adjacency`
    reads: ClassVar[tuple[str, ...]] = ()  # the `privacy` settings that it does not ignore
    warning: ClassVar[str] = ""
    follows_ledger: ClassVar[bool] = True  # whether its noise is what each client's ledger says

    @property
    def adjacency(self) -> str:
        """Sizes are public, so a "removed" row is really blanked (Ponomareva et al. 2023)."""
        return "zero_out" if self.neighbours == "add_remove" else self.neighbours

    def check(self, job: "Job") -> None:
        """Refuse a job for which the guarantee would not hold."""

    def clips(self, epsilon: float) -> bool:
        """Whether local steps clip each row's gradient. If so, they get the calibrated noise."""
        return False

    def cost(self, job: "Job", schedule: Schedule, classes: int) -> Cost:
        """What a client with this schedule releases in a round. It may spend `job.budget`."""
        return Unprotected(schedule.sample_rate, schedule.steps)

    def controllers(self, privacy: Privacy) -> tuple[Controller, ...]:
        """Its own, whose statistics are paid for before it is given its budget."""
        return ()

    def protect(self, parts: Parts, job: "Job") -> Parts:
        """The algorithm's parts, with those that add this mechanism's noise."""
        return parts

    def plan(self, job: "Job", rows: int, classes: int) -> tuple[Schedule, Charge]:
        """What a client runs and what it is charged, each built from the other."""
        schedule = job.training.schedule(rows)
        clipped = self.clips(job.budget.epsilon)
        if clipped:
            schedule = replace(schedule, clip_norm=job.budget.clip_norm)
        charge = self.cost(job, schedule, classes).calibrate(job.budget, job.rounds)
        return replace(schedule, noise_multiplier=charge.noise_multiplier * clipped), charge
