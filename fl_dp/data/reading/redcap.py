"""REDCap's exports, in which a person's later rows leave the baseline's cells empty."""

import shlex

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.sites import SITE

_INSTANCE, _EVENT = ("redcap_repeat_instance", "repeat_instance"), "redcap_event_name"
_MOST_NAMELESS = 3  # rows of no person, such as one of units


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
