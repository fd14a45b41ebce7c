"""The queries from which a private schema is estimated. Each cell is judged by itself."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.accounting.after_schema import SCHEMA
from fl_dp.data.encoding.features import READERS
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.reading import cells, notation
from fl_dp.data.reading.meanings import names_a_code
from fl_dp.gate.query import Arrays, Axis, Histogram, Histograms, KeyCounts, Query

TEXT, NUMBER, DATE = range(3)  # the kinds of cell
BINS = 16  # of a range
MARKS, ORDERS = (".", ","), ("dmy", "mdy")  # the notations of numbers, and those of dates
COUNT_IN_A_MEAN = 0.3  # what a row adds to the count of a mean, beside its vector


@dataclass(frozen=True, eq=False)
class Cells:
    """Rows before they are encoded. No two of them belong to one unit."""

    inputs: pd.DataFrame
    labels: pd.DataFrame  # the target and the protected columns, where their values are unknown
    words: pd.DataFrame = field(default_factory=pd.DataFrame)  # each input's `Values.words`

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: np.ndarray | slice) -> "Cells":
        return Cells(self.inputs.iloc[rows], self.labels.iloc[rows], self.words.iloc[rows])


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

    def words(self, rows: Cells) -> np.ndarray:
        """Return each cell's key as one string, its "word", which `keys_of` reads.

        The number 1 has the text "1", so that a column of 0 and 1 can be told from others. A word
        depends on its cell alone, so it is worked out once for each distinct cell.
        """
        codes, values = cells.distinct(rows.inputs[self.column])
        example_rows = np.empty(len(values), int)
        example_rows[codes] = np.arange(len(codes))
        examples = rows.inputs[[self.column]].iloc[example_rows]
        keys = self.keys(Cells(examples, examples))
        if (maybe_one := (keys["edge"] == 1).to_numpy()).any():
            is_one = cells.any_numbers(examples[self.column][maybe_one]) == 1
            keys.loc[np.flatnonzero(maybe_one)[is_one], "text"] = "1"
        words = map(word_of, keys["kind"], keys["edge"], keys["form"], keys["text"])
        return np.array(list(words), object)[codes]


def word_of(kind: object, edge: Any, form: object = "", text: object = "") -> str:
    """Write one of the keys of `Values` as a string."""
    return f"{kind}|{float(edge)!r}|{form}|{text}"


def keys_of(counts: pd.Series) -> pd.DataFrame:
    """Turn counts by word into a table of the keys of `Values`, with each count as `rows`."""
    parts = np.array([word.split("|", 3) for word in counts.index], object).reshape(-1, 4)
    keys = {
        "kind": parts[:, 0].astype(int),
        "edge": parts[:, 1].astype(float),
        "form": pd.Series(parts[:, 2], dtype=object),
        "text": pd.Series(parts[:, 3], dtype=object),
    }
    return pd.DataFrame({**keys, "rows": counts.to_numpy(float)})


@dataclass(frozen=True, eq=False, kw_only=True)
class Vocabulary(KeyCounts):
    """The words that many rows have, in whichever of these columns."""

    exposure: float
    columns: Sequence[str]
    stream: str = SCHEMA

    key = "Vocabulary"
    purpose = SCHEMA

    def keys(self, rows: Cells) -> pd.DataFrame:
        """All the words of each row."""
        words = rows.words[list(self.columns)].to_numpy(object).ravel()
        places = np.repeat(np.arange(len(rows)), len(self.columns))
        return pd.DataFrame({"word": words}, places, dtype=object)


@dataclass(frozen=True, eq=False, kw_only=True)
class WordCounts(_OfColumn, Histogram):
    """How many of a column's cells have each word of a public vocabulary."""

    vocabulary: Sequence[str]

    def axes(self, rows: Cells, public: Arrays) -> Sequence[Axis]:
        """One axis, on which a cell with any other word is not counted."""
        return [(_places(rows.words[self.column], self.vocabulary), len(self.vocabulary))]


@dataclass(frozen=True, eq=False, kw_only=True)
class LeftoverCounts(Histograms):
    """Counts of (columns, vocabulary), without the words that have been found in each column.

    Most rows have few other cells, so each of those gets much of the row's weight.
    """

    found: Mapping[str, Sequence[str]]  # by column; they have been released
    vocabulary: Sequence[str]
    stream: str = SCHEMA

    key = "LeftoverCounts"
    purpose = SCHEMA

    def places(self, rows: Cells, public: Arrays) -> Axis:
        """Each cell's place in the vocabulary, or -1 if its word has been found."""
        by_column = [
            np.where(rows.words[name].isin(found), -1, _places(rows.words[name], self.vocabulary))
            for name, found in self.found.items()
        ]
        return np.column_stack(by_column), len(self.vocabulary)


def _places(words: pd.Series, vocabulary: Sequence[str]) -> np.ndarray:
    """Each word's place in the vocabulary, or -1."""
    return pd.Index(vocabulary, object).get_indexer(pd.Index(words, object))


@dataclass(frozen=True, eq=False, kw_only=True)
class Leftovers(KeyCounts):
    """As `LeftoverCounts`, but for any word, and so with a threshold."""

    exposure: float
    found: Mapping[str, Sequence[str]]  # by column; they have been released
    stream: str = SCHEMA

    key = "Leftovers"
    purpose = SCHEMA

    def keys(self, rows: Cells) -> pd.DataFrame:
        """The column and the word of each such cell."""
        parts = []
        for name, found in self.found.items():
            places = np.flatnonzero(~rows.words[name].isin(found))
            words = rows.words[name].to_numpy(object)[places]
            parts.append(pd.DataFrame({"column": name, "word": words}, places, dtype=object))
        return pd.concat(parts)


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
