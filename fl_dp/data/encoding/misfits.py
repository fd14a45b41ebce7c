"""Whether new rows fit a model: which columns plainly do not, and which single cells are odd.

A model holds each number within a range and reads what it does not know as missing, so a wrong unit
gives a wrong prediction and no error. `load_model` and an export's score.py therefore examine every
table with this module, and score.R repeats its rules.

A column is refused only if more than half of its cells are odd, and chance cannot explain that. So
a handful of rows is never refused for its shares, and nor is a column that was as odd in training.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Category, Encoding, Feature, Number
from fl_dp.data.reading import bulk, cells, notation
from fl_dp.data.reading.headers import totals_label

CODE = r"^-?(9{2,}[5-8]?|8{3,}|7{3,}|6{3,})(\.9+)?$"  # for a missing value, as -999 is
LIMITS = {
    "slack": 0.15,  # of the cells that were ordinary in training, the share that may be odd
    "surprise": 7.0,  # chance gives so many odd cells less than once in e^7 = 1,100 tables
    "ratio_outside": 1.3,  # of two medians, if most numbers lie outside the model's range
    "ratio_inside": 1.8,  # the same, if they are only unusual; a kilogram is 2.2 pounds
    "fewest_values": 5,  # distinct ones, in a column that can have a unit
    "code_distance": 2.0,  # from all other numbers, in widths of their span
    "code_share": 0.02,  # of the rows, for a positive code, which at least two must have
    "margin": 0.05,  # beyond the range, in the column's scales, that is not worth a mark
}
_FAR = 2.0  # the same, for a warning; a rough range leaves some honest cells just outside
_USUAL_SCALES = 2.5  # on each side of the centre, within which most numbers lie
_EMPTY_IF_GAPS = 0.3  # the share that is assumed, where only their presence is known
_MERGED = 0.3  # the share of cells that is assumed to lack from an estimated list of categories
_UNBOUNDED = 1e29  # a range that reaches this is none
_MOST_HEADINGS = 3


@dataclass(frozen=True)
class Usual:
    """What was usual in a column when the model was trained. The shares err on the high side."""

    empty: float = 0.0  # the share of all cells
    unknown: float = 0.0  # the share of filled cells that are no number, or none of the categories
    below: float = 0.0  # the shares of the numbers outside the model's range
    above: float = 0.0
    low: float = 0.0  # few numbers lie below this,
    middle: float = 0.0  # about half below this,
    high: float = 0.0  # and few above this

    @classmethod
    def guessed(cls, feature: Feature) -> "Usual":
        """Guess it from a column's encoding alone."""
        if isinstance(feature, Category):
            return cls(empty=_EMPTY_IF_GAPS if "" in feature.values else 0.0)
        reach = _USUAL_SCALES * feature.scale
        return cls(
            empty=_EMPTY_IF_GAPS if feature.flags_missing else 0.0,
            low=max(feature.low, feature.centre - reach),
            middle=feature.centre,
            high=min(feature.high, feature.centre + reach),
        )


class Findings(NamedTuple):
    """What an examination of new rows has found."""

    misfits: list[str]  # reasons not to score the table at all
    marks: np.ndarray  # (rows,), what is odd about each row, or ""
    notes: list[str]  # the same by column, and what else the user should know


def examined_features(encoding: Encoding) -> list[Feature]:
    """List one feature for each column. A date's month says nothing that its year does not."""
    return [f for f in encoding.features if isinstance(f, Category) or f.reader != "month"]


def usual_of(feature: Feature, card: Mapping[str, Any]) -> Usual:
    """Return what a model's card keeps of a column, or else a guess."""
    if kept := card.get("usual", {}).get(feature.column):
        return Usual(**kept)
    if isinstance(feature, Category) and feature.column not in card.get("declared", ()):
        return replace(Usual.guessed(feature), unknown=_MERGED)
    return Usual.guessed(feature)


def empty_and_unknown(feature: Feature, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Tell of each cell whether it is empty, and whether it is filled with what the model lacks."""
    if isinstance(feature, Category):
        empty = cells.each(column, cells.name) == ""
        return empty, ~empty & (feature.places(column) == len(feature.values))
    unread = np.isnan(feature.read(column))
    unknown = unread.copy()
    unknown[unread] = cells.filled(bulk.part(column, unread))
    return unread & ~unknown, unknown


def in_column_units(feature: Number, value: float) -> float:
    """Convert a number that a feature has read, which may be a logarithm, back to the column's."""
    if feature.reader == "log":
        return math.copysign(math.expm1(min(abs(value), 700)), value)
    return value


def range_in_words(feature: Number) -> str:
    """Spell the range within which the model holds a column's numbers."""
    if not has_range(feature):
        return "any"
    return f"{_spelt(feature, feature.low)} to {_spelt(feature, feature.high)}"


def limits_in_words(feature: Number, card: Mapping[str, Any]) -> str:
    """Spell a column's range, with its unit if the model's card has one."""
    return f"{range_in_words(feature)} {card.get('units', {}).get(feature.column, '')}".strip()


def has_range(feature: Number) -> bool:
    """Whether a feature has bounds, which that of a table standardised beforehand lacks."""
    return feature.high < _UNBOUNDED


def _spelt(feature: Number, value: float) -> str:
    digits = 6 if feature.reader == "year" else 4
    return f"{float(f'{in_column_units(feature, value):.{digits}g}'):.10g}"


def in_shown_notation(encoding: Encoding, table: pd.DataFrame) -> Encoding:
    """Switch to the other decimal mark, or order of dates, where the cells show only that one.

    A column whose cells could have either follows the other columns, as it does in training.
    """
    columns = encoding.among(table)
    numbers = [feature for feature in encoding.features if isinstance(feature, Number)]
    shown = {feature: _shown_notations(feature, columns[feature.column]) for feature in numbers}
    switched = {_other_notation(f) for f in numbers if shown[f] == {_other_notation(f)}}

    def respelt(feature: Feature) -> Feature:
        if isinstance(feature, Category):
            return feature
        other = _other_notation(feature)
        if other in switched and shown[feature] <= {other}:
            _, serial, _ = feature.notation.partition(cells.SERIAL)
            return replace(feature, notation=other + serial)
        return feature

    return replace(encoding, features=tuple(map(respelt, encoding.features)))


def _other_notation(feature: Number) -> str:
    others = {".": ",", ",": ".", "dmy": "mdy", "mdy": "dmy"}
    return others[feature.notation.removesuffix(cells.SERIAL)]


def _shown_notations(feature: Number, column: pd.Series) -> set[str]:
    """Return those of a feature's two possible notations that some cell can only be using."""
    if feature.reader == "digits":
        return set()
    if feature.notation == "." and "," not in (written := bulk.lines(column)):
        return {"."} if re.search(r"\.(\d\d?|\d{4,})\b", written) else set()  # which is quicker
    both = {feature.notation.removesuffix(cells.SERIAL), _other_notation(feature)}
    return both & set(map(notation.form_of, cells.distinct(column)[1]))


def examine(encoding: Encoding, table: pd.DataFrame, card: Mapping[str, Any]) -> Findings:
    """Examine raw rows against a model's encoding, and against what its `card` calls usual."""
    marks = np.full(len(table), "", object)
    if not (len(table) and encoding.features):
        return Findings([], marks, [])
    columns = encoding.among(table)
    misfits, notes = [], encoding.unknown(table)
    readable, word = np.zeros(len(table), bool), ""
    for feature in examined_features(encoding):
        name, column, usual = feature.column, columns[feature.column], usual_of(feature, card)
        empty, unknown = empty_and_unknown(feature, column)
        readable |= ~(empty | unknown)
        if isinstance(feature, Number) and unknown[0] and not word:
            word = f"{cells.text(column.iloc[0])!r} for {name}"
        odd = {"unknown category" if isinstance(feature, Category) else "unreadable": unknown}
        reason = _unfilled(feature, column, empty, unknown, usual)
        if isinstance(feature, Number) and has_range(feature):
            values = feature.read(column)
            beyond = np.maximum(feature.low - values, values - feature.high) / feature.scale
            limits = limits_in_words(feature, card)
            odd[f"outside {limits}"] = beyond > LIMITS["margin"]
            if far := np.count_nonzero(beyond > _FAR):
                notes.append(f"{name}: {far:,} cell(s) lie far outside {limits}")
            values = values[~np.isnan(values)]
            if len(values) and feature.reader != "year":  # new rows may well have later dates
                reason = reason or _code(feature, values) or _unit(feature, values, usual, limits)
        if reason:
            misfits.append(f"{name}: {reason}")
        elif empty.all():
            notes.append(f"{name}: every cell is empty")
        for mark, rows in odd.items():
            marks[rows] += f"; {name}: {mark}"
    misfits = [*_rows_of_no_data(table, readable, word), *misfits]
    if not (encoding.embeddings or readable.all()):
        marks[~readable] += "; no usable cell"
        notes.append(
            f"{np.sum(~readable):,} row(s) have no usable cell, and are scored as they are"
        )
    return Findings(misfits, np.array([mark[2:] for mark in marks], object), notes)


def refusal(misfits: list[str], advice: str) -> str:
    """Write the message for rows that do not fit. `advice` says how to score them all the same."""
    listed = "".join(f"\n  {misfit}." for misfit in misfits)
    return f"The rows do not fit the model:{listed}\n{advice}"


def _too_many(odd: np.ndarray, usual_share: float) -> bool:
    """Whether most cells are odd, beyond what is usual, and Chernoff's bound rules out chance."""
    share = float(odd.mean()) if len(odd) else 0.0
    if share <= (1 + usual_share) / 2:
        return False
    allowed = usual_share + LIMITS["slack"] * (1 - usual_share)
    divergence = share * math.log(share / allowed)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - allowed))
    return len(odd) * divergence > LIMITS["surprise"]


def _unfilled(
    feature: Feature, column: pd.Series, empty: np.ndarray, unknown: np.ndarray, usual: Usual
) -> str:
    """Say whether a column is empty, or filled mostly with what the model cannot read."""
    if empty.all() and _too_many(empty, usual.empty):
        return "every cell is empty"
    if not _too_many(unknown[~empty], usual.unknown):
        return ""
    example = cells.text(column[unknown].iloc[0])
    fault = "are none of its categories" if isinstance(feature, Category) else "cannot be read"
    return f"{unknown.sum():,} of {len(column):,} cells, such as {example!r}, {fault}"


def _code(feature: Number, values: np.ndarray) -> str:
    """Say whether numbers outside the range look like a code for a missing value."""
    if feature.reader != "number":
        return ""
    outside = np.unique(values[(values < feature.low) | (values > feature.high)])
    codes = [value for value in outside if re.match(CODE, f"{value:.15g}")]
    others = np.r_[values[~np.isin(values, codes)], feature.low, feature.high]
    for code in codes:
        rows = np.count_nonzero(values == code)
        distance = max(others.min() - code, code - others.max())
        far = distance > LIMITS["code_distance"] * np.ptp(others)
        if code < 0:
            plain = far or others.min() >= 0
        else:
            plain = far and rows >= max(2, LIMITS["code_share"] * len(values))
        if plain:
            return f"{code:.15g}, in {rows:,} row(s), looks like a code for a missing value"
    return ""


def _unit(feature: Number, values: np.ndarray, usual: Usual, limits: str) -> str:
    """Say whether numbers seem to be in another unit, which multiplies them all by one factor."""
    median = float(np.median(values))
    smaller, larger = sorted(abs(in_column_units(feature, x)) for x in (median, usual.middle))
    ratio = larger / smaller if smaller and median * usual.middle > 0 else math.inf
    outside = _too_many(values < feature.low, usual.below)
    outside = outside or _too_many(values > feature.high, usual.above)
    # A declared range may be wide enough for both units. Flags and counts have no unit.
    measured = usual.low > 0 and len(np.unique(values)) >= LIMITS["fewest_values"]
    unusual = _too_many(values < usual.low, usual.below)
    unusual = unusual or _too_many(values > usual.high, usual.above)
    if outside and ratio > LIMITS["ratio_outside"]:
        known = f"the model's range is {limits}"
    elif measured and unusual and ratio > LIMITS["ratio_inside"]:
        known = f"about {_spelt(feature, usual.middle)} is usual (range {limits})"
    else:
        return ""
    return f"the median is {_spelt(feature, median)}, but {known}; check the unit"


def _rows_of_no_data(table: pd.DataFrame, readable: np.ndarray, word: str) -> Iterator[str]:
    """Yield a reason for a first row of units or descriptions, and for a last one of totals.

    `readable` says whether each row has any cell that the model can read, and `word` quotes what
    the first row has in place of a number, if anything.
    """
    if word and not readable[0] and readable[1 : 1 + _MOST_HEADINGS].any():
        yield f"the first row seems to hold units or descriptions, such as {word}"
    if label := totals_label(table):
        yield f"the last row starts with {label!r}, so it is no data"
