"""The one way in which a method learns about private rows, besides training: a noisy statistic.

A client's ledger charges one Gaussian release a round for all of a job's statistics. One that has
the part p of their share gets 1/√p of that noise, so together they cost exactly that release.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple, Protocol

import numpy as np

from fl_dp.arrays import Array, beside, namespace
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine
from fl_dp.federated.context import Client, Round

MOSTLY_NOISE = 0.1  # a metric noise/SETTING above this draws a warning


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """One client's private rows, as the global model sees them."""

    labels: Array
    groups: Array  # -1 for a group that no held-out row has
    privileged: int
    _places: np.ndarray
    _scores: Callable[[], Array]
    _norms: Callable[[np.ndarray], Array]

    @property
    def scores(self) -> Array:
        """(rows, classes)."""
        return self._scores()

    def gradient_norms(self, stride: int = 1) -> Array:
        """Of every so many rows."""
        return self._norms(self._places[::stride])


class Statistic(Protocol):
    """What each client releases in each round that it joins."""

    @property
    def budget_share(self) -> float:
        """Its part of ε and δ."""

    def sensitivity(self, neighbours: str) -> float:
        """How far, in L2, one row can move an answer: "replace", or else zero-out adjacency."""


def count_sensitivity(neighbours: str) -> float:
    """Of a histogram. Zeroing a row out changes one count by 1; replacing it changes two."""
    return math.sqrt(2) if neighbours == "replace" else 1.0


class Answers(NamedTuple):
    clients: Sequence[Client]
    values: Array  # (clients, ...), with their noise
    noise: np.ndarray  # (clients,), its standard deviation

    @property
    def pooled_noise(self) -> float:
        """Of the sum over the clients."""
        return float(np.linalg.norm(self.noise))


class Asker:
    """It keeps the clients' labels and groups on the engine's device, and never waits for that."""

    def __init__(self, data: Dataset, engine: Engine, neighbours: str, share: float) -> None:
        """`share` is that of all the job's statistics together."""
        self._data, self._engine, self._neighbours, self._share = data, engine, neighbours, share
        self._on_device: dict[int, list[Array]] = {}

    def ask(
        self,
        statistic: Statistic,
        answer: Callable[[ScoredRows], Array],
        weights: Array,
        round: Round,
        purpose: str,
    ) -> Answers:
        """Each `purpose` has noise of its own, and may be asked once a round."""
        scores = cache(lambda: self._engine.scores(weights[None], held_out=False)[0])
        clients = [round.clients[index] for index in round.scheduled]
        exact = [answer(self._rows(client, weights, scores)) for client in clients]
        values = namespace(exact[0]).stack(exact)
        charges = [client.ledger.statistics for client in clients]
        stds = np.array([charge.noise_multiplier if charge else 0.0 for charge in charges])
        if stds.any():
            stds *= statistic.sensitivity(self._neighbours)
            stds *= math.sqrt(self._share / statistic.budget_share)
        noise = [
            round.streams(client.index).generator(purpose).normal(0, std, values.shape[1:])
            for client, std in zip(clients, stds, strict=True)
        ]
        return Answers(clients, values + beside(values, np.array(noise)), stds)

    def _rows(self, client: Client, weights: Array, scores: Callable[[], Array]) -> ScoredRows:
        places, train = client.rows[: client.size], self._data.train
        if client.index not in self._on_device:
            arrays = places, train.labels[places], train.groups[places]
            self._on_device[client.index] = [self._engine.put(array) for array in arrays]
        rows, labels, groups = self._on_device[client.index]
        norms = partial(self._engine.gradient_norms, weights)
        return ScoredRows(
            labels, groups, self._data.privileged, places, lambda: scores()[rows], norms
        )
