"""What a cell means: a name, a number, a date, or nothing.

Each function reads a cell by itself, so no row changes how another is read. That includes the
column's dtype, which one cell can change: a value is read alike whichever dtype holds it.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd

from fl_dp.errors import FlDpError, suggest

MISSING_MARKS = {"", "?", "na", "n/a", "n.a", "nan", "null", "<na>"}
MISSING_MARKS |= {"#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"}  # Excel's
MISSING_MARKS |= {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}  # Stata's and SAS's
NO_NUMBER = MISSING_MARKS | {"none", "-", "--", "–", "missing", "unknown"}
_TRUTH = {"true": 1.0, "false": 0.0}
_UNITS = re.compile(r"[$€£¥%]|(?<=\d)[ '\u2019](?=\d{3})")
_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")  # as accountants write it
_LIMIT = re.compile(r"^\s*([<>]=?|[≤≥])\s*(?=[-−+]?[.,]?\d)")  # as in <5 or > 89
_ONE_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,](?!\d{3}$)\d+)?(e[+-]?\d+)?")
_RANGE = re.compile(r"(\S+) thru (\S+)")  # of missing values, as SPSS writes it
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}
_DATES = ("ISO8601", "%b-%Y", "%b %Y", "%B %Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y")
_WORDY_DATES = ("%b %d, %Y", "%B %d, %Y")
_LIKE_A_DATE = re.compile(r"(?=.*\d{2}).*\w[-/ ]\w")
# One date with nanoseconds would make pandas parse all in that unit, which spans only 1677 to 2262.
_BELOW_MICROSECONDS = re.compile(r"(?<=\.\d{6})\d+")
EXACT_IN_FLOAT = 2**53  # up to here a float holds every whole number
_LARGEST_INTEGER = 2**64  # that a column of integers can hold
_SAME_IF_EQUAL = {int, float, bool, date, type(None)}  # unlike, say, times in two zones
_NEVER_CONFUSED = [{kind, str, type(None)} for kind in (int, float, bool, date)]
SERIAL = " or serial"
SHORT_DATE = re.compile(r"^(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?: .*)?$")


def text(cell: object) -> str:
    """Spell a value in one way, whether it came from a CSV file, a spreadsheet or a DataFrame."""
    if isinstance(cell, str):
        spelt = unicodedata.normalize("NFC", " ".join(cell.split()))
        return spelt[:-2] if spelt.endswith(".0") and spelt[:-2].lstrip("-").isdigit() else spelt
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, float) and cell.is_integer() and abs(cell) <= _LARGEST_INTEGER:
        return str(int(cell))
    if isinstance(cell, datetime):
        return cell.isoformat().removesuffix("T00:00:00")
    return text(str(cell))


def fold(cell: object) -> str:
    """Spell a value alike in any letter case or width, and with or without a final full stop."""
    return unicodedata.normalize("NFKC", text(cell)).casefold().removesuffix(".")


def name(cell: object) -> str:
    """Return a cell's folded text, or an empty string if it is a usual mark of a missing value."""
    folded = fold(cell)
    return "" if folded in MISSING_MARKS else folded


def bare(cell: str) -> str:
    """Respell a number with its sign in front, and no currency, per cent sign or inner spaces."""
    plain = _UNITS.sub("", unicodedata.normalize("NFKC", cell)).replace("−", "-").strip()
    negative = _NEGATIVE.fullmatch(plain)
    return f"-{negative[1] or negative[2]}" if negative else plain


def number(cell: object, decimal: str = ".") -> float:
    """Read a cell as a number with the given decimal mark, or as NaN. True is 1, and a duration is
    its seconds."""
    if isinstance(cell, str):
        cell = bare(cell)
        if _GROUPED[decimal].fullmatch(cell):
            cell = cell.replace("," if decimal == "." else ".", "").replace(",", ".")
        cell = "" if "_" in cell else _TRUTH.get(cell.casefold(), cell)
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    try:
        return float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError):
        return math.nan


def unlimited(cell: object) -> object:
    """Take the sign off a laboratory's limit, such as <5 or > 89. Any other cell stays as it is."""
    return _LIMIT.sub("", cell) if isinstance(cell, str) else cell


def is_limit(cell: object) -> bool:
    """Whether a cell is a laboratory's limit, such as <5 or > 89."""
    return isinstance(cell, str) and bool(_LIMIT.match(cell))


def distinct(column: pd.Series) -> tuple[np.ndarray, list[object]]:
    """Return each row's index among the column's distinct cells, and those cells.

    pandas takes True, 1 and 1.0 for one value, and lets the first stand for all. So in a column of
    Python objects, only cells of one type are merged.
    """
    objects = column.tolist() if column.dtype == object else []
    types = set(map(type, objects))
    if any(types <= alike for alike in _NEVER_CONFUSED):
        codes, values = column.array.factorize(use_na_sentinel=False)
        return codes, values.tolist()
    keys = list(map(_identity, objects))
    cell_of = dict(zip(keys, objects, strict=True))
    code_of = {key: code for code, key in enumerate(cell_of)}
    codes = np.fromiter(map(code_of.__getitem__, keys), np.intp, len(keys))
    return codes, list(map(_as_in_a_typed_column, cell_of.values()))


def _identity(cell: object) -> object:
    """Return a key that two cells share only if they are read alike."""
    kind = type(cell)
    if kind is str:
        return cell
    return kind, cell if kind in _SAME_IF_EQUAL else repr(cell)


def _as_in_a_typed_column(cell: object) -> object:
    """Return the object that pandas would give for this cell in a column of its own dtype."""
    with suppress(ValueError, OverflowError):  # beyond what such a column holds
        if isinstance(cell, np.datetime64):
            return pd.Timestamp(cell)
        if isinstance(cell, timedelta | np.timedelta64):
            return pd.Timedelta(cell)
    return cell.item() if isinstance(cell, np.generic) else cell


def each(column: pd.Series, read: Callable[[object], object], dtype: type = object) -> np.ndarray:
    """Apply `read` to every cell, calling it once for each distinct value."""
    codes, values = distinct(column)
    return np.array([read(cell) for cell in values], dtype)[codes]


def fits_floats(column: pd.Series) -> bool:
    """Whether the column would be read alike as floats, which pandas makes of it beside a gap."""
    if column.dtype.kind in "iu":
        return not ((column > EXACT_IN_FLOAT) | (column < -EXACT_IN_FLOAT)).any()
    return column.dtype.kind != "b"


def cleared(column: pd.Series, rows: np.ndarray) -> pd.Series:
    """Return the column with no value in the rows of a mask, and all other cells as they were."""
    if rows.any() and not fits_floats(column):
        column = column.astype(object)
    return column.mask(rows)


def filled(column: pd.Series) -> np.ndarray:
    """Whether each cell holds more than a mark for "no value"."""
    if pd.api.types.is_numeric_dtype(column):
        return column.notna().to_numpy()
    return each(column, lambda cell: fold(cell) not in NO_NUMBER, bool)


def _as_mark(cell: object) -> str:
    """Spell -999, -999.00, -999,0 and (999) alike. 099 and 99,000 keep their own spellings."""
    digits = bare(spelt := fold(cell))
    return str(float(digits.replace(",", "."))) if _ONE_NUMBER.fullmatch(digits) else spelt


def range_mark(low: object, high: object) -> str:
    """Spell the mark for all the numbers from `low` to `high`, which may be infinite or equal."""
    return text(low) if low == high else f"{text(low)} thru {text(high)}"


def _range_in(mark: str) -> tuple[float, float] | None:
    """Return the ends of a mark such as "97 thru 99", or None for a mark of one value."""
    ends = _RANGE.fullmatch(fold(mark))
    return ends and (number(ends[1]), number(ends[2]))


def has_ranges(missing: Mapping[str, Sequence[str]]) -> bool:
    """Whether any column's marks of missing values include a range."""
    return any(_range_in(mark) for marks in missing.values() for mark in marks)


def marked(column: pd.Series, marks: Sequence[str]) -> np.ndarray:
    """Whether each cell is one of the marks of a missing value, or a number within one's range."""
    rows = np.isin(each(column, _as_mark), list(map(_as_mark, marks)))
    for low, high in filter(None, map(_range_in, marks)):
        values = any_numbers(column)
        rows |= (low <= values) & (values <= high)
    return rows


def without_marks(table: pd.DataFrame, missing: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Return the table with no value in each cell that is one of its column's marks."""
    if not missing:
        return table
    in_any_case = {fold(column): marks for column, marks in missing.items()}
    result = table.copy(deep=False)
    for place, (title, column) in enumerate(table.items()):
        if marks := missing.get(title, in_any_case.get(fold(title), ())):
            result.isetitem(place, cleared(column, marked(column, marks)))
    return result


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    """Read each cell as a finite number, or as NaN. A limit such as <5 is read as its number."""
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(float, na_value=np.nan)
    elif column.dtype.kind == "m":
        values = column.dt.total_seconds().to_numpy(float, na_value=np.nan)
    else:
        values = each(column, lambda cell: number(unlimited(cell), decimal), float)
    return np.where(np.isfinite(values), values, np.nan)


def any_numbers(column: pd.Series) -> np.ndarray:
    """Read each cell with a decimal point or, if it cannot have one, with a decimal comma."""
    with_point = numbers(column, ".")
    return np.where(np.isnan(with_point), numbers(column, ","), with_point)


def first_digits(cell: object) -> float:
    """Read the first whole number in a text such as "10+ years" or "871xx"; "< 1 year" is 0."""
    spelt = text(cell)
    digits = re.search(r"\d+", spelt)
    if not digits:
        return math.nan
    return float(digits[0]) - 1 if spelt.startswith("<") else float(digits[0])


def _from_serial(cell: object) -> object:
    """Turn a spreadsheet's count of days, or a number such as 20210131, into a date."""
    days = number(text(cell).replace(",", "."))
    if 1e7 < days < 3e7:  # as in 20210131
        return re.sub(r"(\d{4})(\d\d)(\d\d)", r"\1-\2-\3", text(cell))
    # A smaller number is more likely a year.
    return datetime(1899, 12, 30) + timedelta(days) if 3000 < days < 130_000 else cell


def _date_text(cell: object) -> str:
    """Spell a short date with slashes and no time, and cut any other time to microseconds."""
    spelt = SHORT_DATE.sub(r"\1/\3/\4", text(cell))
    return _BELOW_MICROSECONDS.sub("", spelt) if "." in spelt else spelt


def years(column: pd.Series, order: str) -> np.ndarray:
    """Read dates as years with a fraction, in which each month is a twelfth.

    `order` is "dmy" or "mdy". With `SERIAL` after it, a number is a spreadsheet's count of days.
    """
    codes, dates = distinct(column)
    if order.endswith(SERIAL):
        dates = list(map(_from_serial, dates))
    spelt = np.array(list(map(_date_text, dates)), object)
    short = "%d/%m" if order.startswith("dmy") else "%m/%d"
    values = np.full(len(spelt), np.nan)
    plausible = np.array([bool(_LIKE_A_DATE.match(cell)) for cell in spelt], bool)
    for form in (f"{short}/%Y", f"{short}/%y", *_DATES, *_WORDY_DATES):
        if not (pending := np.isnan(values) & plausible).any():
            break
        when = pd.to_datetime(spelt[pending], format=form, errors="coerce", utc=True)
        if when.notna().any():
            days = when.day - 1 + (when.hour + when.minute / 60) / 24
            values[pending] = when.year + (when.month - 1 + days / when.days_in_month) / 12
    return values[codes]


def find(wanted: object, names: list[str], setting: str, what: str = "column") -> str:
    """Return the entry of `names` that a setting means: exactly, or else in another letter case. A
    column may also go by its number, from 0, or from -1 at the end."""
    for spelling in (text, fold):
        spelt = spelling(wanted)
        for entry in names:
            if spelling(entry) == spelt:
                return entry
    spelt = text(wanted)
    if what == "column" and spelt in map(str, range(-len(names), len(names))):
        return names[int(spelt)]
    raise FlDpError(f"{setting}: there is no {what} {spelt!r}. {suggest(spelt, names)}")
