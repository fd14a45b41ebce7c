"""Cells that may be no data: codes for a missing value, and rows of units or of totals.

These read training rows, so they only refuse or print, and never change the reading.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from itertools import starmap

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.missing import own_marks
from fl_dp.data.reading import bulk, cells
from fl_dp.data.reading.headers import PEEK
from fl_dp.data.settings import ALL_COLUMNS, DatasetSettings, listed, marks_by_column
from fl_dp.data.stages import Chosen
from fl_dp.errors import FlDpError

_CODE = re.compile(r"-[1-9]|-?(9*[7-9]|9{2,}[56]|7{2,}|8{2,}|6{3,}|9{2,}\.9+)")
_FEWEST, _MANY = 3, 0.01  # rows that must share a value, and the share that counts as many
# Distances from the other values, in widths of their range.
_FAR_FOR_MANY, _FAR_FOR_FEW, _FAR_FOR_ANY_NUMBER = 1, 5, 3
_FEWEST_OTHERS, _OUTERMOST = 10, 4
_TOTALS = {"total", "totals", "grand total", "sum", "mean", "average"}
_MOST_CLASSES, _MOST_HEADINGS = 20, 3


def codes_among(values: np.ndarray, any_number: bool = True) -> list[float]:
    """The values that lie far outside the rest, and that rows share. One that looks like a code
    needs less of both. A negative one needs no distance from values that are never negative. With
    `any_number`, other numbers count too, except for zero."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    many, coded = counts >= max(_FEWEST, _MANY * counts.sum()), np.zeros(len(distinct), bool)
    shared = counts >= _FEWEST
    shared[_OUTERMOST:-_OUTERMOST] = False
    if not shared.any():
        return []
    coded[shared] = [bool(_CODE.fullmatch(cells.text(str(each)))) for each in distinct[shared]]
    coded &= (distinct != 7) & (distinct != 8) | (distinct[-1:] == 9)  # codes only beside a 9
    if len(rest := distinct[~coded]) < 2:
        return []
    found, step = np.zeros_like(coded), max(1, np.diff(rest).min())
    for beyond in (rest[0] - distinct, distinct - rest[-1]):
        if beyond[beyond > 0].min(initial=np.inf) > step:  # or else a scale just goes on
            far, negative = beyond / np.ptp(rest), (distinct < 0) & (rest[0] >= 0)
            near = _FAR_FOR_MANY / (2 if len(rest) > _FEWEST_OTHERS else 1)  # as 99 is for minutes
            clear = (far >= _FAR_FOR_FEW) | (many & ((far >= near) | negative))
            found |= (beyond > 0) & clear
    if any_number and len(rest := distinct[~found]) > _FEWEST_OTHERS:
        for end, (near, other) in ((rest[0], rest[[1, -1]]), (rest[-1], rest[[-2, 0]])):
            if end and abs(end - near) > _FAR_FOR_ANY_NUMBER * abs(near - other):
                found |= many & (distinct == end)
    return distinct[found].tolist()


def _quoted(mark: str) -> str:
    return json.dumps(mark, ensure_ascii=False)


def _setting(column: str, marks: Iterable[str]) -> str:
    """As it is typed in a shell. Quotes keep a mark such as 9,999 or 9.000 as it is spelt."""
    spelt = (mark if re.fullmatch(r"-?[1-9]\d*", mark) else _quoted(mark) for mark in marks)
    return shlex.quote(f"dataset.missing.{column}=[{','.join(spelt)}]")


def require_no_codes(settings: DatasetSettings, rows: Chosen, encoding: Encoding) -> None:
    """A column that has its own list in `dataset.missing` is taken at its word, and so is a value
    within declared bounds. A target of a few classes only gets a note."""
    frame, target = rows.raw.frame, rows.roles.target
    settled, found = {*own_marks(settings, frame), *rows.known.categories}, {}
    numbers = (f for f in encoding.features if isinstance(f, Number) and f.reader == "number")
    notations = {each.column: each.notation for each in numbers} | {target: "."}
    for name in (name for name in notations if name not in settled):
        values = bulk.numbers(column := frame[name], notations[name])
        low, high = rows.known.bounds.get(name, (np.inf, -np.inf))
        if codes := [c for c in codes_among(values, name != target) if not low <= c <= high]:
            own = Counter(cells.each(column[np.isin(values, codes)], cells.text))
            if name == target and len(np.unique(values)) <= _MOST_CLASSES:
                rows.notes.append(
                    f"{name} has the class {' and '.join(own)}; if that marks a missing value, add "
                    f"{_setting(name, own)}"
                )
            else:
                found[name] = own
    if found:
        told = (f"{c} has {x} in {n:,} rows" for c, own in found.items() for x, n in own.items())
        shared = map(cells.text, listed(marks_by_column(settings.missing).get(ALL_COLUMNS)))
        raise FlDpError(
            f"Some values lie far outside the rest: {'; '.join(told)}. If they mark a missing "
            f"value, add {' '.join(starmap(_setting, found.items()))}. If one is real, leave it "
            f"out of its column's list, as in {_setting(min(found), shared)}."
        )


def require_no_units(frame: pd.DataFrame, target: str, marks: list[str]) -> None:
    """Refuse first rows that have words where others have numbers, and a target of their own."""
    top, odd = frame.head(PEEK), {}
    labels = cells.each(cells.without_marks(top[[target]], {target: marks})[target], cells.name)
    for place, row in enumerate(top.head(_MOST_HEADINGS).to_numpy(object)):
        if any(not np.isnan(cells.number(cells.unlimited(cell))) for cell in row):
            break
        if labels[place] and np.sum(labels == labels[place]) == 1:
            for name in top.columns[[cells.name(cell) != "" for cell in row]]:
                if np.mean(~np.isnan(bulk.in_either_notation(top[name]))) > 0.5:
                    odd[cells.text(top[target].iloc[place])] = name, top[name].iloc[place]
                    break
    if odd:
        name, cell = next(iter(odd.values()))
        raise FlDpError(
            f"A row under the header seems to hold units or descriptions, such as {cell!r} for "
            f"{name}. Delete it, or leave it out with {_setting(target, [*marks, *odd])}."
        )


def require_no_totals(frame: pd.DataFrame, target: str) -> None:
    """Refuse a last row that has a target, and starts with a word such as Total."""
    last, first = frame.iloc[-1], frame.iloc[:, 0]
    word = cells.fold(last.iloc[0]).removesuffix(":")
    if word in _TOTALS and cells.name(last[target]) and np.sum(first == last.iloc[0]) == 1:
        raise FlDpError(f"The last row starts with {last.iloc[0]!r}, so it is no data. Delete it.")
