"""The queries from which a private schema is estimated. Each cell is judged by itself."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import READERS
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.reading import cells, notation
from fl_dp.data.reading.meanings import names_a_code
from fl_dp.gate.query import Arrays, Axis, Histogram, KeyCounts, Query

SCHEMA = "schema"  # the purpose of the ledger's entry
TEXT, NUMBER, DATE = range(3)  # the kinds of cell
BINS = 16  # of a range
MARKS, ORDERS = (".", ","), ("dmy", "mdy")  # the notations of numbers, and those of dates
COUNT_IN_A_MEAN = 0.3  # what a row adds to the count of a mean, beside its vector


@dataclass(frozen=True, eq=False)
class Cells:
    """The held-out rows before they are encoded. No two of them belong to one unit."""

    inputs: pd.DataFrame
    labels: pd.DataFrame  # the target and the protected columns, where their values are unknown

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class _OfColumn(Query):
    """A query about one column. All those about one table draw from one stream, in turn."""

    column: str
    stream: str = SCHEMA

    purpose = SCHEMA

    @property
    def key(self) -> str:  # type: ignore[override]
        """The query's kind and its column, as in "Range age"."""
        return f"{type(self).__name__} {self.column}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Names(_OfColumn, KeyCounts):
    """The common spellings in the target, or in a protected column."""

    exposure: float

    def keys(self, rows: Cells) -> pd.DataFrame:
        """Each cell's text, which is empty if the cell is missing."""
        column = rows.labels[self.column]
        texts = cells.each(column, lambda cell: cells.text(cell) if cells.name(cell) else "")
        return pd.DataFrame({"text": pd.Series(texts, dtype=object)})


@dataclass(frozen=True, eq=False, kw_only=True)
class Values(_OfColumn, KeyCounts):
    """The common texts in a column, and its numbers by their sign and their power of two."""

    exposure: float
    declarations: Declarations

    def keys(self, rows: Cells) -> pd.DataFrame:
        """Each cell's kind, its text or the lower edge of its bin, and the notation it shows."""
        name, declared, column = self.column, self.declarations, rows.inputs[self.column]
        has_bounds = name in declared.bounds
        is_code = isinstance(column.dtype, pd.CategoricalDtype) or name in declared.codes
        is_code = (is_code or (declared.infers and names_a_code(name))) and not has_bounds
        if pd.api.types.is_object_dtype(column):
            column = column.where(column.map(pd.api.types.is_scalar))

        forms = cells.each(column, notation.form_of)
        read = READERS[declared.readers.get(name, "number")]
        values = read(column, declared.decimal or ".")
        if not declared.decimal:  # 1,234 is binned as the smaller of its two readings
            values = np.where(np.isin(forms, [",", "1,234"]), read(column, ","), values)
        is_number = ~np.isnan(values) & (not is_code and name not in declared.dates)
        is_number &= ~cells.each(column, cells.is_limit, bool) | has_bounds
        is_date = np.zeros(len(column), bool)
        for second in (False, True):
            order = _date_notation(name, declared, ORDERS[second])
            is_date[~is_number] |= ~np.isnan(cells.years(column[~is_number], order))

        # A column with bounds needs only its kind and its notation, so its cells make fewer keys.
        texts = "" if has_bounds else cells.each(column, cells.name)
        edges = 0.0 if has_bounds else np.ldexp(np.sign(values), np.frexp(values)[1] - 1)
        return pd.DataFrame(
            {
                "kind": np.select([is_number, is_date], [NUMBER, DATE], TEXT),
                "text": np.where(is_number | is_date, "", texts),
                "edge": np.where(is_number, edges, 0),
                "form": np.where(is_date | (is_number & (not declared.decimal)), forms, ""),
            }
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Range(_OfColumn, Histogram):
    """The counts of a column's numbers below the public `ends`, in equal bins, and above them."""

    declarations: Declarations

    @staticmethod
    def arrays(low: float, high: float, is_date: bool, second_notation: bool) -> Arrays:
        """Its public arrays. The notation is the second of `MARKS` or `ORDERS`, or the first."""
        return {
            "ends": np.array([low, high]),
            "reading": np.array([is_date, second_notation], float),
        }

    def reading(self, public: Arrays) -> tuple[str, str]:
        """The reader and the notation for the cells. A declared notation comes first."""
        declared, (is_date, second) = self.declarations, map(bool, public["reading"])
        if is_date:
            order = declared.date_order or ORDERS[second]
            return "year", _date_notation(self.column, declared, order)
        return declared.readers.get(self.column, "number"), declared.decimal or MARKS[second]

    def axes(self, rows: Cells, public: Arrays) -> Sequence[Axis]:
        """One axis, on which a cell that is no number is not counted."""
        (reader, form), (low, high) = self.reading(public), map(float, public["ends"])
        values = READERS[reader](rows.inputs[self.column], form)
        inside = 1 + np.searchsorted(np.linspace(low, high, BINS + 1)[1:-1], values, "right")
        cases = [np.isnan(values), values < low, values > high]
        return [(np.select(cases, [-1, 0, BINS + 1], inside), BINS + 2)]


@dataclass(frozen=True)
class VectorSum(Query):
    """The sum of an encoded column's vectors, and then a count of those that are not zero."""

    stream: str = SCHEMA

    key = "mean"
    purpose = SCHEMA

    def sensitivity(self, neighbours: str) -> float:
        """An encoder's vector has a length of 1, up to rounding."""
        return math.hypot(1.0001, COUNT_IN_A_MEAN) * super().sensitivity(neighbours)

    def contributions(self, rows: Features, public: Arrays) -> np.ndarray:
        """Each row's vector, with its part of the count at the end."""
        vectors = np.asarray(rows)
        return np.column_stack([vectors, COUNT_IN_A_MEAN * vectors.any(axis=1)])


def _date_notation(column: str, declarations: Declarations, order: str) -> str:
    """Only in a declared column of dates can a plain number be a spreadsheet's date."""
    return order + (cells.SERIAL if column in declarations.dates else "")
