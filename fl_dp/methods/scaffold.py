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
    def configure(self, parts: Parts) -> Parts:
        variates = ControlVariates(self.weighting, parts.step.lr)
        return replace(parts, aggregator=variates, drift=variates.drifts)


@dataclass(frozen=True)
class ControlVariates(WeightedMean):
    lr: float

    def drifts(self, round: Round, memory: Memory) -> Array:
        """Until a client has sent an update, its variate is zero."""
        if not memory:
            return None
        variates, shares = memory["variates"], self.shares(round, memory)[0]
        mean = beside(variates, (shares / shares.sum()).astype(np.float32)) @ variates
        return mean - variates[beside(variates, np.array(round.participants, np.int64))]

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        steps = np.array([[round.clients[index].schedule.steps] for index in round.participants])
        own = cast(-updates / beside(updates, self.lr * steps), "float32")
        if memory:
            own, variates = own - self.drifts(round, memory), memory["variates"] + 0
        else:
            variates = beside(own, np.zeros((len(round.clients), own.shape[1]), np.float32))
        variates[beside(own, np.array(round.participants, np.int64))] = own
        return super().update(updates, round, memory)[0], {"variates": variates}
