"""A site's own rows. They are read and checked before it connects, so that no error that they
cause can answer a question of the coordinator's."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_dp.data.checks import repeated_person
from fl_dp.data.doubts import doubt_copies
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.reading import cells, notation, redcap
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.people import people_in
from fl_dp.data.stages import Raw
from fl_dp.errors import FlDpError, require
from fl_dp.network.files import SiteFile
from fl_dp.streams import Streams


class SiteTable:
    """The columns that a site's file offers, and whose each row is."""

    def __init__(self, file: SiteFile) -> None:
        settings = file.table
        source = Table(**settings.reading, target=file.limits.columns[0])
        raw = source.read_all()
        titles = list(raw.frame)
        offered = [cells.find(name, titles, "limits.columns") for name in file.limits.columns]
        person = cells.find(settings.person, titles, "table.person") if settings.person else None
        if redcap.has_later_rows(raw.frame):
            raise FlDpError(
                f"{settings.path} has REDCap's repeated rows. Give each its baseline's cells."
            )
        # The first column stands in for a target, by which rows of units or totals are noticed.
        stand_in = next((name for name in [*offered, *titles] if name != person), person)
        table = replace(source, target=stand_in).prepared(raw, Schema(person=person))
        doubt_copies(table, set(offered), [])
        frame = table.frame
        unit_is_open = not person and settings.unit == "auto"
        if unit_is_open and (advice := repeated_person([frame], "table.person", "table.unit")):
            raise FlDpError(advice)
        self.decimal = {"point": ".", "comma": ","}[settings.decimal]
        for name in offered:
            shown = notation.decimal_marks(frame[name])
            advice = f"the numbers in {name} are written otherwise."
            require(not shown or self.decimal in shown, "table.decimal", settings.decimal, advice)
        self._frame = frame
        self._titles = {cells.fold(name): name for name in offered}
        self.units = people_in(frame[person]) if person else np.arange(len(frame))
        require(len(set(self.units)) > 1, "table.path", settings.path, "it has too few rows.")
        self.fingerprint = Raw(frame[[*offered, person] if person else offered]).fingerprint()

    def lacking(self, columns: list[str]) -> list[str]:
        """Return those of the columns that the site does not offer."""
        return [name for name in columns if cells.fold(name) not in self._titles]

    def columns(self, names: list[str]) -> pd.DataFrame:
        """Return these columns, under the study's spelling of their names."""
        return pd.DataFrame({name: self._frame[self._titles[cells.fold(name)]] for name in names})

    def held_out(self, fraction: float, streams: Streams) -> np.ndarray:
        """Whether each row is held out. That depends on how many rows or people there are, and on
        no cell."""
        count = self.units.max() + 1
        places = streams.generator("split").permutation(count)
        return places[self.units] < min(max(round(fraction * count), 1), count - 1)
