"""`constraint=parity|odds`: the groups' rates of positive predictions differ by at most the slack.

As in RaCO-DP (Yaghini et al. 2026), a Lagrangian's multipliers follow noisy counts of the global
model's predictions. For given multipliers, the Lagrangian is a loss with a weight for each group
and label (Agarwal et al. 2018), so that is what the clients train on. The groups' sizes are private
too, and come from the same counts.

The constraint is that every rate lies within half the slack of some centre. A group's tilt is its
multiplier over its size: the extra cost of calling one of its rows positive. The dual of that
constraint has Σ size·tilt = 0 and the penalty slack/2·Σ size·|tilt|, and the tilts take a proximal
step of ascent in it after each round. A noisy model follows them late, so the clients are given
tilts that are some steps ahead, as in an augmented Lagrangian. That lead is halved whenever the
rates swing past each other.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.errors import require
from fl_dp.evaluation.tally import fewest_rows
from fl_dp.federated.algorithm import Constraint
from fl_dp.federated.parts import Parts
from fl_dp.federated.round import Memory
from fl_dp.federated.statistics import Controller
from fl_dp.gate.client import Steering
from fl_dp.gate.query import Answers, Arrays, Axis, Histogram
from fl_dp.gate.rows import ScoredRows
from fl_dp.methods import group_counts
from fl_dp.needs import Need

# Chosen on Adult's training and validation rows.
_GAIN = 0.3
_LEAD = 4.0  # in steps of ascent
_LEAST_VARIANCE = 0.05
_TRUSTED_ERROR = 0.2  # a group whose rate is this uncertain moves at half the speed


@dataclass(frozen=True)
class Parity(Constraint, Controller, Histogram):
    """Keeps the groups' rates of positive predictions within `slack` of each other."""

    slack: float
    statistics_share: float

    setting: ClassVar = "constraint", "parity"
    needs: ClassVar = Need.GROUPS, Need.CLASSES
    gap: ClassVar[str] = "demographic_parity_difference"
    by_label: ClassVar[bool] = False  # whether each label's rows have a rate of their own

    def __post_init__(self) -> None:
        require(0 <= self.slack <= 1, "constraint.slack", self.slack, "give a gap from 0 to 1.")
        share, advice = self.statistics_share, "give a number between 0 and 1."
        require(0 < share < 1, "constraint.statistics_share", share, advice)

    @property
    def budget_share(self) -> float:  # type: ignore[override]
        """The part of ε that the counts take."""
        return self.statistics_share

    def configure(self, parts: Parts) -> Parts:
        """The constraint is its own controller."""
        return replace(parts, controllers=(*parts.controllers, self))

    def violation(self, metrics: Mapping[str, float], data: Dataset) -> float:
        """How far the gap exceeds the slack, beyond two standard errors of the smallest group."""
        fewest = fewest_rows(data.validation, len(data.groups), self.by_label)
        gap = metrics.get(f"validation/fairness/{self.gap}", math.nan)
        return float(np.fmax(gap - self.slack - 1 / math.sqrt(fewest), 0))

    def init(self, clients: int, groups: int) -> Memory:
        """All tilts start at zero."""
        shape = 1 + self.by_label, groups  # a row for each kind of rate
        memory = {name: np.zeros(shape) for name in ("tilts", "ahead", "excess")}
        memory |= {name: np.zeros(()) for name in ("rounds", "swings")}
        return memory | group_counts.no_sizes(clients, *shape)

    def public(self, memory: Memory) -> Memory:
        """The clients need nothing but the model."""
        return {}

    def axes(self, rows: ScoredRows, public: Arrays) -> Sequence[Axis]:
        """The kind of rate that a row counts in, its group, and whether it is called positive."""
        kind = group_counts.label_axis(rows) if self.by_label else (0 * rows.labels, 1)
        return kind, group_counts.group_axis(rows), group_counts.prediction_axis(rows)

    def update(self, answers: Answers, memory: Memory) -> Memory:
        """One step of ascent in the tilts, and the tilts some steps ahead of that."""
        kept = group_counts.with_sizes(memory, answers, answers.values.sum(axis=-1))
        sizes = kept["sizes"][[client.index for client in answers.clients]].sum(axis=0)
        present, sizes, counts = sizes > 0, sizes.clip(min=1), answers.values.sum(axis=0)
        pooled = (counts[..., 1].sum(axis=1) / sizes.sum(axis=1)).clip(0, 1)[:, None]
        # Written so, an error in a group's size changes its excess by a factor, but not in sign.
        excess = (((1 - pooled) * counts[..., 1] - pooled * counts[..., 0]) / sizes).clip(-1, 1)
        errors, before = answers.pooled_noise / sizes, memory["excess"]
        swung = (excess * before < 0) & (abs(excess - before) > 3 * errors + self.slack)
        rounds, swings = memory["rounds"] + 1, memory["swings"] + swung.any()
        # A weight moves the log-odds, and so a rate in proportion to rate·(1 − rate).
        gain = (
            _GAIN
            * _scale(memory["tilts"], sizes)
            / max((pooled * (1 - pooled)).max(), _LEAST_VARIANCE)
        )
        gains = gain * present / (1 + (errors / _TRUSTED_ERROR) ** 2)
        tilts = self._bounded(ascend(memory["tilts"], excess, gains, sizes, self.slack))
        ahead = self._bounded(ascend(tilts, excess, _LEAD / 2**swings * gains, sizes, self.slack))
        kept |= {"tilts": tilts, "ahead": ahead, "excess": excess, "swings": swings}
        return kept | {"rounds": rounds, "error": np.minimum(errors.max() / math.sqrt(rounds), 1)}

    def _bounded(self, tilts: np.ndarray) -> np.ndarray:
        return tilts.clip(-group_counts.MOST_WEIGHT, group_counts.MOST_WEIGHT)

    def _weights(self, memory: Memory) -> np.ndarray:
        """The weights of (group, label is positive) that the tilts stand for.

        Beyond a tilt of 1, a weight is negative, and the row trains towards the other label.
        """
        weights = np.stack([1 + memory["ahead"][0], 1 - memory["ahead"][-1]], axis=1)
        return weights / _scale(memory["ahead"], memory["sizes"].sum(axis=0))

    def steer(self, steering: Steering, memory: Memory) -> Steering:
        """The next round trains on the weighted loss."""
        return group_counts.weighted(steering, self._weights(memory))

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        """The rows' weights, and the standard error of the least certain rate."""
        weights = group_counts.weight_metrics("constraint", self._weights(memory), groups)
        return weights | {"noise/constraint": memory["error"]}


@dataclass(frozen=True)
class Odds(Parity):
    """Keeps both the false-positive and the true-positive rates within `slack`."""

    setting: ClassVar = "constraint", "odds"
    gap: ClassVar[str] = "equalized_odds_difference"
    by_label: ClassVar[bool] = True


def _scale(tilts: np.ndarray, sizes: np.ndarray) -> float:
    """About the mean size of the rows' weights. Divided by it, they keep the learning rate."""
    return float(np.average(abs(tilts).clip(min=1), weights=sizes.clip(min=1)))


def ascend(
    tilts: np.ndarray, rates: np.ndarray, gains: np.ndarray, sizes: np.ndarray, slack: float
) -> np.ndarray:
    """The tilts after one proximal step of ascent, for arrays of (kind of rate, group).

    Each kind's centre is found by bisection.
    """

    def around(centres: np.ndarray) -> np.ndarray:
        moved = tilts + gains * (rates - centres)
        return np.sign(moved) * (abs(moved) - gains * slack / 2).clip(min=0)

    low, high = np.full((2, len(tilts), 1), [[[-100.0]], [[100.0]]])
    for _ in range(40):
        middle = (low + high) / 2
        above = (sizes * around(middle)).sum(axis=1, keepdims=True) > 0
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return around(high)
