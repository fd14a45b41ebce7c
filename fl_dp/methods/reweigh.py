"""Reweighing (Kamiran and Calders 2012): weights under which group and label are independent.

A row's weight is P(group)·P(label) / P(group, label), in the clients' pooled noisy counts. The
first round is unweighted. Each later one uses the mean of the counts so far.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.errors import require
from fl_dp.federated.algorithm import Algorithm
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Memory
from fl_dp.federated.statistics import Controller
from fl_dp.gate.client import Steering
from fl_dp.gate.query import Answers, Arrays, Axis, Histogram
from fl_dp.gate.rows import ScoredRows
from fl_dp.methods import group_counts
from fl_dp.needs import Need


@dataclass(frozen=True)
class Reweigh(Algorithm):
    """FedAvg on reweighed rows."""

    statistics_share: float

    needs: ClassVar = Need.GROUPS, Need.CLASSES

    def __post_init__(self) -> None:
        share, advice = self.statistics_share, "give a number between 0 and 1."
        require(0 < share < 1, "algorithm.statistics_share", share, advice)

    def configure(self, parts: Parts) -> Parts:
        """It adds the controller that sets the weights."""
        return replace(parts, controllers=(*parts.controllers, Weights(self.statistics_share)))


@dataclass(frozen=True)
class Weights(Controller, Histogram):
    """Counts the rows by group and label, and weights the next round's rows by that."""

    budget_share: float

    setting: ClassVar = "algorithm", "reweigh"

    def init(self, clients: int, groups: int) -> Memory:
        """All weights start at 1."""
        memory = {"weights": np.ones((groups, 2)), "variances": np.zeros(clients)}
        return memory | group_counts.no_sizes(clients, groups, 2)

    def public(self, memory: Memory) -> Memory:
        """The clients need nothing in order to count."""
        return {}

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """A row's group, and whether its label is positive."""
        return group_counts.group_axis(rows), group_counts.label_axis(rows)

    def update(self, answers: Answers, memory: Memory) -> Memory:
        """The weights that follow from the mean of all the counts so far."""
        kept = group_counts.with_sizes(memory, answers, answers.values)
        variances = memory["variances"].copy()
        places = [client.index for client in answers.clients]
        variances[places] = answers.noise**2 / kept["answers"][places]
        noise, counts = np.sqrt(variances.sum()), kept["sizes"].sum(axis=0).clip(min=1)
        independent = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        # A count that is mostly noise leaves its weight near 1.
        weights = (independent * counts + noise**2) / (counts**2 + noise**2)
        weights, error = weights.clip(max=group_counts.MOST_WEIGHT), noise / counts.min()
        return kept | {"weights": weights, "variances": variances, "error": np.minimum(error, 1)}

    def steer(self, steering: Steering, memory: Memory) -> Steering:
        """The next round trains on the weighted loss."""
        return group_counts.weighted(steering, memory["weights"])

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        """The rows' weights, and the relative error of the smallest count."""
        weights = group_counts.weight_metrics("algorithm", memory["weights"], groups)
        return weights | {"noise/algorithm": memory["error"]}
