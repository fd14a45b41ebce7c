"""`training.lr=auto`: the largest rate at which the whole run's noise stays small in the weights.

It reads the clients' sizes and schedules, which are public, so it costs no privacy.
"""

import math
from collections.abc import Sequence

import numpy as np

from fl_dp.federated.context import Client
from fl_dp.federated.parts import Aggregator, WeightedMean

_MOST = 0.5
_NOISE_IN_A_WEIGHT = 0.14  # chosen on the validation rows of Adult


def automatic_rate(clients: Sequence[Client], aggregator: Aggregator, rounds: int) -> float:
    """For clients that have rows. Without noise it is the same as with very little."""
    noise = noise_at_rate_one(clients, aggregator, rounds)
    return min(_MOST, _NOISE_IN_A_WEIGHT / noise) if noise else _MOST


def noise_at_rate_one(clients: Sequence[Client], aggregator: Aggregator, rounds: int) -> float:
    """The standard deviation that all the steps' noise adds to one weight of the global model.

    Where the aggregator is not a weighted mean, nothing is assumed to average out.
    """
    schedules = [client.schedule for client in clients]
    variances = np.array([s.steps * (s.noise_std / s.batch_size) ** 2 for s in schedules])
    if not isinstance(aggregator, WeightedMean):
        return math.sqrt(rounds * variances.mean())
    shares = aggregator.base_shares(np.array([client.size for client in clients]))
    return math.sqrt(rounds * (shares / shares.sum()) ** 2 @ variances)
