"""FedProx (Li et al. 2020). Its term reads no row and follows the noise, so it costs no privacy."""

import math
from dataclasses import dataclass, replace

from fl_dp.errors import require
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts


@dataclass(frozen=True)
class FedProx(Algorithm):
    """FedAvg with the term ρ/2·‖weights − start‖² in each client's loss."""

    rho: float

    def __post_init__(self) -> None:
        advice = "give zero or a positive number."
        require(0 <= self.rho < math.inf, "algorithm.rho", self.rho, advice)

    def configure(self, parts: Parts) -> Parts:
        """It sets the local step's proximal term."""
        return replace(parts, step=replace(parts.step, proximal=self.rho))
