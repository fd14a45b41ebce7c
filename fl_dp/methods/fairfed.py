"""FairFed (Ezzeldin et al. 2023): a client counts for more if its fairness is near the global one.

In each round, each client releases one noisy histogram of (is privileged, label, prediction) for
the global model on its rows. Everything else is derived from that.
"""

import math
from dataclasses import dataclass

import numpy as np

from fl_dp.accounting.calibration import gaussian_ledger
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine
from fl_dp.errors import require
from fl_dp.evaluation.tally import count_outcomes, ratio
from fl_dp.federated.algorithm import FedAvg
from fl_dp.federated.job import Job
from fl_dp.federated.run import Federation


@dataclass(frozen=True)
class FairFed(FedAvg):
    beta: float
    statistics_share: float

    def __post_init__(self) -> None:
        beta, share = self.beta, self.statistics_share
        require(0 <= beta < math.inf, "algorithm.beta", beta, "give zero or a positive number.")
        advice = "give a number between 0 and 1."
        require(0 < share < 1, "algorithm.statistics_share", share, advice)

    @property
    def budget_share(self) -> float:
        return self.statistics_share

    def check(self, data: Dataset) -> None:
        require(data.groups, "algorithm", "fairfed", "it needs groups; set dataset.protected.")

    def ledger(self, job: Job) -> Ledger | None:
        if job.budget.noiseless:
            return None
        return gaussian_ledger(job.privacy.share(self.statistics_share), job.rounds)

    def histograms(self, federation: Federation, engine: Engine) -> np.ndarray:
        """(clients with rows, is privileged, label, prediction), as the clients release it."""
        train, ledger = federation.data.train, federation.statistics
        predictions = engine.predict(federation.state.weights, held_out=False)
        privileged = train.groups == federation.data.privileged
        # Blanking a row changes one count by 1; replacing it changes two.
        sensitivity = math.sqrt(2) if federation.job.mechanism.neighbours == "replace" else 1.0
        spread = ledger.noise_multiplier * sensitivity if ledger else 0.0
        released = []
        for client in federation.holders:
            rows = federation.clients[client][: federation.sizes[client]]
            counts = count_outcomes(privileged[rows], train.labels[rows], predictions[rows], 2)
            released.append(federation.streams(client).generator("counts").normal(counts, spread))
        return np.array(released)

    def shares(self, federation: Federation, engine: Engine) -> np.ndarray:
        memory, base = federation.state.memory, super().shares(federation, engine)
        shares = np.array(memory.get("shares", base / base.sum()))
        distances = gaps(self.histograms(federation, engine))
        shares[federation.sizes > 0] -= self.beta * (distances - distances.mean())
        shares = np.maximum(shares, 0)
        memory["shares"] = shares / shares.sum()
        return memory["shares"]


def gaps(histograms: np.ndarray) -> np.ndarray:
    """Each client's distance from the pooled equal-opportunity difference.

    Where either is undefined for want of positives, the distance in accuracy stands in.
    """
    counts = np.maximum(np.concatenate([histograms, histograms.sum(axis=0)[None]]), 0)
    rates = ratio(counts[:, :, 1, 1], counts[:, :, 1].sum(axis=2))
    opportunity = rates[:, 0] - rates[:, 1]
    accuracy = ratio(np.einsum("cgyy->c", counts), counts.sum(axis=(1, 2, 3)))
    by_fairness, by_accuracy = (np.abs(score[:-1] - score[-1]) for score in (opportunity, accuracy))
    return np.where(np.isnan(by_fairness), np.nan_to_num(by_accuracy), by_fairness)
