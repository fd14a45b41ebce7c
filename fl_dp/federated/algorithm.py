"""Federated averaging (McMahan et al. 2017). Other algorithms override its hooks."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine
from fl_dp.federated.job import Job
from fl_dp.federated.run import Federation


@dataclass(frozen=True)
class FedAvg:
    weighting: Literal["size", "equal"]

    @property
    def pull(self) -> float:
        """ρ, by which each local step is pulled towards the global weights."""
        return 0.0

    @property
    def budget_share(self) -> float:
        """The part of ε and δ that `shares` spends on reading the clients' rows."""
        return 0.0

    def check(self, data: Dataset) -> None:
        """Refuse data that this cannot use."""

    def ledger(self, job: Job) -> Ledger | None:
        """Each client's account of `budget_share`."""
        return None

    def shares(self, federation: Federation, engine: Engine) -> np.ndarray:
        """How much each client counts in this round, up to a common factor."""
        return (federation.sizes if self.weighting == "size" else federation.sizes > 0).astype(
            float
        )
