"""Queries that read all of a person's rows, and whose parts may be matrices.

Other queries get one row of each person. Here a person adds the mean of their rows' clipped parts,
which is within the same bound. A matrix is given by its factors, so that the gate need not form
one for each row. All of it is computed on the host, and only fl_dp's own code may define one.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from fl_dp.arrays import Array, fetch
from fl_dp.data.dataset import Split
from fl_dp.gate.clipping import clipped
from fl_dp.gate.query import Arrays, Query

_PEOPLE_AT_ONCE = 2**11


class Moment(Query):
    """A sum of vectors of a length of at most 1, to which each person adds one."""

    def factors(self, rows: Split, public: Arrays) -> np.ndarray:
        """Each row's vector, as (rows, numbers). No row's may depend on another row."""
        raise NotImplementedError

    def contributions(self, rows: Any, public: Arrays) -> np.ndarray:
        """Each row's part, if every row is a person."""
        return self.factors(rows.on_host, public)

    def total(self, parts: np.ndarray, shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Add up the people who begin at `starts`. A row has its share of its person's part."""
        return shares @ parts


class OuterProducts(Moment):
    """A sum of FᵀF, where `factors` gives each row's F as (rows, vectors, numbers).

    The gate holds F to a Frobenius norm of 1, and that of FᵀF is then at most 1 too.
    """

    # Whether a person adds the product of their rows' mean, in place of their products' mean.
    of_means: ClassVar[bool] = False

    def contributions(self, rows: Any, public: Arrays) -> np.ndarray:
        """Each row's matrix, if every row is a person."""
        factors = clipped(self.factors(rows.on_host, public), 1.0)
        return factors.transpose(0, 2, 1) @ factors

    def total(self, parts: np.ndarray, shares: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Add up the people's matrices, in one product."""
        if self.of_means:
            factors = np.add.reduceat(parts * shares[:, None, None], starts)
        else:
            factors = parts * np.sqrt(shares)[:, None, None]
        stacked = factors.reshape(-1, factors.shape[-1])
        return stacked.T @ stacked


def moment_sums(
    query: Moment,
    public: Arrays,
    rows: Split,
    ends: Sequence[int],
    blank: Array,
    person_starts: np.ndarray | None,
) -> np.ndarray:
    """The exact sum of each client's people, as (clients, ...), from the parts of a `Selection`."""
    usable = np.ones(len(rows)) if blank is None else 1.0 - fetch(blank)
    all_starts = np.arange(len(rows)) if person_starts is None else person_starts
    sums = []
    for first, last in pairwise(ends):
        edges = np.append(all_starts[slice(*np.searchsorted(all_starts, [first, last]))], last)
        total = np.zeros(())
        for place in range(0, len(edges) - 1, _PEOPLE_AT_ONCE):
            chunk = edges[place : place + _PEOPLE_AT_ONCE + 1]
            span, starts = slice(chunk[0], chunk[-1]), chunk[:-1] - chunk[0]
            counts = np.add.reduceat(usable[span], starts).clip(min=1)
            shares = usable[span] / np.repeat(counts, np.diff(chunk))
            parts = clipped(query.factors(rows[span], public), 1.0)
            total = total + query.total(parts, shares, starts)
        sums.append(total)
    return np.stack(sums)
