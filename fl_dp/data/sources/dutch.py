"""The Dutch census of 2001: Statistics Netherlands, as Le Quy et al. 2022 prepared it
(doi:10.1002/widm.1452)."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd

from fl_dp.data.reading.download import Remote, named_in
from fl_dp.data.source import Source


@dataclass(frozen=True, kw_only=True)
class Dutch(Source):
    """Whether a person has a high-level occupation."""

    published: ClassVar = True
    remote: ClassVar = Remote(
        "dutch",
        "dutch.csv",
        "https://raw.githubusercontent.com/tailequy/fairness_dataset/"
        "abb5a18b822ba56a221c5311082e192e85000b95/experiments/data/dutch.csv",
        "c0e1df7e2ca07fa84aa99b5565c7b782a381e2fab377648a6d920174d04ce090",
    )

    def read(self) -> pd.DataFrame:
        return self.remote.read(self.path, _parse)


def _parse(path: Path) -> pd.DataFrame:
    """Read the table as categories, since every feature is a code, even the age, which is in
    bands."""
    frame = pd.read_csv(named_in(path, "dutch.csv") if path.is_dir() else path)
    level = frame["occupation"].map({0: "low", 1: "high"})
    return frame.assign(occupation=level).astype("category")
