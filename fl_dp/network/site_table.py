"""A site's own rows, under the study's names, codes and units.

Reading them raises no doubt about a cell, since a site that stopped for one would give it away. The
doubts are raised by `checking`, when the site's operator asks.
"""

import hashlib
import re

import numpy as np
import pandas as pd

from fl_dp.data.columns import marks_of
from fl_dp.data.mapping import mapped
from fl_dp.data.reading import cells
from fl_dp.data.sources.table import Table
from fl_dp.data.splitting.people import people_in
from fl_dp.data.stages import Raw, Roles
from fl_dp.errors import FlDpError, require
from fl_dp.network.files import TableFile
from fl_dp.streams import Streams


class SiteTable:
    """The columns of a site's table that a study reads, and whose each row is."""

    def __init__(self, settings: TableFile, columns: list[str]) -> None:
        """`columns` are spelt as the study has them."""
        self.source = Table(**settings.reading, target=0)
        try:
            self.raw = raw = self.source.read_all()
        except FlDpError as error:  # whose advice names the settings as a simulation has them
            raise FlDpError(re.sub(r"\bdataset\.", "table.", str(error))) from None
        titles = list(raw.frame)
        self.person = settings.person and cells.find(settings.person, titles, "table.person")
        roles = Roles(raw.frame.columns[0], [], None, self.person, False)
        whole = cells.without_marks(raw.frame, marks_of(self.source, raw, roles))
        self.people = whole[self.person] if self.person else None
        # Each row's person, or else its own number.
        self.units = people_in(whole[self.person]) if self.person else np.arange(len(whole))
        require(len(set(self.units)) > 1, "table.path", settings.path, "it has too few rows.")

        whole = mapped(whole, settings.map, settings.decimal_mark, "table.map")
        spelt = {name: cells.find(name, list(whole), "limits.columns") for name in columns}
        self.frame = pd.DataFrame({name: whole[title] for name, title in spelt.items()})

    @property
    def fingerprint(self) -> str:
        """A digest of the study's cells, and of who they belong to."""
        of_units = hashlib.sha256(self.units.tobytes()).hexdigest()
        return Raw(self.frame, digest=of_units).fingerprint()

    def held_out(self, fraction: float, streams: Streams) -> np.ndarray:
        """Whether each row is held out, which depends on the number of units and on no cell."""
        count = self.units.max() + 1
        places = streams.generator("split").permutation(count)
        return places[self.units] < min(max(round(fraction * count), 1), count - 1)
