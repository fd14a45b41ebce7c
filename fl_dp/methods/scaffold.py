"""SCAFFOLD (Karimireddy et al. 2020, option II): local steps are corrected towards the others'.

A client's control variate is the mean gradient that its last update implies. Each of its steps adds
the clients' mean variate, less its own. All this follows from updates that have been released, and
is added after clipping and noising, so it costs no privacy.
"""

from dataclasses import dataclass, replace

import numpy as np

from fl_dp.arrays import Array, beside, cast
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts, WeightedMean
from fl_dp.federated.round import Memory, Round


@dataclass(frozen=True)
class Scaffold(Algorithm):
    """FedAvg with control variates, which the server keeps."""

    def configure(self, parts: Parts) -> Parts:
        """The aggregator remembers the variates, and the drift applies them."""
        variates = ControlVariates(self.weighting)
        return replace(parts, aggregator=variates, drift=variates.drifts)


@dataclass(frozen=True)
class ControlVariates(WeightedMean):
    """A weighted mean that also works out each participant's variate from its update."""

    def drifts(self, round: Round, memory: Memory) -> Array:
        """The mean variate less each participant's own, which is zero before its first update."""
        if not memory:
            return None
        variates, shares = memory["variates"], self.shares(round, memory)[0]
        mean = beside(variates, (shares / shares.sum()).astype(np.float32)) @ variates
        return mean - variates[beside(variates, np.array(round.participants, np.int64))]

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """The mean update, and the variates with the participants' new ones."""
        steps = np.array([[round.clients[index].schedule.steps] for index in round.participants])
        implied = cast(-updates / beside(updates, round.lr * steps), "float32")
        if memory:
            implied = implied - self.drifts(round, memory)
            variates = memory["variates"] + 0  # a copy, on any device
        else:
            variates = beside(implied, np.zeros((len(round.clients), implied.shape[1]), np.float32))
        variates[beside(implied, np.array(round.participants, np.int64))] = implied
        return super().update(updates, round, memory)[0], {"variates": variates}
