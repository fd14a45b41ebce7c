"""What a table's inputs mean to a regression, and the terms that it reports. It reads no row."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.features import Category, Number

_UNITS = {"log": "per unit of log", "year": "per year", "month": "per month"}


class Term(NamedTuple):
    """One reported effect: a difference between the predictors of two rows."""

    column: str
    name: str
    reference: str
    contrast: np.ndarray  # the difference between their plain inputs
    levels: tuple[int, ...] = ()  # the indicators that some rows must have, for it to mean anything
    is_optional: bool = False  # whether it is left out if no row is known to have its level


@dataclass(frozen=True, eq=False)
class Design:
    """The plain inputs are the model's own, but with every category as indicators of 0 or 1."""

    plain: np.ndarray  # (inputs + 1, inputs); takes the model's inputs and a 1 to the plain ones
    numbers: np.ndarray  # whether each input is a standardised number
    lines: np.ndarray  # whether it is a number without a curve, and with more than two values
    bounded: np.ndarray  # whether it is a number whose range was declared
    flags: np.ndarray  # whether it marks a level or a missing number; the rest are curves' hats
    redundant: np.ndarray  # whether it is a curve's first or last hat, which its line makes up for
    exposed: np.ndarray  # whether it is one of the exposure's named levels
    categories: list[np.ndarray]  # the places of each category's indicators
    curves: list[np.ndarray]  # the places of each curve's hats
    has_exposure: bool
    most_squared_length: float  # of a row's plain inputs and squares, with each number within ±1
    terms: list[Term]

    @property
    def contrasts(self) -> np.ndarray:
        """The terms' contrasts, as (terms, inputs)."""
        return np.array([term.contrast for term in self.terms]).reshape(-1, len(self.numbers))

    @classmethod
    def of(cls, data: Dataset) -> "Design":
        """Read the design off a table's encoding."""
        width = data.encoding.width
        plain = np.eye(width + 1, width)
        numbers, lines, bounded, flags, redundant, exposed = np.zeros((6, width), bool)
        categories, terms, start, squared_length = [], list[Term](), 0, 0
        for feature in data.encoding.features:
            places = np.arange(start, start + feature.width)
            start += feature.width
            vectors = np.eye(feature.width, width, places[0])
            if isinstance(feature, Number):
                numbers[places[0]] = True
                lines[places[0]] = not (feature.knots or _is_flag(feature))
                bounded[places[0]] = feature.column in data.bounded
                flags[places[1 : 1 + feature.flags_missing]] = True
                if feature.knots:
                    redundant[places[[-len(feature.knots), -1]]] = True
                squared_length += 2 + bool(feature.knots)
                terms += _terms_of_number(feature, places, vectors)
                continue
            flags[places] = True
            exposed[places[:-1]] = feature.column == data.exposure
            categories.append(places)
            squared_length += 1
            terms += _terms_of_category(feature, places, vectors, data.reference)
            for place, share in zip(places, feature.shares, strict=False):
                plain[place, place] = np.sqrt(share * (1 - share))
                plain[-1, place] = share
        terms.sort(key=lambda term: term.column != data.exposure)
        return cls(
            plain=plain,
            numbers=numbers,
            lines=lines,
            bounded=bounded,
            flags=flags,
            redundant=redundant,
            exposed=exposed,
            categories=categories,
            curves=[np.array(places) for places in data.encoding.curves],
            has_exposure=data.exposure is not None,
            most_squared_length=squared_length,
            terms=terms,
        )


def _is_flag(feature: Number) -> bool:
    """Tell whether a number is 0 or 1, or the like: only then is its variance near the largest."""
    largest = (feature.high - feature.centre) * (feature.centre - feature.low)
    return feature.high - feature.low == 1 and feature.scale**2 > 0.7 * largest


def _terms_of_number(feature: Number, places: np.ndarray, vectors: np.ndarray) -> Iterator[Term]:
    """A line has one term. A curve has one for each knot, against its middle one."""
    column, per_unit = feature.column, vectors[0] / feature.scale
    at_the_centre = 0 * per_unit
    if knots := feature.knots:
        hats, middle = vectors[-len(knots) :], len(knots) // 2
        held = np.clip(knots, feature.low, feature.high)
        at_knots = np.outer(held - feature.centre, per_unit) + hats
        at = "at log" if feature.reader == "log" else "at"
        for place in np.flatnonzero(np.arange(len(knots)) != middle):
            names = f"{at} {knots[place]:g}", f"{at} {knots[middle]:g}"
            yield Term(column, *names, at_knots[place] - at_knots[middle])
        at_the_centre, centre = at_knots[middle], knots[middle]
    else:
        centre = feature.centre
        yield Term(column, _UNITS.get(feature.reader, "per unit"), "", per_unit)
    if feature.flags_missing:
        contrast = vectors[1] - at_the_centre
        yield Term(column, "(missing)", f"at {centre:g}", contrast, (places[1],), is_optional=True)


def _terms_of_category(
    feature: Category, places: np.ndarray, vectors: np.ndarray, references: dict[str, str]
) -> Iterator[Term]:
    """Each level has a term, against `dataset.reference` or else the first level with a name."""
    names = [*(name or "(missing)" for name in feature.names), "(other)"]
    named = [value for value in feature.values if value]
    if not named:
        return
    reference = feature.values.index(references.get(feature.column, named[0]))
    for level, name in enumerate(names):
        if level != reference:
            contrast = vectors[level] - vectors[reference]
            levels, is_other = (places[level], places[reference]), level == len(feature.values)
            yield Term(feature.column, name, names[reference], contrast, levels, is_other)
