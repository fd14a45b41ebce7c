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
_ESTIMATE = re.compile(r"(-?\d+\.\d+) (± \d+\.\d+|\[-?\d+\.\d+, -?\d+\.\d+\])")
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


def estimates(results: Sequence[Estimate | None]) -> list[str]:
    """Write estimates with three decimals, or with five if every interval needs them."""
    half_widths = [result.half for result in results if result and result.half > 0]
    digits = 5 if half_widths and max(half_widths) < 0.001 else 3
    return ["" if result is None else result.text(digits=digits) for result in results]


def _float_format(column: pd.Series) -> str:
    """Choose one format for a column of floats: scientific, whole numbers, or three decimals."""
    sizes = [abs(value) for value in column if math.isfinite(value)]
    largest = max(sizes, default=0)
    if largest and not 0.002 <= largest < 1e7:
        return "z.1e"
    return "z.0f" if all(size == round(size) for size in sizes) else "z.3f"


def _texts(column: pd.Series) -> list[str]:
    """Write each value of a column as a reader sees it."""
    if column.dtype.kind != "f":
        # Given a list, `isna` returns an array.
        return ["" if pd.isna(value) is True else str(value) for value in column]
    spec = _float_format(column)
    return [format(value, spec).replace("nan", "undefined").replace("inf", "∞") for value in column]


def _entry(text: str, bold: bool) -> Entry:
    """Make an entry, splitting the text into a mean and an interval if it is an estimate."""
    match = _ESTIMATE.fullmatch(text)
    return Entry(match[1], match[2], bold) if match else Entry(text, "", bold)


def columns_of(table: Table) -> list[Column]:
    """Format the columns that a table shows, and leave out those that have no value.

    A line break in a column's name separates its group's header from its own.
    """
    frame = table.frame if table.shown is None else table.shown
    columns = []
    for name in sorted(frame.columns, key=lambda name: name in ASIDES):
        texts = _texts(frame[name])
        entries = [_entry(text, (row, name) in table.bold) for row, text in enumerate(texts)]
        if frame.empty or set(texts) - {"", "undefined"}:
            group, _, header = str(name).rpartition("\n")
            numeric = all(_NUMBER.fullmatch(entry.text) for entry in entries)
            columns.append(Column(name_of(header), group, entries, numeric))
    return columns
