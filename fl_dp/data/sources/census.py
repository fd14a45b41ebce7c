"""Census-Income (KDD): U.S. Census Bureau, Current Population Surveys of 1994 and 1995.

From the UCI Machine Learning Repository, doi:10.24432/C5N30T. The bundled table is
filtered by scripts/build_census.py.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pandas as pd

from fl_dp.data.reading.files import Reading, read_table
from fl_dp.data.source import Source
from fl_dp.errors import require

BUNDLED = Path(__file__).with_name("census.parquet")


@dataclass(frozen=True, kw_only=True)
class Census(Source):
    """Whether a person earns over $50,000, from the bundled table or a copy of it."""

    published: ClassVar = True
    readers: ClassVar = dict.fromkeys(
        ("wage_per_hour", "capital_gains", "capital_losses", "dividends"), "log"
    )

    def read(self) -> pd.DataFrame:
        if self.path is None:
            return pd.read_parquet(BUNDLED)
        frame = read_table(Path(self.path).expanduser(), Reading(self.target))
        advice = (
            "that is not a copy of the census table; for a table of your own, add dataset=table."
        )
        require("class_of_worker" in frame, "dataset.path", self.path, advice)
        return frame
