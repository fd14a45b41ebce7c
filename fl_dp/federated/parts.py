"""The parts of a round. Methods replace some, and the defaults make FedAvg (McMahan et al. 2017).

participants = participation.sample(round)
models = engine.train(lanes)  # each takes `step`; or else `solver` finds them
models = postprocessor(models, round)
update, memory = aggregator.update(models - weights, round, memory)
weights, memory = server_optimizer.update(weights, update, round, memory)
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import numpy as np

from fl_dp.arrays import Array, beside
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import ClientStep
from fl_dp.federated.context import Client, Memory, Round
from fl_dp.streams import Streams


@dataclass(frozen=True)
class Participation:
    def sample(self, round: Round) -> list[int]:
        """The clients that train in this round. Each must have rows."""
        return [client.index for client in round.clients if client.size]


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


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """One client's private rows, as the global model scores them."""

    scores: Array  # (rows, classes)
    labels: Array
    groups: Array
    privileged: int


class Query(Protocol):
    """A statistic that each client releases in each round. The round loop adds Gaussian noise and
    charges it to the client's ledger; other parts see only the noisy answers."""

    @property
    def budget_share(self) -> float:
        """Its part of ε and δ."""

    def sensitivity(self, neighbours: str) -> float:
        """How far, in L2, one row can move an answer: "replace", or else zero-out adjacency."""

    def answer(self, rows: ScoredRows) -> Array: ...


class Aggregator(Protocol):
    def init(self, sizes: np.ndarray) -> Memory: ...

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """One update, from float64 updates of (participants, weights); or one for each."""


@dataclass(frozen=True)
class WeightedMean:
    weighting: Literal["size", "equal"]

    def init(self, sizes: np.ndarray) -> Memory:
        return {}

    def base_shares(self, sizes: np.ndarray) -> np.ndarray:
        return (sizes if self.weighting == "size" else sizes > 0).astype(float)

    def shares(self, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """How much each of all the clients counts, up to a common factor."""
        return self.base_shares(round.sizes), memory

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        shares, memory = self.shares(round, memory)
        shares = shares[beside(shares, np.array(round.participants, np.int64))]
        return beside(updates, shares / shares.sum()) @ updates, memory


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
class Parts:
    step: ClientStep
    aggregator: Aggregator
    server_optimizer: ServerOptimizer = field(default_factory=ServerOptimizer)
    participation: Participation = field(default_factory=Participation)
    postprocessors: tuple[Postprocessor, ...] = ()
    query: Query | None = None
    row_release: RowRelease | None = None
    solver: Solver | None = None
