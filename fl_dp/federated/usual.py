"""What is usual in each column, so that a stored model can tell new rows that do not fit it.

It follows from one histogram of the held-out rows for each column, which is noisy in a release.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Feature, Number
from fl_dp.data.encoding.misfits import Usual, empty_and_unknown, has_range
from fl_dp.federated.noisy_scores import SCORES
from fl_dp.gate.query import Arrays, Axis, Histogram

_BINS = 10  # within a number's range
_TAIL = 0.05  # the share of the numbers that may lie beyond each end of what is usual
_MOST_NOISE = 0.25  # in a sum over bins, as a share of the numbers, if their spread is to be read


@dataclass(frozen=True, eq=False)
class KindsOfCell(Histogram):
    """A column's empty cells, its unknown ones, and then the others.

    Numbers are counted below the model's range, in its equal bins, and above it.
    """

    feature: Feature

    purpose = SCORES

    @property
    def key(self) -> str:  # type: ignore[override]
        """The purpose and the column, as in "scores column age"."""
        return f"{SCORES} column {self.feature.column}"

    def axes(self, rows: pd.DataFrame, public: Arrays) -> Sequence[Axis]:
        """One axis. The rows are raw cells, with their marks of missing values cleared."""
        feature, column = self.feature, rows[self.feature.column]
        kinds = empty_and_unknown(feature, column)
        if not (isinstance(feature, Number) and has_range(feature)):
            return [(np.select(kinds, [0, 1], 2), 3)]
        values = feature.read(column)
        inside = 3 + np.searchsorted(_edges(feature)[1:-1], values)
        cases = [*kinds, values < feature.low, values > feature.high]
        return [(np.select(cases, [0, 1, 2, _BINS + 3], inside), _BINS + 4)]


def _edges(feature: Number) -> np.ndarray:
    return np.linspace(feature.low, feature.high, _BINS + 1)


def usual_from(feature: Feature, counts: np.ndarray, rows: float, std: float) -> Usual:
    """Read a `KindsOfCell` histogram of about so many rows, whose counts have noise of `std`."""

    def share(count: float, total: float) -> float:
        return math.ceil(100 * np.clip((count + std) / max(total, std, 1), 0, 1)) / 100

    empty, unknown, *ordinary = counts
    usual = replace(
        Usual.guessed(feature), empty=share(empty, rows), unknown=share(unknown, rows - empty)
    )
    if not (isinstance(feature, Number) and has_range(feature)):
        return usual
    numbers = rows - empty - unknown
    usual = replace(usual, below=share(ordinary[0], numbers), above=share(ordinary[-1], numbers))
    if std * math.sqrt(_BINS) >= _MOST_NOISE * numbers:
        return usual
    # Counts that noise alone could give are dropped, or they would add up to a tail.
    clear = np.where(np.array(ordinary) > 2 * std, ordinary, 0)
    below_edges, edges = clear.cumsum()[:-1] / max(clear.sum(), 1), _edges(feature)
    low = edges[max(int(np.searchsorted(below_edges, _TAIL, "right")) - 1, 0)]
    high = edges[min(int(np.searchsorted(below_edges, 1 - _TAIL)), _BINS)]
    middle = np.interp(0.5, below_edges, edges)
    return replace(usual, low=float(low), middle=float(middle), high=float(high))
