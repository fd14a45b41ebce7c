"""Blur an encoding that was fitted on held-out rows, so that it quotes no one's cell.

This is not differential privacy. It only keeps a rare value, or an exact extreme, out of a model.
"""

import math
from dataclasses import replace

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Category, Feature, Number
from fl_dp.data.encoding.fitting import Declarations

RARE = 5  # units that a category needs, and that must reach each end of a range
_FEWEST, _COMMON = 3, 0.04  # in a small table, so few will do if they are this share of the rows


def coarsened(
    fitted: list[Feature],
    rows: pd.DataFrame,
    units: np.ndarray,
    declarations: Declarations,
    notes: list[str],
) -> list[Feature]:
    """Drop rare categories and round the ranges, except in declared columns. `units` says whose
    each row is: its own, its person's or its client's."""
    features = list(fitted)
    thinned = []
    for place, feature in enumerate(features):
        if declarations.declares(feature.column):
            continue
        if isinstance(feature, Number):
            features[place] = _rounded(feature, rows[feature.column], units)
            continue
        features[place] = common = _common(feature, rows[feature.column], units)
        if dropped := len(feature.values) - len(common.values):
            thinned.append(f"{feature.column} ({dropped:,} of {len(feature.values):,})")
    if thinned:
        listed = ", ".join(thinned)
        notes.append(f"rare values count as unseen, unless dataset.categories has them: {listed}")
    return features


def _common(feature: Category, column: pd.Series, units: np.ndarray) -> Category:
    """Keep the values that enough rows and units share. Where only a few clients are held out, a
    value must be in all of them."""
    places = feature.places(column)
    pairs = np.unique(units * feature.width + places) % feature.width
    rows = np.bincount(places, minlength=feature.width)
    owners = np.bincount(pairs, minlength=feature.width)
    least = min(RARE, max(_FEWEST, math.ceil(_COMMON * len(column))))
    kept = np.flatnonzero((owners >= min(least, len(np.unique(units))))[:-1] & (rows >= least)[:-1])
    shares = (np.clip(round(feature.shares[place], 2), 0.01, 0.99) for place in kept)
    values = tuple(feature.values[place] for place in kept)
    return feature.keeping(values, map(float, shares) if feature.shares else ())


def _rounded(feature: Number, column: pd.Series, units: np.ndarray) -> Number:
    """Narrow the range to what several units reach, and round it, the centre and the scale."""
    values = feature.read(column)
    seen = ~np.isnan(values)
    values = values[seen]
    order = np.argsort(values)
    rising, whose = values[order], units[seen][order]
    # The places of each unit's lowest value, and from the other end those of its highest.
    lows = np.sort(np.unique(whose, return_index=True)[1])
    highs = np.sort(np.unique(whose[::-1], return_index=True)[1])
    rank = min(RARE, 1 + len(lows) // 20)  # so that a small table keeps most of its range
    low, high = rising[lows[rank - 1]], rising[::-1][highs[rank - 1]]
    if low >= high:
        low, high = feature.low, feature.high
    inside = values.clip(low, high)
    step = _round_number_below(float(np.std(inside)) or 1.0)
    low, high = (
        float(f"{x * step:.15g}") for x in (math.floor(low / step), math.ceil(high / step))
    )
    inside = values.clip(low, high)
    digits = -math.floor(math.log10(step / 2))
    centre, scale = (round(float(of(inside)), digits) for of in (np.mean, np.std))
    return replace(feature, low=low, high=high, centre=centre, scale=scale or step)


def _round_number_below(size: float) -> float:
    """Return the largest of 1, 2 or 5 times a power of ten that is at most `size`."""
    unit = 10.0 ** math.floor(math.log10(size))
    return max(unit * digit for digit in (1, 2, 5) if digit == 1 or unit * digit <= size)
