"""The one kind of query from which a cohort is described: a table of counts by group and cell.

Each row lies in exactly one cell of each table, and adds that cell's code, which is a vector of
length at most 1. The codes are chosen so that what is wanted from the counts gets less noise than
plain counts would give it. They are linearly independent, so the counts can be solved for.
"""

import math
from dataclasses import dataclass

import numpy as np

from fl_dp.gate.query import Arrays, Query

DESCRIPTION = "description"  # the purpose of the ledger's entry
# A row's weights on its position z within a number's bounds, and on 2z² − 1. Both lie within ±1.
MOMENT_WEIGHT = 0.5
HISTOGRAM_WEIGHT = math.sqrt(1 - 2 * MOMENT_WEIGHT**2)  # which is what they leave of a length of 1
_CENTRING = 0.8  # below 1, so that the codes stay independent


@dataclass(frozen=True, eq=False, kw_only=True)
class CellCounts(Query):
    """For each group, the sum of its rows' codes and, for a number, of their two moments.

    The rows are an array of (rows, tables, 3). For each table it has a row's group, its cell, and
    its position from −1 to 1, which is NaN where it has no number.
    """

    key: str
    place: int  # among the tables
    groups: int
    codes: np.ndarray  # (cells, cells), with a line for each cell
    has_moments: bool = False

    purpose = DESCRIPTION

    def contributions(self, rows: np.ndarray, public: Arrays) -> np.ndarray:
        """Each row's vector, as (rows, groups, numbers). It is zero outside the row's group."""
        group, cell, position = rows[:, self.place].T
        vectors = self.codes[cell.astype(int)]
        if self.has_moments:
            moments = np.nan_to_num(np.column_stack([position, 2 * position**2 - 1]))
            vectors = np.hstack([vectors, MOMENT_WEIGHT * moments])
        parts = np.zeros((len(rows), self.groups, vectors.shape[1]))
        parts[np.arange(len(rows)), group.astype(int)] = vectors
        return parts


def codes_for_shares(cells: int) -> np.ndarray:
    """Return codes that lie far apart, and tell little of the total, which other tables give."""
    return _of_length_one(np.eye(cells) - _CENTRING / cells)


def codes_for_running_totals(cells: int) -> np.ndarray:
    """Return codes under which a running total's noise grows with the logarithm of its length.

    With plain counts it grows with the square root. These are the square root of the matrix that
    makes running totals, whose k-th diagonal is (2k choose k) / 4^k.
    """
    diagonals = (np.eye(cells, k=k) * (math.comb(2 * k, k) / 4**k) for k in range(cells))
    return _of_length_one(np.sum(list(diagonals), axis=0))


def _of_length_one(codes: np.ndarray) -> np.ndarray:
    return codes / np.linalg.norm(codes, axis=1, keepdims=True)
