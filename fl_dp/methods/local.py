"""`algorithm=local`: each client trains alone, which is what federating has to beat."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Memory, Round


@dataclass(frozen=True)
class Local(Algorithm):
    """Every client keeps its own model, and sends nothing."""

    revision: ClassVar = 2  # each client's model is scored on that client's rows
    aggregates: ClassVar = False
    communicates: ClassVar[bool] = False

    def configure(self, parts: Parts) -> Parts:
        """The algorithm is its own aggregator."""
        return replace(parts, aggregator=self)

    def init(self, sizes: np.ndarray) -> Memory:
        """It remembers nothing."""
        return {}

    def update(self, updates: Array, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """Each client's update goes to its own model."""
        return updates, memory
