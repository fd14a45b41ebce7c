"""`dataset.entry`: when a row's follow-up began, as a time on the target's scale or as a date."""

import re

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.stages import Prepared

_ROWS_SEARCHED = 20_000  # for a column that is plainly one of entries
_FEWEST_CONTINUED, _SHARE_CONTINUED = 10, 0.8  # of the rows that start late
_ENTRY_NAMES = {"start", "tstart", "entry", "enter", "t0"}
# Each word in the name of an end, with those that the name of its beginning may have there.
_BEGINNINGS = {
    "stop": "start",
    "end": "start|begin",
    "exit": "entry|enter",
    "out": "in",
    "2": "1",
    "1": "0",
}


def with_days_between(table: Prepared, frame: pd.DataFrame) -> pd.DataFrame:
    """Replace the target's dates with the days since each row's entry, or with no value."""
    target, entry = table.roles.target, table.roles.entry
    days = _days(table, frame[target]) - _days(table, frame[entry])
    table.notes.append(f"the time is the days from {entry} to {target}")
    if np.isnan(days).all():
        table.doubt(f"dataset.entry={entry}: it and {target} must both hold times, or both dates.")
    return frame.assign(**{target: days})


def _days(table: Prepared, column: pd.Series) -> np.ndarray:
    """Read each date as days since 1970, and any other cell as NaN.

    No cell may decide how another is read, so a date such as 03/04/2021 needs the declared order.
    """
    order = table.settings.date_order
    if order is None:
        short = cells.each(
            column, lambda cell: bool(cells.SHORT_DATE.match(cells.text(cell))), bool
        )
        if short.any():
            table.doubt(
                f"{column.name} has dates such as {cells.text(column[short].iloc[0])!r}. Set "
                "dataset.date_order=dmy or dataset.date_order=mdy."
            )
            column = cells.cleared(column, short)
    months = (cells.years(column, f"{order or 'dmy'}{cells.SERIAL}") - 1970) * 12
    whole = np.floor(np.nan_to_num(months))
    first, following = (
        (whole + step).astype("int64").astype("M8[M]").astype("M8[D]").astype(float)
        for step in (0, 1)
    )
    minutes = (first + (months - whole) * (following - first)) * 1440
    return minutes.round() / 1440


def holds_dates(column: pd.Series) -> bool:
    """Whether most of a column's first filled cells are written as dates."""
    written = column[cells.filled(column)][:_ROWS_SEARCHED]
    readable = (np.sum(~np.isnan(cells.years(written, order))) for order in ("dmy", "mdy"))
    return bool(max(readable) > len(written) / 2)


def doubt_unnamed_entry(table: Prepared) -> None:
    """Doubt a table whose rows plainly start after time 0, though it names no entry.

    It has a column that never exceeds the time, and that goes on from where other rows ended or is
    named like the time's beginning. Listing it as a feature, or dropping it, answers only the name.
    """
    frame, roles = table.frame[:_ROWS_SEARCHED], table.roles
    ends = cells.any_numbers(frame[roles.target])
    decided = [c for key in ("drop", "features") for c in table.settings.columns_named(frame, key)]
    for name in frame:
        if name in (roles.target, roles.event, roles.person):
            continue
        starts = cells.any_numbers(frame[name])
        if not (starts > 0).any() or (starts > ends).any():
            continue
        advice = (
            f"Rows seem to be followed from {name} to {roles.target}, and not from time 0. Set "
            f"dataset.entry={name}"
        )
        if _continues_other_rows(table, starts, ends):
            people = "" if roles.person else ", and name the column of people in dataset.person"
            table.doubt(f"{advice}{people}.")
        elif name not in decided and _names_the_beginning(name, roles.target):
            table.doubt(f"{advice}. If it is no such time, list it in dataset.features or .drop.")


def _continues_other_rows(table: Prepared, starts: np.ndarray, ends: np.ndarray) -> bool:
    """Whether most late rows start where the row above ended, or another row of their person."""
    continues = np.append(False, starts[1:] == ends[:-1])
    if table.roles.person:
        people = cells.each(table.frame[table.roles.person][: len(ends)], cells.name)
        ended = set(zip(people, ends, strict=True))
        continues = np.array([pair in ended for pair in zip(people, starts, strict=True)])
    late = (starts > 0) & (starts < ends)
    return bool(continues[late].sum() >= max(_FEWEST_CONTINUED, _SHARE_CONTINUED * late.sum()))


def _names_the_beginning(name: str, target: str) -> bool:
    """Whether a name is that of an entry: by itself, or as `age_in` is beside `age_out`."""
    name, target = cells.fold(name), cells.fold(target)
    patterns = (
        re.escape(target).replace(end, f"(?:{beginning})")
        for end, beginning in _BEGINNINGS.items()
        if end in target
    )
    return name.strip("_") in _ENTRY_NAMES or any(re.fullmatch(p, name) for p in patterns)
