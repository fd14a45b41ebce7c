"""Feature rows that keep one-hot columns as indices, for tables that are both long and wide."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_MOST_CELLS = 2**22  # the most that are made dense at a time


@dataclass(frozen=True, eq=False)
class SparseRows:
    """Sparse rows, of which row i has values[i, k] in column places[i, k]. A place repeats only
    with a value of zero.

    Indexing picks rows, and `np.asarray` makes them dense.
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dense, rows = np.zeros(self.shape, dtype or np.float32), np.arange(len(self))
        for values, places in zip(self.values.T, self.places.T, strict=True):
            dense[rows, places] += values
        return dense


Features = np.ndarray | SparseRows


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate the rows of several arrays, or of several `SparseRows`."""
    if not isinstance(parts[0], SparseRows):
        return np.concatenate(parts)
    arrays = zip(*((part.values, part.places) for part in parts), strict=True)
    values, places = map(np.concatenate, arrays)
    return SparseRows(values, places, parts[0].width)


def widened(features: Features, columns: int) -> Features:
    """Append this many columns of zeros to the features."""
    if isinstance(features, SparseRows):
        return replace(features, width=features.width + columns)
    return np.pad(features, ((0, 0), (0, columns)))


def one_each(like: Features, places: np.ndarray, values: np.ndarray, columns: int) -> Features:
    """Make rows that have one value each, in the form of `widened(like, columns)`."""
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
