"""FedAvgM: the server's step has momentum (Hsu et al. 2019; Reddi et al. 2021).

It reads released updates alone, so it costs no privacy.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fl_dp.arrays import Array
from fl_dp.errors import require
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts, ServerOptimizer
from fl_dp.federated.round import Memory, Round


@dataclass(frozen=True)
class FedAvgM(Algorithm, ServerOptimizer):
    """FedAvg whose server steps along a running sum of the mean updates."""

    server_lr: float
    momentum: float

    def __post_init__(self) -> None:
        lr, momentum = self.server_lr, self.momentum
        require(0 < lr < math.inf, "algorithm.server_lr", lr, "give a positive number.")
        require(0 <= momentum < 1, "algorithm.momentum", momentum, "give at least 0, and below 1.")

    def configure(self, parts: Parts) -> Parts:
        """The algorithm is its own server optimiser."""
        return replace(parts, server_optimizer=self)

    def init(self, weights: np.ndarray) -> Memory:
        """The velocity starts at zero."""
        return {"velocity": np.zeros(len(weights))}

    def update(
        self, weights: Array, update: Array, round: Round, memory: Memory
    ) -> tuple[Array, Memory]:
        """One step along the new velocity."""
        velocity = self.momentum * memory["velocity"] + update
        return weights + self.server_lr * velocity, {"velocity": velocity}
