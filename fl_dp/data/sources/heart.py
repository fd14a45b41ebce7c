"""Heart Disease at four hospitals: Janosi, Steinbrunn, Pfisterer and Detrano 1988; UCI Machine
Learning Repository, CC BY 4.0. The rows, columns and split are FLamby's (du Terrail et al. 2022).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Encoding
from fl_dp.data.reading.download import Remote, read_each
from fl_dp.data.source import Source
from fl_dp.data.splitting.held_out import as_given
from fl_dp.errors import require

_HOME = "https://archive.ics.uci.edu/ml/machine-learning-databases/heart-disease/"
_HOSPITALS = {
    "Cleveland": ("cleveland", "2d91a8ff69cfd9616aa47b59d6f843db"),
    "Hungary": ("hungarian", "22e96bee155b5973568101c93b3705f6"),
    "Switzerland": ("switzerland", "9a87f7577310b3917730d06ba9349e20"),
    "Long Beach": ("va", "4249d03ca7711e84f4444768c9426170"),
}
_COLUMNS = (
    *("age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"),
    *("slope", "ca", "thal", "disease"),
)
_LEVELS = {"cp": (2, 3, 4), "restecg": (1, 2)}  # each has a column, and the first level has none
_TRAINING_SHARE, _SPLIT_SEED = 0.66, 43


@dataclass(frozen=True, kw_only=True)
class Heart(Source):
    """Whether a patient has heart disease. Each hospital is a client."""

    scaling: Literal["held_out", "flamby"] = "held_out"

    published: ClassVar = True
    remotes: ClassVar = tuple(
        Remote("heart", f"processed.{name}.data", f"{_HOME}processed.{name}.data", f"md5:{md5}")
        for name, md5 in _HOSPITALS.values()
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_own_split()
        scaled = self.scaling == "flamby" and self.protected is not None
        advice = "with scaling=flamby a value differs by hospital, and so makes no group."
        require(not scaled, "dataset.protected", self.protected, advice)

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str:
        return "hospital"

    @property
    def privacy_leak(self) -> str:
        if self.scaling != "flamby":
            return ""
        return (
            "dataset.scaling=flamby standardises by each hospital's training rows, without noise, "
            "so its ε is nominal."
        )

    def read(self) -> pd.DataFrame:
        tables = read_each(self.remotes, self.path, _parse)
        if self.scaling == "flamby":
            tables = list(map(self._standardised, tables))
        named = (table.assign(hospital=h) for table, h in zip(tables, _HOSPITALS, strict=True))
        return pd.concat(named, ignore_index=True)

    def _standardised(self, table: pd.DataFrame) -> pd.DataFrame:
        features = table.drop(columns="disease").astype(float)
        training = features[~self._held_out(table)]
        scaled = (features - training.mean()) / (training.std() + 1e-9)
        return scaled.assign(disease=table["disease"])

    def _held_out(self, table: pd.DataFrame) -> np.ndarray:
        """Whether each of one hospital's rows is held out. `split_seed=0` gives FLamby's split."""
        from sklearn.model_selection import train_test_split

        labels, rows = table["disease"].to_numpy(), np.arange(len(table))
        _, test = train_test_split(
            rows,
            train_size=_TRAINING_SHARE,
            test_size=1 - _TRAINING_SHARE,
            random_state=_SPLIT_SEED + self.split_seed,
            stratify=labels if np.bincount(labels, minlength=2).min() > 2 else None,
        )
        return np.isin(rows, test)

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
        held_out = [self._held_out(table) for _, table in frame.groupby("hospital", sort=False)]
        return as_given(np.concatenate(held_out), self.split_seed)

    def adjust_encoding(self, encoding: Encoding) -> Encoding:
        return encoding.unscaled() if self.scaling == "flamby" else encoding


def _parse(path: Path) -> pd.DataFrame:
    table = pd.read_csv(path, header=None, na_values="?").set_axis(_COLUMNS, axis=1)
    table = table.drop(columns=["slope", "ca", "thal"]).dropna().reset_index(drop=True)
    levels = {
        f"{column}_{level}": (table[column] == level).astype(int)
        for column, values in _LEVELS.items()
        for level in values
    }
    return table.drop(columns=list(_LEVELS)).assign(**levels, disease=1 * (table["disease"] > 0))
