"""Stretches the indicators of rare levels while an additive model trains, so that it learns them.

A level's weight has a gradient only in that level's rows. With a share p of the rows, it needs 1/p
times as many steps as a common one, and a run ends long before. An indicator of s in place of 1
makes its effect move s² times as fast, and its gradient stand s times as far above the noise. This
is a diagonal preconditioner. Gradients are clipped afterwards, so no guarantee depends on it.

The stored model takes plain indicators, since the stretch is multiplied into its weights.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.features import Category
from fl_dp.data.encoding.sparse import SparseRows

LevelShares = Mapping[str, Mapping[str, float]]  # of the rows, by the column and then the value

# These were chosen on the validation rows of the stroke trial, Adult, Loan and Diabetes 130.
# A level is stretched until it trains like one with such a share of the rows. Without DP there are
# more epochs, in which a client would overfit its own few rows of a level that is stretched as far.
_COMMON_WITH_DP, _COMMON_WITHOUT_DP = 1 / 3, 0.12
# Each level counts as having so many more rows, and so much more of a share. That keeps a handful
# of rows from being overfitted, and one row's step from being too long.
_ADDED_ROWS, _ADDED_SHARE = 100, 0.003
_MOST_ADDED_SQUARED_NORM = 2.0  # by one column to the mean row, since long rows are clipped more


def held_out_shares(data: Dataset) -> LevelShares:
    """Count the share of the held-out rows that each level of each category has."""
    shares = {}
    for feature in data.encoding.features:
        if isinstance(feature, Category) and feature.column in data.held_out_cells:
            places = feature.places(data.held_out_cells[feature.column])
            counts = np.bincount(places, minlength=feature.width)[:-1]
            shares[feature.column] = dict(zip(feature.values, counts / len(places), strict=True))
    return shares


def with_stretch(data: Dataset, shares: LevelShares, is_private: bool) -> Dataset:
    """Return the data with its rare levels stretched. A column without `shares` stays as it is."""
    factors, start = np.ones(data.width, np.float32), 0
    common = _COMMON_WITH_DP if is_private else _COMMON_WITHOUT_DP
    for feature in data.encoding.features:
        if isinstance(feature, Category) and not feature.shares and feature.column in shares:
            of_values = [shares[feature.column].get(value, 0.0) for value in feature.values]
            places = slice(start, start + feature.width)
            factors[places] = _factors(np.array(of_values), len(data.train), common)
        start += feature.width
    if (factors == 1).all():
        return data

    def stretched(rows: Split) -> Split:
        features = rows.features
        if isinstance(features, SparseRows):
            features = replace(features, values=features.values * factors[features.places])
        else:
            features = features * factors
        return replace(rows, features=features)

    return replace(data, train=stretched(data.train), test=stretched(data.test), stretch=factors)


def _factors(of_values: np.ndarray, rows: int, common: float) -> np.ndarray:
    """Return the factor of each value, given its share, and then that of all other values."""
    of_values = of_values.clip(min=0)  # a noisy share may be negative
    shares = np.append(of_values, max(1 - of_values.sum(), 0))
    added = (common / (shares + _ADDED_SHARE + _ADDED_ROWS / rows) - 1).clip(min=0)
    return np.sqrt(1 + added / max(shares @ added / _MOST_ADDED_SQUARED_NORM, 1))
