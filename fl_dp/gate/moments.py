"""Queries that read several rows of a person, and whose parts may be matrices.

Other queries get one row of each person. Here a person adds the mean of their rows' clipped parts,
which is within the same bound. A part is given by its factors, so that the gate need not form it
for each row. All of it is computed on the host, and only fl_dp's own code may define one.

The work for a row does not depend on its cells. A person's number of rows does change the work,
which is why no more than `MOST_ROWS_OF_A_PERSON` are read.
"""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fl_dp.arrays import Array, fetch
from fl_dp.data.dataset import Split
from fl_dp.gate.query import Arrays, Query

MOST_ROWS_OF_A_PERSON = 100
_ROWS_AT_ONCE = 2**13
_MOST_KEPT = 2**25  # the numbers of `Inputs` that are kept from one query to the next


class Inputs(NamedTuple):
    """A vector for each row, of which the row's part holds multiples."""

    values: np.ndarray  # (inputs, rows); zero in a row that has no finite length
    squares: np.ndarray  # (rows,); each row's squared length, finite or not

    @classmethod
    def of(cls, values: np.ndarray) -> "Inputs":
        """Measure the rows' vectors."""
        squares = np.einsum("ir,ir->r", values, values)
        return cls(np.where(np.isfinite(squares), values, 0.0), squares)


class Factors(NamedTuple):
    """Some vectors for each row. Each is its head, followed by its scale times the row's inputs."""

    heads: np.ndarray  # (vectors, numbers, rows)
    scales: np.ndarray  # (vectors, rows)

    def clipped(self, inputs: Inputs, weights: np.ndarray | float = 1.0) -> "Factors":
        """Hold each row's vectors to a joint length of 1, and then weight them.

        A row whose length is not finite becomes zero.
        """
        squares = np.einsum("vnr,vnr->r", self.heads, self.heads)
        squares += np.einsum("vr,vr->r", self.scales, self.scales) * inputs.squares
        usable, kept = np.isfinite(squares), weights / np.sqrt(np.maximum(squares, 1))
        return Factors(*(np.where(usable, factor * kept, 0.0) for factor in self))

    def vectors(self, values: np.ndarray) -> np.ndarray:
        """Form the vectors from the inputs' values, as (vectors, numbers + inputs, rows)."""
        return np.concatenate([self.heads, self.scales[:, None] * values], axis=1)


class Moment(Query):
    """A sum of vectors of a length of at most 1, to which each person adds one.

    Nothing that its methods give for a row may depend on another row.
    """

    # The public arrays that `inputs` gets. While they stay the same, the gate keeps its result.
    inputs_need: ClassVar[tuple[str, ...]] = ()
    share_power: ClassVar[float] = 1.0  # a row's factors are weighted by this power of its share

    @staticmethod
    def inputs(rows: Split, public: Arrays) -> np.ndarray:
        """Each row's inputs, as (inputs, rows). By default there are none."""
        return np.empty((0, len(rows)))

    def factors(self, rows: Split, inputs: Inputs, public: Arrays) -> Factors:
        """Each row's one vector."""
        raise NotImplementedError

    def contributions(self, rows: Any, public: Arrays) -> np.ndarray:
        """Each row's clipped part, if every row is a person."""
        inputs = Inputs.of(self.inputs(rows.on_host, public))
        factors = self.factors(rows.on_host, inputs, public).clipped(inputs)
        alone = (slice(row, row + 1) for row in range(len(rows)))
        return np.stack([_total_of(self, factors, inputs, row, np.zeros(1, int)) for row in alone])

    def total(self, factors: Factors, values: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
        """Add up clipped and weighted rows. People begin at `starts`, or else each row is one."""
        return np.concatenate([factors.heads[0].sum(axis=1), values @ factors.scales[0]])


class OuterProducts(Moment):
    """A sum of FᵀF, where F has the vectors that `factors` gives a row.

    The gate holds F to a Frobenius norm of 1, and that of FᵀF is then at most 1 too.
    """

    share_power: ClassVar = 0.5

    def total(self, factors: Factors, values: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
        """Add up the rows' matrices, a block at a time."""
        heads, scales = factors
        corner = (heads @ heads.transpose(0, 2, 1)).sum(axis=0)
        edge = np.einsum("vnr,vr->nr", heads, scales) @ values.T
        scaled = values * np.sqrt(np.einsum("vr,vr->r", scales, scales))
        return np.vstack([np.hstack([corner, edge]), np.hstack([edge.T, scaled @ scaled.T])])


class OuterProductsOfMeans(Moment):
    """A sum of vvᵀ, where v is the mean of the vectors of a person's rows."""

    def total(self, factors: Factors, values: np.ndarray, starts: np.ndarray | None) -> np.ndarray:
        """Add up each person's weighted rows, and then the people's matrices."""
        vectors = factors.vectors(values)[0]
        means = vectors if starts is None else np.add.reduceat(vectors, starts, axis=1)
        return means @ means.T


def moment_sums(
    query: Moment,
    public: Arrays,
    rows: Split,
    ends: Sequence[int],
    blank: Array,
    starts: np.ndarray | None,
) -> np.ndarray:
    """The exact sum of each client's people, as (clients, ...), from the parts of a `Selection`."""
    shares = np.ones(len(rows)) if blank is None else 1.0 - fetch(blank)
    edges = np.arange(0, len(rows), _ROWS_AT_ONCE)
    if starts is not None:
        usable_rows = np.add.reduceat(shares, starts).clip(min=1)
        shares /= np.repeat(usable_rows, np.diff(starts, append=len(rows)))
        edges = np.unique(starts[np.searchsorted(starts, edges, "right") - 1])  # of whole people
    weights, all_inputs = shares**query.share_power, _KeptInputs.of(query, public, rows)

    sums: list[Any] = [0.0] * (len(ends) - 1)
    for first, last in pairwise([*edges.tolist(), len(rows)]):
        chunk = rows[first:last]
        inputs = all_inputs.of_chunk(chunk, first, last)
        factors = query.factors(chunk, inputs, public).clipped(inputs, weights[first:last])
        for client in range(bisect_right(ends, first) - 1, bisect_right(ends, last - 1)):
            begin, end = max(ends[client], first), min(ends[client + 1], last)
            people = None
            if starts is not None:
                people = starts[slice(*np.searchsorted(starts, [begin, end]))] - begin
            span = slice(begin - first, end - first)
            sums[client] = sums[client] + _total_of(query, factors, inputs, span, people)
    return np.stack(sums)


def _total_of(
    query: Moment, factors: Factors, inputs: Inputs, span: slice, starts: np.ndarray | None
) -> np.ndarray:
    """The query's total over a span of the rows."""
    in_span = Factors(factors.heads[..., span], factors.scales[..., span])
    return query.total(in_span, inputs.values[:, span], starts)


class _KeptInputs:
    """One table's inputs, which cost more than all else in a query and serve many in a row."""

    # Only the latest table's are kept, and for no longer than the table itself.
    _latest: ClassVar[WeakKeyDictionary[Split, "_KeptInputs"]] = WeakKeyDictionary()

    def __init__(self, query: Moment, public: Arrays) -> None:
        self._make = query.inputs
        self._public = {name: np.array(public[name]) for name in query.inputs_need}
        self._chunks: dict[tuple[int, int], Inputs] = {}

    @classmethod
    def of(cls, query: Moment, public: Arrays, rows: Split) -> "_KeptInputs":
        """The last query's inputs if they are this one's too, or else new ones."""
        kept = cls._latest.get(rows)
        if kept is None or not kept._serves(query, public):
            cls._latest.clear()
            kept = cls._latest[rows] = cls(query, public)
        return kept

    def _serves(self, query: Moment, public: Arrays) -> bool:
        are_equal = (np.array_equal(array, public[name]) for name, array in self._public.items())
        return self._make is query.inputs and all(are_equal)

    def of_chunk(self, chunk: Split, first: int, last: int) -> Inputs:
        """The inputs of `chunk`, which has the table's rows from `first` up to `last`."""
        if (first, last) in self._chunks:
            return self._chunks[first, last]
        inputs = Inputs.of(self._make(chunk, self._public))
        if last * len(inputs.values) <= _MOST_KEPT:
            self._chunks[first, last] = inputs
        return inputs
