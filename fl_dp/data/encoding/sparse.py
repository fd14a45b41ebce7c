"""Compact forms of feature rows, for tables that are both long and wide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_MOST_CELLS = 2**22  # the most that are made dense at a time


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Sparse rows, of which row i has values[i, k] in column places[i, k]. A place repeats only
    with a value of zero.

    Indexing picks rows, `@` multiplies them by a vector, and `np.asarray` makes them dense.
    """

    values: np.ndarray  # (rows, depth), float32
    places: np.ndarray  # (rows, depth), uint16
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        """The shape that the rows have when they are dense."""
        return len(self), self.width

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: slice | np.ndarray) -> "SparseRows":
        return SparseRows(self.values[rows], self.places[rows], self.width)

    def __matmul__(self, vector: np.ndarray) -> np.ndarray:
        return np.einsum("rk,rk->r", self.values, vector.take(self.places))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense, rows = np.zeros(self.shape, dtype or np.float32), np.arange(len(self))
        for values, places in zip(self.values.T, self.places.T, strict=True):
            dense[rows, places] += values
        return dense


@dataclass(frozen=True, eq=False)
class RaggedRows:
    """Sparse rows of any length, of which row i is terms[i] + weights[i] · offsets.

    Centring would make a hashed text's row dense, so its column's centre is kept apart, as an
    offset. No row is padded, so one long text costs the others nothing. Indexing picks rows, and
    `np.asarray` makes them dense.
    """

    terms: Any  # (rows, width), SciPy's `csr_array` of float32, in which no place repeats
    weights: np.ndarray  # (rows, offsets), float32
    offsets: np.ndarray  # (offsets, width), float32

    @classmethod
    def of(cls, features: Any) -> "RaggedRows":
        """Convert rows of any form, or a sparse matrix of SciPy's."""
        from scipy.sparse import csr_array

        if isinstance(features, RaggedRows):
            return features
        count, width = features.shape
        if isinstance(features, SparseRows):
            rows = np.repeat(np.arange(count), features.values.shape[1])
            features = features.values.ravel(), (rows, features.places.ravel())
        terms = csr_array(features, shape=(count, width), dtype=np.float32)
        return cls(terms, np.zeros((count, 0), np.float32), np.zeros((0, width), np.float32))

    @property
    def shape(self) -> tuple[int, int]:
        """The shape that the rows have when they are dense."""
        return len(self), self.offsets.shape[1]

    def __len__(self) -> int:
        return len(self.weights)

    def __getitem__(self, rows: slice | np.ndarray) -> "RaggedRows":
        return RaggedRows(self.terms[rows], self.weights[rows], self.offsets)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense = self.terms.toarray()
        for weights, offset in zip(self.weights.T, self.offsets, strict=True):
            dense += weights[:, None] * offset
        return dense.astype(dtype or np.float32, copy=False)

    def scaled(self, factors: np.ndarray) -> "RaggedRows":
        """Multiply each row by its factor."""
        terms, factors = self.terms.copy(), factors.astype(np.float32)
        terms.data *= np.repeat(factors, np.diff(terms.indptr))
        return RaggedRows(terms, self.weights * factors[:, None], self.offsets)


Features = np.ndarray | SparseRows | RaggedRows


def side_by_side(blocks: Sequence[Features]) -> Features:
    """Join blocks of columns. The result is ragged if any block is, and otherwise dense."""
    if not any(isinstance(block, RaggedRows) for block in blocks):
        return np.hstack([np.asarray(block) for block in blocks])
    from scipy.linalg import block_diag
    from scipy.sparse import hstack

    ragged = [RaggedRows.of(block) for block in blocks]
    return RaggedRows(
        hstack([block.terms for block in ragged], format="csr"),
        np.hstack([block.weights for block in ragged]),
        block_diag(*(block.offsets for block in ragged)),
    )


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate rows that have one form and, if they are ragged, the same offsets."""
    if isinstance(parts[0], RaggedRows):
        from scipy.sparse import vstack

        terms = vstack([part.terms for part in parts], format="csr")
        return RaggedRows(terms, np.concatenate([part.weights for part in parts]), parts[0].offsets)
    if not isinstance(parts[0], SparseRows):
        return np.concatenate(parts)
    arrays = zip(*((part.values, part.places) for part in parts), strict=True)
    values, places = map(np.concatenate, arrays)
    return SparseRows(values, places, parts[0].width)


def widened(features: Features, columns: int) -> Features:
    """Append this many columns of zeros to the features."""
    if isinstance(features, SparseRows):
        return replace(features, width=features.width + columns)
    if isinstance(features, RaggedRows):
        return side_by_side([features, np.zeros((len(features), columns), np.float32)])
    return np.pad(features, ((0, 0), (0, columns)))


def one_each(like: Features, places: np.ndarray, values: np.ndarray, columns: int) -> Features:
    """Make rows that have one value each, in the form of `widened(like, columns)`."""
    if isinstance(like, RaggedRows):
        from scipy.sparse import csr_array

        count, offsets = len(places), np.pad(like.offsets, ((0, 0), (0, columns)))
        entries = values.astype(np.float32), places, np.arange(count + 1)
        terms = csr_array(entries, shape=(count, offsets.shape[1]))
        return RaggedRows(terms, np.zeros((count, len(offsets)), np.float32), offsets)
    depth = like.values.shape[1] if isinstance(like, SparseRows) else 1
    padding = (0, 0), (0, depth - 1)
    rows = SparseRows(
        np.pad(values[:, None], padding).astype(np.float32),
        np.pad(places[:, None], padding).astype(np.uint16),
        like.shape[1] + columns,
    )
    return rows if isinstance(like, SparseRows) else np.asarray(rows)


def spans(features: Features) -> list[slice]:
    """Cut the rows into runs that take little memory when they are dense."""
    rows, width = features.shape
    step = max(_MOST_CELLS // width, 1)
    return [slice(first, first + step) for first in range(0, max(rows, 1), step)]


def in_pieces(features: Features) -> Iterator[np.ndarray]:
    """Yield the rows as dense arrays, a few at a time."""
    return (np.asarray(features[span]) for span in spans(features))


def nonzero_rows(features: Features) -> np.ndarray:
    """Whether each row has a value other than zero."""
    return np.concatenate([piece.any(axis=1) for piece in in_pieces(features)])
