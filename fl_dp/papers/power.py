"""How many seeds and held-out rows would decide a comparison, if its mean stayed where it is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_dp.evaluation.intervals import Uncertainty

_MOST_SEEDS, _MOST_ROWS = 10_000, 1000


class SampleSize(NamedTuple):
    seeds: float
    times_the_rows: float
    would_hold: bool

    def __str__(self) -> str:
        if self.seeds > _MOST_SEEDS or self.times_the_rows > _MOST_ROWS:
            return "no feasible number of seeds or rows"
        times = self.times_the_rows
        rows = f"{times:,.0f} times as many" if times > 1 else "the same"
        return f"{self.seeds:,.0f} seeds and {rows} held-out rows"


def to_decide(found: Uncertainty, low: float, high: float) -> SampleSize:
    """What would decide whether `low` < mean <= `high`, estimated from two or more seeds."""
    inside = low < found.mean <= high
    if inside:
        margins = [(found.mean - low, found.below), (high - found.mean, found.above)]
    elif found.mean <= low:
        margins = [(low - found.mean, found.above)]
    else:
        margins = [(found.mean - high, found.below)]
    seeds, rows = np.max([_to_clear(found, *each) for each in margins], axis=0)
    return SampleSize(seeds, rows, inside)


def _to_clear(found: Uncertainty, margin: float, from_rows: float) -> tuple[float, float]:
    """The seeds, and the multiple of the rows, that bring the interval within the margin.

    Rows are added only if seeds alone cannot do it, until they give at most half of the variance.
    """
    if margin <= 0:
        return math.inf, math.inf
    counts = np.arange(found.seeds, _MOST_SEEDS + 1)
    for rows in (1, max(math.ceil(2 * (from_rows / margin) ** 2), 1)):
        enough = np.hypot(found.from_seeds(counts), from_rows / math.sqrt(rows)) < margin
        if enough.any():
            return counts[enough.argmax()], rows
    return math.inf, math.inf


def to_decide_all(needs: Sequence[SampleSize]) -> SampleSize:
    """One comparison that fails decides a claim, but it holds only if they all do."""
    if failing := [need for need in needs if not need.would_hold]:
        return min(failing, key=lambda need: (need.times_the_rows, need.seeds))
    return SampleSize(max(n.seeds for n in needs), max(n.times_the_rows for n in needs), True)
