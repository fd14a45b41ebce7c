"""Tables as CSV files, in which users' text stays text."""

import re
from pathlib import Path

import pandas as pd

_FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|-")


def write_csv(table: pd.DataFrame, path: Path) -> None:
    """Write a table as CSV. Text that a spreadsheet would run as a formula gets a leading
    apostrophe."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if risky else cell

    table.map(inert).rename(columns=inert).to_csv(path, index=False, encoding="utf-8")
