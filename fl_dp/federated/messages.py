"""All that passes between the server and the clients. A round has two exchanges."""

from collections.abc import Sequence
from typing import NamedTuple

from fl_dp.arrays import Array
from fl_dp.federated.round import Memory
from fl_dp.federated.statistics import Answers, Steering


class Broadcast(NamedTuple):
    """The server asks the participants to train."""

    number: int  # of the round, from 1
    weights: Array  # the global model; or one for each participant, if they are not aggregated
    participants: Sequence[int]
    steering: Steering
    drifts: Array = None  # (participants, weights)


class Reply(NamedTuple):
    models: Array  # (participants, weights); or an iterator of chunks, if only sums are needed
    statistics: Answers | None  # to the algorithm's query


class Question(NamedTuple):
    """The server asks for the controllers' statistics of the new model. Each gets `Answers`."""

    number: int
    weights: Array
    memory: Sequence[Memory]  # each controller's
