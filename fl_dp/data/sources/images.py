"""A user's images, in a folder for each class."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fl_dp.data.source import Source
from fl_dp.errors import require

_SUFFIXES = ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp"


@dataclass(frozen=True, kw_only=True)
class Images(Source):
    """A table with the columns `class` and `image`. Hidden files and folders are passed over."""

    def read(self) -> pd.DataFrame:
        folder = Path(str(self.path)).expanduser()
        advice = "name a folder that has a folder of images for each class."
        require(self.path and folder.is_dir(), "dataset.path", self.path, advice)
        files = [
            file.relative_to(folder)
            for file in sorted(folder.glob("*/**/*"))
            if file.suffix.lower() in _SUFFIXES
        ]
        files = [f for f in files if not any(p.startswith((".", "__MACOSX")) for p in f.parts)]
        require(len({file.parts[0] for file in files}) > 1, "dataset.path", self.path, advice)
        return pd.DataFrame([{"class": file.parts[0], "image": file.as_posix()} for file in files])
