"""Combines each step's fresh Gaussians into correlated noise, keeping as few vectors as it can.

A vector is kept in a slot from its own step to the last one that reads it. So a tree needs a slot
for each level, and a banded strategy one for each band but the first.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from fl_dp.accounting.correlation import Correlation, Cycle, matrices_of
from fl_dp.arrays import Array, beside
from fl_dp.errors import FlDpError

MOST_SLOTS = 256
_NOT_KEPT = -1


class Recurrence(NamedTuple):
    """What each step of a cycle reads from the slots, and what it writes to them."""

    fresh_weights: np.ndarray  # (steps,): of the step's own Gaussian
    slot_weights: np.ndarray  # (steps, slots)
    targets: np.ndarray  # (steps, 2): the slots that take the step's Gaussian and its noise

    @property
    def slots(self) -> int:
        """The number of vectors that must be kept at once."""
        return self.slot_weights.shape[1]


@cache
def recurrence_of(correlation: Correlation, steps: int) -> Recurrence:
    """Work out which slots each of so many steps reads and writes."""
    matrices = [matrix.tocoo() for matrix in matrices_of(correlation, steps)]
    last_reads = np.zeros((steps, 2), np.int64)
    for kind, matrix in enumerate(matrices):
        np.maximum.at(last_reads[:, kind], matrix.col, matrix.row)
    targets, slots = _assign_slots(last_reads)
    if slots > MOST_SLOTS:
        raise FlDpError(
            f"{type(correlation).__name__} needs {slots:,} earlier vectors at once, and at "
            f"most {MOST_SLOTS} are kept for a client. Let each step read fewer."
        )
    slot_weights = np.zeros((steps, slots), np.float32)
    for kind, matrix in enumerate(matrices):
        earlier = matrix.col < matrix.row
        slot_weights[matrix.row[earlier], targets[matrix.col[earlier], kind]] = matrix.data[earlier]
    return Recurrence(matrices[0].diagonal().astype(np.float32), slot_weights, targets)


def _assign_slots(last_reads: np.ndarray) -> tuple[np.ndarray, int]:
    """Give a slot to each vector that a later step reads, and count the slots."""
    targets = np.full(last_reads.shape, _NOT_KEPT)
    free: list[int] = []
    freed_at: dict[int, list[int]] = {}
    slots = 0
    for step, ends in enumerate(last_reads.tolist()):
        free += freed_at.pop(step, [])
        for kind, end in enumerate(ends):
            if end <= step:
                continue
            if not free:
                free.append(slots)
                slots += 1
            targets[step, kind] = slot = free.pop()
            freed_at.setdefault(end, []).append(slot)
    return targets, slots


def correlate(fresh: Array, kept: Array, steps: Sequence[tuple[Cycle, int]]) -> Array:
    """Return the unit noise of one step in each lane, and write to `kept` what later ones need.

    `fresh` has the steps' own Gaussians as (lanes, size), and `kept` is (lanes, slots, size).
    `steps` has each lane's cycle, and the number of its step in the whole run.
    """
    fresh_weights = np.zeros((len(steps), 1), np.float32)
    slot_weights = np.zeros((len(steps), 1, kept.shape[1]), np.float32)
    targets = np.zeros((len(steps), 2), np.int64)
    for lane, (cycle, step) in enumerate(steps):
        recurrence = recurrence_of(cycle.correlation, cycle.steps)
        fresh_weights[lane] = recurrence.fresh_weights[step]
        slot_weights[lane, 0, : recurrence.slots] = recurrence.slot_weights[step]
        targets[lane] = recurrence.targets[step]
    noise = beside(fresh, fresh_weights) * fresh + (beside(fresh, slot_weights) @ kept)[:, 0]
    for vectors, slots in zip((fresh, noise), targets.T, strict=True):
        if (keeping := np.flatnonzero(slots != _NOT_KEPT)).size:
            lanes = beside(fresh, keeping)
            kept[lanes, beside(fresh, slots[keeping])] = vectors[lanes]
    return noise
