"""Adult: Becker and Kohavi; UCI Machine Learning Repository, doi:10.24432/C5XW20, CC BY 4.0."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

import pandas as pd

from fl_dp.data.reading.download import Remote
from fl_dp.data.sources.two_files import TwoFiles
from fl_dp.errors import require

COLUMNS = (
    *("age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation"),
    *("relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week"),
    *("native_country", "income"),
)
_FILES = ("adult.data", "adult.test")


@dataclass(frozen=True, kw_only=True)
class Adult(TwoFiles):
    """Whether a person earns over $50,000, from the U.S. census of 1994."""

    published: ClassVar = True
    readers: ClassVar = {"capital_gain": "log", "capital_loss": "log"}
    remote: ClassVar = Remote(
        "adult",
        "adult.zip",
        "https://archive.ics.uci.edu/static/public/2/adult.zip",
        "7537312dd56c2b98035880805ce99e68183a30ee468aa5329d6df0fbb3cc21bb",
    )

    def read(self) -> pd.DataFrame:
        whole = self.test_path and not Path(str(self.path)).name.startswith(_FILES)
        require(not whole, "dataset.path", self.path, "with dataset.test_path, name adult.data.")
        return self.remote.read(self.path, _parse)


def _parse(path: Path) -> pd.DataFrame:
    """Read UCI's zip file, a folder with its two files, or one of them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            parts = [_part(archive.open(name)) for name in _FILES]
    elif path.is_dir():
        parts = [_part(min(path.glob(f"{name}*"), default=path / name)) for name in _FILES]
    else:
        parts = [_part(path)]
    return pd.concat(parts, ignore_index=True)


def _part(file: Path | IO[bytes]) -> pd.DataFrame:
    frame = pd.read_csv(file, header=None, skipinitialspace=True, comment="|")
    frame = frame.set_axis(COLUMNS, axis=1)
    return frame.assign(income=frame["income"].str.removesuffix("."))
