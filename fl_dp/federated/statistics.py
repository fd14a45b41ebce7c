"""The queries by which a method learns about private rows in each round, besides training.

A client's ledger has one Gaussian release a round for all of a job's statistics, which they share
in proportion to their `budget_share`.
"""

from collections.abc import Sequence
from typing import ClassVar

from fl_dp.errors import FlDpError
from fl_dp.federated.round import Memory
from fl_dp.gate.client import Steering
from fl_dp.gate.query import Answers, Query

MOSTLY_NOISE = 0.1  # a metric noise/SETTING above this draws a warning


class Controller(Query):
    """A query about the model that a round ends with, whose answers steer the next round.

    Its memory and the noisy answers are on the host. Its `answer` gets `public(memory)` as its
    public arrays.
    """

    setting: ClassVar[tuple[str, str]]  # the key and the value that switch it on

    @property
    def key(self) -> str:  # type: ignore[override]
        """Its setting, as in "constraint=parity". Its memory is stored under this too."""
        return "=".join(self.setting)

    def init(self, clients: int, groups: int) -> Memory:
        """The memory before the first round, given the numbers of clients and of groups."""
        return {}

    def public(self, memory: Memory) -> Memory:
        """The part of the memory that the clients need in order to answer."""
        return memory

    def update(self, answers: Answers, memory: Memory) -> Memory:
        """The next memory, from this round's noisy answers."""
        raise NotImplementedError

    def steer(self, steering: Steering, memory: Memory) -> Steering:
        """The next round's step and clip norm, given the job's own, and not the last round's."""
        return steering

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        """The numbers to log with the round, given the groups' names."""
        return {}


def require_declared(statistic: Query) -> None:
    """Refuse a statistic that does not say what it costs or, if it steers, what it is called."""
    name = type(statistic).__name__
    if not isinstance(statistic, Query):
        raise FlDpError(f"{name} reads private rows, so it must subclass fl_dp.extend.Query.")
    if not hasattr(statistic, "budget_share"):
        raise FlDpError(f"{name} needs its share of the budget, as in `budget_share = 0.1`.")
    is_named = isinstance(getattr(statistic, "setting", None), tuple)
    if isinstance(statistic, Controller) and not is_named:
        raise FlDpError(
            f'{name} needs the setting that chose it, as in `setting = "mechanism", "mine"`.'
        )
