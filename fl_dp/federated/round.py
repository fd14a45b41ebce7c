"""What the parts of a round are told. All of it is public, or has been released."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.accounting.private_sum import PrivateSum
from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array
from fl_dp.streams import Streams

# What a part keeps between rounds. It is checkpointed, and lives on the engine's device. A part
# returns a new one, and never changes the one that it was given.
Memory = dict[str, Array]


@dataclass(frozen=True, eq=False)
class ClientPlan:
    """What one client does in a run, and what that spends."""

    index: int
    size: int  # its rows, without an audit's
    plain_steps: Schedule  # its local steps in a round, unless they are clipped
    ledger: Ledger
    clip_norm: float = math.inf
    absent: frozenset[int] = frozenset()  # the rounds that it sits out, and does not pay for
    members: int = 1  # the clients that it stands for, where all of them take each step together

    @property
    def schedule(self) -> Schedule:
        """Its local steps in a round. Clipped ones are those that its ledger was charged for."""
        if self.clip_norm == math.inf:
            return self.plain_steps
        return PrivateSum.schedule(self.ledger.training, self.plain_steps.rows, self.clip_norm)

    def joins(self, round: int) -> bool:
        return self.size > 0 and round not in self.absent


@dataclass(frozen=True, eq=False)
class Round:
    number: int  # from 1
    total: int
    seed: int
    weights: Array  # the global model; or one for each participant, if they are not aggregated
    clients: Sequence[ClientPlan]  # all of them, empty ones too
    participants: Sequence[int] = ()  # in the order of the round's models and updates
    statistics: Array = None  # the noisy answers to the algorithm's query, by scheduled client
    statistics_noise: np.ndarray | None = None  # its standard deviation in each one's
    clip_norm: float = math.inf  # `privacy.clip_norm`, as the controllers have steered it
    _sums: dict[int, PrivateSum] = field(default_factory=dict, repr=False)

    @property
    def scheduled(self) -> list[int]:
        """The clients that have rows, and whose ledgers cover this round."""
        return [client.index for client in self.clients if client.joins(self.number)]

    @property
    def sizes(self) -> np.ndarray:
        return np.array([client.size for client in self.clients])

    def streams(self, client: int = -1) -> Streams:
        """This round's random streams: a client's, or else the server's."""
        return Streams(self.seed, client, self.number)

    def private_sum(self, client: int) -> PrivateSum:
        """The noise that the client's ledger allows its mechanism in this round."""
        if client not in self._sums:
            entry = self.clients[client].ledger.training
            self._sums[client] = PrivateSum(entry, self.streams(client))
        return self._sums[client]
