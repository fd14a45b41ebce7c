"""Fit the encoding: on held-out rows and declarations only, since it ships with the model."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fl_dp.data import cells, notation
from fl_dp.data.encoding import READERS, Category, Encoding, Number
from fl_dp.errors import FlDpError

MOST_WIDTH = 20_000
MOST_VALUES = 500  # of one column; rarer ones share the place for unseen values
_READABLE = 0.8  # the share of a column's cells that makes it one of numbers or dates
_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?([pu]?id|index|key|mrn|no|nr|number)|unnamed.*)|.*[a-z](Id|ID)"
)


@dataclass(frozen=True)
class Declarations:
    """What is known about the columns without reading a row."""

    bounds: Mapping[str, tuple[float, float]]
    categories: Mapping[str, Sequence[object]]
    readers: Mapping[str, str]
    decimal: str | None = None
    date_order: str | None = None
    standardise_categories: bool = False


class _LeftOutError(Exception):
    """A column is of no use as a feature, for the reason given."""


def fit_encoding(
    held_out: pd.DataFrame, known: Declarations, notes: list[str]
) -> tuple[Encoding, dict[str, str]]:
    """The encoding, and the columns that it leaves out, with the reason."""
    features: list[Number | Category] = []
    left_out, width = {}, 0
    for name in sorted(held_out.columns, key=cells.fold):  # so that their order does not matter
        try:
            fitted = _fit_column(held_out[name], held_out, known, notes)
        except _LeftOutError as reason:
            left_out[name] = str(reason)
            continue
        features += fitted
        if (width := width + sum(feature.width for feature in fitted)) > MOST_WIDTH:
            raise FlDpError(
                f"The encoded table is wider than the limit of {MOST_WIDTH:,} features. "
                "Leave columns out with dataset.drop or dataset.features."
            )
    if not features:
        reasons = [f" {name}: {reason}." for name, reason in left_out.items()]
        raise FlDpError("No column is left to use as a feature." + "".join(reasons[:5]))
    return Encoding(tuple(features)), left_out


def _fit_column(
    column: pd.Series, table: pd.DataFrame, known: Declarations, notes: list[str]
) -> Sequence[Number | Category]:
    name = str(column.name)
    if name in known.categories:
        values = tuple(dict.fromkeys(map(cells.name, known.categories[name])))
        if not set(cells.each(column, cells.name)) & set(values):
            notes.append(f"{name}: no held-out cell has one of the declared categories")
        return [Category(name, values)]
    if pd.api.types.is_object_dtype(column) and not column.map(pd.api.types.is_scalar).all():
        raise _LeftOutError("its cells hold lists or other objects")
    written = column[cells.filled(column)]
    reader = known.readers.get(name, "number" if name in known.bounds else None)
    coded = isinstance(column.dtype, pd.CategoricalDtype)  # its numbers are names
    if reader or (not coded and _mostly(np.fmax(*(cells.numbers(written, m) for m in ".,")))):
        mark = known.decimal or notation.decimal_mark(column, table)
        return [_fit_number(column, reader or "number", mark, known.bounds.get(name))]
    if _mostly(cells.years(written, "dmy")) or _mostly(cells.years(written, "mdy")):
        order = known.date_order or notation.date_order(column)
        return [_fit_number(column, part, order, None) for part in ("year", "month")]

    counts = pd.Series(cells.each(column, cells.name)).value_counts().sort_index()
    if len(counts) == 1:
        raise _LeftOutError("one value only" if counts.index[0] else "no values")
    if len(counts) > max(20, len(written) / 2):
        raise _LeftOutError("nearly every value differs, as in an identifier or free text")
    if len(counts) > MOST_VALUES:
        notes.append(f"{name}: only the {MOST_VALUES} commonest values are told apart")
        counts = counts.nlargest(MOST_VALUES).sort_index()
    shares = tuple(counts / len(column)) if known.standardise_categories else ()
    return [Category(name, tuple(counts.index), shares)]


def _mostly(values: np.ndarray) -> bool:
    return len(values) > 0 and bool(np.mean(~np.isnan(values)) >= _READABLE)


def _fit_number(
    column: pd.Series, reader: str, form: str, bounds: tuple[float, float] | None
) -> Number:
    name, values = str(column.name), READERS[reader](column, form)
    seen = values[~np.isnan(values)]
    gaps = len(seen) < len(values)
    if bounds:
        low, high = map(float, READERS[reader](pd.Series(bounds), form))
        return Number(name, reader, form, low, high, low, high - low, gaps)
    distinct = len(np.unique(seen))
    if distinct + gaps < 2 and reader != "month":
        raise _LeftOutError("one value only" if distinct else "no values")
    if _ID_NAME.fullmatch(name) and distinct == len(values) > 20 and not (seen % 1).any():
        raise _LeftOutError("an identifier; declare its bounds to keep it")
    low, high, mean, spread = (float(of(seen)) for of in (np.min, np.max, np.mean, np.std))
    return Number(name, reader, form, low, high, mean, spread or 1.0, gaps)
