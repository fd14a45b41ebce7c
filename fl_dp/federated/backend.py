"""The clients as the server sees them. They are simulated, or they are real sites.

A method is written against `Backend`, and so runs on both. Only noisy values come out of it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane, Trained
from fl_dp.engines.step_parts import Memory
from fl_dp.federated.plan import Plan
from fl_dp.gate.client import ClientPlan, Steering
from fl_dp.gate.query import Answers, Public, Query
from fl_dp.models.interface import Architecture


class Broadcast(NamedTuple):
    """The server's request that the participants train."""

    number: int  # of the round, from 1
    weights: Array  # the global model; or one for each participant, if they are not aggregated
    participants: Sequence[int]
    steering: Steering
    drifts: Array = None  # (participants, weights)


@dataclass
class Traffic:
    """What has passed between the server and the clients in one round."""

    exchanges: int = 0  # how often the server had to wait for answers
    bytes: float = 0.0


class Backend(Protocol):
    """The clients of one job.

    They train in `send(broadcast, engine.train(lanes(broadcast)))`. That is three calls, so that
    the lanes of many simulated jobs can share the one in the middle. Lanes with parts also end with
    memory, which is given to `remember`.
    """

    plan: Plan
    architecture: Architecture
    data: Dataset  # as it is trained on; on real sites, it has the schema and no rows
    memory: dict[str, Memory]  # of the clients' parts, as (clients, ...); real sites have none

    def __iter__(self) -> Iterator[ClientPlan]:
        """The clients, of which there is one for all if they take each step together."""

    def __len__(self) -> int: ...

    def move_to(self, engine: Engine) -> None:
        """Let this engine score the rows that this process holds."""

    def ask(self, query: Query, public: Public, share: float = 1.0) -> Answers:
        """The clients' noisy answers, which take `share` of a release of their ledgers."""

    def lanes(self, broadcast: Broadcast) -> list[Lane]:
        """The local steps that an engine of this process must take."""

    def remember(self, lanes: Sequence[Lane], trained: Trained) -> None:
        """Keep the memory that the participants' lanes ended with."""

    def send(self, broadcast: Broadcast, trained: Array) -> Array:
        """The models that the participants send, given those that the lanes ended with.

        They are (participants, weights), or an iterator of chunks if `trained` was one.
        """

    def require_drawn(self, broadcast: Broadcast) -> None:
        """Fail unless the participants have drawn all the noise that this round is charged for."""

    def close(self, round: int) -> Traffic:
        """End a round, and say what passed in it."""
