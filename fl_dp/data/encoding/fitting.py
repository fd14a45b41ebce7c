"""Fit the encoding: on held-out rows and declarations only, since it ships with the model."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import READERS, Category, Encoding, Feature, Number
from fl_dp.data.names import text_counts
from fl_dp.data.reading import bulk, cells, meanings, notation
from fl_dp.errors import FlDpError

MOST_WIDTH = 20_000
MOST_VALUES = 500  # of one column; rarer ones share the place for unseen values
IDENTIFIER = "an identifier; declare its bounds or categories to keep it"
FREE_TEXT = "free text; name it in dataset.text to use it"
_READABLE = 0.8  # the share of a column's cells that makes it one of numbers or dates
_FEWEST_EXACT = 4  # distinct numbers, beside which limits such as <5 are numbers too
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
    dates: Collection[str] = ()
    codes: Collection[str] = ()  # the columns that a file's header makes categories
    uncentred: Collection[str] = ()  # those with bounds that are scaled from 0 to 1
    infers: bool = False  # whether identifiers and codes are looked for, as in a user's table

    def declares(self, column: str) -> bool:
        """Whether the column has declared bounds or categories."""
        return column in self.bounds or column in self.categories


class _LeftOutError(Exception):
    """A column is of no use as a feature, for the reason given."""


def fit_columns(
    held_out: pd.DataFrame, declarations: Declarations, notes: list[str], table: pd.DataFrame
) -> tuple[list[Feature], dict[str, str]]:
    """Return the columns' features, and the columns that give none, with the reason. Where a
    column's own cells do not show its notation, those of the whole `table` may."""
    features: list[Feature] = []
    left_out = {}
    for name in sorted(held_out.columns, key=cells.fold):
        try:
            features += _fit_column(held_out[name], table, declarations, notes)
        except _LeftOutError as reason:
            left_out[name] = str(reason)
    return features, left_out


def about_numbers(
    rows: pd.DataFrame, features: list[Feature], declarations: Declarations
) -> Iterator[str]:
    """Yield a note for each column that is mostly numbers and yet is not read as a quantity."""
    kinds = {feature.column: type(feature) for feature in features}
    for name in rows:
        if name in declarations.categories or kinds.get(name) is Number:
            continue
        if not re.search(r"\d", bulk.lines(spelt := rows[name].astype(str))):
            continue
        written = spelt[cells.filled(spelt)]
        words = written[np.isnan(bulk.in_either_notation(written))]
        bands = cells.each(written, cells.is_limit, bool).sum() + len(words) == len(written)
        if 0 < len(words) < len(written) / 2 and not (bands or meanings.holds_codes(written)):
            fate = "read as categories" if name in kinds else "left out"
            yield (
                f"{name} is mostly numbers, but is {fate} for cells such as {words.mode()[0]!r}; "
                "name those in dataset.missing, or declare its bounds, to have a quantity"
            )


def encoding_of(
    features: Iterable[Feature], left_out: Mapping[str, str], encoded: bool = False
) -> Encoding:
    """Make an encoding of features, sorted by column so that the table's order does not matter.
    There need be no features if some columns of text or images are `encoded`."""
    encoding = Encoding(tuple(sorted(features, key=lambda feature: cells.fold(feature.column))))
    if encoding.width > MOST_WIDTH:
        raise FlDpError(
            f"The encoded table is wider than the limit of {MOST_WIDTH:,} features. "
            "Leave columns out with dataset.drop or dataset.features."
        )
    if not (encoding.features or encoded):
        reasons = [f" {name}: {reason}." for name, reason in left_out.items()]
        raise FlDpError("No column is left to use as a feature." + "".join(reasons[:5]))
    return encoding


def month_of(column: str, order: str, flags_missing: bool) -> Number:
    """Return the feature for a date's month, which is scaled without a look at any row."""
    return Number(column, "month", order, 1.0, 12.0, 6.5, 3.5, flags_missing)


def declared_category(name: str, declarations: Declarations) -> Category:
    """Return the feature of a column with declared categories."""
    return Category.spelt(name, declarations.categories[name])


def declared_features(
    name: str, reader: str, form: str, flags_missing: bool, declarations: Declarations
) -> list[Feature]:
    """Return the features of a column with declared bounds, standardised as if its values were
    spread evenly over them. `form` is its notation."""
    low, high = declarations.bounds[name]
    if reader != "year":  # a date's bounds are in years already
        low, high = map(float, READERS[reader](pd.Series([low, high]), "."))
    centre, scale = (low + high) / 2, (high - low) / math.sqrt(12)
    if name in declarations.uncentred:
        centre, scale = low, high - low
    number = Number(name, reader, form, low, high, centre, scale, flags_missing)
    return [number, month_of(name, form, flags_missing)] if reader == "year" else [number]


def _has_gaps(column: pd.Series, reader: str, form: str) -> bool:
    return bool(np.isnan(READERS[reader](column, form)).any())


def _fit_column(
    column: pd.Series, table: pd.DataFrame, declarations: Declarations, notes: list[str]
) -> Sequence[Feature]:
    """Decide whether a column holds numbers, dates or categories, and return its features."""
    name = str(column.name)
    if name in declarations.categories:
        category = declared_category(name, declarations)
        if not set(cells.each(column, cells.name)) & set(category.values):
            notes.append(f"{name}: no held-out cell has one of the declared categories")
        return [category]
    if pd.api.types.is_object_dtype(column) and not column.map(pd.api.types.is_scalar).all():
        raise _LeftOutError("its cells hold lists or other objects")
    written, values = column, bulk.in_either_notation(column)
    if not (filled := ~np.isnan(values)).all():
        filled[~filled] = cells.filled(bulk.part(column, ~filled))
        written, values = column[filled], values[filled]
    bounded, reader = name in declarations.bounds, declarations.readers.get(name)
    if name in declarations.dates:
        return _date_features(column, written, declarations)
    coded = isinstance(column.dtype, pd.CategoricalDtype)  # its numbers are names
    numeric = bool(reader) or (not coded and _of_numbers(written, values))
    if not numeric and any(_mostly(cells.years(written, order)) for order in ("dmy", "mdy")):
        return _date_features(column, written, declarations)
    if numeric and declarations.infers and not (bounded or reader):
        numeric = _is_quantity(written, values, notes)
    if not (numeric or bounded):
        return [_fit_category(column, written, declarations, notes)]
    reader = reader or "number"
    mark = declarations.decimal or notation.decimal_mark(column, table)
    if bounded:
        return declared_features(name, reader, mark, _has_gaps(column, reader, mark), declarations)
    return [_fit_number(column, reader, mark)]


def _date_features(
    column: pd.Series, written: pd.Series, declarations: Declarations
) -> list[Feature]:
    """Return a date's time in years and its month. `written` has the column's filled cells."""
    name = str(column.name)
    order = declarations.date_order or notation.date_order(column)
    if name in declarations.dates:
        order += cells.SERIAL
        if len(written) and not _mostly(years := cells.years(written, order)):
            odd = cells.text(written[np.isnan(years)].iloc[0])
            raise FlDpError(
                f"dataset.dates: {name} has cells such as {odd!r}, which are no dates. A year or a "
                "time stamp is a quantity as it is."
            )
    if name in declarations.bounds:
        gaps = _has_gaps(column, "year", order)
        return declared_features(name, "year", order, gaps, declarations)
    return [_fit_number(column, part, order) for part in ("year", "month")]


def _fit_category(
    column: pd.Series, written: pd.Series, declarations: Declarations, notes: list[str]
) -> Category:
    name = str(column.name)
    counts = pd.Series(cells.each(column, cells.name), dtype=object).value_counts().sort_index()
    if len(counts) == 1:
        raise _LeftOutError("one value only" if counts.index[0] else "no values")
    if len(counts) > max(20, len(written) / 2):
        if holds_sentences(written):
            raise _LeftOutError(FREE_TEXT)
        raise _LeftOutError("nearly every value differs, as in an identifier")
    if len(counts) > MOST_VALUES:
        notes.append(f"{name}: only the {MOST_VALUES} commonest values are told apart")
        counts = counts.nlargest(MOST_VALUES).sort_index()
    shares = tuple(counts / len(column)) if declarations.standardise_categories else ()
    commonest_first = (text for text, _ in text_counts(column).most_common())
    return Category.spelt(name, commonest_first).keeping(counts.index, shares)


def holds_sentences(column: pd.Series) -> bool:
    """Whether a column's first filled cells mostly have several words."""
    some = column[:1000]
    words = cells.each(some[cells.filled(some)], lambda cell: len(cells.text(cell).split()), int)
    return len(words) > 0 and bool(np.median(words) >= 3)


def _of_numbers(written: pd.Series, values: np.ndarray) -> bool:
    """Whether most filled cells are numbers. Limits count as numbers beside enough exact ones.
    Alone they are bands, as in <30 and >30."""
    if not re.search("[<>≤≥]", bulk.lines(written)):
        return _mostly(values)
    exact = np.where(cells.each(written, cells.is_limit, bool), np.nan, values)
    measured = len(np.unique(exact[~np.isnan(exact)])) >= _FEWEST_EXACT
    return _mostly(values if measured else exact)


def _is_quantity(written: pd.Series, values: np.ndarray, notes: list[str]) -> bool:
    """Whether a column of numbers is a quantity, and not codes. An identifier is left out."""
    name = str(written.name)
    whole = not (values % 1 > 0).any()
    coded = (whole and meanings.names_a_code(name)) or meanings.holds_codes(written)
    counts_rows = written.index.dtype.kind == "i" and np.ptp(values - written.index.to_numpy()) == 0
    if not (coded or counts_rows or (whole and meanings.names_a_number(name))):
        return True
    if (distinct := len(set(cells.each(written, cells.name)))) > max(20, len(written) / 2):
        raise _LeftOutError(IDENTIFIER)
    if coded and distinct > 1:
        notes.append(f"{name}: read as {distinct:,} categories; declare its bounds for a quantity")
        return False
    return True


def _mostly(values: np.ndarray) -> bool:
    return len(values) > 0 and bool(np.mean(~np.isnan(values)) >= _READABLE)


def _fit_number(column: pd.Series, reader: str, form: str) -> Number:
    name, values = str(column.name), READERS[reader](column, form)
    seen = values[~np.isnan(values)]
    gaps = len(seen) < len(values)
    distinct = len(np.unique(seen))
    if distinct + gaps < 2 and reader != "month":
        raise _LeftOutError("one value only" if distinct else "no values")
    if _ID_NAME.fullmatch(name) and distinct == len(values) > 20 and not (seen % 1).any():
        raise _LeftOutError(IDENTIFIER)
    low, high, mean, spread = (float(of(seen)) for of in (np.min, np.max, np.mean, np.std))
    return Number(name, reader, form, low, high, mean, spread or 1.0, gaps)
