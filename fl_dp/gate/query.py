"""A question about private rows, what is public when it is asked, and its noisy answers."""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.arrays import Array, count, namespace
from fl_dp.gate.client import ClientPlan

Arrays = Mapping[str, Array]
# One axis of a histogram: every row's index along it, and its length.
Axis = tuple[Array, int]


class Public(NamedTuple):
    """All that a query may know besides one row. Everything in it has been released."""

    round: int  # from 1, or 0 before training
    weights: Array = None  # the model that scores the rows
    arrays: Arrays = MappingProxyType({})


class Answers(NamedTuple):
    """The noisy answers to one query. Clients that share their noise answer as one."""

    clients: Sequence[ClientPlan]
    values: Array  # (clients, ...); for `KeyCounts`, a list with a table for each client
    noise: np.ndarray  # (clients,), the standard deviation of the noise in each client's values

    @property
    def total(self) -> Array:
        """The sum of the values over the clients."""
        return self.values.sum(axis=0)

    @property
    def pooled_noise(self) -> float:
        """The standard deviation of the noise in the sum over the clients."""
        return float(np.linalg.norm(self.noise))


class Query:
    """A sum over private rows, to which each row adds a vector of bounded length.

    A subclass defines `answer`, or `contributions` if it can give all rows' vectors in one call.
    It never clips and never adds noise, since the gate does both. A user's query gets one row at a
    time, so a mistake in it can make its answer wrong, but cannot weaken the guarantee. The
    `contributions` of a query inside fl_dp get many, and must keep them apart.
    """

    key: str = "counts"  # names it in errors and to real sites, and is unique within a job
    purpose: str = "statistics"  # selects the ledger's entry to charge, and so the rows to read
    most_rows: int | None = None  # of each client, evenly spaced, if not all are needed
    budget_share: float  # the part of ε that training gives up, for a method's statistic

    @property
    def stream(self) -> str:
        """The name of the random stream from which its noise is drawn."""
        return self.key

    def sensitivity(self, neighbours: str) -> float:
        """How far, in L2 norm, one row can move the sum.

        `neighbours` is "add_remove" if a row may be blanked. The value for that is the query's
        bound, to which the gate clips every row's vector. It is "replace" if a row may be swapped
        for any other, and the gate then adds at least the noise that the bound calls for.
        """
        return 2.0 if neighbours == "replace" else 1.0

    def is_asked_of(self, client: ClientPlan, round: int) -> bool:
        """Whether this client answers in this round."""
        return client.joins(round)

    def answer(self, rows: Any, public: Arrays) -> Array:
        """What these rows add to the sum. The gate gives it one row at a time.

        A query that needs no public arrays may leave out the second argument.
        """
        return self.contributions(rows, public).sum(axis=0)

    def contributions(self, rows: Any, public: Arrays) -> Array:
        """Each row's vector, as (rows, ...). No row's vector may depend on another row."""
        raise NotImplementedError(f"{type(self).__name__} needs a method `answer`")


class Histogram(Query):
    """A table of counts, in which each row is counted at most once."""

    def sensitivity(self, neighbours: str) -> float:
        """Blanking a row changes one count, and replacing it changes two."""
        return math.sqrt(2) if neighbours == "replace" else 1.0

    def axes(self, rows: Any, public: Arrays) -> Sequence[Axis]:
        """The table's axes. A row whose index lies outside an axis is not counted."""
        raise NotImplementedError

    def answer(self, rows: Any, public: Arrays) -> Array:
        """The counts of these rows."""
        cells, shape = self.cells(rows, public)
        return count(cells[None], math.prod(shape) + 1)[0, :-1].reshape(shape)

    def cells(self, rows: Any, public: Arrays) -> tuple[Array, tuple[int, ...]]:
        """Each row's place in the flattened table, and the table's shape.

        A row that is not counted gets the place after the last.
        """
        axes = self.axes(rows, public)
        shape = tuple(length for _, length in axes)
        cells: Array = 0
        inside: Array = True
        for indices, length in axes:
            cells = cells * length + 1 * indices
            inside = inside & (1 * indices >= 0) & (1 * indices < length)
        return namespace(cells).where(inside, cells, math.prod(shape)), shape


class Histograms(Query):
    """Several histograms of the same length, whose counts are returned in one flat vector.

    A row that is counted in k of them adds 1/√k to each, so its part has a norm of 1. That is what
    clipping would make of a vector with k ones, but the gate builds no such vector.
    """

    def places(self, rows: Any, public: Arrays) -> Axis:
        """Each row's index in each histogram, as (rows, histograms), and their length.

        A row is not counted where its index lies outside the histogram.
        """
        raise NotImplementedError

    def contributions(self, rows: Any, public: Arrays) -> np.ndarray:
        """A 1 for each count that the row is in, before it is clipped."""
        places, length = self.places(rows, public)
        return 1.0 * (places[..., None] == np.arange(length)).reshape(len(places), -1)


class KeyCounts(Query):
    """A histogram whose cells are not known beforehand, such as one of a column's texts.

    The gate releases only the keys whose noisy count passes a threshold (the Gaussian sparse
    histogram; Wilkins et al. 2022). A key that one row alone has passes it with at most the chance
    `exposure`, which the δ of the ledger's entry must cover for every key that a row can have.
    A row with k keys adds 1/√k to each (Gopi et al. 2020).
    """

    exposure: float

    sensitivity = Histogram.sensitivity

    def keys(self, rows: Any) -> pd.DataFrame:
        """The rows' keys, one to a line of a table whose index says which row each belongs to."""
        raise NotImplementedError


# Asks a query, for a share of one of its entry's releases. A gate and a backend both have one.
Ask = Callable[[Query, Public, float], Answers]
