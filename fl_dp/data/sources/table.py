"""A user's own table: a file, or a DataFrame given from Python."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fl_dp.data.reading.files import Reading, read_table
from fl_dp.data.reading.headers import tidy
from fl_dp.data.settings import Value
from fl_dp.data.sources.two_files import TwoFiles
from fl_dp.errors import require


@dataclass(frozen=True, kw_only=True)
class Table(TwoFiles):
    encoding: str = "utf-8-sig"
    sheet: str | int | None = None
    frame: Any = None
    columns: tuple[Value, ...] | None = field(default=None, metadata={"neutral": True})
    member: str | None = field(default=None, metadata={"neutral": True})

    def __post_init__(self) -> None:
        given = self.path or self.frame is not None
        require(given, "dataset.path", "null", "name a CSV, TSV, Parquet, ARFF or Excel file.")
        advice = "it takes a DataFrame; for a dict of arrays, use dataset=arrays."
        require(not isinstance(self.frame, dict), "dataset", "table", advice)
        super().__post_init__()

    def read(self) -> pd.DataFrame:
        if self.frame is not None:
            return tidy(self.frame, self.columns)
        path = Path(str(self.path)).expanduser()
        require(path.exists(), "dataset.path", self.path, "there is no such file.")
        return read_table(
            path, Reading(self.target, self.encoding, self.sheet, self.columns, self.member)
        )
