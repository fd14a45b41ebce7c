"""LendingClub loans, prepared as in DP-UTIL (Jarin and Eshete 2022)."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.reading.download import Remote
from fl_dp.data.source import Source

_MOST_MISSING = 0.3
_CHUNK = 25_000
_SPARE = 4  # rows read for each one wanted, since incomplete ones are dropped


@dataclass(frozen=True, kw_only=True)
class Loan(Source):
    """A loan's grade. Columns with many gaps are left out, and then the rows with any."""

    published: ClassVar = True
    readers: ClassVar = {"emp_length": "digits", "zip_code": "digits"}
    standardise_categories: ClassVar = True
    remote: ClassVar = Remote(
        "loan",
        "accepted_2007_to_2018Q4.csv.gz",
        "https://www.kaggle.com/api/v1/datasets/download/wordsforthewise/lending-club/"
        "accepted_2007_to_2018Q4.csv.gz?datasetVersionNumber=3",
        "55c16f75120f897683f02e7aabcf080d0e4a20c4832feb1d592cfa941bd62a2d",
    )

    def read(self) -> pd.DataFrame:
        return self.remote.read(self.path, self._sample)

    def _sample(self, path: Path) -> pd.DataFrame:
        """Draw a uniform sample of the loans, so that the whole file is never in memory."""
        room = None
        if self.train_rows and self.test_rows:
            sides = self.train_rows / (1 - self.test_fraction), self.test_rows / self.test_fraction
            room = int(_SPARE * max(sides))
        generator, threshold = np.random.default_rng([self.split_seed, 1]), 1.0
        kept = []
        chunks = pd.read_csv(path, chunksize=_CHUNK, low_memory=False, dtype={"id": str})
        for chunk in chunks:
            if "grade" not in chunk:
                raise ValueError("it has no column 'grade'")
            loans = chunk[chunk["grade"].notna()]  # the file has summary lines among its rows
            loans = loans.drop(columns="desc", errors="ignore")
            kept.append(
                loans.join(pd.Series(generator.random(len(loans)), loans.index, name="draw"))
            )
            kept[-1] = kept[-1][kept[-1]["draw"] < threshold]
            if room and sum(map(len, kept)) > room:
                kept = [pd.concat(kept).nsmallest(room, "draw")]
                threshold = kept[0]["draw"].max()
        return pd.concat(kept).sort_index().drop(columns="draw")

    def screen(self, frame: pd.DataFrame, held_out: np.ndarray) -> dict[str, str]:
        sparse = frame.columns[frame[held_out].isna().mean() > _MOST_MISSING]
        return dict.fromkeys(sparse, f"over {_MOST_MISSING:.0%} missing")

    def usable(self, frame: pd.DataFrame) -> np.ndarray:
        return frame.notna().all(axis=1).to_numpy()
