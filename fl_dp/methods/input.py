"""Input perturbation: each row is noised once, and all training on it is post-processing.

Features get Gaussian noise, and labels get randomised response (Warner 1965).
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fl_dp.accounting import gaussian
from fl_dp.accounting.ledger import Ledger
from fl_dp.data.dataset import Dataset
from fl_dp.engines.schedule import ClientPlan
from fl_dp.errors import require
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import Mechanism
from fl_dp.federated.run import Federation
from fl_dp.streams import Streams

# Past this, the chance of another label is too small for float64 to draw.
_LARGEST_LABEL_EPSILON = 25.0


@dataclass(frozen=True)
class Input(Mechanism):
    row_norm: float
    label_share: float

    guarantee: ClassVar = "proved"
    neighbours: ClassVar = "replace"
    reads: ClassVar = ("epsilon", "delta")
    changes_rows: ClassVar = True

    def __post_init__(self) -> None:
        norm, share = self.row_norm, self.label_share
        require(0 < norm < math.inf, "mechanism.row_norm", norm, "give a positive number.")
        require(0 < share < 1, "mechanism.label_share", share, "give a number between 0 and 1.")

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        plain, budget = super().plan(job, rows, classes), job.budget
        if budget.noiseless:
            return plain
        for_label = min(self.label_share * budget.epsilon, _LARGEST_LABEL_EPSILON)
        details = {
            "sensitivity": 2 * self.row_norm,
            "label_kept": 1 / (1 + (classes - 1) * math.exp(-for_label)),
        }
        sigma = gaussian.multiplier(budget.epsilon - for_label, budget.delta)
        spent = (budget.epsilon,) * job.rounds
        return replace(plain, ledger=Ledger(1.0, 1, sigma, budget.delta, "basic", spent, details))

    def prepare(self, federation: Federation) -> Dataset:
        if federation.job.budget.noiseless:
            return federation.data
        data = federation.data.with_row_norm(self.row_norm)
        features, labels = data.train.features.copy(), data.train.labels.copy()
        classes = len(data.classes)
        for client in federation.holders:
            rows, ledger = federation.clients[client], federation.plans[client].ledger
            generator = Streams(federation.state.seed, client).generator("input")
            spread = ledger.noise_multiplier * ledger.details["sensitivity"]
            # Shrink a noisy row to its best linear estimate, so that it is on a clean row's scale.
            shrink = 1 / (1 + data.width * (spread / self.row_norm) ** 2)
            features[rows] = shrink * generator.normal(features[rows], spread)
            changed = generator.random(len(rows)) >= ledger.details["label_kept"]
            shifts = changed * generator.integers(1, classes, len(rows))
            labels[rows] = (labels[rows] + shifts) % classes
        return replace(data, train=replace(data.train, features=features, labels=labels))
