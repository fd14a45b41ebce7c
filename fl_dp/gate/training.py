"""The gate of the clients that one process holds, with the query "gradients" that trains a model.

DP-SGD asks for a clipped, noisy sum at every step, which is too slow to do one query at a time. The
engines are its fast path. The gate hands them a lane, and counts the lane's steps as drawn. The
sampling, the clip norm and the noise of a lane are its ledger's, and the engines keep the rules of
`gate.sums`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import Engine, Lane
from fl_dp.errors import FlDpError
from fl_dp.gate.client import SERVER, Client, Steering
from fl_dp.gate.gate import Gate
from fl_dp.gate.private_sum import PrivateSum
from fl_dp.gate.rows import EncodedRows
from fl_dp.streams import Streams

GRADIENTS = "gradients"  # the query's name, by which a real site is asked to train

# Finds a client's model on the host, in place of the engine's SGD, from (rows, start, client,
# streams). It takes its noise from `client.private_sum`.
Solver = Callable[[Split, np.ndarray, Client, Streams], np.ndarray]
# Gives a new dataset to train on, from (data, clients, seed). A resumed run calls it again, and
# must get the same. It takes its noise from each `client.private_sum`.
RowRelease = Callable[[Dataset, Sequence[Client], int], Dataset]


class TrainingGate(Gate):
    """A gate that holds clients' training rows."""

    def __init__(
        self,
        ledger: Ledger,
        seed: int,
        neighbours: str,
        private: bool,
        data: Dataset,
        clients: Iterable[Client],
    ) -> None:
        super().__init__(ledger, seed, neighbours, private)
        self.data = data  # as it is trained on
        self.clients = {client.index: client for client in clients}
        self._with_noisy_rows: set[int] = set()  # the clients that have released their rows

    def move_to(self, engine: Engine) -> None:
        """Let this engine, which was made for `data`, score the rows for queries."""
        self.hold("training", EncodedRows(self.data, list(self.clients.values()), engine))

    def lane(self, index: int, round: int, start: Array, steering: Steering, drift: Array) -> Lane:
        """A client's local steps in a round, for an engine to take."""
        client = self.clients[index]
        lane = client.lane(start, steering, Streams(self._seed, index, round), drift)
        if lane.schedule.noise_multiplier:
            self.private_sum(index, round).take(lane.schedule.steps)
        return lane

    def one_shared_step(self, index: int, round: int, weights: Array, steering: Steering) -> Lane:
        """The client's part of the round's next step, where all clients take each step together.

        It has only this client's share of the noise, so nothing but its noisy sum may be computed,
        and that may be seen only within the sum over all the clients.
        """
        noise = self.private_sum(index, round)
        steps_before = (round - 1) * noise.entry.steps_in_a_round + int(noise.used)
        noise.take(1)
        streams = Streams(self._seed, index, steps_before + 1)
        lane = self.clients[index].lane(weights, steering, streams, None)
        multiplier = noise.std(1.0, one_client=True)
        return replace(lane, schedule=replace(lane.schedule, steps=1, noise_multiplier=multiplier))

    def solve(self, solver: Solver, index: int, round: int, start: np.ndarray) -> np.ndarray:
        """A client's model from a mechanism's own solver."""
        client = replace(self.clients[index], private_sum=self.private_sum(index, round))
        streams = Streams(self._seed, index, round)
        return solver(self.data.train[client.rows], start, client, streams)

    def release_rows(self, release: RowRelease) -> None:
        """Replace the training rows, before the first round, by what a mechanism makes of them.

        A client that draws its noise here has none left for the rounds, and needs none.
        """
        clients = [
            replace(client, private_sum=self._opened(client.ledger.training, client.index, 0))
            for client in self.clients.values()
            if client.size
        ]
        self.data = release(self.data, clients, self._seed)
        self._with_noisy_rows = {client.index for client in clients if client.private_sum.used}

    def take_released_rows(self, other: "TrainingGate") -> None:
        """Train on the rows that another gate has released, as a fold does on its whole run's."""
        self.data, self._with_noisy_rows = other.data, other._with_noisy_rows

    def private_sum(self, client: int, round: int, purpose: str = "training") -> PrivateSum:
        """As in any gate, but a client that put its noise on its rows has no release left."""
        noise = super().private_sum(client, round, purpose)
        is_spent = self._with_noisy_rows if client == SERVER else client in self._with_noisy_rows
        if purpose == "training" and is_spent:
            noise.used = max(noise.entry.steps_in_a_round, 1)
        return noise

    def require_drawn(self, round: int, participants: Sequence[int], at_server: bool) -> None:
        """Fail a round in which a participant sent something without its ledger's noise.

        Noise that goes on the sum over the participants is drawn once, by the server. `at_server`
        says where it was expected, for a round in which none was drawn.
        """
        at_server = self._draws[round].at_server.get("training", at_server)
        for index in [SERVER] if at_server else participants:
            noise = self.private_sum(index, round)
            if noise.entry.noise_multiplier and not noise.is_drawn:
                raise FlDpError(
                    f"the ledger charges for {max(noise.entry.steps_in_a_round, 1)} noisy "
                    f"release(s) in this round, and the mechanism drew {noise.used:g}. Take the "
                    "noise from `round.private_sum(client)` for each client, from "
                    "`round.private_sum()` for their sum or, in a solver or a row release, from "
                    "`client.private_sum`"
                )
