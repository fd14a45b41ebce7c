"""What the parts of a round are told. All of it is public, or has been released."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from fl_dp.arrays import Array
from fl_dp.engines.step_parts import Memory
from fl_dp.gate.client import SERVER, ClientPlan
from fl_dp.gate.private_sum import PrivateSum, UnchargedError
from fl_dp.streams import Streams

__all__ = ["Memory", "Round"]


@dataclass(frozen=True, eq=False)
class Round:
    """One round of a run, as a part sees it."""

    number: int  # from 1
    total: int  # the number of rounds in the run
    seed: int
    weights: Array  # the global model; or one for each participant, if they are not aggregated
    clients: Sequence[ClientPlan]  # all of them, empty ones too
    participants: Sequence[int] = ()  # in the order of the round's models and updates
    statistics: Array = None  # the noisy answers to the algorithm's query, by scheduled client
    statistics_noise: np.ndarray | None = None  # the standard deviation in each client's answer
    clip_norm: float = math.inf  # `privacy.clip_norm`, as the controllers have steered it
    lr: float = math.nan  # the local steps' rate, after any steering and `training.schedule`
    # The gate's `private_sum`. The coordinator of real sites has no gate.
    noise_of: Callable[[int, int], PrivateSum] | None = field(default=None, repr=False)

    @property
    def scheduled(self) -> list[int]:
        """The clients that have rows, and whose ledgers cover this round."""
        return [client.index for client in self.clients if client.joins(self.number)]

    @property
    def sizes(self) -> np.ndarray:
        """The number of rows, or of people, of each of all the clients."""
        return np.array([client.size for client in self.clients])

    def streams(self, client: int = SERVER) -> Streams:
        """This round's random streams: a client's, or else the server's."""
        return Streams(self.seed, client, self.number)

    def private_sum(self, client: int = SERVER) -> PrivateSum:
        """The noise that the ledger allows the mechanism in this round.

        It is one client's or, without a client, that of one sum over all of them.
        """
        if not self.noise_of:
            raise UnchargedError("on real sites, only the sites can add noise")
        return self.noise_of(client, self.number)
