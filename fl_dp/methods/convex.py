"""What output and objective perturbation share: bounded rows, and a strongly convex problem."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane
from fl_dp.errors import require
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation
from fl_dp.methods.solver import Problem
from fl_dp.models.losses import Loss, signs


@dataclass(frozen=True)
class ConvexMechanism(Mechanism):
    row_norm: float
    bias: float
    proximal: float

    guarantee: ClassVar = "proved"
    changes_rows: ClassVar = True
    solves: ClassVar = True

    def __post_init__(self) -> None:
        for name, value in (("row_norm", self.row_norm), ("bias", self.bias)):
            require(0 < value < math.inf, f"mechanism.{name}", value, "give a positive number.")
        advice = "give zero or a positive number."
        require(0 <= self.proximal < math.inf, "mechanism.proximal", self.proximal, advice)

    @property
    def bound(self) -> float:
        """The norm of a row with its bias input."""
        return math.hypot(self.row_norm, self.bias)

    def pull(self, job: Job) -> float:
        """ρ. An exact minimiser ignores its start, so without it every round would be the first."""
        return (self.proximal if job.rounds > 1 else 0.0) + job.algorithm.pull

    def check(self, job: Job) -> None:
        job.require_linear("output or objective")
        advice = "this mechanism needs a strongly convex loss; try 1e-3."
        require(job.training.l2 > 0, "training.l2", 0, advice)

    def prepare(self, federation: Federation) -> Dataset:
        noiseless = federation.job.budget.noiseless
        return federation.data.with_row_norm(math.inf if noiseless else self.row_norm)

    def problem(self, federation: Federation, lane: Lane, loss: Loss, ridge: float) -> Problem:
        """Mean loss + (ridge - ρ)/2·‖W‖² + ρ/2·‖W - global‖², with W as (classes, inputs)."""
        train, classes = federation.data.train, len(federation.data.classes)
        labels = train.labels[lane.rows]
        inputs = np.column_stack([train.features[lane.rows], np.full(len(labels), self.bias)])
        centre = lane.start.reshape(classes, -1).astype(float)
        centre[:, -1] /= self.bias
        tilt = -self.pull(federation.job) * centre
        return Problem(
            inputs, signs(labels, classes), lane.class_weights[labels], loss, ridge, tilt
        )

    def as_weights(self, solution: np.ndarray) -> np.ndarray:
        """The model's weights, whose bias input is 1."""
        return np.column_stack([solution[:, :-1], solution[:, -1] * self.bias]).ravel()
