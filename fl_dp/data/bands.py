"""The bands of a protected number, such as age, which stand for its values in the groups."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells


def band_names(cuts: Sequence[float]) -> list[str]:
    """Name the bands that the rising cuts make. A band has its lower end, and not its upper."""
    ends = [f"{cut:.10g}" for cut in cuts]
    between = (f"{low} to under {high}" for low, high in pairwise(ends))
    return [f"under {ends[0]}", *between, f"{ends[-1]} or over"]


def in_bands(frame: pd.DataFrame, bands: Mapping[str, Sequence[float]]) -> pd.DataFrame:
    """Put the name of its band in each number's place. A cell that is no number becomes empty."""
    frame = frame.copy()
    for name, cuts in bands.items():
        values = cells.any_numbers(frame[name])
        names = np.array(band_names(cuts), object)[np.searchsorted(cuts, values, "right")]
        frame[name] = np.where(np.isnan(values), "", names)
    return frame
