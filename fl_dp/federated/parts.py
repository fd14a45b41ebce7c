"""The parts of a round. Methods replace some, and the defaults make FedAvg (McMahan et al. 2017).

participants = participation.sample(round)
models = engine.train(lanes)  # each takes `step`; or else `solver` finds them
models = postprocessor(models, round)
update, memory = aggregator.update(models - weights, round, memory)
weights, memory = server_optimizer.update(weights, update, round, memory)
memory = controller.update(noisy answers, memory)  # which steers the next round
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import ClientStep
from fl_dp.federated.client import Client
from fl_dp.federated.round import ClientPlan, Memory, Round
from fl_dp.federated.statistics import Controller, Query
from fl_dp.streams import Streams

Weighting = Literal["size", "equal", "noise"]


@dataclass(frozen=True)
class Participation:
    def sample(self, round: Round) -> list[int]:
        """The clients that train in this round. Only scheduled ones do."""
        return round.scheduled


class RowRelease(Protocol):
    def __call__(self, data: Dataset, clients: Sequence[Client], seed: int) -> Dataset:
        """A new dataset to train on. A resumed run calls this again, and must get the same."""


class Solver(Protocol):
    def __call__(
        self, rows: Split, start: np.ndarray, client: Client, streams: Streams
    ) -> np.ndarray:
        """A client's model, found on the host in place of the engine's SGD."""


class Postprocessor(Protocol):
    def __call__(self, models: Array, round: Round) -> Array:
        """What the clients send, from what they trained. Both are (participants, weights)."""


class Drift(Protocol):
    def __call__(self, round: Round, memory: Memory) -> Array:
        """What the participants add to each step's gradient, from the aggregator's memory: float32
        of (participants, weights), or None."""


class Aggregator(Protocol):
    def init(self, sizes: np.ndarray) -> Memory: ...

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """One update, from float64 updates of (participants, weights); or one for each."""


class Summing:
    """An aggregator that needs only sums over the updates, and so never all of them at once."""

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        return self.add_up([updates], round, memory)

    def add_up(self, chunks: Iterable[Array], round: Round, memory: Memory) -> tuple[Array, Memory]:
        """Like `update`, from one or more chunks of the participants' updates, in order."""
        raise NotImplementedError


@dataclass(frozen=True)
class WeightedMean(Summing):
    weighting: Weighting

    def init(self, sizes: np.ndarray) -> Memory:
        return {}

    def base_shares(self, sizes: np.ndarray) -> np.ndarray:
        return (sizes > 0 if self.weighting == "equal" else sizes).astype(float)

    def public_shares(self, clients: Sequence[ClientPlan], weights: int) -> np.ndarray:
        """The shares that follow from the plan. By "noise", each is inverse to the variance that
        the client's batch and noise give one of its steps."""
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
        shares, memory = self.shares(round, memory)
        shares = shares[beside(shares, np.array(round.participants, np.int64))]
        shares = shares + (shares.sum() == 0)  # if none of the participants counts, all do
        mean, shares = 0, shares / shares.sum()
        for updates in chunks:
            mean = mean + beside(updates, shares[: len(updates)]) @ updates
            shares = shares[len(updates) :]
        return mean, memory

    def metrics(self, memory: Memory) -> dict[str, float]:
        """To log with the round, from the memory's numbers and vectors, on the host."""
        return {}


@dataclass(frozen=True)
class ServerOptimizer:
    """It sees released updates alone, so it costs no privacy. This one adds each as it comes."""

    def init(self, weights: np.ndarray) -> Memory:
        return {}

    def update(
        self, weights: Array, update: Array, round: Round, memory: Memory
    ) -> tuple[Array, Memory]:
        """The weights that the next round starts from."""
        return weights + update, memory

    def model(self, weights: Array, rounds_done: int, memory: Memory) -> Array:
        """The weights that are evaluated and stored."""
        return weights


@dataclass(frozen=True)
class Finetuning:
    """After the last round, each client trains the model on by itself."""

    rounds: int
    lr: float  # at most
    noise: bool  # whether those steps are DP-SGD, and in the ledger


@dataclass(frozen=True)
class Parts:
    step: ClientStep
    aggregator: Aggregator
    server_optimizer: ServerOptimizer = field(default_factory=ServerOptimizer)
    participation: Participation = field(default_factory=Participation)
    postprocessors: tuple[Postprocessor, ...] = ()
    query: Query | None = None
    row_release: RowRelease | None = None
    solver: Solver | None = None
    controllers: tuple[Controller, ...] = ()
    drift: Drift | None = None
    finetuning: Finetuning | None = None
