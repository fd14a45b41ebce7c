"""Purchase-100 and Location-30 (Shokri et al. 2017): a class, and then zeros and ones."""

import tarfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd

from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.reading.download import Remote
from fl_dp.data.source import Source

_HOME = (
    "https://raw.githubusercontent.com/privacytrustlab/datasets/"
    "169de9de00de049dd2e571cf7279e64698ac046a/"
)


@dataclass(frozen=True, kw_only=True)
class Baskets(Source):
    """A table of a class and then binary items, which are taken as they are."""

    published: ClassVar = True
    remote: ClassVar[Remote]
    member: ClassVar[str]
    shape: ClassVar[tuple[int, int]]  # rows and features

    def read(self) -> pd.DataFrame:
        return self.remote.read(self.path, self._parse)

    def _parse(self, path: Path) -> pd.DataFrame:
        """Read the archive, or the file that it holds."""
        if tarfile.is_tarfile(path):
            with tarfile.open(path) as archive:
                frame = pd.read_csv(archive.extractfile(self.member), header=None, dtype=np.uint8)
        else:
            frame = pd.read_csv(path, header=None, dtype=np.uint8)
        shape = len(frame), frame.shape[1] - 1
        if shape != self.shape or frame.iloc[:, 1:].max(axis=None) > 1:
            raise ValueError(f"expected {self.shape} rows and binary features, and found {shape}")
        return self.named(frame)

    def named(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Name the first column `label`, and number the items."""
        return frame.set_axis(["label", *self._items], axis=1)

    @property
    def _items(self) -> list[str]:
        return [f"item_{index:03}" for index in range(self.shape[1])]

    def declarations(self, frame: pd.DataFrame) -> Declarations:
        declared = super().declarations(frame)
        bounds = {**dict.fromkeys(self._items, (0, 1)), **declared.bounds}
        return replace(declared, bounds=bounds, uncentred=self._items)


@dataclass(frozen=True, kw_only=True)
class Purchase(Baskets):
    """Which of 100 clusters a shopping basket of 600 items is in."""

    # No checksum is published. The address is pinned to a commit, and the shape is checked.
    remote: ClassVar = Remote(
        "purchase", "dataset_purchase.tgz", _HOME + "dataset_purchase.tgz", None
    )
    member: ClassVar = "dataset_purchase"
    shape: ClassVar = (197_324, 600)


@dataclass(frozen=True, kw_only=True)
class Location(Baskets):
    """Which of 30 clusters a user is in, from 446 binary features of their check-ins."""

    remote: ClassVar = Remote(
        "location",
        "dataset_location.tgz",
        _HOME + "dataset_location.tgz",
        "927203f85a868f8ee17a0ded1dc61699efe602167beabe34fbf45b4b1de94b33",
    )
    member: ClassVar = "bangkok"
    shape: ClassVar = (5010, 446)
