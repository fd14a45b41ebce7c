"""A protected number, such as age, makes its groups by bands."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.schema import Schema
from fl_dp.data.quantities import distinct_numbers
from fl_dp.data.reading import cells, meanings
from fl_dp.errors import FlDpError

_MOST_VALUES = 12  # that are groups as they stand


def band_names(cuts: Sequence[float]) -> list[str]:
    """A band has its lower end, and not its upper."""
    ends = [f"{cut:.10g}" for cut in cuts]
    between = (f"{low} to under {high}" for low, high in pairwise(ends))
    return [f"under {ends[0]}", *between, f"{ends[-1]} or over"]


def in_bands(frame: pd.DataFrame, bands: Mapping[str, Sequence[float]]) -> pd.DataFrame:
    """With each number's band in its place. A cell that is no number becomes empty."""
    frame = frame.copy()
    for name, cuts in bands.items():
        values, names = cells.any_numbers(frame[name]), np.array(band_names(cuts), object)
        frame[name] = np.where(np.isnan(values), "", names[np.searchsorted(cuts, values, "right")])
    return frame


def bands_of(
    frame: pd.DataFrame,
    protected: list[str],
    held_out: np.ndarray,
    categories: Mapping[str, Any],
    schema: Schema,
    sealed: bool,
    notes: list[str],
) -> dict[str, tuple[float, ...]]:
    """The declared cuts, or else the held-out rows' quartiles, rounded."""
    given = (schema.bands or {}).items()
    found = {cells.find(k, protected, "dataset.bands", "protected column"): v for k, v in given}
    for name in protected:
        coded = name in found or name in categories or meanings.names_a_code(name)
        if coded or len(distinct_numbers(frame[name])) <= _MOST_VALUES:
            continue
        example = f"'dataset.bands.{name}=[CUT,CUT,...]'"
        if sealed:
            raise FlDpError(
                f"dataset.protected: {name} is a number. Declare where its bands change, as in "
                f"{example}, or its dataset.categories if it holds codes."
            )
        quartiles = np.nanquantile(cells.any_numbers(frame[name])[held_out], [0.25, 0.5, 0.75])
        digits = -int(np.floor(np.log10(np.ptp(quartiles) / 2 or 1)))
        found[name] = tuple(np.unique(quartiles.round(digits)).tolist())
        notes.append(f"{name} is banded at its quartiles; for other bands, set {example}")
    return found
