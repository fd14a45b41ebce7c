"""What the parts of a round are told. All of it is public, or has been released."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array
from fl_dp.streams import Streams

# What a part keeps between rounds. It is checkpointed, and lives on the engine's device. A part
# returns a new one, and never changes the one that it was given.
Memory = dict[str, Array]


@dataclass(frozen=True, eq=False)
class Client:
    index: int
    rows: np.ndarray  # indices into the training rows; an audit's come last
    size: int  # without an audit's rows
    schedule: Schedule
    ledger: Ledger  # of the rounds that it joins
    absent: frozenset[int] = frozenset()  # the rounds that it sits out, and does not pay for

    def joins(self, round: int) -> bool:
        return self.size > 0 and round not in self.absent


@dataclass(frozen=True, eq=False)
class Round:
    number: int  # from 1
    total: int
    seed: int
    weights: Array  # the global model; or one for each participant, if they are not aggregated
    clients: Sequence[Client]  # all of them, empty ones too
    participants: Sequence[int] = ()  # in the order of the round's models and updates
    statistics: Array = None  # the noisy answers to the algorithm's query, by scheduled client
    statistics_noise: np.ndarray | None = None  # its standard deviation in each one's

    @property
    def scheduled(self) -> list[int]:
        """The clients that have rows, and whose ledgers cover this round."""
        return [client.index for client in self.clients if client.joins(self.number)]

    @property
    def sizes(self) -> np.ndarray:
        return np.array([client.size for client in self.clients])

    def start(self, place: int) -> Array:
        """The weights that the participant at this place starts from."""
        return self.weights if self.weights.ndim == 1 else self.weights[place]

    def streams(self, client: int = -1) -> Streams:
        """This round's random streams: a client's, or else the server's."""
        return Streams(self.seed, client, self.number)
