"""FedAdam: the server steps by Adam, as in Algorithm 2 of Reddi et al. 2021.

As there, the moments have no bias correction, and the second starts at τ². It reads released
updates alone, so it costs no privacy.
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
class FedAdam(Algorithm, ServerOptimizer):
    """FedAvg whose server takes the mean update as a gradient for Adam."""

    server_lr: float
    beta1: float
    beta2: float
    tau: float

    def __post_init__(self) -> None:
        for name, value in (("server_lr", self.server_lr), ("tau", self.tau)):
            require(0 < value < math.inf, f"algorithm.{name}", value, "give a positive number.")
        for name, value in (("beta1", self.beta1), ("beta2", self.beta2)):
            require(0 <= value < 1, f"algorithm.{name}", value, "give at least 0, and below 1.")

    def configure(self, parts: Parts) -> Parts:
        """The algorithm is its own server optimiser."""
        return replace(parts, server_optimizer=self)

    def init(self, weights: np.ndarray) -> Memory:
        """The first and the second moment."""
        return {"first": np.zeros(len(weights)), "second": np.full(len(weights), self.tau**2)}

    def update(
        self, weights: Array, update: Array, round: Round, memory: Memory
    ) -> tuple[Array, Memory]:
        """One step of Adam."""
        first = self.beta1 * memory["first"] + (1 - self.beta1) * update
        second = self.beta2 * memory["second"] + (1 - self.beta2) * update**2
        step = self.server_lr * first / (second**0.5 + self.tau)
        return weights + step, {"first": first, "second": second}
