"""An additive model's curves: what each column adds to a prediction, in the column's own units."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fl_dp.data.encoding.features import Category, Encoding, Number


class Curve(NamedTuple):
    feature: Number | Category
    points: list[Any]  # the numbers between which it is straight, or the categories
    effects: np.ndarray  # (points, outputs)


def curves_of(encoding: Encoding, weights: np.ndarray) -> Iterator[Curve]:
    """For a linear model's weights of (inputs, outputs)."""
    start = 0
    for feature in encoding.features:
        own, start = weights[start : start + feature.width], start + feature.width
        if isinstance(feature, Category):
            scales = (
                np.sqrt(np.multiply(feature.shares, np.subtract(1, feature.shares)))
                if feature.shares
                else 1
            )
            yield Curve(feature, list(feature.values), (own[:-1].T / scales).T)
        else:
            points = np.unique(
                np.clip([-np.inf, *feature.knots, np.inf], feature.low, feature.high)
            )
            yield Curve(feature, points.tolist(), effects_at(feature, points, own))


def effects_at(feature: Number, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    inputs, places = feature.terms(values)
    return np.einsum("pt,pto->po", inputs.astype(float), weights[places])
