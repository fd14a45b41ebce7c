"""The parts of a round. Methods replace some, and the defaults make FedAvg (McMahan et al. 2017).

participants = participation.sample(round)
models = engine.train(lanes)  # each takes `step`, with its `StepParts`; or `solver` finds them
models, memory = postprocessor.apply(models, round, memory)
update, memory = aggregator.update(models - weights, round, memory)
weights, memory = server_optimizer.update(weights, update, round, memory)
memory = controller.update(noisy answers, memory)  # which steers the next round
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np
import pandas as pd

from fl_dp.arrays import Array, beside
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import ClientStep
from fl_dp.engines.step_parts import ClientOptimizer, ClipRule, StepNoise, StepParts
from fl_dp.errors import FlDpError
from fl_dp.federated.round import Memory, Round
from fl_dp.federated.statistics import Controller
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.query import Arrays, Ask, Public, Query
from fl_dp.gate.training import RowRelease, Solver
from fl_dp.needs import Need, Requirement, name_of
from fl_dp.tasks.task import Task

Weighting = Literal["size", "equal", "noise"]

BYTES_IN_A_NUMBER = 4  # masked or not; headers and the agreement of keys are not counted


@dataclass(frozen=True)
class Participation:
    """Chooses a round's participants. This one takes all the clients that are scheduled."""

    def sample(self, round: Round) -> list[int]:
        """The clients that train in this round. Any that is not scheduled is left out."""
        return round.scheduled


class Postprocessor:
    """Turns the models that the clients trained into those that they send. This one sends them."""

    def init(self, weights: int) -> Memory:
        """Return one client's memory before the first round, for a model of so many weights."""
        return {}

    def apply(self, models: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """Return the models to send and the next memory.

        The models are (participants, weights), and each array of the memory is (participants, ...).
        """
        return models, memory

    def bytes(self, sent: Array, round: Round) -> Array:
        """Return the size of a participant's message, as one number or as (participants,)."""
        return BYTES_IN_A_NUMBER * sent.shape[1]

    def metrics(self, memory: Memory) -> Mapping[str, Array]:
        """Return the numbers to log with a round, from memory of (participants, ...)."""
        return {}


# A postprocessor that needs no memory can be a function from (models, round) to the models to send.
SendFunction = Callable[[Array, Round], Array]


@dataclass(frozen=True)
class _Memoryless(Postprocessor):
    send: SendFunction

    def apply(self, models: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        return self.send(models, round), memory


class Drift(Protocol):
    def __call__(self, round: Round, memory: Memory) -> Array:
        """What the participants add to each step's gradient, given the aggregator's memory.

        It is float32 of (participants, weights), or None.
        """


class Estimator(Protocol):
    """Fits a linear model from queries alone, in one round and in place of all the other parts.

    Its queries have the purpose "training", and their shares add up to one Gaussian release.
    """

    def check_task(self, task: Task) -> None:
        """Refuse a task that it cannot fit."""

    def queries(self, task: Task, inputs: int) -> list[tuple[Query, Arrays]]:
        """Every query that it asks of a table with so many inputs, with arrays of its shapes."""

    def fit(
        self, ask: Ask, about: Public, data: Dataset, task: Task, by_person: bool
    ) -> tuple[np.ndarray, Memory]:
        """The flat weights, and the memory for `effects`. `data` has a schema, and no rows."""

    def effects(self, memory: Memory, data: Dataset, task: Task, private: bool) -> pd.DataFrame:
        """The table that a run stores as effects.csv."""


class Aggregator(Protocol):
    """Makes one update of the participants' many."""

    def init(self, sizes: np.ndarray) -> Memory:
        """The memory before the first round, given each client's size."""

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """The update and the next memory, from float64 updates of (participants, weights).

        Where there is no global model, it returns an update for each participant.
        """


class Summing:
    """An aggregator that needs only sums over the updates, and so never all of them at once."""

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """The update and the next memory, with all the participants' updates as one chunk."""
        return self.add_up([updates], round, memory)

    def add_up(self, chunks: Iterable[Array], round: Round, memory: Memory) -> tuple[Array, Memory]:
        """Like `update`, from one or more chunks of the participants' updates, in order."""
        raise NotImplementedError


@dataclass(frozen=True)
class WeightedMean(Summing):
    """FedAvg's aggregator. A subclass changes how much each client counts, in `shares`."""

    weighting: Weighting

    def init(self, sizes: np.ndarray) -> Memory:
        """It remembers nothing."""
        return {}

    def base_shares(self, sizes: np.ndarray) -> np.ndarray:
        """Each client's share by its size, or an equal one, up to a common factor."""
        return (sizes > 0 if self.weighting == "equal" else sizes).astype(float)

    def public_shares(self, clients: Sequence[ClientPlan], weights: int) -> np.ndarray:
        """The shares that follow from the plan, for a model with so many weights.

        With the weighting "noise", each share is inverse to the variance that the client's batch
        and noise give one of its steps.
        """
        if self.weighting != "noise":
            return self.base_shares(np.array([client.size for client in clients]))
        batches, sigmas = np.array(
            [(c.schedule.batch_size, c.schedule.noise_multiplier) for c in clients]
        ).T
        return batches**2 / (batches + weights * sigmas**2).clip(min=1e-12)

    def shares(self, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """How much each of all the clients counts, up to a common factor."""
        return self.public_shares(round.clients, round.weights.shape[-1]), memory

    def add_up(self, chunks: Iterable[Array], round: Round, memory: Memory) -> tuple[Array, Memory]:
        """The mean of the updates, weighted by the participants' shares."""
        shares, memory = self.shares(round, memory)
        shares = shares[beside(shares, np.array(round.participants, np.int64))]
        shares = shares + (shares.sum() == 0)  # if none of the participants counts, all do
        mean, shares = 0, shares / shares.sum()
        for updates in chunks:
            mean = mean + beside(updates, shares[: len(updates)]) @ updates
            shares = shares[len(updates) :]
        return mean, memory

    def metrics(self, memory: Memory) -> dict[str, float]:
        """The numbers to log with the round, from the memory's scalars and vectors on the host."""
        return {}


@dataclass(frozen=True)
class ServerOptimizer:
    """Applies each round's update. This one adds it as it comes.

    It sees released updates alone, so it costs no privacy.
    """

    def init(self, weights: np.ndarray) -> Memory:
        """The memory before the first round, given the first weights."""
        return {}

    def update(
        self, weights: Array, update: Array, round: Round, memory: Memory
    ) -> tuple[Array, Memory]:
        """The weights that the next round starts from, and the next memory."""
        return weights + update, memory

    def model(self, weights: Array, rounds_done: int, memory: Memory) -> Array:
        """The weights that are evaluated and stored."""
        return weights


@dataclass(frozen=True)
class Finetuning:
    """After the last round, each client trains the model on by itself."""

    rounds: int
    lr: float  # the highest rate; the training's own is taken if that is lower
    noise: bool  # whether those steps are DP-SGD, and in the ledger


@dataclass(frozen=True)
class Parts:
    """All the parts of a round."""

    step: ClientStep
    aggregator: Aggregator
    server_optimizer: ServerOptimizer = field(default_factory=ServerOptimizer)
    participation: Participation = field(default_factory=Participation)
    postprocessors: tuple[Postprocessor | SendFunction, ...] = ()
    query: Query | None = None
    row_release: RowRelease | None = None
    solver: Solver | None = None
    controllers: tuple[Controller, ...] = ()
    drift: Drift | None = None
    finetuning: Finetuning | None = None
    estimator: Estimator | None = None
    clip_rule: ClipRule | None = None
    client_optimizer: ClientOptimizer | None = None
    step_noise: StepNoise | None = None

    def __post_init__(self) -> None:
        for name in ("postprocessors", "controllers"):
            if not isinstance(getattr(self, name), Sequence):
                raise FlDpError(f"parts.{name} must be a tuple, as in `(*parts.{name}, self)`.")

    @property
    def of_a_step(self) -> StepParts:
        """The parts that an engine runs within each local step."""
        return StepParts(self.clip_rule, self.client_optimizer, self.step_noise)

    @property
    def named_postprocessors(self) -> dict[str, Postprocessor]:
        """The postprocessors in their order, each under the name of its memory."""
        return {
            f"postprocessor {place}": part if isinstance(part, Postprocessor) else _Memoryless(part)
            for place, part in enumerate(self.postprocessors)
        }

    @property
    def statistics(self) -> tuple[Query, ...]:
        """The queries that are asked in every round."""
        return (self.query, *self.controllers) if self.query else self.controllers

    def requirements(
        self, before: "Parts", group: str, method: object, private: bool
    ) -> Iterator[Requirement]:
        """What the parts need that `method`, of this group, has changed from `before`."""
        needs = []
        if self.step.proximal != before.step.proximal:
            needs += [Need.STEPS_APART]
        if self.step.group_weights != before.step.group_weights and private:
            needs += [Need.CLIPPING]  # which alone hides a row's group
        if self.drift is not before.drift:
            needs += [Need.STEPS_APART, Need.LOCAL_STEPS, Need.OWN_NOISE, Need.PLAIN_SGD]
        if self.clip_rule is not before.clip_rule and private:
            needs += [Need.CLIPPING]
        if self.client_optimizer is not before.client_optimizer:
            needs += [Need.LOCAL_STEPS, Need.NOISE_IN_STEPS, Need.PLAIN_SGD]
        added = [part for part in self.postprocessors if part not in before.postprocessors]
        if group != "mechanism" and any(isinstance(part, Postprocessor) for part in added):
            needs += [Need.NOISE_IN_STEPS]  # or its memory, metrics and bytes would have no noise
        if self._parts_that_see_each_client != before._parts_that_see_each_client:
            needs += [Need.EACH_MESSAGE]
        yield Requirement(group, name_of(method), needs)

        # A mechanism knows what its own controllers may steer. Any other steering must be hidden
        # by the clipping of each row.
        of_noise = Need.OWN_NOISE if group == "mechanism" else Need.NOISE_IN_STEPS
        for controller in self.controllers:
            if not any(controller is earlier for earlier in before.controllers):
                needs = [of_noise, Need.GLOBAL_MODEL, Need.ROUNDS, Need.SUMMED_ANSWERS]
                yield Requirement(*controller.setting, needs)
        if private and self.finetuning and self.finetuning.noise and not before.finetuning:
            otherwise = "Or set algorithm.noise=false, and ε covers only the shared model."
            needs = [Need.CLIPPING, Need.EACH_MESSAGE]
            yield Requirement("algorithm.noise", "true", needs, otherwise)

    @property
    def _parts_that_see_each_client(self) -> tuple[object, ...]:
        return self.participation, self.postprocessors, self.query, self.aggregator
