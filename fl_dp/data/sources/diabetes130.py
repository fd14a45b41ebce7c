"""Diabetes 130-US Hospitals, 1999–2008: Strack et al. 2014; UCI Machine Learning Repository,
doi:10.24432/C5230J, CC BY 4.0. A row is a hospital stay, and a person has up to 40."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.reading.download import Remote, named_in
from fl_dp.data.source import Source

_FILE = "diabetic_data.csv"
_CODES = "admission_type_id", "discharge_disposition_id", "admission_source_id"
# The first code of each chapter of ICD-9. Diabetes, 250, stands by itself.
_CHAPTERS = (1, 140, 240, 250, 251, 280, 290, 320, 390, 460, 520, 580, 630, 680, 710, 740, 780, 800)


@dataclass(frozen=True, kw_only=True)
class Diabetes130(Source):
    """Whether a hospital stay is followed by another within 30 days."""

    published: ClassVar = True
    readers: ClassVar = dict.fromkeys(
        ("number_outpatient", "number_emergency", "number_inpatient"), "log"
    )
    remote: ClassVar = Remote(
        "diabetes130",
        "diabetes130.zip",
        "https://archive.ics.uci.edu/static/public/296/"
        "diabetes+130-us+hospitals+for+years+1999-2008.zip",
        None,
        rows=101_766,
    )

    def read(self) -> pd.DataFrame:
        return self.remote.read(self.path, self._parse)

    def _parse(self, path: Path) -> pd.DataFrame:
        """Read UCI's zip file, its table, or a folder with that table."""
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                table = pd.read_csv(archive.open(_FILE), na_filter=False)
        else:
            table = pd.read_csv(named_in(path, _FILE) if path.is_dir() else path, na_filter=False)
        self.remote.require_whole(self.path, len(table))
        return table.astype(dict.fromkeys(_CODES, "category")).assign(
            **{name: _chapter(table[name]) for name in ("diag_1", "diag_2", "diag_3")},
            readmitted=np.where(table["readmitted"] == "<30", "within 30 days", "no or later"),
        )


def _chapter(codes: pd.Series) -> pd.Series:
    """Return each diagnosis's chapter of ICD-9. A code that starts with a letter goes by that."""
    numbers = pd.to_numeric(codes, errors="coerce")
    first = np.array(_CHAPTERS)[np.searchsorted(_CHAPTERS, numbers, "right") - 1]
    return codes.astype(str).str[0].mask(numbers.notna(), np.char.add("from ", first.astype(str)))
