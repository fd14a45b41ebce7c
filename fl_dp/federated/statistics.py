"""The one way in which a method learns about private rows, besides training: a noisy statistic.

A client's ledger has one Gaussian release a round for all of a job's statistics, which they share
in proportion to their `budget_share`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from fl_dp.accounting.private_sum import count_sensitivity
from fl_dp.arrays import Array
from fl_dp.engines.lane import ClientStep
from fl_dp.errors import FlDpError
from fl_dp.federated.round import ClientPlan, Memory

MOSTLY_NOISE = 0.1  # a metric noise/SETTING above this draws a warning


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """One client's private rows, as the global model sees them."""

    labels: Array
    groups: Array  # -1 for a row of no known group
    privileged: int
    size: int  # the client's public size, which also counts its blank rows
    _scores: Callable[[], Array]
    _norms: Callable[[int], Array]
    members: int = 1  # the clients whose rows these are, where all of them answer as one

    @property
    def scores(self) -> Array:
        """(rows, classes)."""
        return self._scores()

    def gradient_norms(self, stride: int = 1) -> Array:
        """The norm of the gradient of every `stride`-th row."""
        return self._norms(stride)


class Answers(NamedTuple):
    """The clients' noisy values of one statistic."""

    clients: Sequence[ClientPlan]
    values: Array  # (clients, ...), with their noise
    noise: np.ndarray  # (clients,), its standard deviation

    @property
    def pooled_noise(self) -> float:
        """The standard deviation of the sum over the clients."""
        return float(np.linalg.norm(self.noise))


class Statistic:
    """What each client releases in each round that it joins."""

    budget_share: float  # its part of ε and δ

    def sensitivity(self, neighbours: str) -> float:
        """How far, in L2, one row can move an answer if it is blanked or, where `neighbours` is
        "replace", replaced. The default suits counts in which each row is counted once."""
        return count_sensitivity(neighbours)


class Query(Statistic):
    """A statistic of the model that a round starts from. The aggregator gets the noisy answers."""

    def answer(self, rows: ScoredRows) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Steering:
    """All that a controller can change of a round. The noise and the sampling are not here: they
    come from each client's ledger, and the noise grows with the clip norm."""

    step: ClientStep
    clip_norm: float


class Controller(Statistic):
    """It steers the next round by a statistic of the model that a round ends with. Its memory and
    the noisy answers are on the host."""

    setting: ClassVar[tuple[str, str]]  # the key and the value that switch it on

    def init(self, clients: int, groups: int) -> Memory:
        return {}

    def answer(self, rows: ScoredRows, memory: Memory) -> Array:
        raise NotImplementedError

    def update(self, answers: Answers, memory: Memory) -> Memory:
        raise NotImplementedError

    def steer(self, steering: Steering, memory: Memory) -> Steering:
        return steering

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        return {}


def key_of(controller: Controller) -> str:
    """The key under which a controller's memory is stored and its noise is drawn."""
    return "=".join(controller.setting)


def check_declared(statistic: Statistic, steers: bool) -> None:
    name = type(statistic).__name__
    if not hasattr(statistic, "budget_share"):
        raise FlDpError(f"{name} needs its share of the budget, as in `budget_share = 0.1`.")
    if steers and not isinstance(getattr(statistic, "setting", None), tuple):
        raise FlDpError(
            f'{name} needs the setting that chose it, as in `setting = "mechanism", "mine"`.'
        )
