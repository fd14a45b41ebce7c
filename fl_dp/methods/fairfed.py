"""FairFed (Ezzeldin et al. 2023): a client counts for more if its fairness is near the global one.

In each round, each client releases one noisy histogram of (is privileged, label, prediction) for
the global model on its rows. Everything else is derived from that.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, beside, namespace
from fl_dp.errors import require
from fl_dp.evaluation.tally import ratio
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts, WeightedMean
from fl_dp.federated.round import Memory, Round
from fl_dp.gate.query import Arrays, Axis, Histogram
from fl_dp.gate.rows import ScoredRows
from fl_dp.methods.group_counts import label_axis, prediction_axis
from fl_dp.needs import Need


@dataclass(frozen=True)
class FairFed(Algorithm):
    """FedAvg with shares that follow the clients' fairness."""

    beta: float  # how far a gap in fairness moves a share
    statistics_share: float

    needs: ClassVar = Need.GROUPS, Need.CLASSES

    def __post_init__(self) -> None:
        beta, share = self.beta, self.statistics_share
        require(0 <= beta < math.inf, "algorithm.beta", beta, "give zero or a positive number.")
        advice = "give a number between 0 and 1."
        require(0 < share < 1, "algorithm.statistics_share", share, advice)

    def configure(self, parts: Parts) -> Parts:
        """It sets the query, and the aggregator that reads its answers."""
        aggregator = FairShares(self.weighting, self.beta)
        return replace(parts, query=Outcomes(self.statistics_share), aggregator=aggregator)


@dataclass(frozen=True)
class Outcomes(Histogram):
    """The counts from which a client's fairness and accuracy follow."""

    budget_share: float

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """Whether a row is privileged, is positive, and is predicted to be positive."""
        return (rows.groups == rows.privileged, 2), label_axis(rows), prediction_axis(rows)


@dataclass(frozen=True)
class FairShares(WeightedMean):
    """A weighted mean whose shares move in each round, towards the clients with the least gap."""

    beta: float

    def init(self, sizes: np.ndarray) -> Memory:
        """It remembers the shares, which start as FedAvg's."""
        shares = self.base_shares(sizes)
        return {"shares": shares / shares.sum()}

    def shares(self, round: Round, memory: Memory) -> tuple[Array, Memory]:
        """The last round's shares, each less β times its client's gap above the mean gap."""
        distances, before = gaps(round.statistics), memory["shares"]
        if round.number == 1:
            public = super().shares(round, memory)[0]
            before = beside(before, public / public.sum())
        shifts = namespace(distances).zeros_like(before)
        shifts[beside(shifts, np.array(round.scheduled))] = distances - distances.mean()
        shares = (before - self.beta * shifts).clip(min=0)
        # A true-positive rate is off by about the noise over the positives that it is made of.
        fewest = namespace(shares).amin(round.statistics[:, :, 1].sum(axis=2), axis=1)
        errors = beside(fewest, round.statistics_noise) / fewest.clip(min=1)
        return shares, {"shares": shares / shares.sum(), "errors": errors.clip(max=1)}

    def metrics(self, memory: Memory) -> dict[str, float]:
        """Each client's share, and the median standard error of the clients' rates."""
        shares = {f"algorithm/share/{c}": share for c, share in enumerate(memory["shares"])}
        return shares | {"noise/algorithm": float(np.median(memory["errors"]))}


def gaps(histograms: Array) -> Array:
    """Each client's distance from the pooled equal-opportunity difference.

    Where either is undefined for want of positives, the distance in accuracy stands in.
    """
    xp = namespace(histograms)
    counts = xp.concatenate([histograms, histograms.sum(axis=0)[None]]).clip(min=0)
    rates = ratio(counts[:, :, 1, 1], counts[:, :, 1].sum(axis=2))
    opportunity = rates[:, 0] - rates[:, 1]
    right = (counts[:, :, 0, 0] + counts[:, :, 1, 1]).sum(axis=1)
    accuracy = ratio(right, counts.sum(axis=(1, 2, 3)))
    by_fairness, by_accuracy = (abs(score[:-1] - score[-1]) for score in (opportunity, accuracy))
    return xp.where(xp.isnan(by_fairness), xp.nan_to_num(by_accuracy), by_fairness)
