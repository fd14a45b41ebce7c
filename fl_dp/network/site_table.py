"""A site's own rows. They are read and checked before it connects, so that no error that they
cause can answer a question of the coordinator's."""

import numpy as np
import pandas as pd

from fl_dp.data.checks import require_one_row_each
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.missing import marks_of
from fl_dp.data.reading import cells, notation, redcap
from fl_dp.data.reading.copies import check_copies
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.people import people_in
from fl_dp.data.stages import Raw, Roles
from fl_dp.errors import FlDpError, require
from fl_dp.network.files import SiteFile
from fl_dp.streams import Streams


class SiteTable:
    def __init__(self, file: SiteFile) -> None:
        table, first = file.table, file.limits.columns[0]
        source = Table(**table.reading, target=first)
        raw = source.read_all()
        offered = [
            cells.find(each, list(raw.frame), "limits.columns") for each in file.limits.columns
        ]
        person = table.person and cells.find(table.person, list(raw.frame), "table.person")
        check_copies(raw.frame, set(offered), [])
        if redcap.has_later_rows(raw.frame):
            raise FlDpError(
                f"{table.path} has REDCap's repeated rows. Give each its baseline's cells."
            )
        roles = Roles(offered[0], [], None, person, False)
        raw = source.completed(raw, roles, [])
        frame = cells.without_marks(raw.frame, marks_of(source, raw, roles))
        if not person and table.unit == "auto":
            _require_no_people(frame)
        self.decimal = {"point": ".", "comma": ","}[table.decimal]
        for name in offered:
            shown = notation.decimal_marks(frame[name])
            advice = f"the numbers in {name} are written otherwise."
            require(
                shown in (set(), {self.decimal}, {".", ","}), "table.decimal", table.decimal, advice
            )
        self._frame, self._spelt = frame, {cells.fold(name): name for name in offered}
        self.units = people_in(frame[person]) if person else np.arange(len(frame))
        require(len(set(self.units)) > 1, "table.path", table.path, "it has too few rows.")
        self.fingerprint = Raw(frame[[*offered, *[person] * bool(person)]]).fingerprint()

    def lacking(self, columns: list[str]) -> list[str]:
        return [name for name in columns if cells.fold(name) not in self._spelt]

    def columns(self, names: list[str]) -> pd.DataFrame:
        return pd.DataFrame({name: self._frame[self._spelt[cells.fold(name)]] for name in names})

    def held_out(self, fraction: float, streams: Streams) -> np.ndarray:
        """Whether each row is. It depends on how many rows or people there are, and on no cell."""
        count = self.units.max() + 1
        places = streams.generator("split").permutation(count)
        return places[self.units] < min(max(round(fraction * count), 1), count - 1)


def _require_no_people(frame: pd.DataFrame) -> None:
    none = Split(np.zeros((0, 0)), np.zeros(0), np.zeros(0))
    try:
        require_one_row_each(Dataset(none, none, (), cells=frame, held_out_cells=frame[:0]))
    except FlDpError as error:
        told = str(error).replace("dataset.person", "table.person")
        raise FlDpError(told.replace("privacy.unit", "table.unit")) from None
