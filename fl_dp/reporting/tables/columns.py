"""Tables as a reader sees them: plain headers, one precision a column, and no empty column."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from fl_dp.evaluation.intervals import Estimate
from fl_dp.reporting.content import Table
from fl_dp.reporting.words import name_of

BASE_DIFFERS = "settings of the model compared with"
# The page puts these columns last, and LaTeX leaves them out.
ASIDES = ("other settings", BASE_DIFFERS)
_ESTIMATE = re.compile(
    r"(?P<mean>-?\d+\.\d+) "
    r"(?P<interval>± \d+\.\d+|[\[(](?P<low>-?\d+\.\d+)(,| to) (?P<high>-?\d+\.\d+)[\])])"
)
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?|-?∞|undefined|")


class Entry(NamedTuple):
    """The text in one row of a column. An estimate's interval is kept apart from its mean."""

    text: str
    interval: str = ""
    bold: bool = False


class Column(NamedTuple):
    """One column of a table, ready for the page or for LaTeX."""

    header: str
    group: str  # a header that it shares with its neighbours, if any
    entries: list[Entry]
    numeric: bool


class Notation(NamedTuple):
    """How a table's estimates are written."""

    ends: bool = False  # whether it is "0.82 (0.81 to 0.83)", and never "0.82 ± 0.01"
    digits: int | None = None  # after the point; by default three, or five if a column needs them


_USUAL = Notation()


def _estimates(results: Sequence[Estimate | None], notation: Notation) -> list[str]:
    """Write a column of estimates, all with the same number of digits."""
    half_widths = [result.half for result in results if result and result.half > 0]
    digits = notation.digits or (5 if half_widths and max(half_widths) < 0.001 else 3)
    return [result.text(notation.ends, digits) if result else "" for result in results]


def _float_format(column: pd.Series, digits: int) -> str:
    """Choose one format for a column of floats: scientific, whole numbers, or so many decimals."""
    sizes = [abs(value) for value in column if math.isfinite(value)]
    largest = max(sizes, default=0)
    if largest and not 0.002 <= largest < 1e7:
        return "z.1e"
    return "z.0f" if all(size == round(size) for size in sizes) else f"z.{digits}f"


def _texts(column: pd.Series, notation: Notation) -> list[str]:
    """Write each value of a column as a reader sees it."""
    if any(isinstance(value, Estimate) for value in column):
        return _estimates(list(column), notation)
    if column.dtype.kind != "f":
        # Given a list, `isna` returns an array.
        return ["" if pd.isna(value) is True else str(value) for value in column]
    spec = _float_format(column, notation.digits or 3)
    return [format(value, spec).replace("nan", "undefined").replace("inf", "∞") for value in column]


def _entry(text: str, bold: bool, notation: Notation) -> Entry:
    """Make an entry, splitting the text into a mean and an interval if it is an estimate."""
    if not (match := _ESTIMATE.fullmatch(text)):
        return Entry(text, "", bold)
    interval = match["interval"]
    if notation.ends and match["low"]:
        interval = f"({match['low']} to {match['high']})"
    return Entry(match["mean"], interval, bold)


def columns_of(table: Table, notation: Notation = _USUAL) -> list[Column]:
    """Format the columns that a table shows, and leave out those that have no value.

    A line break in a column's name separates its group's header from its own.
    """
    frame = table.frame if table.shown is None else table.shown
    if table.ends:
        notation = notation._replace(ends=True)
    columns = []
    for name in sorted(frame.columns, key=lambda name: name in ASIDES):
        texts = _texts(frame[name], notation)
        entries = [
            _entry(text, (row, name) in table.bold, notation) for row, text in enumerate(texts)
        ]
        if frame.empty or set(texts) - {"", "undefined"}:
            group, _, header = str(name).rpartition("\n")
            numeric = all(_NUMBER.fullmatch(entry.text) for entry in entries)
            columns.append(Column(name_of(header), group, entries, numeric))
    return columns


def label_count(columns: Sequence[Column]) -> int:
    """Count the columns that say which row is which: those before the first one of estimates."""

    def has_estimates(column: Column) -> bool:
        return any("." in entry.text and entry.interval for entry in column.entries)

    return next((place for place, column in enumerate(columns) if has_estimates(column)), 1)
