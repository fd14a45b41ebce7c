"""A linear model as a table, with each coefficient in its column's own units."""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.curves import curves_of
from fl_dp.data.encoding.features import Category, Encoding, Number
from fl_dp.spreadsheet import write_csv
from fl_dp.tasks.built_in import task_of_export
from fl_dp.tasks.task import Coefficients

Term = dict[str, Any]  # a row of the table; its "weights" has a number for each output

_UNITS = {
    "number": ("per unit", "the number"),
    "log": ("per unit of log", "sign(x)·ln(1 + |x|), not by the number x itself"),
    "digits": ("per unit of digits", "the text's first whole number, less 1 after '<'"),
    "year": ("per year", "the date as a year with a fraction, in which 1 July 2020 is 2020.5"),
    "month": ("per month", "the date's month, from 1 to 12"),
}
_IF_MISSING = "In place of the term above, if the cell is empty or unreadable."
_NO_EFFECTS = (
    "These numbers predict, and are no effects: clipping, noise and early stopping can change "
    "their size and their sign. For effects with intervals, train with algorithm=newton."
)
_SEE_EFFECTS = "These numbers predict. The effects, with their intervals, are in effects.csv."
_ROW_NORM = (
    "Add up this and every other term but the intercept, and multiply the sum by min(1, value / "
    "length), so a long row's coefficients count for less. The squared length is the sum over a "
    "row's terms of `square`, or for a number of ((number − centre) / scale)²."
)


def _coefficients(about: dict[str, Any], state: dict[str, np.ndarray]) -> Coefficients:
    weights, biases = state["0.weight"].astype(float).T, state["0.bias"].astype(float)
    return task_of_export(about).coefficients(weights, biases, about)


def coefficients_csv(
    about: dict[str, Any], state: dict[str, np.ndarray], has_effects: bool = False
) -> str:
    """Write a linear model's terms as CSV text. `about` is the content of encoding.json."""
    weights, bias, titles, meaning = _coefficients(about, state)
    terms, offset, start = [], np.zeros_like(bias), 0
    for feature in _features(Encoding.from_json(about)):
        column_weights = weights[start : start + feature.width]
        start += feature.width
        if isinstance(feature, Number):
            column_terms, shift = _number(feature, column_weights)
        else:
            column_terms, shift = _levels(feature, column_weights)
        terms += [{"column": feature.column, **term} for term in column_terms]
        offset += shift
    for entry in about.get("embeddings", ()):
        note = "Its encoded inputs have no units of their own; model.pt2 has their weights."
        terms.append(
            {"column": entry["column"], "term": "encoded", "weights": np.nan * bias, "note": note}
        )
    note = f"Add to this the terms that apply to a row. {meaning} "
    note += _SEE_EFFECTS if has_effects else _NO_EFFECTS
    first: list[Term] = [{"term": "intercept", "weights": bias + offset, "note": note}]
    lengths = []
    if norm := about["row_norm"]:
        first[0]["weights"] = bias
        lengths = ["centre", "scale", "square"]
        first.append({"term": "row_norm", "value": norm, "weights": offset, "note": _ROW_NORM})
    table = pd.DataFrame(
        [term | dict(zip(titles, term["weights"], strict=True)) for term in first + terms],
        columns=["column", "term", "value", *titles, "held_from", "held_to", *lengths, "note"],
    )
    return _text(table)


def curves_csv(about: dict[str, Any], state: dict[str, np.ndarray]) -> str:
    """Write each curve's points as CSV text. It is straight between them, and level beyond."""
    weights, _, titles, _ = _coefficients(about, state)
    rows = [
        {"column": curve.feature.column, "of": _UNITS[curve.feature.reader][1], "value": point}
        | dict(zip(titles, effects, strict=True))
        for curve in curves_of(Encoding.from_json(about), weights)
        if isinstance(curve.feature, Number) and curve.feature.knots
        for point, effects in zip(curve.points, curve.effects, strict=True)
    ]
    return _text(pd.DataFrame(rows))


def _text(table: pd.DataFrame) -> str:
    write_csv(table, file := io.StringIO())  # type: ignore[arg-type]
    return file.getvalue()


def _features(encoding: Encoding) -> Iterator[Number | Category]:
    """List the model's columns. Each number of an array counts as one, named by its index."""
    yield from encoding.features
    if (block := encoding.block) and not encoding.embeddings:
        for index in np.ndindex(block.shape):
            name = str(list(index))
            yield Number(name, "number", ".", -np.inf, np.inf, block.centre, block.scale, False)


def _number(feature: Number, weights: np.ndarray) -> tuple[list[Term], np.ndarray]:
    """Return a number's terms, and what its centring adds to the intercept."""
    slope, (term, unit) = weights[0] / feature.scale, _UNITS[feature.reader]
    shift = -slope * feature.centre
    if feature.knots:
        curve = {"term": "curve", "weights": np.nan * slope, "note": "Read it off curves.csv."}
        flagged = weights[1] if feature.flags_missing else 0 * slope
        return [curve, {"term": "missing", "weights": flagged, "note": _IF_MISSING}], 0 * slope
    per_unit = {"term": term, "weights": slope, "centre": feature.centre, "scale": feature.scale}
    if np.isinf(feature.low):  # an array's number has no bounds, and is never missing
        return [per_unit], shift
    note = f"Multiply by {unit}, kept between held_from and held_to."
    missing = {
        "term": "missing",
        "weights": weights[1:].sum(axis=0) - shift,
        "square": int(feature.flags_missing),
        "note": _IF_MISSING,
    }
    held = {"held_from": feature.low, "held_to": feature.high, "note": note}
    return [per_unit | held, missing], shift


def _levels(feature: Category, weights: np.ndarray) -> tuple[list[Term], np.ndarray]:
    """Return a term for each category and for any other, and what `shares` add to the intercept."""
    centres, scales = np.zeros(feature.width), np.ones(feature.width)
    if feature.shares:
        centres[:-1] = feature.shares
        scales[:-1] = np.sqrt(centres[:-1] * (1 - centres[:-1]))
    slopes = weights / scales[:, None]
    squares = ((centres / scales) ** 2).sum() + (1 - 2 * centres) / scales**2
    terms: list[Term] = [
        {"term": "category" if value else "missing", "value": value} for value in feature.values
    ]
    note = "For any other value" + ("." if "" in feature.values else ", and for an empty cell.")
    terms.append({"term": "other", "note": note})
    for term, slope, square in zip(terms, slopes, squares, strict=True):
        term |= {"weights": slope, "square": square}
    return terms, -centres @ slopes
