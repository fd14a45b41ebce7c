"""What output and objective perturbation share: bounded rows, and a strongly convex problem."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.sparse import RaggedRows, SparseRows
from fl_dp.errors import require
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.parts import Parts
from fl_dp.gate.client import Client
from fl_dp.methods.solver import Problem
from fl_dp.models.losses import Loss
from fl_dp.needs import Need
from fl_dp.streams import Streams


@dataclass(frozen=True)
class ConvexMechanism(PrivacyMechanism):
    """A mechanism whose clients minimise a convex loss exactly, in place of taking SGD steps."""

    row_norm: float  # to which each row is scaled down
    bias: float  # the constant input that stands for the bias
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
        """The strength ρ of the pull towards the round's global model.

        An exact minimiser ignores its start, so without that pull every round would be the first.
        """
        return (self.proximal if job.rounds > 1 else 0.0) + job.unprotected.step.proximal

    def loss(self, job: JobView) -> Loss:
        """The loss of the job's model."""
        return job.model.build(1, 2).loss

    def check(self, job: JobView) -> None:
        """The sensitivity is finite only with an L2 penalty."""
        advice = "this mechanism needs a strongly convex loss; try 1e-3."
        require(job.training.l2 > 0, "training.l2", 0, advice)

    def protect(self, parts: Parts, job: JobView) -> Parts:
        """The rows are bounded once, and each round's models come from `solve`."""
        bounding = partial(_bounded, math.inf if job.budget.noiseless else self.row_norm)
        return replace(parts, row_release=bounding, solver=partial(self.solve, job))

    def solve(
        self, job: JobView, rows: Split, start: np.ndarray, client: Client, streams: Streams
    ) -> np.ndarray:
        """A client's noisy model, from its rows and the round's global model."""
        raise NotImplementedError

    def problem(
        self, job: JobView, rows: Split, start: np.ndarray, loss: Loss, ridge: float
    ) -> Problem:
        """The client's problem: mean loss + (ridge - ρ)/2·‖W‖² + ρ/2·‖W - start‖².

        W is (classes, inputs).
        """
        inputs = np.column_stack([rows.features, np.full(len(rows), self.bias)])
        centre = start.reshape(-1, inputs.shape[1]).astype(float)
        centre[:, -1] /= self.bias
        one_hot = rows.labels[:, None] == np.arange(len(centre))
        row_weights = job.unprotected.step.weight_by_class(len(centre))[rows.labels]
        if rows.blank is not None:
            row_weights = row_weights * ~rows.blank
        return Problem(inputs, one_hot, row_weights, loss, ridge, -self.rho(job) * centre)

    def as_weights(self, solution: np.ndarray) -> np.ndarray:
        """A solution as the flat weights of the model, whose bias input is 1."""
        return np.column_stack([solution[:, :-1], solution[:, -1] * self.bias]).ravel()


def with_bounded_rows(data: Dataset, row_norm: float) -> Dataset:
    """The data with each row scaled down to `row_norm`.

    A training row that is blank or not finite becomes a blank row of zeros. It can then neither
    break the bound nor make a solver fail.
    """
    if isinstance(data.train.features, RaggedRows):  # a solver, or noise on a row, needs it dense
        data = replace(data, train=replace(data.train, features=np.asarray(data.train.features)))
    with np.errstate(invalid="ignore"):
        data = data.with_row_norm(row_norm)
    features = data.train.features
    values = features.values if isinstance(features, SparseRows) else features
    blank = ~np.isfinite(values).all(axis=1)
    if data.train.blank is not None:
        blank |= data.train.blank
    values = np.where(blank[:, None], np.float32(0), values)
    features = replace(features, values=values) if isinstance(features, SparseRows) else values
    return replace(data, train=replace(data.train, features=features, blank=blank))


def _bounded(row_norm: float, data: Dataset, clients: Sequence[Client], seed: int) -> Dataset:
    return with_bounded_rows(data, row_norm)
