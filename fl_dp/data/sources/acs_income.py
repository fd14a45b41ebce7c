"""ACSIncome (Ding, Hardt, Miller and Schmidt 2021), from the U.S. Census Bureau's American
Community Survey of 2018, 1-year public use microdata."""

import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.reading.download import Remote
from fl_dp.data.source import Source

_NAMES = {
    "AGEP": "age",
    "COW": "class_of_worker",
    "SCHL": "education",
    "MAR": "marital_status",
    "OCCP": "occupation",
    "POBP": "birthplace",
    "RELP": "relationship",
    "WKHP": "hours_per_week",
    "SEX": "sex",
    "RAC1P": "race",
}
_QUANTITIES = "AGEP", "WKHP"
_NATIVE = "American Indian or Alaska Native"  # three of the Bureau's codes
_RACES = "White", "Black", _NATIVE, _NATIVE, _NATIVE, "Asian", "Pacific Islander", "Other"
_WORDS = {
    "SEX": {1: "Male", 2: "Female"},
    "RAC1P": dict(enumerate((*_RACES, "Two or more"), 1)),
}
# At each place from 1 on, the state with that FIPS code.
_BY_CODE = (
    "AL AK -- AZ AR CA -- CO CT DE DC FL GA -- HI ID IL IN IA KS KY LA ME MD MA MI MN MS MO MT "
    "NE NV NH NJ NM NY NC ND OH OK OR PA -- RI SC SD TN TX UT VT VA -- WA WV WI WY"
)
_STATES = dict(enumerate(_BY_CODE.split(), 1)) | {72: "PR"}
_READ = {*_NAMES, "PINCP", "PWGTP", "ST", "STATE"}


@dataclass(frozen=True, kw_only=True)
class AcsIncome(Source):
    """Whether a working adult earns over $50,000. Each state is a client."""

    published: ClassVar = True
    keeps_indices: ClassVar = True
    remote: ClassVar = Remote(
        "acs_income",
        "ACSIncome_state_number.arff",
        "https://www.openml.org/data/download/22101666/ACSIncome_state_number.arff",
        None,
        rows=1_664_500,
    )

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str:
        return "state"

    def read(self) -> pd.DataFrame:
        return self.remote.read(self.path, self._parse)

    def _parse(self, path: Path) -> pd.DataFrame:
        """Read the task as one table, or from a folder of the Bureau's own files."""
        table = pd.concat(map(_rows, _files(path)), ignore_index=True)
        self.remote.require_whole(self.path, len(table))
        if lacking := [code for code in (*_NAMES, "PINCP", "ST") if code not in table]:
            raise ValueError(f"it lacks the survey's column(s) {', '.join(lacking)}")
        in_dollars = table["PINCP"].max() > 1  # or else it is the label already
        rich = (table["PINCP"] > (50_000 if in_dollars else 0)).to_numpy(np.int8)
        columns = {name: _column(table[code]) for code, name in _NAMES.items()}
        state = table["ST"].map(_STATES) if table["ST"].dtype.kind in "if" else table["ST"]
        income = pd.Categorical.from_codes(rich, ["<=50K", ">50K"])
        return pd.DataFrame({"state": state.astype("category"), **columns, "income": income})


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    for pattern in ("psam_p*.csv", "csv_p*.zip", "*acs_income*"):
        if files := sorted(path.rglob(pattern)):
            if len({file.parent for file in files}) > 1:
                raise ValueError("it holds several surveys; name one's folder, as in 2018/1-Year")
            return files
    raise ValueError("it holds no file such as psam_p56.csv")


def _rows(file: Path) -> pd.DataFrame:
    if file.suffix == ".arff":
        with file.open(encoding="utf-8") as lines:
            return _arff(lines)
    if file.suffix != ".zip":
        return _of_the_task(file)
    with zipfile.ZipFile(file) as archive:  # the Bureau's also holds a manual
        tables = [name for name in archive.namelist() if name.endswith(".csv")]
        return pd.concat(_of_the_task(archive.open(name)) for name in tables)


def _arff(lines: IO[str]) -> pd.DataFrame:
    """Read OpenML's file: a header and then plain numbers, which pandas reads far faster than
    SciPy."""
    names = []
    while (line := lines.readline()) and not line.lower().startswith("@data"):
        if line.lower().startswith("@attribute"):
            names.append(line.split()[1].strip("'\""))
    return pd.read_csv(lines, names=names)


def _of_the_task(file: Path | IO[bytes]) -> pd.DataFrame:
    """Read a CSV file. Of the Bureau's own rows, keep the working adults, as folktables does."""
    table = pd.read_csv(file, usecols=_READ.__contains__, skipinitialspace=True)
    if "PWGTP" in table:
        table = table.query("AGEP > 16 and PINCP > 100 and WKHP > 0 and PWGTP >= 1")
    return table.rename(columns={"STATE": "ST"})


def _column(codes: pd.Series) -> pd.Series:
    whole = codes.fillna(0).astype(np.int16)
    if codes.name in _QUANTITIES:
        return whole
    return (whole.map(_WORDS[codes.name]) if codes.name in _WORDS else whole).astype("category")
