"""Find the table in a file as people save it: its separator, its header and its rows."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from fl_dp.data import cells
from fl_dp.errors import FlDpError

_PEEK = 200  # lines in which to look for the header
_SEPARATORS = ",;\t|"


def read_table(path: Path, target: object, encoding: str, sheet: str | int | None) -> pd.DataFrame:
    try:
        if path.is_file() and not path.stat().st_size:
            raise FlDpError("the file is empty.")
        if path.suffix.lower() in (".parquet", ".pq"):
            return tidy(pd.read_parquet(path))
        if path.suffix.lower() in (".xlsx", ".xlsm", ".xls"):
            return _read_excel(path, target, sheet)
        return _read_text(path, target, encoding)
    except FlDpError as error:
        raise FlDpError(f"{path}: {error}") from None
    except (UnicodeError, LookupError) as error:
        raise FlDpError(
            f"{path} cannot be read as {encoding} text ({error}). Name its encoding, as in "
            "dataset.encoding=cp1252 or dataset.encoding=utf-16."
        ) from None
    except Exception as error:  # each format's library has its own kinds of error
        raise FlDpError(f"{path} cannot be read as a table: {str(error).strip()}") from error


def _read_excel(path: Path, target: object, sheet: str | int | None) -> pd.DataFrame:
    with pd.ExcelFile(path) as book:
        read = partial(pd.read_excel, book, header=None, dtype=object, na_filter=False)
        if sheet is None:
            tops = ((name, read(name, nrows=_PEEK).to_numpy().ravel()) for name in book.sheet_names)
            sheet = next((name for name, top in tops if _names_target(top, target)), 0)
        elif sheet not in range(len(book.sheet_names)):
            sheet = cells.find(sheet, list(book.sheet_names), "dataset.sheet", "sheet")
        grid = read(sheet)
    return _below_header(grid.iloc[_header(grid.head(_PEEK).to_numpy().tolist(), target) :])


def _read_text(path: Path, target: object, encoding: str) -> pd.DataFrame:
    with get_handle(path, "r", encoding=encoding, compression="infer") as opened:
        lines = list(islice(opened.handle, _PEEK))
    if any("\0" in line for line in lines[:1]):
        raise UnicodeError("it has NUL characters")
    readings = {
        mark: list(csv.reader(lines, delimiter=mark, skipinitialspace=True)) for mark in _SEPARATORS
    }
    separator = max(readings, key=lambda mark: _plausibility(readings[mark], target))
    rows = readings[separator]
    header = _header(rows, target)
    grid = pd.read_csv(
        path,
        sep=separator,
        encoding=encoding,
        header=None,
        names=range(max(map(len, rows))),
        dtype=str,
        na_filter=False,
        skipinitialspace=True,
        skip_blank_lines=False,
    )
    frame = _below_header(grid.iloc[header:])
    frame.attrs = {"separator": separator, "notes": list(_stray_quotes(frame, separator))}
    return frame


def _stray_quotes(frame: pd.DataFrame, separator: str) -> Iterator[str]:
    """A quote that is never meant as one swallows all the rows up to the next."""
    for name, column in frame.items():
        spanning = column[column.str.contains("\n", regex=False)]
        lines = spanning.str.count("\n")
        swallowed = lines[spanning.str.count(re.escape(separator)) >= lines * (frame.shape[1] - 1)]
        if len(swallowed):
            yield (
                f"{name}: quoted cells, the first in row {swallowed.index[0] + 1:,} of the data, "
                f"hold {swallowed.sum():,} line(s) that look like rows; check for a stray quote"
            )


def _names_target(row: Sequence[object], target: object) -> bool:
    return cells.fold(target) in map(cells.fold, row)


def _plausibility(rows: list[list[str]], target: object) -> tuple[bool, int, int]:
    """The right separator sets the target's name apart, and gives most rows the same width."""
    widths = Counter(len(row) for row in rows if len(row) > 1).most_common(1) or [(0, 0)]
    named = any(len(row) > 1 and _names_target(row, target) for row in rows)
    return named, widths[0][1], widths[0][0]


def _header(rows: Sequence[Sequence[object]], target: object) -> int:
    """The first well-filled row that names the target; failing that, the first well-filled one."""
    fills = [sum(cells.text(cell) != "" for cell in row) for row in rows]
    if not any(fills):
        raise FlDpError("the file is empty.")
    usual = np.median([fill for fill in fills if fill])
    full = [index for index, fill in enumerate(fills) if fill > 0.6 * usual]
    return next((index for index in full if _names_target(rows[index], target)), full[0])


def _below_header(grid: pd.DataFrame) -> pd.DataFrame:
    names, body = [cells.text(cell) for cell in grid.iloc[0]], grid.iloc[1:]
    width = max(index for index, name in enumerate(names) if name) + 1
    spilt = ~_blank(body.iloc[:, width:]).all(axis=1)
    if spilt.any():
        raise FlDpError(
            f"row {body.index[spilt][0] + 1} has more cells than the header's {width}. "
            "Quote cells that hold the separator, and name every column."
        )
    body = body[~_blank(body).all(axis=1)]  # an empty line gets no row number
    return tidy(body.iloc[:, :width].set_axis(names[:width], axis=1))


def _blank(frame: pd.DataFrame) -> np.ndarray:
    blank = frame.isna().to_numpy(bool, copy=True)
    for place, (_, column) in enumerate(frame.items()):
        if not pd.api.types.is_numeric_dtype(column):
            blank[:, place] |= (column.astype(str).str.strip() == "").to_numpy()
    return blank


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """An index that has a name is a column like any other."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def tidy(frame: pd.DataFrame) -> pd.DataFrame:
    """Give every column one clean name, and drop empty rows and repeats of the header."""
    frame = with_named_index(frame)
    names = [cells.text(name) or f"unnamed {i + 1}" for i, name in enumerate(frame.columns)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise FlDpError(
            f"more than one column is named {repeated[0]!r}. A header must name each once."
        )
    frame = frame.set_axis(names, axis=1).reset_index(drop=True)
    frame = frame[~_blank(frame).all(axis=1)]
    if frame.empty:
        raise FlDpError("the table has no rows.")
    suspects = frame[frame.iloc[:, -1].astype(str).str.strip() == names[-1]]
    headers = [
        row for row, *values in suspects.itertuples() if list(map(cells.text, values)) == names
    ]
    return frame.drop(index=headers)
