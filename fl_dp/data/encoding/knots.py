"""Where the curves of an additive model may bend. Knots come from the schema, as ranges do."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.features import Encoding, Feature, Number
from fl_dp.data.encoding.fitting import MOST_WIDTH
from fl_dp.data.reading import cells
from fl_dp.errors import FlDpError, require

_ENDS = 0.02  # the share of the rows beyond each outer knot
_SHORTEST_WHOLE_RANGE = 0.75  # an estimate of the range from 0 to 1 may fall short of it
_MOST_DECLARED = 1_000  # for one column; smoothing its curve inverts a matrix of that size
_MOST_INPUTS = 65_000  # since sparse rows number their inputs in 16 bits


def with_knots(
    data: Dataset,
    count: int,
    declared: Mapping[str, Sequence[float]],
    unread: Sequence[str] | None,
    is_balanced: bool = False,
) -> Dataset:
    """Give each number up to `count` knots, and encode the rows again, sparsely.

    Unless they are declared, knots lie at quantiles of the held-out rows. For the `unread` columns
    they lie evenly over the range or, if `is_balanced`, where the schema expects the rows. None
    makes all columns unread.
    """
    numbers = [f.column for f in data.encoding.features if isinstance(f, Number)]
    declared_knots = {
        cells.find(c, numbers, "dataset.knots", "number"): points for c, points in declared.items()
    }
    _require_few_enough(declared_knots, data.encoding.width)
    if not numbers:
        return data
    advice = "its dataset's own `load` gave no raw cells to make curves of; use model=logistic."
    require(len(data.cells) == len(data.train), "model", "additive", advice)

    def with_curve(feature: Feature) -> Feature:
        if not isinstance(feature, Number):
            return feature
        if feature.column in declared_knots and feature.reader != "month":
            knots = feature.in_own_units(np.array(declared_knots[feature.column], float))
        elif unread is None or cells.fold(feature.column) in map(cells.fold, unread):
            knots = over_the_range(feature, count) if is_balanced else _evenly(feature, count)
        else:
            values = feature.read(data.held_out_cells[feature.column])
            knots = at_quantiles(values[~np.isnan(values)].clip(feature.low, feature.high), count)
        return replace(feature, knots=tuple(knots.tolist())) if len(knots) > 2 else feature

    encoding = replace(data.encoding, features=tuple(map(with_curve, data.encoding.features)))
    if encoding == data.encoding:
        return data
    advice = (
        f"the curves would have {encoding.width:,} inputs, and the limit is {_MOST_INPUTS:,}. "
        "Give fewer, or leave columns out."
    )
    require(encoding.width <= _MOST_INPUTS, "model.knots", count, advice)
    train = replace(data.train, features=encoding.as_indices(data.cells))
    test = replace(data.test, features=encoding.as_indices(data.held_out_cells))
    return replace(data, train=train, test=test, encoding=encoding)


def _require_few_enough(declared: Mapping[str, Sequence[float]], width: int) -> None:
    """Refuse too many knots for one column, or for an encoding that has `width` without them."""
    for column, knots in declared.items():
        if len(knots) > _MOST_DECLARED:
            raise FlDpError(
                f"dataset.knots.{column} has {len(knots):,} values; give at most "
                f"{_MOST_DECLARED:,}."
            )
    if (total := width + sum(map(len, declared.values()))) > MOST_WIDTH:
        raise FlDpError(
            f"dataset.knots makes {total:,} features, and the limit is {MOST_WIDTH:,}. Give fewer."
        )


def _evenly(feature: Number, count: int) -> np.ndarray:
    """Spread knots evenly over a range. One from 0 to 1 is taken for a flag, which has no curve."""
    flag = (feature.low, feature.high) == (0, 1)
    return np.linspace(feature.low, feature.high, 2 if flag else count)


def over_the_range(feature: Number, count: int) -> np.ndarray:
    """Return up to `count` knots that follow from a number's range, centre and scale alone.

    A short range is taken to hold whole numbers, and each gets a knot. One from 0 to 1 thus gets
    two, which make no curve. In any other range the knots crowd where the rows are likely to: their
    density is the square root of that of the beta distribution with this centre and scale.
    """
    from scipy.special import betaincinv

    low, span = feature.low, feature.high - feature.low
    first, last = round(low), round(feature.high)
    if feature.reader != "log" and span >= _SHORTEST_WHOLE_RANGE and 0 < last - first < count:
        return np.arange(first, last + 1.0)
    if span <= 0:
        return np.array([low])
    mean, variance = (feature.centre - low) / span, (feature.scale / span) ** 2
    concentration = mean * (1 - mean) / variance - 1
    shapes = (concentration * np.array([mean, 1 - mean]) + 1) / 2 if concentration > 0 else (1, 1)
    # Sites work out the knots each by itself, so the library's last digits must not count.
    places = betaincinv(*shapes, np.linspace(0, 1, count)).round(6)
    return np.unique(low + span * places)


def at_quantiles(values: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` knots for a column's values, and never more than it has distinct ones.

    A value that many rows share gets a knot, and the others lie at quantiles of the other rows.
    Those are rounded, so that a knot quotes no one's cell.
    """
    distinct, rows = np.unique(values, return_counts=True)
    if len(distinct) < 3 or count < 3:
        return distinct[:0]
    shared = distinct[rows > len(values) / count]
    rest = values[~np.isin(values, shared)]
    places = np.linspace(_ENDS, 1 - _ENDS, count - len(shared))
    quantiles = np.unique(np.quantile(rest, places, method="nearest")) if len(rest) else rest
    if len(knots := np.union1d(shared, quantiles)) < 3:
        return knots
    gaps = np.fmin(np.diff(knots, prepend=np.nan), np.diff(knots, append=np.nan))
    digits = -np.floor(np.log10(gaps / 2)).astype(int)
    rounded = [
        k if k in shared else round(k, d)
        for k, d in zip(knots.tolist(), digits.tolist(), strict=True)
    ]
    return np.unique(rounded)


def continuous_curves(encoding: Encoding) -> list[range]:
    """Return those of the encoding's `curves` that are likely to be smooth.

    A curve is not if most of its knots are neighbouring whole numbers. Those are a score's or a
    count's levels, between which the risk may well jump.
    """
    all_knots = [f.knots for f in encoding.features if isinstance(f, Number) and f.knots]
    pairs = zip(encoding.curves, all_knots, strict=True)
    return [curve for curve, knots in pairs if np.mean(np.diff(knots) == 1) < 0.5]
