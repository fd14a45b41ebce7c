"""The feature encoding: raw columns to numbers. It is stored with the model."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.embedding import Embedding, items_in
from fl_dp.data.encoding.sparse import SparseRows
from fl_dp.data.reading import bulk, cells
from fl_dp.errors import FlDpError

_MOST_UNREADABLE = 0.2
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
    """A value held within bounds, centred and scaled. A missing one is 0, and may be flagged.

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
        return 1 + self.flags_missing + len(self.knots)

    def in_own_units(self, numbers: np.ndarray) -> np.ndarray:
        """Numbers of the column, as `read` would give them."""
        return _log(pd.Series(numbers), ".") if self.reader == "log" else numbers

    def terms(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each value that was read, its inputs that may be other than 0, and their places."""
        known, held = ~np.isnan(values), values.clip(self.low, self.high)
        inputs = [np.nan_to_num((held - self.centre) / self.scale), ~known][
            : 1 + self.flags_missing
        ]
        places = [np.full(len(values), place) for place in range(len(inputs))]
        if self.knots:
            along = np.interp(np.nan_to_num(held), self.knots, range(len(self.knots)))
            left = np.minimum(along.astype(int), len(self.knots) - 2)
            places += [len(inputs) + left, len(inputs) + left + 1]
            inputs += [known * (1 - (along - left)), known * (along - left)]
        return np.column_stack(inputs).astype(np.float32), np.column_stack(places)

    def read(self, column: pd.Series) -> np.ndarray:
        return READERS[self.reader](column, self.notation)

    def write(self, column: pd.Series, out: np.ndarray) -> None:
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
    """One-hot, with a last place for unseen values. Given `shares`, each place is standardised."""

    column: str
    values: tuple[str, ...]
    shares: tuple[float, ...] = ()

    @property
    def width(self) -> int:
        return len(self.values) + 1

    def places(self, column: pd.Series) -> np.ndarray:
        known = {value: place for place, value in enumerate(self.values)}
        return cells.each(column, lambda cell: known.get(cells.name(cell), len(known)), int)

    def write(self, column: pd.Series, out: np.ndarray) -> None:
        out[np.arange(len(out)), self.places(column)] = 1
        if self.shares:
            shares = np.array(self.shares)
            out[:, :-1] = (out[:, :-1] - shares) / np.sqrt(shares * (1 - shares))


Feature = Number | Category


@dataclass(frozen=True)
class Block:
    """Rows that are arrays of one shape. Every number is centred and scaled alike."""

    shape: tuple[int, ...]
    centre: float
    scale: float


@dataclass(frozen=True)
class Encoding:
    """Of a table's columns, or else of a `block`."""

    features: tuple[Feature, ...] = ()
    row_norm: float = math.inf
    block: Block | None = None
    missing: Mapping[str, list[str]] = field(default_factory=dict, hash=False)  # marks by column
    embeddings: tuple[Embedding, ...] = ()  # their inputs come last, or in place of a block's

    @property
    def curves(self) -> list[range]:
        """For each number with knots, the places of its hat functions among the inputs."""
        ends = accumulate(feature.width for feature in self.features)
        counts = (len(getattr(feature, "knots", ())) for feature in self.features)
        return [range(end - count, end) for end, count in zip(ends, counts, strict=True) if count]

    @property
    def is_expanded(self) -> bool:
        """Whether it has curves or encoded columns."""
        return bool(self.embeddings or self.curves)

    @property
    def squared_norm(self) -> float:
        """About that of a row's inputs."""
        encoded = sum((1 - np.sum(np.square(e.centre))) / e.scale**2 for e in self.embeddings)
        return float(len(self.features) + len(self.curves) + encoded) or self.width

    def with_marks(self, marks: Mapping[str, list[str]], groups: Collection[str]) -> "Encoding":
        """It keeps those of its own columns, and of the columns that make the groups."""
        read = sorted({*self.columns, *groups} & marks.keys())
        return replace(self, missing={column: marks[column] for column in read})

    def unscaled(self) -> "Encoding":
        """With every number taken as it is, for a table that is standardised already."""
        same: Any = {"low": -_UNBOUNDED, "high": _UNBOUNDED, "centre": 0.0, "scale": 1.0}
        kept = (replace(f, **same) if isinstance(f, Number) else f for f in self.features)
        return replace(self, features=tuple(kept))

    @property
    def width(self) -> int:
        if self.block and not self.embeddings:
            return math.prod(self.block.shape)
        return sum(part.width for part in (*self.features, *self.embeddings))

    @property
    def inputs(self) -> int | tuple[int, ...]:
        whole = self.block and len(self.block.shape) > 1 and not self.embeddings
        return self.block.shape if self.block and whole else self.width

    def of_array(self, rows: np.ndarray) -> np.ndarray:
        assert self.block
        if rows.shape[1:] != self.block.shape:
            wanted = ", ".join(map(str, self.block.shape))
            raise FlDpError(f"The model takes an array of (rows, {wanted}), not {rows.shape}.")
        if self.embeddings:
            return clip_rows(
                self.embeddings[0].inputs(list(rows.astype(np.float32))), self.row_norm
            )
        flat = rows.reshape(len(rows), self.width).astype(np.float32)
        flat -= self.block.centre
        flat /= self.block.scale
        return clip_rows(flat, self.row_norm)

    def as_indices(self, frame: pd.DataFrame) -> SparseRows:
        """What `transform` gives, with one place for each category."""
        values, places, start = [], [], 0
        for feature in self.features:
            column = frame[feature.column]
            if isinstance(feature, Category) and not feature.shares:
                values.append(np.ones((len(frame), 1), np.float32))
                own = feature.places(column)[:, None]
            elif isinstance(feature, Number):
                inputs, own = feature.terms(feature.read(column))
                values.append(inputs)
            else:
                values.append(np.zeros((len(frame), feature.width), np.float32))
                feature.write(column, values[-1])
                own = np.broadcast_to(np.arange(feature.width), values[-1].shape)
            places.append((start + own).astype(np.uint16))
            start += feature.width
        return clip_rows(SparseRows(np.hstack(values), np.hstack(places), start), self.row_norm)

    def transform(self, frame: pd.DataFrame) -> np.ndarray:
        out, start = np.zeros((len(frame), self.width), np.float32), 0
        columns = self.among(frame)
        for feature in self.features:
            feature.write(columns[feature.column], out[:, start : start + feature.width])
            start += feature.width
        for embedding in self.embeddings:
            items = items_in(columns[embedding.column], embedding.encoder)
            out[:, start : start + embedding.width] = embedding.inputs(items)
            start += embedding.width
        return clip_rows(out, self.row_norm)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(
            dict.fromkeys(part.column for part in (*self.features, *self.embeddings) if part.column)
        )

    def among(self, frame: pd.DataFrame) -> dict[str, pd.Series]:
        """Each of its columns, under its own name or that in another letter case."""
        frame = cells.without_marks(frame, self.missing)
        columns = list(frame.items())
        given = {key(name): own for key in (cells.fold, cells.text, str) for name, own in columns}
        if missing := [c for c in self.columns if c not in given and cells.fold(c) not in given]:
            raise FlDpError(lacking(missing))
        return {name: given[name if name in given else cells.fold(name)] for name in self.columns}

    def unknown(self, frame: pd.DataFrame) -> list[str]:
        """A note for each column with cells that the model reads as empty or as rare."""
        columns, notes = self.among(frame), []
        for feature in (each for each in self.features if isinstance(each, Category)):
            column = columns[feature.column]
            odd = column[feature.places(column) == len(feature.values)]
            if len(odd := odd[cells.each(odd, cells.name) != ""]):
                known = ", ".join(map(repr, feature.values[:6])) + ", ..." * (feature.width > 7)
                notes.append(
                    f"{feature.column}: {len(odd):,} cell(s), such as {cells.text(odd.iloc[0])!r}, "
                    f"are none of the model's categories ({known})"
                )
        return notes + self.unreadable(columns)

    def with_other_values(self, frame: pd.DataFrame) -> str:
        """The columns in which some rows have none of the categories, with how many rows."""
        categories = (each for each in self.features if isinstance(each, Category))
        counts = {c.column: np.sum(c.places(frame[c.column]) == len(c.values)) for c in categories}
        return ", ".join(f"{name} ({count:,} rows)" for name, count in counts.items() if count)

    def require_readable(self, frame: pd.DataFrame) -> None:
        """Refuse a notation that a noisy vote got wrong."""
        for feature in (each for each in self.features if isinstance(each, Number)):
            column = frame[feature.column]
            odd = np.isnan(feature.read(column := column[cells.filled(column)]))
            if odd.sum() > _MOST_UNREADABLE * len(column):
                raise FlDpError(
                    f"{feature.column}: cells such as {cells.text(column[odd].iloc[0])!r} cannot "
                    "be read, and too few held-out rows show the notation under DP. Set "
                    "dataset.decimal=comma or dataset.date_order, list the column in "
                    "dataset.dates, name such cells in dataset.missing, or declare the column's "
                    "dataset.categories."
                )

    def unreadable(self, frame: pd.DataFrame | Mapping[str, pd.Series]) -> list[str]:
        """A note for each column with cells that are not the numbers or dates it should hold."""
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
        return {
            "features": [
                {k: v for k, v in asdict(f).items() if k != "knots" or v} for f in self.features
            ],
            **({"embeddings": list(map(asdict, self.embeddings))} if self.embeddings else {}),
            "row_norm": None if self.row_norm == math.inf else self.row_norm,
            **({"block": asdict(self.block)} if self.block else {}),
            **({"missing": dict(self.missing)} if self.missing else {}),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Encoding":
        features = tuple(
            Category(entry["column"], tuple(entry["values"]), tuple(entry["shares"]))
            if "values" in entry
            else Number(**entry | {"knots": tuple(entry.get("knots", ()))})
            for entry in stored["features"]
        )
        block = stored.get("block")
        block = block and Block(tuple(block["shape"]), block["centre"], block["scale"])
        embeddings = tuple(
            Embedding(**entry | {"centre": tuple(entry["centre"])})
            for entry in stored.get("embeddings", ())
        )
        return cls(
            features, stored["row_norm"] or math.inf, block, stored.get("missing", {}), embeddings
        )


def lacking(columns: list[str]) -> str:
    return (
        f"The rows lack {len(columns):,} of the model's columns: {', '.join(map(repr, columns))}."
    )


def clip_rows(features: Any, norm: float) -> Any:
    """Scale each row down to at most `norm`, with a margin for float32's rounding."""
    if norm == math.inf:
        return features
    if isinstance(features, SparseRows):
        return replace(features, values=clip_rows(features.values, norm))
    lengths = np.sqrt(np.einsum("ij,ij->i", features, features, dtype=np.float64)) * (1 + 1e-6)
    return features * (norm / np.maximum(lengths, norm)).astype(features.dtype)[:, None]
