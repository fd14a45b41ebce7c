"""The classes that `fl_dp.extend` offered in release b20e0ed. Their fields must never change."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Gaussian, SampledGaussian
from fl_dp.accounting.ledger import Charge
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset
from fl_dp.evaluation.tally import Tally
from fl_dp.models.interface import Architecture
from fl_dp.streams import Streams

Job = Any  # the job's settings, with its `mechanism` and `algorithm` as the hooks know them


def sampled_ledger(budget: Privacy, rate: float, steps: int, rounds: int) -> Charge:
    """For `steps` Poisson-sampled Gaussian releases in each of `rounds`."""
    return SampledGaussian(rate, steps).calibrate(budget, rounds)


def gaussian_ledger(budget: Privacy, rounds: int) -> Charge:
    """For one Gaussian release in each of `rounds`."""
    return Gaussian().calibrate(budget, rounds)


@dataclass(frozen=True)
class ClientPlan:
    schedule: Schedule
    ledger: Charge


class Rule(NamedTuple):
    """A step's numbers, each multiplied by the learning rate but for the first."""

    clip_norm: float
    rate: float
    decay: float
    pull: float
    spread: float


@dataclass(frozen=True, eq=False)
class Lane:
    start: np.ndarray
    rows: np.ndarray
    schedule: Schedule
    streams: Streams
    lr: float
    l2: float
    proximal: float
    class_weights: np.ndarray

    @property
    def rule(self) -> Rule:
        schedule, rate = self.schedule, self.lr / self.schedule.batch_size
        regularisers = self.lr * self.l2, self.lr * self.proximal
        return Rule(schedule.clip_norm, rate, *regularisers, rate * schedule.noise_std)

    @property
    def draws(self) -> Hashable:
        return self.streams, self.schedule.sampling, self.rows.tobytes()


class Engine(Protocol):
    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        """Run each lane's steps, and return the weights as (lanes, weights)."""

    def evaluate(self, models: np.ndarray) -> list[Tally]:
        """Score each of (models, weights) on the held-out rows."""

    def predict(self, weights: np.ndarray, *, held_out: bool) -> np.ndarray:
        """The predicted class of each held-out row, or else of each training row."""


@dataclass
class State:
    """A copy on the host. Of what a hook changes here, `memory` is kept."""

    seed: int
    weights: np.ndarray
    history: list[dict[str, float]] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    memory: dict[str, Any] = field(default_factory=dict)


class Federation:
    """One job in progress, as hooks see it. The adapter fills it in."""

    job: Job
    source: Dataset
    data: Dataset
    state: State
    clients: list[np.ndarray]  # each one's rows
    sizes: np.ndarray
    holders: list[int]  # the clients with rows
    architecture: Architecture
    plans: list[ClientPlan]
    statistics: Charge | None
    spent: np.ndarray
    failure = ""

    @property
    def rounds_done(self) -> int:
        return len(self.state.history)

    @property
    def ended(self) -> bool:
        return self.rounds_done == self.job.rounds

    def streams(self, client: int = -1) -> Streams:
        """The random streams of the round in progress: a client's, or else the server's."""
        return Streams(self.state.seed, client, self.rounds_done + 1)

    def lanes(self) -> list[Lane]:
        """The local training of the round in progress."""
        raise NotImplementedError


@dataclass(frozen=True)
class Mechanism:
    """Each hook's default is training with no privacy."""

    unit: ClassVar[str] = "record"
    guarantee: ClassVar[str] = "none"
    neighbours: ClassVar[str] = "add_remove"
    reads: ClassVar[tuple[str, ...]] = ()
    warning: ClassVar[str] = ""
    changes_rows: ClassVar[bool] = False  # overriding `prepare` says as much
    solves: ClassVar[bool] = False  # whether `solve` replaces SGD; unless set, if it exists

    def clips(self, epsilon: float) -> bool:
        """Whether its schedules clip each row's gradient."""
        return False

    def check(self, job: Job) -> None:
        """Refuse a job for which the guarantee would not hold."""

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        """Plan a client that has at least one row. It may spend `job.budget`."""
        schedule = job.training.schedule(rows)
        steps = schedule.steps * job.rounds
        return ClientPlan(schedule, Charge.unprotected(schedule.sample_rate, steps, job.rounds))

    def prepare(self, federation: Federation) -> Dataset:
        """The rows to train on. A resumed run calls this again, and must get the same rows."""
        return federation.data

    def participants(self, federation: Federation) -> list[int]:
        return federation.holders

    def solve(self, federation: Federation, lane: Lane) -> np.ndarray:
        raise NotImplementedError

    def release(self, federation: Federation, lane: Lane, weights: np.ndarray) -> np.ndarray:
        """What a client sends to the server, given the weights that it trained."""
        return weights

    def aggregate(
        self, federation: Federation, models: np.ndarray, shares: np.ndarray
    ) -> np.ndarray:
        """The next global weights, from (participants, weights) and shares that add up to one."""
        return shares @ models


@dataclass(frozen=True)
class DpSgd(Mechanism):
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def clips(self, epsilon: float) -> bool:
        return epsilon < math.inf

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        if job.budget.noiseless:
            return super().plan(job, rows, classes)
        schedule = job.training.schedule(rows, job.budget.clip_norm)
        ledger = sampled_ledger(job.budget, schedule.sample_rate, schedule.steps, job.rounds)
        return ClientPlan(replace(schedule, noise_multiplier=ledger.noise_multiplier), ledger)


@dataclass(frozen=True)
class FedAvg:
    weighting: Literal["size", "equal"]

    @property
    def pull(self) -> float:
        """ρ, by which each local step is pulled towards the global weights."""
        return 0.0

    @property
    def budget_share(self) -> float:
        """The part of ε and δ that `shares` spends on reading the clients' rows."""
        return 0.0

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use."""

    def ledger(self, job: Job) -> Charge | None:
        """Each client's account of `budget_share`."""
        return None

    def shares(self, federation: Federation, engine: Engine) -> np.ndarray:
        """How much each client counts in this round, up to a common factor."""
        sizes = federation.sizes
        return (sizes if self.weighting == "size" else sizes > 0).astype(float)
