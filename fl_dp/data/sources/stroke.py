"""The International Stroke Trial: Sandercock, Niewada and Członkowska 2011; Edinburgh DataShare,
doi:10.7488/ds/104, ODC-By. A row is a patient, at one of 466 hospitals in 36 countries."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from fl_dp.data.reading.download import Remote, named_in
from fl_dp.data.source import Source


@dataclass(frozen=True, kw_only=True)
class Stroke(Source):
    """Whether a patient died within six months of a stroke, or when. Each country is a client."""

    published: ClassVar = True
    remote: ClassVar = Remote(
        "stroke",
        "ist.csv",
        "https://datashare.ed.ac.uk/bitstream/handle/10283/124/IST_corrected.csv?sequence=5",
        None,
        rows=19_435,
    )

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str:
        return "COUNTRY"

    def read(self) -> pd.DataFrame:
        return self.remote.read(self.path, self._parse)

    def _parse(self, path: Path) -> pd.DataFrame:
        file = named_in(path, self.remote.file) if path.is_dir() else path
        table = pd.read_csv(file, encoding="latin-1", low_memory=False)
        self.remote.require_whole(self.path, len(table))
        state = table["OCCODE"].where(table["OCCODE"].between(1, 4))  # 0 and 9 are unknown
        heparin = table["RXHEP"].replace("H", "M")  # the pilot's name for the medium dose
        dead = state.map({1: 1, 2: 0, 3: 0, 4: 0})
        return pd.concat([table.assign(OCCODE=state, RXHEP=heparin), dead.rename("DEAD6M")], axis=1)
