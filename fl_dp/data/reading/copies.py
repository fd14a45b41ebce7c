"""Columns that share a name."""

from collections.abc import Collection

import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError


def check_copies(frame: pd.DataFrame, used: Collection[object], decided: Collection[str]) -> None:
    """The first one counts. Refuse it if another differs, and no setting has named that other."""
    for copy, first in frame.attrs.get("copies", {}).items():
        if first in used and copy not in (*used, *decided):
            spelt = (cells.each(frame[name], cells.text) for name in (first, copy))
            if differing := sum(a != b for a, b in zip(*spelt, strict=True)):
                raise FlDpError(
                    f"More than one column is named {first!r}, and they differ in {differing:,} "
                    f"row(s). The later one goes by {copy!r}; list it in dataset.drop to use the "
                    "first, or in dataset.features."
                )
