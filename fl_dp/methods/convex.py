"""What output and objective perturbation share: bounded rows, and a strongly convex problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.errors import require
from fl_dp.federated.client import Client
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.parts import Parts
from fl_dp.methods.solver import Problem
from fl_dp.models.losses import Loss
from fl_dp.needs import Need
from fl_dp.streams import Streams


@dataclass(frozen=True)
class ConvexMechanism(PrivacyMechanism):
    row_norm: float
    bias: float
    proximal: float

    guarantee: ClassVar = "proved"
    needs: ClassVar = Need.CONVEX_LOSS, Need.CLASSES

    def __post_init__(self) -> None:
        for name, value in (("row_norm", self.row_norm), ("bias", self.bias)):
            require(0 < value < math.inf, f"mechanism.{name}", value, "give a positive number.")
        advice = "give zero or a positive number."
        require(0 <= self.proximal < math.inf, "mechanism.proximal", self.proximal, advice)

    @property
    def bound(self) -> float:
        """The norm of a row with its bias input."""
        return math.hypot(self.row_norm, self.bias)

    def rho(self, job: JobView) -> float:
        """An exact minimiser ignores its start, so without ρ every round would be the first."""
        return (self.proximal if job.rounds > 1 else 0.0) + job.unprotected.step.proximal

    def loss(self, job: JobView) -> Loss:
        return job.model.build(1, 2).loss

    def check(self, job: JobView) -> None:
        advice = "this mechanism needs a strongly convex loss; try 1e-3."
        require(job.training.l2 > 0, "training.l2", 0, advice)

    def protect(self, parts: Parts, job: JobView) -> Parts:
        bounding = partial(_bounded, math.inf if job.budget.noiseless else self.row_norm)
        return replace(parts, row_release=bounding, solver=partial(self.solve, job))

    def solve(
        self, job: JobView, rows: Split, start: np.ndarray, client: Client, streams: Streams
    ) -> np.ndarray:
        raise NotImplementedError

    def problem(
        self, job: JobView, rows: Split, start: np.ndarray, loss: Loss, ridge: float
    ) -> Problem:
        """Mean loss + (ridge - ρ)/2·‖W‖² + ρ/2·‖W - start‖², with W as (classes, inputs)."""
        inputs = np.column_stack([rows.features, np.full(len(rows), self.bias)])
        centre = start.reshape(-1, inputs.shape[1]).astype(float)
        centre[:, -1] /= self.bias
        own = rows.labels[:, None] == np.arange(len(centre))
        row_weights = job.unprotected.step.weight_by_class(len(centre))[rows.labels]
        if rows.blank is not None:
            row_weights = row_weights * ~rows.blank
        return Problem(inputs, own, row_weights, loss, ridge, -self.rho(job) * centre)

    def as_weights(self, solution: np.ndarray) -> np.ndarray:
        """The model's weights, whose bias input is 1."""
        return np.column_stack([solution[:, :-1], solution[:, -1] * self.bias]).ravel()


def _bounded(row_norm: float, data: Dataset, clients: Sequence[Client], seed: int) -> Dataset:
    return data.with_row_norm(row_norm)
