"""Fed-TCGA-BRCA: survival with breast cancer in six regions. The TCGA Research Network, under the
Genomic Data Commons' open-access terms. The columns and split are FLamby's (du Terrail et al.
2022)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.columns import Inputs
from fl_dp.data.reading.download import Remote, read_each
from fl_dp.data.source import Source
from fl_dp.data.splitting.held_out import as_given
from fl_dp.data.stages import Prepared

_HOME = "https://raw.githubusercontent.com/owkin/FLamby/edacf54/flamby/datasets/fed_tcga_brca/"
_FILES = {
    "brca.csv": "07cb53423f7d579d33cfdbf2cba57b2aee75318b85866c68ce39a75b1f1ba020",
    "dataset_creation_scripts/train_test_split.csv": (
        "1249c6543a4060ff0fdaf8510fc37017755836db6c9fc5e6af96057c36510990"
    ),
}
_REGIONS = "Northeast", "South", "West", "Midwest", "Europe", "Canada"
_BOUNDS = {"age_at_index": (20.0, 90.0), "T": (0.0, 3650.0)}  # years; and days, for most patients


@dataclass(frozen=True, kw_only=True)
class TcgaBrca(Source):
    """How long a patient with breast cancer survives. Each region is a client."""

    published: ClassVar = True
    remotes: ClassVar = tuple(
        Remote("tcga_brca", path.rpartition("/")[2], _HOME + path, sha256)
        for path, sha256 in _FILES.items()
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_own_split()

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str:
        return "region"

    def read(self) -> pd.DataFrame:
        patients, split = read_each(self.remotes, self.path, pd.read_csv)
        table = patients.merge(split, on="pid")
        return table.assign(region=table["fold2"].map(lambda fold: _REGIONS[int(fold[-1])])).drop(
            columns=["pid", "fold2"]
        )

    def find_inputs(self, table: Prepared, screened: dict[str, str], private: bool) -> Inputs:
        """The held-out rows are too few for a private schema, so the columns are declared then. All
        features but age are 0 or 1."""
        inputs = super().find_inputs(table, screened, private)
        if not private:
            return inputs
        declared = inputs.declarations
        flags = [c for c in inputs.columns if c not in _BOUNDS and not declared.declares(c)]
        bounds = {**dict.fromkeys(flags, (0.0, 1.0)), **_BOUNDS, **declared.bounds}
        return inputs._replace(declarations=replace(declared, bounds=bounds, uncentred=flags))

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
        return as_given((frame["fold"] == "test").to_numpy(), self.split_seed)
