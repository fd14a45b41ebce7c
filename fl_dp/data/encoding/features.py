"""The encoding of a table's features: from each row's own raw cells to the model's inputs.

It is stored with the model, and an export's score.py applies it with a copy of this module.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.embedding import Embedding, items_in
from fl_dp.data.encoding.sparse import Features, RaggedRows, SparseRows, in_pieces, side_by_side
from fl_dp.data.reading import bulk, cells
from fl_dp.errors import FlDpError

_MOST_UNREADABLE = 0.2  # the share of a column's filled cells
_MOST_LISTED = 6  # categories in a note
_UNBOUNDED = 1e30  # JSON has no infinity


def _log(column: pd.Series, decimal: str) -> np.ndarray:
    values = bulk.numbers(column, decimal)
    return np.sign(values) * np.log1p(np.abs(values))


# Each takes a column and its notation: a decimal mark, or the order of a date's parts.
READERS: dict[str, Callable[[pd.Series, str], np.ndarray]] = {
    "number": bulk.numbers,
    "log": _log,
    "digits": lambda column, _: cells.each(column, cells.first_digits, float),
    "year": cells.years,
    "month": lambda column, order: np.floor(cells.years(column, order) % 1 * 12 + 1e-6) + 1,
}


@dataclass(frozen=True)
class Number:
    """A number that is held within bounds, centred and scaled. A missing one is 0, and may be
    flagged by a second input.

    With knots, a hat function for each follows: it is 1 at its own knot, and 0 at the others.
    """

    column: str
    reader: str
    notation: str
    low: float
    high: float
    centre: float
    scale: float
    flags_missing: bool
    knots: tuple[float, ...] = ()  # rising, in the units of `read`

    @property
    def width(self) -> int:
        """The number of inputs that it gives."""
        return 1 + self.flags_missing + len(self.knots)

    def in_own_units(self, numbers: np.ndarray) -> np.ndarray:
        """Convert numbers of the column to the units that `read` gives, which may be logs."""
        return _log(pd.Series(numbers), ".") if self.reader == "log" else numbers

    def terms(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each value that was read, return the inputs that may be other than 0, and their
        places. Both are (rows, terms)."""
        present = ~np.isnan(values)
        held = values.clip(self.low, self.high)
        inputs = [np.nan_to_num((held - self.centre) / self.scale)]
        if self.flags_missing:
            inputs.append(~present)
        places = [np.full(len(values), place) for place in range(len(inputs))]
        if self.knots:
            along = np.interp(np.nan_to_num(held), self.knots, range(len(self.knots)))
            left = np.minimum(along.astype(int), len(self.knots) - 2)
            places += [len(inputs) + left, len(inputs) + left + 1]
            inputs += [present * (1 - (along - left)), present * (along - left)]
        return np.column_stack(inputs).astype(np.float32), np.column_stack(places)

    def read(self, column: pd.Series) -> np.ndarray:
        """Read each cell as a number, or as NaN, before it is bounded and scaled."""
        return READERS[self.reader](column, self.notation)

    def write(self, column: pd.Series, out: np.ndarray) -> None:
        """Write the column's inputs into `out`, which is (rows, width) and starts as zeros."""
        values = self.read(column)
        if self.knots:
            inputs, places = self.terms(values)
            np.put_along_axis(out, places, inputs, axis=1)
            return
        out[:, 0] = np.nan_to_num((values.clip(self.low, self.high) - self.centre) / self.scale)
        if self.flags_missing:
            out[:, 1] = np.isnan(values)


@dataclass(frozen=True)
class Category:
    """A one-hot category, with a last place for unseen values. With `shares`, each other place is
    standardised."""

    column: str
    values: tuple[str, ...]  # folded, as `cells.name` gives them
    shares: tuple[float, ...] = ()
    # How the table or its declarations spell the values, by the value. No input depends on it.
    spellings: Mapping[str, str] = field(default_factory=dict, compare=False)

    @classmethod
    def spelt(cls, column: str, written: Iterable[object]) -> "Category":
        """Make the category of the values that are written so. Each keeps its first spelling."""
        first: dict[str, str] = {}
        for cell in written:
            first.setdefault(cells.name(cell), cells.text(cell))
        spellings = {value: text for value, text in first.items() if value not in ("", text)}
        return cls(column, tuple(first), spellings=spellings)

    @property
    def names(self) -> tuple[str, ...]:
        """The values as a reader should see them. That of a missing value is empty."""
        return tuple(self.spellings.get(value, value) for value in self.values)

    def keeping(self, values: Iterable[str], shares: Iterable[float] = ()) -> "Category":
        """Return the category of only these values, with nothing left of the others."""
        values = tuple(values)
        spellings = {value: self.spellings[value] for value in values if value in self.spellings}
        return Category(self.column, values, tuple(shares), spellings)

    @property
    def width(self) -> int:
        """The number of inputs that it gives."""
        return len(self.values) + 1

    def places(self, column: pd.Series) -> np.ndarray:
        """Return each cell's index among `values`, or the last place for any other value."""
        place_of = {value: place for place, value in enumerate(self.values)}
        return cells.each(column, lambda cell: place_of.get(cells.name(cell), len(place_of)), int)

    def write(self, column: pd.Series, out: np.ndarray) -> None:
        """Write the column's inputs into `out`, which is (rows, width) and starts as zeros."""
        out[np.arange(len(out)), self.places(column)] = 1
        if self.shares:
            shares = np.array(self.shares)
            out[:, :-1] = (out[:, :-1] - shares) / np.sqrt(shares * (1 - shares))


Feature = Number | Category


@dataclass(frozen=True)
class Block:
    """The encoding of rows that are arrays of one shape. Every number is centred and scaled
    alike."""

    shape: tuple[int, ...]
    centre: float
    scale: float


@dataclass(frozen=True)
class Encoding:
    """How a row becomes the model's inputs: from a table's columns, or else from a `block`."""

    features: tuple[Feature, ...] = ()
    row_norm: float = math.inf
    block: Block | None = None
    missing: Mapping[str, list[str]] = field(default_factory=dict, hash=False)  # marks by column
    embeddings: tuple[Embedding, ...] = ()  # their inputs come last, or in place of a block's

    @property
    def curves(self) -> list[range]:
        """The places among the inputs of the hat functions, for each number with knots."""
        ends = accumulate(feature.width for feature in self.features)
        counts = (len(getattr(feature, "knots", ())) for feature in self.features)
        return [range(end - count, end) for end, count in zip(ends, counts, strict=True) if count]

    @property
    def is_expanded(self) -> bool:
        """Whether the encoding has curves, or columns of text or images."""
        return bool(self.embeddings or self.curves)

    @property
    def squared_norm(self) -> float:
        """A rough value of the squared norm of a row's inputs, which reads no row."""
        encoded = sum((1 - np.sum(np.square(e.centre))) / e.scale**2 for e in self.embeddings)
        return float(len(self.features) + len(self.curves) + encoded) or self.width

    def with_marks(self, marks: Mapping[str, list[str]], also_read: Collection[str]) -> "Encoding":
        """Add the marks of missing values for the encoded columns and for those `also_read`."""
        read = sorted({*self.columns, *also_read} & marks.keys())
        return replace(self, missing={column: marks[column] for column in read})

    def unscaled(self) -> "Encoding":
        """Return an encoding that takes numbers as they are, for a table that is standardised."""
        features = (
            replace(feature, low=-_UNBOUNDED, high=_UNBOUNDED, centre=0.0, scale=1.0)
            if isinstance(feature, Number)
            else feature
            for feature in self.features
        )
        return replace(self, features=tuple(features))

    @property
    def width(self) -> int:
        """The number of inputs that a row gives."""
        if self.block and not self.embeddings:
            return math.prod(self.block.shape)
        return sum(part.width for part in (*self.features, *self.embeddings))

    @property
    def inputs(self) -> int | tuple[int, ...]:
        """What a model is built for: the width, or the shape of a row that has several axes."""
        if self.block and len(self.block.shape) > 1 and not self.embeddings:
            return self.block.shape
        return self.width

    def of_array(self, rows: np.ndarray) -> np.ndarray:
        """Encode an array of (rows, *block.shape) as (rows, width) in float32."""
        assert self.block
        if rows.shape[1:] != self.block.shape:
            wanted = ", ".join(map(str, self.block.shape))
            raise FlDpError(f"The model takes an array of (rows, {wanted}), not {rows.shape}.")
        if self.embeddings:
            inputs = self.embeddings[0].inputs(list(rows.astype(np.float32)))
            return clip_rows(inputs, self.row_norm)
        flat = rows.reshape(len(rows), self.width).astype(np.float32)
        flat -= self.block.centre
        flat /= self.block.scale
        return clip_rows(flat, self.row_norm)

    def as_indices(self, frame: pd.DataFrame) -> SparseRows:
        """Encode rows as `transform` does, but sparsely, with one entry for each category."""
        values, places = [], []
        start = 0
        for feature in self.features:
            column = frame[feature.column]
            if isinstance(feature, Category) and not feature.shares:
                values.append(np.ones((len(frame), 1), np.float32))
                offsets = feature.places(column)[:, None]
            elif isinstance(feature, Number):
                inputs, offsets = feature.terms(feature.read(column))
                values.append(inputs)
            else:
                values.append(np.zeros((len(frame), feature.width), np.float32))
                feature.write(column, values[-1])
                offsets = np.broadcast_to(np.arange(feature.width), values[-1].shape)
            places.append((start + offsets).astype(np.uint16))
            start += feature.width
        return clip_rows(SparseRows(np.hstack(values), np.hstack(places), start), self.row_norm)

    def transform(self, frame: pd.DataFrame, folder: Path = Path()) -> np.ndarray:
        """Encode raw rows as (rows, width) in float32. Images' paths are relative to `folder`."""
        return np.asarray(self.compactly(frame, folder))

    def compactly(self, frame: pd.DataFrame, folder: Path = Path()) -> Features:
        """Encode rows as `transform` does, but keep them ragged if they have hashed text."""
        out = np.zeros((len(frame), sum(feature.width for feature in self.features)), np.float32)
        columns = self.among(frame)
        start = 0
        for feature in self.features:
            feature.write(columns[feature.column], out[:, start : start + feature.width])
            start += feature.width
        encoded = [
            embedding.inputs(items_in(columns[embedding.column], embedding.encoder, folder))
            for embedding in self.embeddings
        ]
        return clip_rows(side_by_side([out, *encoded]) if encoded else out, self.row_norm)

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that are read, each once."""
        return tuple(
            dict.fromkeys(part.column for part in (*self.features, *self.embeddings) if part.column)
        )

    def among(self, frame: pd.DataFrame) -> dict[str, pd.Series]:
        """Return the columns that are read, with their marks of missing values cleared."""
        return columns_in(cells.without_marks(frame, self.missing), self.columns)

    def in_notation(self, decimal: str | None, date_order: str | None) -> "Encoding":
        """Return the encoding for rows with another decimal mark, or another order of dates."""

        def respelt(feature: Feature) -> Feature:
            if isinstance(feature, Category):
                return feature
            if feature.reader not in ("year", "month"):
                return replace(feature, notation=decimal or feature.notation)
            order, serial, _ = feature.notation.partition(cells.SERIAL)
            return replace(feature, notation=(date_order or order) + serial)

        return replace(self, features=tuple(map(respelt, self.features)))

    def unknown(self, frame: pd.DataFrame) -> list[str]:
        """Return a note for each column with cells that the model reads as missing or unseen."""
        columns = self.among(frame)
        notes = []
        for feature in self._categories:
            column = columns[feature.column]
            odd = column[feature.places(column) == len(feature.values)]
            if len(odd := odd[cells.each(odd, cells.name) != ""]):
                listing = ", ".join(map(repr, feature.names[:_MOST_LISTED]))
                if len(feature.values) > _MOST_LISTED:
                    listing += ", ..."
                notes.append(
                    f"{feature.column}: {len(odd):,} cell(s), such as {cells.text(odd.iloc[0])!r}, "
                    f"are none of the model's categories ({listing})"
                )
        return notes + self.unreadable(columns)

    @property
    def _categories(self) -> list[Category]:
        return [feature for feature in self.features if isinstance(feature, Category)]

    def with_other_values(self, frame: pd.DataFrame) -> str:
        """List the columns in which some rows have none of the categories, with how many rows."""
        counts = {
            feature.column: np.sum(feature.places(frame[feature.column]) == len(feature.values))
            for feature in self._categories
        }
        return ", ".join(f"{name} ({count:,} rows)" for name, count in counts.items() if count)

    def mostly_unreadable(self, frame: pd.DataFrame) -> Iterator[str]:
        """Yield advice for each column with so many unreadable cells that its notation, which a
        noisy vote chose, must be wrong."""
        for feature in self.features:
            if not isinstance(feature, Number):
                continue
            written = frame[feature.column][cells.filled(frame[feature.column])]
            unread = written[np.isnan(feature.read(written))]
            if len(unread) > _MOST_UNREADABLE * len(written):
                yield (
                    f"{feature.column}: cells such as {cells.text(unread.iloc[0])!r} cannot "
                    "be read, and too few held-out rows show the notation under DP. Set "
                    "dataset.decimal=comma or dataset.date_order, list the column in "
                    "dataset.dates, name such cells in dataset.missing, or declare the column's "
                    "dataset.categories."
                )

    def unreadable(self, frame: pd.DataFrame | Mapping[str, pd.Series]) -> list[str]:
        """Return a note for each column with cells that are not the numbers or dates that it should
        hold."""
        notes = {}
        for feature in self.features:
            if isinstance(feature, Number):
                unread = np.isnan(feature.read(column := frame[feature.column]))
                if not unread.any():
                    continue
                if (filled := cells.filled(odd := bulk.part(column, unread))).any():
                    notes[feature.column] = (
                        f"{feature.column}: {filled.sum():,} unreadable cell(s), such as "
                        f"{cells.text(odd[filled].iloc[0])!r}, count as missing"
                    )
        return list(notes.values())

    def to_json(self) -> dict[str, Any]:
        """Describe the encoding in plain values, as model.json and encoding.json keep it."""
        return {
            "features": [
                {k: v for k, v in asdict(f).items() if v or k not in ("knots", "spellings")}
                for f in self.features
            ],
            **({"embeddings": list(map(asdict, self.embeddings))} if self.embeddings else {}),
            "row_norm": None if self.row_norm == math.inf else self.row_norm,
            **({"block": asdict(self.block)} if self.block else {}),
            **({"missing": dict(self.missing)} if self.missing else {}),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoding":
        """Rebuild an encoding from what `to_json` gave. Other keys are ignored."""
        features = tuple(
            Category(
                entry["column"],
                tuple(entry["values"]),
                tuple(entry["shares"]),
                entry.get("spellings", {}),
            )
            if "values" in entry
            else Number(**entry | {"knots": tuple(entry.get("knots", ()))})
            for entry in stored["features"]
        )
        block = stored.get("block")
        block = block and Block(tuple(block["shape"]), block["centre"], block["scale"])
        embeddings = tuple(
            Embedding(**entry | {key: tuple(entry.get(key, ())) for key in ("centre", "probe")})
            for entry in stored.get("embeddings", ())
        )
        return cls(
            features, stored["row_norm"] or math.inf, block, stored.get("missing", {}), embeddings
        )


def columns_in(frame: pd.DataFrame, names: Collection[str]) -> dict[str, pd.Series]:
    """Return the named columns, each found under that name or else in another letter case."""
    columns = list(frame.items())
    titled = {key(title): col for key in (cells.fold, cells.text, str) for title, col in columns}
    if absent := [name for name in names if name not in titled and cells.fold(name) not in titled]:
        raise FlDpError(lacking(absent))
    return {name: titled[name if name in titled else cells.fold(name)] for name in names}


def lacking(columns: list[str]) -> str:
    """Return the message for rows that lack these columns."""
    return (
        f"The rows lack {len(columns):,} of the model's columns: {', '.join(map(repr, columns))}."
    )


def clip_rows(features: Any, norm: float) -> Any:
    """Scale each row down to a length of at most `norm`, with a margin for float32's rounding."""
    if norm == math.inf:
        return features
    if isinstance(features, SparseRows):
        return replace(features, values=clip_rows(features.values, norm))
    if isinstance(features, RaggedRows):
        return features.scaled(np.concatenate([_shrinkage(p, norm) for p in in_pieces(features)]))
    return features * _shrinkage(features, norm)[:, None]


def _shrinkage(rows: np.ndarray, norm: float) -> np.ndarray:
    lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)) * (1 + 1e-6)
    return (norm / np.maximum(lengths, norm)).astype(rows.dtype)
