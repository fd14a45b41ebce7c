"""How many seeds and held-out rows would decide a comparison, if its mean stayed where it is."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fl_dp.evaluation.intervals import Uncertainty

# A larger study than this is reported as not feasible.
_MOST_SEEDS = 10_000
_MOST_TIMES_THE_ROWS = 1000


class SampleSize(NamedTuple):
    """The seeds and held-out rows that would decide a comparison, and which way it would go."""

    seeds: float
    times_the_rows: float  # as a multiple of the held-out rows that there are
    would_hold: bool

    def __str__(self) -> str:
        if self.seeds > _MOST_SEEDS or self.times_the_rows > _MOST_TIMES_THE_ROWS:
            return "no feasible number of seeds or rows"
        times = self.times_the_rows
        rows = f"{times:,.0f} times as many" if times > 1 else "the same"
        return f"{self.seeds:,.0f} seeds and {rows} held-out rows"


def to_decide(uncertainty: Uncertainty, low: float, high: float) -> SampleSize:
    """Estimate the sample size that would decide whether `low` < mean <= `high`.

    The uncertainty must come from two or more seeds.
    """
    inside = low < uncertainty.mean <= high
    # Each margin is the distance to a limit, with the side of the rows' interval that faces it.
    if inside:
        margins = [
            (uncertainty.mean - low, uncertainty.below),
            (high - uncertainty.mean, uncertainty.above),
        ]
    elif uncertainty.mean <= low:
        margins = [(low - uncertainty.mean, uncertainty.above)]
    else:
        margins = [(uncertainty.mean - high, uncertainty.below)]
    seeds, rows = np.max(
        [_size_for_margin(uncertainty, margin, side) for margin, side in margins], axis=0
    )
    return SampleSize(seeds, rows, inside)


def _size_for_margin(
    uncertainty: Uncertainty, margin: float, from_rows: float
) -> tuple[float, float]:
    """Return the seeds, and the multiple of the rows, that bring the interval within the margin.

    Rows are added only if seeds alone cannot do it, until they give at most half of the variance.
    """
    if margin <= 0:
        return math.inf, math.inf
    counts = np.arange(uncertainty.seeds, _MOST_SEEDS + 1)
    for rows in (1, max(math.ceil(2 * (from_rows / margin) ** 2), 1)):
        enough = np.hypot(uncertainty.from_seeds(counts), from_rows / math.sqrt(rows)) < margin
        if enough.any():
            return counts[enough.argmax()], rows
    return math.inf, math.inf


def to_decide_all(needs: Sequence[SampleSize]) -> SampleSize:
    """Combine the sample sizes of a claim's comparisons into one that would decide the claim.

    One comparison that fails decides it, so the cheapest of those is enough. It holds only if they
    all do, which takes the largest size.
    """
    if failing := [need for need in needs if not need.would_hold]:
        return min(failing, key=lambda need: (need.times_the_rows, need.seeds))
    seeds = max(need.seeds for need in needs)
    times_the_rows = max(need.times_the_rows for need in needs)
    return SampleSize(seeds, times_the_rows, would_hold=True)
