"""FedProx (Li et al. 2020). Its term reads no row and follows the noise, so it costs no privacy."""

import math
from dataclasses import dataclass

from fl_dp.errors import require
from fl_dp.federated.algorithm import FedAvg


@dataclass(frozen=True)
class FedProx(FedAvg):
    rho: float

    def __post_init__(self) -> None:
        advice = "give zero or a positive number."
        require(0 <= self.rho < math.inf, "algorithm.rho", self.rho, advice)

    @property
    def pull(self) -> float:
        return self.rho
