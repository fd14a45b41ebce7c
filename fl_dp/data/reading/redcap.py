"""REDCap's exports, in which a person's later rows leave the baseline's cells empty, and its data
dictionaries."""

import csv
import io
import math
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.sites import SITE

_INSTANCE, _EVENT = ("redcap_repeat_instance", "repeat_instance"), "redcap_event_name"
_MOST_NAMELESS = 3  # rows of no person, such as one of units

# A dictionary's first heading, as the web page and as the API write it, and then its separator.
_FIRST_HEADING = re.compile(r'"?(?:Variable / Field Name|field_name)"?([,;\t|^])', re.IGNORECASE)
_FIXED_CHOICES = {"yesno": "1, Yes | 0, No", "truefalse": "1, True | 0, False"}
_FORM_STATES = "0, Incomplete | 1, Unverified | 2, Complete"


def _titles(frame: pd.DataFrame) -> dict[str, str]:
    """Return each column's name, under the spelling that REDCap's raw exports give it."""
    return {cells.fold(name).replace(" ", "_"): name for name in frame}


def has_later_rows(frame: pd.DataFrame) -> bool:
    """Whether the table has REDCap's column of events or of a form's repeats."""
    return not _titles(frame).keys().isdisjoint([*_INSTANCE, _EVENT])


def lacks_ids(people: pd.Series) -> bool:
    """Whether too many rows name nobody for this to be the column of records' ids."""
    return bool(np.sum(cells.each(people, cells.name) == "") > _MOST_NAMELESS)


def advice(frame: pd.DataFrame) -> str:
    """Say how to name the column of records' ids."""
    return (
        "This is a REDCap export, in which a person's cells are spread over several rows. Set "
        f"{shlex.quote(f'dataset.person={frame.columns[0]}')}, or whichever column has the "
        "record's id in every row, so that their baseline reaches all of them."
    )


def with_baselines(frame: pd.DataFrame, person: str, target: str) -> pd.DataFrame:
    """Fill each empty cell from the person's row for that event, or else from their first row.

    The target is never filled in, and a repeated form's row is never taken from.
    """
    titles = _titles(frame)
    keys = [person, *(titles[name] for name in (SITE, _EVENT) if name in titles)]
    spelt = pd.DataFrame({key: cells.each(frame[key], cells.fold) for key in keys})
    no_baseline = cells.each(frame[person], cells.name) == ""
    for name in titles.keys() & _INSTANCE:
        no_baseline |= cells.each(frame[titles[name]], cells.name) != ""
    places = pd.Series(np.arange(len(frame)))
    filled = frame.copy()
    for by in (keys, [key for key in keys if key != titles.get(_EVENT)]):
        first = places.mask(no_baseline).groupby([spelt[key] for key in by]).transform("first")
        baselines = frame.iloc[first.fillna(places).astype(int)].set_axis(frame.index)
        for name in frame.columns.drop(target):
            empty = cells.each(filled[name], cells.text) == ""
            filled[name] = filled[name].mask(empty, baselines[name])
    return filled


class _Field(NamedTuple):
    """The first columns of a data dictionary's row. REDCap goes by their order."""

    name: str
    form: str
    section: str
    kind: str
    label: str
    choices: str
    note: str
    validation: str
    least: str
    most: str


class _Declared(NamedTuple):
    """What a field declares of one column, in an export of raw data and in one of labels."""

    name: str
    label: str
    codes: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    bounds: tuple[float, float] | None = None


def is_dictionary(text: str) -> bool:
    """Whether a file's text begins as a data dictionary does."""
    return bool(_FIRST_HEADING.match(text))


def declarations_in(
    dictionary: str, columns: list[str]
) -> tuple[dict[str, tuple[float, float]], dict[str, tuple[str, ...]]]:
    """Return the bounds and the categories that a data dictionary gives these columns.

    Their names alone tell an export of raw data from one of labels. The first field is the record's
    id, which is never declared.
    """
    heading = _FIRST_HEADING.match(dictionary)
    assert heading
    width = len(_Field._fields)
    rows = csv.reader(io.StringIO(dictionary, newline=""), delimiter=heading[1])
    fields = [_Field(*map(str.strip, [*row, *[""] * width][:width])) for row in rows if any(row)]
    declared = [column for field in fields[2:] for column in _columns_of(field)]
    for form in dict.fromkeys(field.form for field in fields[1:]):
        declared.append(_with_choices(f"{form}_complete", "Complete?", _FORM_STATES))

    column_of = {_plain(column): column for column in columns}
    by_name = {c.name: c for c in declared if c.name in column_of}
    by_label = {c.label: c for c in reversed(declared) if c.label in column_of}
    has_labels = len(by_label) > len(by_name)
    bounds, categories = {}, {}
    for title, column in (by_label if has_labels else by_name).items():
        if column.bounds:
            bounds[column_of[title]] = column.bounds
        else:
            categories[column_of[title]] = column.labels if has_labels else column.codes
    return bounds, categories


def _columns_of(field: _Field) -> Iterator[_Declared]:
    """Yield the columns that a field declares. A checkbox has one for each of its choices."""
    label = _plain(field.label)
    if field.kind in ("radio", "dropdown", *_FIXED_CHOICES):
        column = _with_choices(field.name, label, _FIXED_CHOICES.get(field.kind, field.choices))
        if column.codes:
            yield column
    elif field.kind == "checkbox":
        box = _with_choices(field.name, label, field.choices)
        for code, choice in zip(box.codes, box.labels, strict=True):
            name = f"{field.name}___{re.sub('[-.]', '_', code.lower())}"
            yield _with_choices(name, f"{label} (choice={choice})", "0, Unchecked | 1, Checked")
    elif field.kind in ("text", "slider"):
        least, most = field.least, field.most
        if field.kind == "slider":
            least, most = least or "0", most or "100"
        if field.validation.startswith("date"):  # whose limits are saved year first, in any format
            low, high = map(float, cells.years(pd.Series([least, most]), "dmy"))
        elif field.kind == "slider" or field.validation.startswith(("integer", "number", "float")):
            low, high = (cells.number(end.replace(",", ".")) for end in (least, most))
        else:
            return
        if -math.inf < low < high < math.inf:  # a limit may also be empty, "today" or another field
            yield _Declared(field.name, label, bounds=(low, high))


def _with_choices(name: str, label: str, choices: str) -> _Declared:
    """Read choices such as "1, Yes | 2, No, never", in which a label may have commas."""
    pairs = [choice.partition(",") for choice in choices.split("|") if choice.strip()]
    codes = tuple(code.strip() for code, _, _ in pairs)
    return _Declared(name, label, codes, tuple(_plain(text or code) for code, _, text in pairs))


def _plain(label: str) -> str:
    """Take the HTML tags and the line breaks out of a label, as an export does."""
    return " ".join(re.sub(r"</?[a-zA-Z][^>]*>", "", label).split())
