"""`constraint=parity|odds`: the groups' rates of positive predictions differ by at most the slack.

As in RaCO-DP (Yaghini et al. 2026), a Lagrangian's multipliers follow noisy counts of the global
model's predictions. For given multipliers, the Lagrangian is a loss with a weight for each group
and label (Agarwal et al. 2018), so that is what the clients train on. The groups' sizes are private
too, and come from the same counts.

The constraint is that every rate lies within half the slack of some centre. A group's tilt is its
multiplier over its size: the extra cost of calling one of its rows positive. The dual of that
constraint has Σ size·tilt = 0 and the penalty slack/2·Σ size·|tilt|, and the tilts take a proximal
step of ascent in it after each round.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane
from fl_dp.errors import require
from fl_dp.evaluation.decision import predict
from fl_dp.federated.constraint import Constraint
from fl_dp.federated.context import Memory
from fl_dp.federated.parts import Parts
from fl_dp.federated.queries import Answers, ScoredRows, count_sensitivity
from fl_dp.methods import group_counts

_GAIN = 0.5
_LEAD = 1.0
_DECAY = 10.0
_LEAST_VARIANCE = 0.05
_TRUSTED_ERROR = 0.1


@dataclass(frozen=True)
class Parity(Constraint):
    slack: float
    statistics_share: float

    name: ClassVar[str] = "parity"
    by_label: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(0 <= self.slack <= 1, "constraint.slack", self.slack, "give a gap from 0 to 1.")
        share, advice = self.statistics_share, "give a number between 0 and 1."
        require(0 < share < 1, "constraint.statistics_share", share, advice)

    @property
    def setting(self) -> tuple[str, str]:
        return "constraint", self.name

    @property
    def budget_share(self) -> float:
        return self.statistics_share

    def check(self, data: Dataset) -> None:
        require(data.groups, *self.setting, "it needs groups; set dataset.protected.")

    def configure(self, parts: Parts) -> Parts:
        return replace(parts, controllers=(*parts.controllers, self))

    def sensitivity(self, neighbours: str) -> float:
        return count_sensitivity(neighbours)

    def init(self, clients: int, groups: int) -> Memory:
        shape = 1 + self.by_label, groups  # a row for each kind of rate
        tilts = {"tilts": np.zeros(shape), "ahead": np.zeros(shape), "rounds": np.zeros(())}
        return tilts | group_counts.no_sizes(clients, *shape)

    def answer(self, rows: ScoredRows, memory: Memory) -> Array:
        """(kind of rate, group, prediction is positive)."""
        counts = group_counts.counts_by_group(
            rows, predict(rows.scores[None])[0], memory["tilts"].shape[1]
        )
        return counts.swapaxes(0, 1) if self.by_label else counts.sum(axis=1)[None]

    def update(self, answers: Answers, memory: Memory) -> Memory:
        kept = group_counts.with_sizes(memory, answers, answers.values.sum(axis=-1))
        sizes = kept["sizes"][[client.index for client in answers.clients]].sum(axis=0)
        present, sizes, counts = sizes > 0, sizes.clip(min=1), answers.values.sum(axis=0)
        pooled = (counts[..., 1].sum(axis=1) / sizes.sum(axis=1)).clip(0, 1)[:, None]
        # Written so, an error in a group's size changes its excess by a factor, but not in sign.
        excess = (((1 - pooled) * counts[..., 1] - pooled * counts[..., 0]) / sizes).clip(-1, 1)
        errors, rounds = answers.pooled_noise / sizes, memory["rounds"] + 1
        # A weight moves the log-odds, and so a rate in proportion to rate·(1 − rate).
        gains = _GAIN / np.maximum(pooled * (1 - pooled), _LEAST_VARIANCE)
        gains = gains * present / (1 + (errors / _TRUSTED_ERROR) ** 2) / (1 + rounds / _DECAY)
        tilts = self._bounded(ascend(memory["tilts"], excess, gains, sizes, self.slack))
        ahead = self._bounded(ascend(tilts, excess, _LEAD * gains, sizes, self.slack))
        error = np.minimum(errors.max() / math.sqrt(rounds), 1)
        return kept | {"tilts": tilts, "ahead": ahead, "rounds": rounds, "error": error}

    def _bounded(self, tilts: np.ndarray) -> np.ndarray:
        """So that no weight is negative, or very large."""
        far = group_counts.MOST_WEIGHT - 1
        low, high = np.array([[[-1], [-far]], [[far], [1]]])
        return tilts.clip(low, high) if self.by_label else tilts.clip(-1, 1)

    def _weights(self, memory: Memory) -> np.ndarray:
        return np.stack([1 + memory["ahead"][0], 1 - memory["ahead"][-1]], axis=1)

    def steer(self, lane: Lane, memory: Memory) -> Lane:
        return group_counts.weighted(lane, self._weights(memory))

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        weights = group_counts.weight_metrics("constraint", self._weights(memory), groups)
        return weights | {"noise/constraint": memory["error"]}


@dataclass(frozen=True)
class Odds(Parity):
    """Both the false-positive and the true-positive rates."""

    name: ClassVar[str] = "odds"
    by_label: ClassVar[bool] = True


def ascend(
    tilts: np.ndarray, rates: np.ndarray, gains: np.ndarray, sizes: np.ndarray, slack: float
) -> np.ndarray:
    """One step, for arrays of (kind of rate, group). Each kind's centre is found by bisection."""

    def around(centres: np.ndarray) -> np.ndarray:
        moved = tilts + gains * (rates - centres)
        return np.sign(moved) * (abs(moved) - gains * slack / 2).clip(min=0)

    low, high = np.full((2, len(tilts), 1), [[[-2.0]], [[2.0]]])
    for _ in range(40):
        middle = (low + high) / 2
        above = (sizes * around(middle)).sum(axis=1, keepdims=True) > 0
        low, high = np.where(above, middle, low), np.where(above, high, middle)
    return around(high)
