"""What a mechanism may do to a round. Each hook's default is training with no privacy."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane
from fl_dp.engines.schedule import ClientPlan

if TYPE_CHECKING:
    from fl_dp.federated.job import Job
    from fl_dp.federated.run import Federation


@dataclass(frozen=True)
class Mechanism:
    unit: ClassVar[str] = "record"
    guarantee: ClassVar[str] = "none"  # or "proved", or "nominal"
    neighbours: ClassVar[str] = "add_remove"  # or "replace"
    reads: ClassVar[tuple[str, ...]] = ()  # the `privacy` settings that it does not ignore
    warning: ClassVar[str] = ""
    changes_rows: ClassVar[bool] = False  # in `prepare`
    solves: ClassVar[bool] = False  # whether `solve` replaces the engine's SGD

    def clips(self, epsilon: float) -> bool:
        """Whether its schedules clip each row's gradient."""
        return False

    def check(self, job: "Job") -> None:
        """Refuse a job for which the guarantee would not hold."""

    def plan(self, job: "Job", rows: int, classes: int) -> ClientPlan:
        """Plan a client that has at least one row. It may spend `job.budget`."""
        schedule = job.training.schedule(rows)
        steps = schedule.steps * job.rounds
        return ClientPlan(schedule, Ledger.unprotected(schedule.sample_rate, steps, job.rounds))

    def prepare(self, federation: "Federation") -> Dataset:
        """The rows to train on. A resumed run calls this again, and must get the same rows."""
        return federation.data

    def participants(self, federation: "Federation") -> list[int]:
        """The clients that train in this round."""
        return federation.holders

    def solve(self, federation: "Federation", lane: Lane) -> np.ndarray:
        raise NotImplementedError

    def release(self, federation: "Federation", lane: Lane, weights: np.ndarray) -> np.ndarray:
        """What a client sends to the server, given the weights that it trained."""
        return weights

    def aggregate(
        self, federation: "Federation", models: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """The next global weights, from (participants, weights) and shares that add up to one."""
        return shares @ models
