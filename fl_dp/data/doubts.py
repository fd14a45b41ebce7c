"""Cells that may be no data: codes for a missing value, rows of units or totals, and second columns
of one name.

These checks read training rows, so they never change the reading. They stop a study, and only add a
note to a release.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import starmap

import numpy as np

from fl_dp.data.columns import named_marks
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.reading import bulk, cells
from fl_dp.data.reading.headers import PEEK, totals_label
from fl_dp.data.settings import ALL_COLUMNS, listed, marks_by_column
from fl_dp.data.stages import Prepared

_CODE = re.compile(r"-[1-9]|-?(9*[7-9]|9{2,}[56]|7{2,}|8{2,}|6{3,}|9{2,}\.9+)")
_FEWEST, _MANY = 3, 0.01  # rows that must share a value, and the share that counts as many
# Distances from the other values, in widths of their range.
_FAR_FOR_MANY, _FAR_FOR_FEW, _FAR_FOR_ANY_NUMBER = 1, 5, 3
_FEWEST_OTHERS, _OUTERMOST = 10, 4
_MOST_CLASSES, _MOST_HEADINGS = 20, 3


def codes_among(values: np.ndarray, any_number: bool = True) -> list[float]:
    """Return the values that lie far outside the rest, and that rows share.

    One that looks like a code, such as 999, needs less of both. A negative one needs no distance
    from values that are never negative. With `any_number`, other numbers count too, except for
    zero.
    """
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    many = counts >= max(_FEWEST, _MANY * counts.sum())
    coded = np.zeros(len(distinct), bool)
    shared = counts >= _FEWEST
    shared[_OUTERMOST:-_OUTERMOST] = False
    if not shared.any():
        return []
    coded[shared] = [bool(_CODE.fullmatch(cells.text(str(x)))) for x in distinct[shared]]
    coded &= (distinct != 7) & (distinct != 8) | (distinct[-1:] == 9)  # codes only beside a 9
    if len(rest := distinct[~coded]) < 2:
        return []
    outlying = np.zeros_like(coded)
    step = max(1, np.diff(rest).min())
    for beyond in (rest[0] - distinct, distinct - rest[-1]):
        if beyond[beyond > 0].min(initial=np.inf) > step:  # or else a scale just goes on
            far = beyond / np.ptp(rest)
            negative = (distinct < 0) & (rest[0] >= 0)
            near = _FAR_FOR_MANY / (2 if len(rest) > _FEWEST_OTHERS else 1)  # as 99 is for minutes
            clear = (far >= _FAR_FOR_FEW) | (many & ((far >= near) | negative))
            outlying |= (beyond > 0) & clear
    if any_number and len(rest := distinct[~outlying]) > _FEWEST_OTHERS:
        for end, (near, other) in ((rest[0], rest[[1, -1]]), (rest[-1], rest[[-2, 0]])):
            if end and abs(end - near) > _FAR_FOR_ANY_NUMBER * abs(near - other):
                outlying |= many & (distinct == end)
    return distinct[outlying].tolist()


def _quoted(mark: str) -> str:
    return json.dumps(mark, ensure_ascii=False)


def _setting(column: str, marks: Iterable[str]) -> str:
    """Write a column's `dataset.missing` as it is typed in a shell. Quotes keep a mark such as
    9,999 or 9.000 as it is spelt."""
    spelt = (mark if re.fullmatch(r"-?[1-9]\d*", mark) else _quoted(mark) for mark in marks)
    return shlex.quote(f"dataset.missing.{column}=[{','.join(spelt)}]")


def doubt_codes(table: Prepared, declarations: Declarations, encoding: Encoding) -> None:
    """Doubt numbers that look like codes for a missing value.

    A column that has its own list in `dataset.missing` is taken at its word, and so is a value
    within declared bounds. A target of a few classes only gets a note.
    """
    frame, target = table.frame, table.roles.target
    settled = {*named_marks(table.settings, frame), *declarations.categories}
    numbers = (f for f in encoding.features if isinstance(f, Number) and f.reader == "number")
    notations = {number.column: number.notation for number in numbers} | {target: "."}
    suspects = {}
    for name in (name for name in notations if name not in settled):
        values = bulk.numbers(frame[name], notations[name])
        low, high = declarations.bounds.get(name, (np.inf, -np.inf))
        codes = [code for code in codes_among(values, name != target) if not low <= code <= high]
        if not codes:
            continue
        counts = Counter(cells.each(frame[name][np.isin(values, codes)], cells.text))
        if name == target and len(np.unique(values)) <= _MOST_CLASSES:
            table.notes.append(
                f"{name} has the class {' and '.join(counts)}; if that marks a missing value, add "
                f"{_setting(name, counts)}"
            )
        else:
            suspects[name] = counts
    if suspects:
        listing = "; ".join(
            f"{name} has {code} in {rows:,} rows"
            for name, counts in suspects.items()
            for code, rows in counts.items()
        )
        shared = map(cells.text, listed(marks_by_column(table.settings.missing).get(ALL_COLUMNS)))
        table.doubt(
            f"Some values lie far outside the rest: {listing}. If they mark a missing "
            f"value, add {' '.join(starmap(_setting, suspects.items()))}. If one is real, leave it "
            f"out of its column's list, as in {_setting(min(suspects), shared)}."
        )


def doubt_units(table: Prepared) -> None:
    """Doubt first rows that have words where others have numbers, and a target of their own."""
    top, target = table.frame.head(PEEK), table.roles.target
    marks = table.marks.get(target, [])
    labels = cells.each(cells.without_marks(top[[target]], {target: marks})[target], cells.name)
    examples = {}  # a column and its cell, by the row's target
    for place, row in enumerate(top.head(_MOST_HEADINGS).to_numpy(object)):
        if any(not np.isnan(cells.number(cells.unlimited(cell))) for cell in row):
            break
        if labels[place] and np.sum(labels == labels[place]) == 1:
            for name in top.columns[[cells.name(cell) != "" for cell in row]]:
                if np.mean(~np.isnan(bulk.in_either_notation(top[name]))) > 0.5:
                    examples[cells.text(top[target].iloc[place])] = name, top[name].iloc[place]
                    break
    if examples:
        name, cell = next(iter(examples.values()))
        table.doubt(
            f"A row under the header seems to hold units or descriptions, such as {cell!r} for "
            f"{name}. Delete it, or leave it out with {_setting(target, [*marks, *examples])}."
        )


def doubt_totals(table: Prepared) -> None:
    """Doubt a last row that has a target, and starts with a word such as Total."""
    label = totals_label(table.frame)
    if label and cells.name(table.frame[table.roles.target].iloc[-1]):
        table.doubt(f"The last row starts with {label!r}, so it is no data. Delete it.")


def doubt_copies(table: Prepared, used: Collection[object], decided: Collection[str]) -> None:
    """Of columns that share a name, the first one counts. Doubt it if it is `used` and another one
    differs, unless that other is used too, or a setting has `decided` about it."""
    for copy, first in table.frame.attrs.get("copies", {}).items():
        if first in used and copy not in (*used, *decided):
            texts, copied = (cells.each(table.frame[name], cells.text) for name in (first, copy))
            if differing := np.count_nonzero(texts != copied):
                table.doubt(
                    f"More than one column is named {first!r}, and they differ in {differing:,} "
                    f"row(s). The later one goes by {copy!r}; list it in dataset.drop to use the "
                    "first, or in dataset.features."
                )
