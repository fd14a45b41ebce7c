"""Limits for the largest gap between two groups' rates.

Chance opens gaps between equal rates, so the largest one is biased upwards, and a plain bootstrap
interval never reaches zero. Here each difference gets limits from its two rates' Jeffreys intervals
(the MOVER of Zou and Donner 2008), and the lower ones are widened for their number (Bonferroni).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from fl_dp.evaluation.fairness import gap
from fl_dp.evaluation.intervals import TAIL
from fl_dp.evaluation.tally import ratio


class LargestGap(NamedTuple):
    """The largest gap that was measured, its 95% limits, and its value in each replicate."""

    value: float
    low: float  # below 0 where even equal rates would be far from surprising
    high: float
    replicates: np.ndarray

    @classmethod
    def of(cls, counts: np.ndarray, replicates: np.ndarray, log: bool = False) -> "LargestGap":
        """Find the gap in `counts` of (rates, groups, miss or hit), and in their `replicates`.

        With `log`, it is between the smoothed rates' logarithms, as in differential fairness.
        """
        rows = counts.sum(axis=-1)
        compared = np.count_nonzero(rows, axis=1)
        if compared.min() < 2:
            return cls(np.nan, np.nan, np.nan, np.full(len(replicates), np.nan))
        misses, hits = np.moveaxis(np.where(rows[..., None] > 0, counts, np.nan), -1, 0)
        scale = np.log if log else np.asarray
        rates = scale((hits + 0.5) / (rows + 1) if log else hits / (hits + misses))
        differences = rates[:, :, None] - rates[:, None, :]
        differences[:, *np.diag_indices(counts.shape[1])] = np.nan

        def reach(tail: float) -> np.ndarray:
            """Return how far below each difference its lower limit lies."""
            low, high = (scale(betaincinv(hits + 0.5, misses + 0.5, q)) for q in (tail, 1 - tail))
            down, up = np.maximum(rates - low, 0), np.maximum(high - rates, 0)
            return np.hypot(down[:, :, None], up[:, None, :])

        low = np.nanmax(differences - reach(TAIL / (compared @ (compared - 1))))
        high = np.nanmax(differences + reach(TAIL).swapaxes(1, 2))
        drawn = gap(scale(ratio(replicates[..., 1], replicates.sum(axis=-1)))).max(axis=1)
        return cls(np.nanmax(differences), low, high, drawn)


def deviations_of_mean(gaps: list[LargestGap]) -> np.ndarray:
    """Move the replicates of the seeds' mean gap until their percentiles meet its limits.

    They keep their order, which pairs them with another setting's. The limits are averaged, not
    narrowed, since the bias does not average out over seeds. The more of a gap that may be chance,
    the nearer its lower half gathers at the lower limit, where an exactly fair model's truth lies.
    """
    value, low, high, replicates = (np.mean(parts, axis=0) for parts in zip(*gaps, strict=True))
    chance_share = (1 - low / value) ** 2 if low > 0 else 1
    bottom, middle, top = np.quantile(replicates, [TAIL, 0.5, 1 - TAIL])
    down = (low - value) * (
        chance_share + (1 - chance_share) * (middle - replicates) / (middle - bottom)
    )
    up = (high - value) * (replicates - middle) / (top - middle)
    return np.where(replicates < middle, down, up)


def differential_fairness_gap(counts: np.ndarray, replicates: np.ndarray) -> LargestGap:
    """Find the largest gap in either outcome's log rate, in counts of (groups, is positive)."""
    either = [np.stack([cells, cells[..., ::-1]], axis=-3) for cells in (counts, replicates)]
    return LargestGap.of(either[0], either[1], log=True)
