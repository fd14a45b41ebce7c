"""What a cell means: a name, a number, a date, or nothing.

Each function reads a cell by itself, so no row changes how another is read.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta

import numpy as np
import pandas as pd

from fl_dp.errors import FlDpError, suggest

_MISSING = {"", "?", "na", "n/a", "n.a", "nan", "null", "<na>"}
_MISSING |= {"#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"}  # a spreadsheet's
_MISSING |= {f".{letter}" for letter in "abcdefghijklmnopqrstuvwxyz_"}  # Stata's and SAS's
_NO_NUMBER = _MISSING | {"none", "-", "--", "–", "missing", "unknown"}
_TRUTH = {"true": 1.0, "false": 0.0}
_UNITS = re.compile(r"[$€£¥%]|(?<=\d)[ '\u2019](?=\d{3})")
_NEGATIVE = re.compile(r"\(([\d.,]+)\)|([\d.,]+)-")  # as accountants write it
_LIMIT = re.compile(r"^\s*([<>]=?|[≤≥])\s*(?=[-−+]?[.,]?\d)")  # as in <5 or > 89
_ONE_NUMBER = re.compile(r"-?(0|[1-9]\d*)([.,](?!\d{3}$)\d+)?(e[+-]?\d+)?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}
_DATES = ("ISO8601", "%b-%Y", "%b %Y", "%B %Y", "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y")
_WORDY_DATES = ("%b %d, %Y", "%B %d, %Y")
_LIKE_A_DATE = re.compile(r"(?=.*\d{2}).*\w[-/ ]\w")
SERIAL = " or serial"
SHORT_DATE = re.compile(r"^(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?: .*)?$")


def text(cell: object) -> str:
    """One spelling for a value, whether it came from a CSV file, a spreadsheet or a DataFrame."""
    if isinstance(cell, str):
        spelt = unicodedata.normalize("NFC", " ".join(cell.split()))
        return spelt[:-2] if spelt.endswith(".0") and spelt[:-2].lstrip("-").isdigit() else spelt
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, datetime):
        return cell.isoformat().removesuffix("T00:00:00")
    return text(str(cell))


def fold(cell: object) -> str:
    """As `text`, but the same in any letter case or width, and with or without a full stop."""
    return unicodedata.normalize("NFKC", text(cell)).casefold().removesuffix(".")


def name(cell: object) -> str:
    """As `fold`, but empty for any mark of a missing value."""
    folded = fold(cell)
    return "" if folded in _MISSING else folded


def bare(cell: str) -> str:
    """A number's text with its sign in front, and no currency, per cent sign or inner spaces."""
    plain = _UNITS.sub("", unicodedata.normalize("NFKC", cell)).replace("−", "-").strip()
    negative = _NEGATIVE.fullmatch(plain)
    return f"-{negative[1] or negative[2]}" if negative else plain


def number(cell: object, decimal: str = ".") -> float:
    if isinstance(cell, str):
        cell = bare(cell)
        if _GROUPED[decimal].fullmatch(cell):
            cell = cell.replace("," if decimal == "." else ".", "").replace(",", ".")
        cell = "" if "_" in cell else _TRUTH.get(cell.casefold(), cell)
    try:
        return float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return math.nan


def unlimited(cell: object) -> object:
    """A laboratory's limit, such as <5 or > 89, without its sign. Any other cell stays as it is."""
    return _LIMIT.sub("", cell) if isinstance(cell, str) else cell


def is_limit(cell: object) -> bool:
    return isinstance(cell, str) and bool(_LIMIT.match(cell))


def each(column: pd.Series, read: Callable[[object], object], dtype: type = object) -> np.ndarray:
    """Apply `read` to every cell, calling it once for each distinct value."""
    codes, distinct = column.array.factorize(use_na_sentinel=False)
    return np.array([read(cell) for cell in distinct.tolist()], dtype)[codes]


def filled(column: pd.Series) -> np.ndarray:
    """Whether each cell holds more than a mark for "no value"."""
    if pd.api.types.is_numeric_dtype(column):
        return column.notna().to_numpy()
    return each(column, lambda cell: fold(cell) not in _NO_NUMBER, bool)


def _as_mark(cell: object) -> str:
    """The same for -999, -999.00, -999,0 and (999). 099 and 99,000 are only as they are spelt."""
    digits = bare(spelt := fold(cell))
    return str(float(digits.replace(",", "."))) if _ONE_NUMBER.fullmatch(digits) else spelt


def without_marks(table: pd.DataFrame, missing: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """The table with no value in each cell that is one of its column's marks."""
    if not missing:
        return table
    in_any_case = {fold(column): marks for column, marks in missing.items()}
    cleared = table.copy(deep=False)
    for place, (column, own) in enumerate(table.items()):
        if marks := set(map(_as_mark, missing.get(column, in_any_case.get(fold(column), ())))):
            marked = each(own.map(text) if own.dtype == object else own, _as_mark)  # lists too
            cleared.isetitem(place, own.mask(np.isin(marked, list(marks))))
    return cleared


def numbers(column: pd.Series, decimal: str) -> np.ndarray:
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(float, na_value=np.nan)
    elif column.dtype.kind == "m":
        values = column.dt.total_seconds().to_numpy(float, na_value=np.nan)
    else:
        values = each(column, lambda cell: number(unlimited(cell), decimal), float)
    return np.where(np.isfinite(values), values, np.nan)


def any_numbers(column: pd.Series) -> np.ndarray:
    """With a decimal point or, where a cell cannot have that, a decimal comma."""
    with_point = numbers(column, ".")
    return np.where(np.isnan(with_point), numbers(column, ","), with_point)


def first_digits(cell: object) -> float:
    """The first whole number in a text such as "10+ years" or "871xx"; "< 1 year" is 0."""
    found = re.search(r"\d+", spelt := text(cell))
    return int(found[0]) - spelt.startswith("<") if found else math.nan


def _from_serial(cell: object) -> object:
    days = number(text(cell).replace(",", "."))
    if 1e7 < days < 3e7:  # as in 20210131
        return re.sub(r"(\d{4})(\d\d)(\d\d)", r"\1-\2-\3", text(cell))
    # A smaller number is more likely a year.
    return datetime(1899, 12, 30) + timedelta(days) if 3000 < days < 130_000 else cell


def years(column: pd.Series, order: str) -> np.ndarray:
    """Dates as years with a fraction, each month a twelfth. `order` is "dmy" or "mdy". With
    `SERIAL` after it, a number is a spreadsheet's count of days."""
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    if order.endswith(SERIAL):
        distinct, order = list(map(_from_serial, distinct)), order.removesuffix(SERIAL)
    spelt = np.array([SHORT_DATE.sub(r"\1/\3/\4", text(cell)) for cell in distinct], object)
    short = "%d/%m" if order == "dmy" else "%m/%d"
    values = np.full(len(spelt), np.nan)
    plausible = np.array([bool(_LIKE_A_DATE.match(cell)) for cell in spelt], bool)
    for form in (f"{short}/%Y", f"{short}/%y", *_DATES, *_WORDY_DATES):
        if not (pending := np.isnan(values) & plausible).any():
            break
        when = pd.to_datetime(spelt[pending], format=form, errors="coerce", utc=True)
        days = when.day - 1 + (when.hour + when.minute / 60) / 24
        values[pending] = when.year + (when.month - 1 + days / when.days_in_month) / 12
    return values[codes]


def find(wanted: object, known: list[str], setting: str, what: str = "column") -> str:
    """The entry of `known` that a setting names: exactly, or else in another letter case. A column
    may also go by its number, from 0, or from -1 at the end."""
    matches = [entry for entry in known if text(entry) == text(wanted)]
    matches = matches or [entry for entry in known if fold(entry) == fold(wanted)]
    if (
        not matches
        and what == "column"
        and text(wanted) in map(str, range(-len(known), len(known)))
    ):
        return known[int(text(wanted))]
    if not matches:
        spelt = text(wanted)
        raise FlDpError(f"{setting}: there is no {what} {spelt!r}. {suggest(spelt, known)}")
    return matches[0]
