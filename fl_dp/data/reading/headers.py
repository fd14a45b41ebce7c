"""From a grid of cells to a table: its header, one name for each column, and its rows."""

from collections.abc import Sequence
from itertools import starmap

import numpy as np
import pandas as pd

from fl_dp.data.reading import bulk, cells
from fl_dp.errors import FlDpError

PEEK = 200  # lines in which to look for the header
Names = Sequence[object] | None  # `dataset.columns`
TOTALS = "total", "totals", "grand total", "sum", "mean", "average"


def names_target(row: Sequence[object], target: object) -> bool:
    """Whether a row has the target's name. An integer does not count, since it may be the column's
    place, and any row may hold it."""
    return type(target) is not int and cells.fold(target) in map(cells.fold, row)


def table_in(grid: pd.DataFrame, target: object, columns: Names) -> pd.DataFrame:
    """Find the table in a grid of cells. Its header is the first well-filled row that names the
    target, or else the first well-filled one. With `columns`, that row is data."""
    blank = _blank(grid)
    rows = grid.head(PEEK).to_numpy().tolist()
    fills = np.sum(~blank[:PEEK], axis=1).tolist()
    if not any(fills):
        raise FlDpError("the file is empty.")
    usual = np.median([fill for fill in fills if fill])
    full = [index for index, fill in enumerate(fills) if fill > 0.6 * usual]
    if columns is not None:
        start = next(i for i, fill in enumerate(fills) if fill > 1 or i in full)
        body, blank = grid.iloc[start:], blank[start:]
        return tidy(
            body.iloc[~blank.all(axis=1), : np.flatnonzero(~blank.all(axis=0))[-1] + 1], columns
        )
    header = next((index for index in full if names_target(rows[index], target)), full[0])
    names, below = rows[header], [rows[index] for index in full if index > header]
    if shifted := _has_row_names(names, below):
        names = ["", *names[:-1]]
    _require_a_header(names, [rows[index] for index in full if index != header], target)
    frame = _below_header(names, grid.iloc[header + 1 :], blank[header + 1 :])
    if shifted:
        frame.attrs["notes"] = ["the header is one name short, so rows start with their own names"]
    return frame


def _has_row_names(names: list[object], rows: list[list[object]]) -> bool:
    """Whether each row starts with a name for which the header has no column, as R's `write.table`
    saves them."""
    short = len(names) > 2 and not cells.text(names[-1]) and all(map(cells.text, names[:-1]))
    longer = sum(cells.text(row[-1]) != "" for row in rows) > len(rows) / 2
    return short and longer and len({row[0] for row in rows}) == len(rows)


def _require_a_header(names: list[object], rows: list[list[object]], target: object) -> None:
    """Refuse a header that looks like data. A name does if its column has it again, or if both it
    and the column are numbers."""

    def like_data(name: object, column: Sequence[object]) -> bool:
        numbers = np.mean([not np.isnan(cells.number(cell)) for cell in column]) > 0.8
        repeated = cells.fold(name) in map(cells.fold, column)
        return repeated or bool(numbers and not np.isnan(cells.number(name)))

    spelt = list(map(cells.text, names))
    rows = [row for row in rows if row != names]
    counting = any(spelt == list(map(str, range(i, i + len(spelt)))) for i in (0, 1))
    if counting or not rows:  # as pandas numbers its columns
        return
    columns = [pair for pair in zip(spelt, zip(*rows, strict=True), strict=True) if pair[0]]
    of_target = [pair for pair in columns if cells.fold(pair[0]) == cells.fold(target)]
    if not of_target and type(target) is int and -len(columns) <= target < len(columns):
        of_target = [columns[target]]
    if not all(starmap(like_data, of_target)):
        return
    looks = [(name, like_data(name, column)) for name, column in columns]
    if np.mean([look for _, look in looks]) >= 0.5:
        odd = ", ".join([name for name, look in looks if look][:4])
        raise FlDpError(
            f"the file seems to have no header, since {odd} look like data. Name "
            f"its {len(looks)} columns, as in 'dataset.columns=[age,job,...]', or give "
            "'dataset.columns=[]' to number them from 0."
        )


def _below_header(header: list[object], body: pd.DataFrame, blank: np.ndarray) -> pd.DataFrame:
    names = [cells.text(cell) for cell in header]
    width = max(index for index, name in enumerate(names) if name) + 1
    if (spilt := ~blank[:, width:].all(axis=1)).any():
        raise FlDpError(
            f"row {body.index[spilt][0] + 1} has more cells than the header's {width}. "
            "Quote cells that hold the separator, and name every column."
        )
    filled = ~blank.all(axis=1)  # an empty line gets no row number
    frame = tidy(body[filled].iloc[:, :width].set_axis(names[:width], axis=1))
    if skipped := int(np.flatnonzero(filled)[-1] + 1 - filled.sum()):
        frame.attrs["empty rows"] = skipped
    return frame


def totals_label(frame: pd.DataFrame) -> str:
    """Return the word, such as Total, with which the last row alone starts, or else ""."""
    first_column = frame.iloc[:, 0]
    label = cells.text(first_column.iloc[-1])
    if cells.fold(label).removesuffix(":") not in TOTALS:
        return ""
    return label if np.sum(cells.each(first_column, cells.text) == label) == 1 else ""


def _blank(frame: pd.DataFrame) -> np.ndarray:
    blank = np.empty(frame.shape, bool)
    for place, (_, column) in enumerate(frame.items()):
        blank[:, place] = bulk.blank(column)
    return blank


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Turn an index that has a name into a column like any other."""
    named = [name for name in frame.index.names if name is not None and name not in frame]
    return frame.reset_index(named) if named else frame


def tidy(frame: pd.DataFrame, columns: Names = None) -> pd.DataFrame:
    """Give every column a clean name of its own, and drop empty rows and repeats of the header.

    A second `score` becomes `score (2)`, and `attrs["copies"]` has the first one's name for it.
    """
    frame = with_named_index(frame)
    if columns and len(columns) != frame.shape[1]:
        raise FlDpError(f"dataset.columns has {len(columns)} names for {frame.shape[1]} columns.")
    titles = frame.columns if columns is None else columns or range(frame.shape[1])
    names = [cells.text(name) or f"unnamed {i + 1}" for i, name in enumerate(titles)]
    distinct: dict[str, str] = {}
    for name in names:
        free = (f"{name} ({count})" for count in range(2, len(names) + 2))
        unique = next(n for n in free if n not in (*names, *distinct)) if name in distinct else name
        distinct[unique] = name
    frame = frame.set_axis(list(distinct), axis=1).reset_index(drop=True)
    if _blank(frame.iloc[:, :20]).all(axis=1).any():  # which spares most wide tables the rest
        frame = frame[~_blank(frame).all(axis=1)]
    if frame.empty:
        raise FlDpError("the table has no rows.")
    if (suspects := frame.iloc[:, -1].astype(str).str.strip() == names[-1]).any():
        rows = frame[suspects].itertuples()
        frame = frame.drop([index for index, *row in rows if list(map(cells.text, row)) == names])
    frame.attrs = {key: value for key, value in frame.attrs.items() if key != "copies"}
    if copies := {unique: name for unique, name in distinct.items() if unique != name}:
        frame.attrs["copies"] = copies  # pandas copies `attrs` at every step, so it stays small
    return frame
