"""How a table writes its numbers and dates. Where its cells do not tell, the user must."""

import re

import pandas as pd

from fl_dp.data.reading import bulk, cells
from fl_dp.errors import FlDpError

_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 and 1.234
_ONLY = {
    ".": re.compile(r"[+-]?([\d,]*\.\d+([eE][+-]?\d+)?|\d{1,3}(,\d{3}){2,})"),
    ",": re.compile(r"[+-]?([\d.]*,\d+([eE][+-]?\d+)?|\d{1,3}(\.\d{3}){2,})"),
}


def _bare(cell: str) -> str:
    return cells.bare(str(cells.unlimited(cell)))


def _written(column: pd.Series) -> list[str]:
    if pd.api.types.is_numeric_dtype(column):
        return []
    return [_bare(cell) for cell in cells.distinct(column)[1] if isinstance(cell, str)]


def form_of(cell: object) -> str:
    """Return what one cell shows of the notation. For a number that is the decimal mark which it
    must be using, or else "1.234" or "1,234". For a short date it is "dmy" or "mdy", or else
    "1/2"."""
    if not isinstance(cell, str):
        return ""
    if date := cells.SHORT_DATE.match(cells.text(cell)):
        if int(date[1]) > 12 or date[2] == ".":
            return "dmy"
        return "mdy" if int(date[3]) > 12 else "1/2"
    if _EITHER.fullmatch(bare := _bare(cell)):
        return "1.234" if "." in bare else "1,234"
    return next((mark for mark, form in _ONLY.items() if form.fullmatch(bare)), "")


def unclear_mark(column: object, example: str) -> FlDpError:
    """Return the error for a column whose decimal mark the cells do not show."""
    return FlDpError(
        f"Column {column!r}: {example!r} may have a decimal mark or a thousands separator. "
        "Set dataset.decimal=point or dataset.decimal=comma."
    )


def unclear_order(column: object, example: str) -> FlDpError:
    """Return the error for a column of dates whose order the cells do not show."""
    return FlDpError(
        f"Column {column!r}: {example!r} may have the day or the month first. "
        "Set dataset.date_order=dmy or dataset.date_order=mdy."
    )


def decimal_marks(column: pd.Series) -> set[str]:
    """Return the decimal marks that some cell of the column can only be using."""
    clear = [cell for cell in _written(column) if not _EITHER.fullmatch(cell)]
    return {mark for mark, form in _ONLY.items() if any(map(form.fullmatch, clear))}


def decimal_mark(column: pd.Series, table: pd.DataFrame) -> str:
    """Return a column's decimal mark, as its own cells show it, or else those of the table."""
    written = bulk.lines(column)
    clear = "." not in written or re.search(r"(?m)^-?\d+\.(\d\d?|\d{4,})$", written)
    if clear and not re.search(r"[^0-9.\n-]|\.\d+\.", written):  # as in most columns
        return "."
    doubtful = next(filter(_EITHER.fullmatch, _written(column)), None)
    marks = decimal_marks(column)
    if doubtful is None:
        return "," if "," in marks else "."
    marks = marks or set().union(*(decimal_marks(table[other]) for other in table))
    if len(marks) == 1:
        return marks.pop()
    if not marks and "." in doubtful and table.attrs.get("separator") != ";":
        return "."
    raise unclear_mark(column.name, doubtful)


def date_order(column: pd.Series) -> str:
    """Return "dmy" or "mdy", as the short dates of a column show it."""
    dates = list(filter(None, map(cells.SHORT_DATE.match, _written(column))))
    day_first = any(int(date[1]) > 12 or date[2] == "." for date in dates)
    month_first = any(int(date[3]) > 12 for date in dates)
    if dates and day_first == month_first:
        raise unclear_order(column.name, dates[0][0])
    return "mdy" if month_first else "dmy"
