"""Input perturbation: each row is noised once, and all training on it is post-processing.

Features get Gaussian noise, and labels get randomised response (Warner 1965). A blank row is
released as zeros with a random label, so that nothing afterwards can tell it from the others.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.events import Releases, Term
from fl_dp.accounting.schedule import Schedule
from fl_dp.data.dataset import Dataset
from fl_dp.errors import require
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.parts import Parts
from fl_dp.gate.client import Client
from fl_dp.methods.convex import with_bounded_rows
from fl_dp.needs import Need

# Past this, the chance of another label is too small for float64 to draw.
_LARGEST_LABEL_EPSILON = 25.0


@dataclass(frozen=True)
class Input(PrivacyMechanism):
    """Each client releases its rows with noise, and trains on those."""

    row_norm: float  # to which each row is scaled down
    label_share: float  # of ε, for the label

    guarantee: ClassVar = "proved"
    neighbours: ClassVar = "replace"
    reads: ClassVar = ("epsilon", "delta")
    needs: ClassVar = (Need.CLASSES,)
    recalibrates: ClassVar = False  # its clients release their rows once, and nothing after

    def __post_init__(self) -> None:
        norm, share = self.row_norm, self.label_share
        require(0 < norm < math.inf, "mechanism.row_norm", norm, "give a positive number.")
        require(0 < share < 1, "mechanism.label_share", share, "give a number between 0 and 1.")

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """One release of every row, before the first round."""
        if job.budget.noiseless:
            return super().cost(job, schedule, classes)
        return NoisyRows(self.row_norm, self.label_share, classes)

    def protect(self, parts: Parts, job: JobView) -> Parts:
        """The rows are replaced by noisy ones."""
        return parts if job.budget.noiseless else replace(parts, row_release=self._noise_rows)

    def _noise_rows(self, data: Dataset, clients: Sequence[Client], seed: int) -> Dataset:
        data = with_bounded_rows(data, self.row_norm)
        features, labels = np.array(data.train.features), data.train.labels.copy()
        classes, blank = len(data.classes), np.asarray(data.train.blank)
        for client in clients:
            rows, private = client.rows, client.private_sum
            sensitivity = private.entry.details["sensitivity"]
            # Shrink a noisy row to its best linear estimate, so that it is on a clean row's scale.
            shrink = 1 / (1 + data.width * (private.std(sensitivity) / self.row_norm) ** 2)
            features[rows] = shrink * private.release(features[rows], sensitivity, stream="input")
            labels[rows] = private.respond(labels[rows], classes, blank[rows], "input")
        train = replace(data.train, features=features, labels=labels, blank=None)
        return replace(data, train=train)


@dataclass(frozen=True)
class NoisyRows:
    """The cost of releasing every row once. The whole budget is spent before the first round."""

    row_norm: float
    label_share: float
    classes: int

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """The features' σ, and the chance that a label is kept."""
        from fl_dp.accounting import gaussian

        for_label = min(self.label_share * budget.epsilon, _LARGEST_LABEL_EPSILON)
        details = {
            "sensitivity": 2 * self.row_norm,
            "label_kept": 1 / (1 + (self.classes - 1) * math.exp(-for_label)),
        }
        sigma = gaussian.multiplier(budget.epsilon - for_label, budget.delta)
        response = {
            "type": "RandomizedResponseDpEvent",
            "noise_parameter": self.classes / (math.exp(for_label) + self.classes - 1),
            "num_buckets": self.classes,
        }
        terms = (
            Term(Releases(sigma, 1.0, 1).event(), budget.epsilon - for_label, budget.delta),
            Term(response, for_label, 0.0, relation="REPLACE_ONE"),
        )
        spent = (budget.epsilon,) * rounds
        return Entry(1.0, 1, sigma, budget.delta, "basic", spent, details, stated=terms)
