"""The `mechanism` group: what makes training private, and what that costs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.correlation import Correlation
from fl_dp.accounting.costs import Cost, Unprotected
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.partitions import Partition
from fl_dp.errors import FlDpError
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts
from fl_dp.federated.statistics import Controller
from fl_dp.federated.training import Training
from fl_dp.models.interface import Model
from fl_dp.needs import Need, Requirement, name_of


@dataclass(frozen=True)
class JobView:
    """What a mechanism is told of its job."""

    partition: Partition
    model: Model
    algorithm: Algorithm
    training: Training
    privacy: Privacy
    nodes: int
    rounds: int
    seed: int | None
    local_metrics: bool
    budget: Privacy  # what the mechanism may spend, once the statistics have had their share
    unprotected: Parts  # as the algorithm and the constraint left them


@dataclass(frozen=True)
class PrivacyMechanism:
    """Training with no privacy. A subclass declares a cost, and gets a ledger's entry for it."""

    revision: ClassVar[int] = 1
    unit: ClassVar[str] = "record"  # or "client"
    guarantee: ClassVar[str] = "none"  # or "proved", or "nominal"
    neighbours: ClassVar[str] = "add_remove"  # or "replace"; see `adjacency`
    reads: ClassVar[tuple[str, ...]] = ()  # the `privacy` settings that it does not ignore
    needs: ClassVar[tuple[Need, ...]] = ()
    warning: ClassVar[str] = ""  # shown to whoever runs it
    # Whether its noise is one Gaussian on a sum over the clients, which they could share.
    sums_clients: ClassVar[bool] = False

    @property
    def adjacency(self) -> str:
        """How two neighbouring tables differ.

        Sizes are public, so a "removed" row is really blanked (Ponomareva et al. 2023).
        """
        return "zero_out" if self.neighbours == "add_remove" else self.neighbours

    @property
    def recalibrates(self) -> bool:
        """Whether its clients may also release the noisy sums that recalibration needs."""
        return self.unit == "record" and self.guarantee != "nominal"

    @property
    def correlation(self) -> Correlation | None:
        """How its noise is correlated across steps, or None if each step's is independent."""
        return None

    def requirements(self, at_server: bool) -> Iterator[Requirement]:
        """What its noise needs of the trust, given whether the server is the one that adds it."""
        if not self.sums_clients:
            need = Need.TRUSTED_SERVER if at_server else Need.SUM_OF_CLIENTS
            yield Requirement("mechanism", name_of(self), [need])

    def require_zero_out(self) -> None:
        """Refuse a claim about replaced units where fl_dp scales the noise to the clip norm."""
        if self.neighbours == "replace":
            raise FlDpError(
                f'{type(self).__name__} has `neighbours = "replace"`, but its clipped sums get the '
                "noise for a blanked row or client, and a replaced one moves them twice as far. "
                "Leave `neighbours` unset, and state a cost that holds for blanked ones."
            )

    def check(self, job: JobView) -> None:
        """Refuse a job for which the guarantee would not hold, where `needs` cannot say it."""

    def clips(self, epsilon: float) -> bool:
        """Whether local steps clip each row's gradient at this ε.

        If so, they are the steps that `cost` declares, with the noise that was calibrated for it.
        """
        return False

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """What a client with this schedule releases in a round."""
        return Unprotected(schedule.sample_rate, schedule.steps)

    def controllers(self, privacy: Privacy) -> tuple[Controller, ...]:
        """Its own controllers, whose statistics are paid for before it is given its budget."""
        return ()

    def protect(self, parts: Parts, job: JobView) -> Parts:
        """The algorithm's parts, with those that add this mechanism's noise."""
        return parts
