"""The settings of one job, as plain values. They check themselves."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.data.dataset import Dataset
from fl_dp.data.partitions import Partition
from fl_dp.engines.schedule import Schedule
from fl_dp.errors import require
from fl_dp.models.dense import Model

if TYPE_CHECKING:
    from fl_dp.federated.algorithm import FedAvg
    from fl_dp.federated.audit import Audit
    from fl_dp.federated.mechanism import Mechanism

_COUNT = "give a whole number of at least 1."


@dataclass(frozen=True)
class Training:
    lr: float
    batch_size: int
    local_epochs: int
    l2: float
    class_weights: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        require(0 < self.lr < math.inf, "training.lr", self.lr, "give a positive number.")
        require(self.batch_size >= 1, "training.batch_size", self.batch_size, _COUNT)
        require(self.local_epochs >= 1, "training.local_epochs", self.local_epochs, _COUNT)
        require(0 <= self.l2 < math.inf, "training.l2", self.l2, "give zero or a positive number.")
        weights = list(self.class_weights or ())
        positive = all(0 < weight < math.inf for weight in weights)
        require(positive, "training.class_weights", weights, "give positive numbers.")

    def schedule(self, rows: int, clip_norm: float = math.inf) -> Schedule:
        return Schedule.of(rows, self.batch_size, self.local_epochs, clip_norm)

    def weight_by_class(self, classes: int) -> np.ndarray:
        """At most 1, so that weighting a clipped gradient cannot lengthen it."""
        weights = np.array(self.class_weights or (1.0,) * classes)
        return weights / weights.max()


@dataclass(frozen=True)
class Job:
    partition: Partition
    mechanism: "Mechanism"
    model: Model
    algorithm: "FedAvg"
    audit: "Audit"
    training: Training
    privacy: Privacy
    nodes: int
    rounds: int
    seed: int | None
    local_metrics: bool = False
    device: Literal["auto", "cpu", "cuda"] = "auto"
    engine: Literal["auto", "lanes", "opacus"] = "auto"

    def __post_init__(self) -> None:
        require(self.nodes >= 1, "nodes", self.nodes, _COUNT)
        require(self.rounds >= 1, "rounds", self.rounds, _COUNT)
        advice = "lanes run only stacks of dense layers; use engine=auto."
        require(self.model.dense or self.engine != "lanes", "engine", self.engine, advice)
        self.mechanism.check(self)
        self.audit.check(self)

    def check(self, data: Dataset) -> None:
        """Refuse a job that does not suit the data."""
        rows, classes, weights = len(data.train), data.classes, self.training.class_weights
        require(self.nodes <= rows, "nodes", self.nodes, f"there are only {rows:,} training rows.")
        if weights is not None:
            advice = f"give one for each class, in this order: {', '.join(classes)}."
            require(len(weights) == len(classes), "training.class_weights", list(weights), advice)
        self.algorithm.check(data)

    def require_linear(self, mechanism: str) -> None:
        advice = "it needs a convex loss; add model=logistic or model=svm."
        require(self.model.linear, "mechanism", mechanism, advice)

    @cached_property
    def budget(self) -> Privacy:
        """What the mechanism may spend, once the algorithm has had its share."""
        if "epsilon" not in self.mechanism.reads:
            return replace(self.privacy, epsilon=math.inf)
        return self.privacy.share(1 - self.algorithm.budget_share)

    @property
    def guarantee(self) -> str:
        return "none" if self.budget.noiseless else self.mechanism.guarantee

    @property
    def changes_rows(self) -> bool:
        return self.mechanism.changes_rows or self.audit.changes_rows
