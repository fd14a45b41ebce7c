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
ASIDES = ("other settings", BASE_DIFFERS)  # the page has them last, and LaTeX not at all
_ESTIMATE = re.compile(r"(-?\d+\.\d+) (± \d+\.\d+|\[-?\d+\.\d+, -?\d+\.\d+\])")
_NUMBER = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?|-?∞|undefined|")


class Entry(NamedTuple):
    text: str
    interval: str = ""
    bold: bool = False


class Column(NamedTuple):
    header: str
    group: str  # a header above several columns
    entries: list[Entry]
    numeric: bool


def estimates(found: Sequence[Estimate | None]) -> list[str]:
    """Estimates as texts with three decimals, or five if every interval needs them."""
    halves = [each.half for each in found if each and each.half > 0]
    digits = 5 if halves and max(halves) < 0.001 else 3
    return ["" if each is None else each.text(digits=digits) for each in found]


def _texts(column: pd.Series) -> list[str]:
    if column.dtype.kind != "f":
        return ["" if pd.isna(cell) is True else str(cell) for cell in column]
    sizes = [abs(value) for value in column if math.isfinite(value)]
    form = ".0f" if all(size == round(size) for size in sizes) else ".3f"
    form = ".1e" if sizes and not (max(sizes) == 0 or 0.002 <= max(sizes) < 1e7) else form
    return [
        format(value, f"z{form}").replace("nan", "undefined").replace("inf", "∞")
        for value in column
    ]


def _entry(text: str, bold: bool) -> Entry:
    found = _ESTIMATE.fullmatch(text)
    return Entry(found[1], found[2], bold) if found else Entry(text, "", bold)


def columns_of(table: Table) -> list[Column]:
    frame, columns = table.frame if table.shown is None else table.shown, []
    for name in sorted(frame.columns, key=lambda name: name in ASIDES):
        texts = _texts(frame[name])
        entries = [_entry(text, (row, name) in table.bold) for row, text in enumerate(texts)]
        if frame.empty or set(texts) - {"", "undefined"}:
            group, _, header = str(name).rpartition("\n")
            numeric = all(_NUMBER.fullmatch(entry.text) for entry in entries)
            columns.append(Column(name_of(header), group, entries, numeric))
    return columns
