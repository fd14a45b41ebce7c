"""`dataset.missing`: further marks of a missing value, for all columns or for one."""

import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.settings import ALL_COLUMNS, DatasetSettings, listed, marks_by_column
from fl_dp.data.stages import Raw, Roles


def own_marks(settings: DatasetSettings, frame: pd.DataFrame) -> dict[str, tuple[object, ...]]:
    """Of the columns that `dataset.missing` names."""
    return {
        cells.find(name, list(frame), "dataset.missing"): listed(marks)
        for name, marks in marks_by_column(settings.missing).items()
        if name != ALL_COLUMNS
    }


def marks_of(settings: DatasetSettings, raw: Raw, roles: Roles) -> dict[str, list[str]]:
    """Each column's marks. An empty list exempts a column from those for all columns.

    People and clients are exempt too: patient 999 would otherwise become a person for each row.
    """
    shared = listed(marks_by_column(settings.missing).get(ALL_COLUMNS))
    own, found = own_marks(settings, raw.frame), {}
    for name in raw.frame:
        exempt = own.get(name) == () or name in (roles.person, roles.clients)
        if marks := (*(() if exempt else shared), *own.get(name, ()), *raw.marks.get(name, ())):
            found[name] = list(dict.fromkeys(map(cells.text, marks)))
    return found
