"""Each client's exact sum for a query, with every row's part held to the query's bound.

The guarantee needs each row's part to depend on that row alone. A user's query is therefore given
one row at a time, and cannot see another. fl_dp's own queries are given many rows at once, which is
faster. Each is first tried on invented rows, and the tests hold it to its result row by row.

A row that is blank, or whose part is not finite, goes through the same arithmetic and adds zero.
"""

import math
from bisect import bisect_right
from dataclasses import is_dataclass, replace
from itertools import pairwise

import numpy as np
import pandas as pd

from fl_dp.arrays import Array, beside, cast, count, namespace
from fl_dp.errors import FlDpError
from fl_dp.gate.clipping import clipped
from fl_dp.gate.moments import Moment, moment_sums
from fl_dp.gate.query import Arrays, Histogram, Histograms, KeyCounts, Query
from fl_dp.gate.row_by_row import RowByRow, require_rows_apart
from fl_dp.gate.rows import ScoredRows, Selection
from fl_dp.identity import is_users

# The most that a CPU takes at once, so that the intermediate arrays stay in its cache.
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 2**13, 2**18


def sensitivity_of(query: Query, neighbours: str) -> float:
    """What the query's noise is scaled by: its own statement, unless its bound calls for more."""
    bound = query.sensitivity("add_remove")
    if not 0 < bound < math.inf:
        raise FlDpError(f"{type(query).__name__}.sensitivity must be positive, and is {bound:g}")
    if neighbours != "replace":
        return bound
    is_counted = isinstance(query, Histogram | KeyCounts) and _is_built_in(query)
    return max(query.sensitivity(neighbours), math.sqrt(2) if is_counted else 2 * bound)


def bounded_sums(query: Query, selection: Selection, public: Arrays) -> Array:
    """The exact sum of each client's rows, as float64 of (clients, ...)."""
    with np.errstate(all="ignore"):
        if not _is_built_in(query):
            if isinstance(query, Moment):  # whose selection has several rows of a person
                raise FlDpError(f"{type(query).__name__} cannot be a Moment; subclass Query.")
            return _sums_row_by_row(query, selection, public)
        require_rows_apart(query, public, selection.rows)
        if isinstance(query, Moment):
            _, rows, ends, blank, starts = selection
            return moment_sums(query, public, rows.on_host, ends, blank, starts)
        if isinstance(query, Histogram):
            return _counts(query, selection, public)
        if isinstance(query, Histograms):
            return _weighted_counts(query, selection, public)
        return _sums_in_bulk(query, selection, public)


def key_counts(query: KeyCounts, rows: object) -> pd.Series:
    """The exact count of each key, where what a row adds to all its keys has a length of 1."""
    keys = query.keys(rows)
    if keys.index.is_unique:
        return keys.value_counts().sort_index()
    keys = keys[~keys.reset_index().duplicated().to_numpy()]
    _, row, keys_of_row = np.unique(keys.index, return_inverse=True, return_counts=True)
    return keys.assign(weight=keys_of_row[row] ** -0.5).groupby(list(keys))["weight"].sum()


def _is_built_in(query: Query) -> bool:
    """Whether it takes many rows at once, and all the code that does so is fl_dp's own.

    That includes the code of any object that it holds, such as a task.
    """
    names = ["answer", "contributions", "axes", "cells", "places", "keys", "sensitivity"]
    if isinstance(query, Moment):
        names += ["inputs", "factors", "total"]
    methods = [getattr(query, name) for name in names if hasattr(query, name)]
    if not all(method.__module__.startswith("fl_dp.") for method in methods):
        return False
    if type(query).answer not in (Query.answer, Histogram.answer):  # which is for one row
        return False
    return not any(is_users(type(held)) for held in vars(query).values() if is_dataclass(held))


def _counts(query: Histogram, selection: Selection, public: Arrays) -> Array:
    cells, shape = query.cells(selection.rows, public)
    size, clients = math.prod(shape), len(selection.clients)
    if selection.blank is not None:
        cells = namespace(cells).where(selection.blank, size, cells)
    starts = np.repeat(np.arange(clients) * (size + 1), np.diff(selection.ends))
    counts = count((beside(cells, starts) + cells)[None], clients * (size + 1))
    return cast(counts.reshape(clients, size + 1)[:, :-1], "float64").reshape(clients, *shape)


def _weighted_counts(query: Histograms, selection: Selection, public: Arrays) -> np.ndarray:
    """Add up each client's clipped `contributions`, without writing out their zeros."""
    places, length = query.places(selection.rows, public)
    counted = (places >= 0) & (places < length)
    weights = clipped(counted, query.sensitivity("add_remove"), selection.blank)
    cells = np.where(counted, places, 0) + length * np.arange(places.shape[1])
    size, clients = length * places.shape[1], (slice(*ends) for ends in pairwise(selection.ends))
    return np.stack([np.bincount(cells[c].ravel(), weights[c].ravel(), size) for c in clients])


def _sums_in_bulk(query: Query, selection: Selection, public: Arrays) -> Array:
    clients, rows, ends, blank, _ = selection
    bound, sums = query.sensitivity("add_remove"), [0.0] * len(clients)
    at_once = len(rows)
    if not isinstance(rows, ScoredRows) or namespace(rows.labels) is np:
        width = query.contributions(rows[:1], public).size
        at_once = min(max(_NUMBERS_AT_ONCE // width, 1), _ROWS_AT_ONCE)
    for first in range(0, len(rows), at_once):
        span = slice(first, min(first + at_once, len(rows)))
        parts = query.contributions(rows[span], public)
        parts = clipped(parts, bound, None if blank is None else blank[span])
        for place in range(bisect_right(ends, first) - 1, bisect_right(ends, span.stop - 1)):
            of_client = parts[max(ends[place] - first, 0) : ends[place + 1] - first]
            sums[place] = sums[place] + of_client.sum(axis=0)
    return namespace(sums[0]).stack(sums)


def _sums_row_by_row(query: Query, selection: Selection, public: Arrays) -> Array:
    one_at_a_time, sums = RowByRow(query, public, selection.rows), []
    for client, (first, last) in zip(selection.clients, pairwise(selection.ends), strict=True):
        parts = one_at_a_time.parts(replace(selection.rows[first:last], size=client.size))
        blank = None if selection.blank is None else beside(parts, selection.blank[first:last])
        sums.append(clipped(parts, query.sensitivity("add_remove"), blank).sum(axis=0))
    return namespace(sums[0]).stack(sums)
