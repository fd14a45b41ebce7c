"""An additive model's curves: what each column adds to a prediction, in the column's own units."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fl_dp.data.encoding.features import Category, Encoding, Number


class Curve(NamedTuple):
    """What one feature adds to each of a model's outputs, at some of its values."""

    feature: Number | Category
    points: list[Any]  # the numbers between which it is straight, or the categories
    effects: np.ndarray  # (points, outputs)


def curves_of(encoding: Encoding, weights: np.ndarray) -> Iterator[Curve]:
    """Yield each feature's curve, given a linear model's weights as (inputs, outputs)."""
    start = 0
    for feature in encoding.features:
        feature_weights = weights[start : start + feature.width]
        start += feature.width
        if isinstance(feature, Category):
            effects = feature_weights[:-1]
            if feature.shares:
                shares = np.array(feature.shares)[:, None]
                effects = effects / np.sqrt(shares * (1 - shares))
            yield Curve(feature, list(feature.values), effects)
        else:
            points = np.unique(
                np.clip([-np.inf, *feature.knots, np.inf], feature.low, feature.high)
            )
            yield Curve(feature, points.tolist(), effects_at(feature, points, feature_weights))


def effects_at(feature: Number, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return what a number adds to the outputs at these values, as (values, outputs)."""
    inputs, places = feature.terms(values)
    return np.einsum("pt,pto->po", inputs.astype(float), weights[places])
