"""Wraps a step's own parts, so that an audit sees the noisy values that the engine hands them.

An attacker who sees those values sees more than the server does, whatever the parts make of them.
The wrappers keep running sums in the client's memory, and change nothing in training.
"""

from dataclasses import dataclass

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.engines.lane import Lane
from fl_dp.engines.step_parts import (
    CLIENT_OPTIMIZER,
    CLIP_RULE,
    ClientOptimizer,
    ClipRule,
    Memories,
    Memory,
    Step,
    StepParts,
)

_SUM = "sum for the audit"


def watched(parts: StepParts) -> StepParts:
    """Return parts that do the same as these, and add up what they are given."""
    if not parts.are_set:
        return parts
    if parts.clipping and parts.has_counts:
        parts = parts._replace(clipping=_WatchedRule(parts.clipping, parts.count_share))
    return parts._replace(optimizer=_WatchedOptimizer(parts.optimizer))


def sum_of_gradients(lane: Lane, after: Memories) -> Array:
    """Return the sum of the noisy gradients in a watched lane's steps, as (weights,)."""
    return after[CLIENT_OPTIMIZER][_SUM] - lane.memory[CLIENT_OPTIMIZER][_SUM]


def squares_of_count_noise(lane: Lane, after: Memories) -> Array:
    """Return the sum, over a watched lane's steps, of the squared noise on one count."""
    return after[CLIP_RULE][_SUM] - lane.memory[CLIP_RULE][_SUM]


def _without_sum(memory: Memory) -> Memory:
    return {name: array for name, array in memory.items() if name != _SUM}


@dataclass(frozen=True)
class _WatchedOptimizer(ClientOptimizer):
    inner: ClientOptimizer | None

    def init(self, weights: int) -> Memory:
        return (self.inner.init(weights) if self.inner else {}) | {_SUM: np.zeros(weights)}

    def apply(self, gradient: Array, step: Step, memory: Memory) -> tuple[Array, Memory]:
        total = {_SUM: memory[_SUM] + gradient}
        if not self.inner:
            return gradient, total
        direction, memory = self.inner.apply(gradient, step, _without_sum(memory))
        return direction, memory | total


@dataclass(frozen=True)
class _WatchedRule(ClipRule):
    """A rule with one more count, to which no row adds, so that it shows the noise alone."""

    inner: ClipRule
    count_share: float

    def init(self, clip_norm: float) -> Memory:
        return self.inner.init(clip_norm) | {_SUM: 0.0}

    def weight(self, norm: Array, step: Step, memory: Memory) -> Array:
        return self.inner.weight(norm, step, _without_sum(memory))

    def _inner_count(self, norm: Array, step: Step, memory: Memory) -> Array:
        count = self.inner.count(norm, step, _without_sum(memory))
        return namespace(norm).as_tensor(count, device=norm.device).float()

    def count(self, norm: Array, step: Step, memory: Memory) -> Array:
        counts = self._inner_count(norm, step, memory).flatten()
        return namespace(norm).cat([counts, counts.new_zeros(1)])

    def update(self, counts: Array, step: Step, memory: Memory) -> Memory:
        shape = self._inner_count(step.clip_norm, step, memory).shape  # the same for any norm
        after = self.inner.update(counts[:-1].reshape(shape), step, _without_sum(memory))
        return after | {_SUM: memory[_SUM] + counts[-1] ** 2}
