"""REDCap's exports, in which a person's later rows leave the baseline's cells empty."""

import shlex

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.reading.sites import SITE
from fl_dp.errors import FlDpError

_INSTANCE, _EVENT = ("redcap_repeat_instance", "repeat_instance"), "redcap_event_name"
_MOST_NAMELESS = 3  # rows of no person, such as one of units


def _names(frame: pd.DataFrame) -> dict[str, str]:
    return {cells.fold(name).replace(" ", "_"): name for name in frame}


def has_later_rows(frame: pd.DataFrame) -> bool:
    return not _names(frame).keys().isdisjoint([*_INSTANCE, _EVENT])


def with_baselines(frame: pd.DataFrame, person: str | None, target: str) -> pd.DataFrame:
    """An empty cell takes its value from the person's row for that event, or else from their first
    row. The target is never filled in, and a repeated form's row is never taken from."""
    nameless = cells.each(frame[person], cells.name) == "" if person else np.ones(len(frame), bool)
    if person is None or nameless.sum() > _MOST_NAMELESS:
        raise FlDpError(
            "This is a REDCap export, in which a person's cells are spread over several rows. Set "
            f"{shlex.quote(f'dataset.person={frame.columns[0]}')}, or whichever column has the "
            "record's id in every row, so that their baseline reaches all of them."
        )
    own = _names(frame)
    keys = [person, *(own[name] for name in (SITE, _EVENT) if name in own)]
    spelt = pd.DataFrame({key: cells.each(frame[key], cells.fold) for key in keys})
    repeated = nameless.copy()  # rows that are no baseline
    for name in own.keys() & _INSTANCE:
        repeated |= cells.each(frame[own[name]], cells.name) != ""
    places, filled = pd.Series(np.arange(len(frame))), frame.copy()
    for by in (keys, [key for key in keys if key != own.get(_EVENT)]):
        first = places.mask(repeated).groupby([spelt[key] for key in by]).transform("first")
        baselines = frame.iloc[first.fillna(places).astype(int)].set_axis(frame.index)
        for name in frame.columns.drop(target):
            empty = cells.each(filled[name], cells.text) == ""
            filled[name] = filled[name].mask(empty, baselines[name])
    return filled
