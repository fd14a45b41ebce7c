"""What is counted about a cohort, and the cell in which each row is counted.

A layout follows from the table's schema alone, and each row's cells from that row alone.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.linalg import block_diag

from fl_dp.cohort.counts import (
    HISTOGRAM_WEIGHT,
    CellCounts,
    codes_for_running_totals,
    codes_for_shares,
)
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.features import Category, Number
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.events import CENSORED
from fl_dp.data.reading import cells
from fl_dp.errors import require

By = Literal["exposure", "site"]
ALL, OTHER, MISSING = "(all)", "(other)", "(missing)"
MOST_GROUPS = 50
TICKS = 6  # the parts into which a figure divides the follow-up

_BINS = 65  # of a number, for its quartiles
_INTERVALS = 4 * TICKS
# Shares of the precision, 1/σ², where that of a column is 1. The curves get the larger of these.
_LEAST_WEIGHT_OF_CURVES, _CURVES_FOR_A_COLUMN = 4.0, 0.25


class Counted:
    """Something by which every row falls in one cell. This one has a single cell for all."""

    @property
    def codes(self) -> np.ndarray:
        """What a row of each cell adds, as `CellCounts` takes it."""
        return np.ones((1, 1))

    def cells_of(self, data: Dataset) -> np.ndarray:
        """Return each row's cell."""
        return np.zeros(len(data.train), int)


@dataclass(frozen=True)
class Levels(Counted):
    """A column of categories. Its last level is for the rows that have none."""

    column: str
    names: tuple[str, ...]
    category: Category | None  # None for the target's classes

    @property
    def codes(self) -> np.ndarray:
        return codes_for_shares(len(self.names))

    def cells_of(self, data: Dataset) -> np.ndarray:
        missing = len(self.names) - 1
        if self.category is None:
            return np.where(_lacks_target(data), missing, data.train.labels)
        column = data.cells[self.column]
        is_empty = cells.each(column, cells.name) == ""
        return np.where(is_empty, missing, self.category.places(column))


@dataclass(frozen=True)
class Quantity(Counted):
    """A column of numbers, in equal bins between its bounds. The last cell is for missing ones."""

    number: Number

    @property
    def edges(self) -> np.ndarray:
        """The ends of the bins. A bin includes its upper end.

        The first has only the lower bound, since many rows may lie there, as at a dose of 0.
        """
        return np.r_[self.number.low, np.linspace(self.number.low, self.number.high, _BINS)]

    @property
    def codes(self) -> np.ndarray:
        return block_diag(HISTOGRAM_WEIGHT * codes_for_running_totals(_BINS), 1.0)

    def cells_of(self, data: Dataset) -> np.ndarray:
        values = self._values(data)
        return np.where(np.isnan(values), _BINS, np.searchsorted(self.edges[1:-1], values))

    def positions_of(self, data: Dataset) -> np.ndarray:
        """Return each row's number, from −1 at the lower bound to 1 at the upper, or NaN."""
        return np.interp(self._values(data), [self.number.low, self.number.high], [-1, 1])

    def _values(self, data: Dataset) -> np.ndarray:
        return self.number.read(data.cells[self.number.column])


@dataclass(frozen=True, eq=False)
class Exits(Counted):
    """How and in which interval each row's follow-up ended.

    The cells are the intervals for each ending in turn, then one for the rows that outlast the last
    interval, and one for those that are never at risk in any.
    """

    times: np.ndarray  # the start of the first interval, and the end of each
    endings: int

    @property
    def codes(self) -> np.ndarray:
        of_ending = codes_for_running_totals(len(self.times) - 1)
        return block_diag(*[of_ending] * self.endings, 1.0, 1.0)

    def cells_of(self, data: Dataset) -> np.ndarray:
        time, ending = np.asarray(data.train.values)[:, 0], data.train.labels
        intervals = len(self.times) - 1
        # A row that is censored at an interval's very end has been at risk for all of it.
        interval = np.where(
            ending == CENSORED,
            np.searchsorted(self.times[1:], time, "right"),
            np.searchsorted(self.times[1:], time, "left"),
        )
        outlasts = self.endings * intervals
        cell = np.where(interval < intervals, ending * intervals + interval, outlasts)
        return np.where(_is_ever_at_risk(data, self.times), cell, outlasts + 1)


@dataclass(frozen=True, eq=False)
class Entries(Counted):
    """The first of the `times` by which each row has entered. The last cell is as in `Exits`."""

    times: np.ndarray

    @property
    def codes(self) -> np.ndarray:
        return block_diag(codes_for_running_totals(len(self.times)), 1.0)

    def cells_of(self, data: Dataset) -> np.ndarray:
        first = np.searchsorted(self.times, np.asarray(data.train.values)[:, 2])
        return np.where(_is_ever_at_risk(data, self.times), first, len(self.times))


class Layout:
    """The tables of counts that describe a cohort, each with its query and its share of the budget.

    With an `exposure`, each table has a group for each of its levels, and one for rows with none.
    """

    def __init__(self, data: Dataset, schema: Schema, by: By, estimated: bool) -> None:
        """It reads no row of `data`, but only its encoding.

        Where categories were `estimated`, rare values are unknown, and are counted as `OTHER`.
        Otherwise a value that was not declared counts as missing.
        """
        self.by, self.target = by, str(data.target)
        self.exposure: Levels | None = None
        self.columns: list[Levels | Quantity] = []
        for feature in data.encoding.features:
            if isinstance(feature, Number):
                if feature.reader != "month":
                    self.columns.append(Quantity(_in_own_units(feature)))
            elif by == "exposure" and feature.column == data.exposure:
                self.exposure = _levels(feature, has_other=False)
            else:
                self.columns.append(_levels(feature, has_other=estimated))
        if by == "exposure" and data.exposure:
            advice = f"a table needs it in up to {MOST_GROUPS} groups; set its dataset.categories."
            fits = self.exposure and len(self.exposure.names) - 1 <= MOST_GROUPS
            require(fits, "dataset.exposure", data.exposure, advice)
        if data.scale:
            self.columns.append(Quantity(data.scale))
        if schema.event is not None or not data.scale:
            column = self.target if schema.event is None else str(schema.event)
            self.columns.append(Levels(column, (*data.classes, MISSING), None))

        weights: list[tuple[Counted, float]] = [(each, 1.0) for each in (Counted(), *self.columns)]
        self.exits: Exits | None = None
        self.entries: Entries | None = None
        if data.scale and schema.event is not None:
            self.ticks, times = _times(data.scale, schema)
            of_curves = max(_LEAST_WEIGHT_OF_CURVES, _CURVES_FOR_A_COLUMN * len(self.columns))
            self.exits = Exits(times, len(data.classes))
            weights.append((self.exits, of_curves))
            if schema.enters_late:
                self.entries = Entries(times)
                weights.append((self.entries, of_curves / 2))

        groups = len(self.exposure.names) if self.exposure else 1
        total = sum(weight for _, weight in weights)
        self.tables = [counted for counted, _ in weights]
        self.shares = [weight / total for _, weight in weights]
        self.queries = [
            CellCounts(
                key=f"table {place}",
                place=place,
                groups=groups,
                codes=each.codes,
                has_moments=isinstance(each, Quantity),
            )
            for place, each in enumerate(self.tables)
        ]

    def coded(self, data: Dataset) -> np.ndarray:
        """Return the training rows of `data` as `CellCounts` takes them."""
        rows = np.zeros((len(data.train), len(self.tables), 3))
        if self.exposure:
            rows[:, :, 0] = self.exposure.cells_of(data)[:, None]
        for place, counted in enumerate(self.tables):
            rows[:, place, 1] = counted.cells_of(data)
            if isinstance(counted, Quantity):
                rows[:, place, 2] = counted.positions_of(data)
        return rows


def _levels(category: Category, has_other: bool) -> Levels:
    """Make the levels of a category, as it spells them, with a last one for missing values."""
    values = tuple(value for value in category.values if value)
    names = [name for name in category.names if name]
    if has_other:
        names.append(OTHER)
    return Levels(category.column, (*names, MISSING), Category(category.column, values))


def _in_own_units(number: Number) -> Number:
    """Return a number as its column has it, where a model would take its logarithm."""
    if number.reader != "log":
        return number
    low, high = (math.copysign(math.expm1(abs(end)), end) for end in (number.low, number.high))
    return replace(number, reader="number", low=low, high=high)


def _times(time: Number, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return the times for a figure's axis, and all those at which the curves are estimated.

    They end at the last horizon, or else at a round time beyond the upper bound. Where rows enter
    late, they start at the lower bound, since few may be at risk before it.
    """
    horizons = np.atleast_1d(np.array(() if schema.horizons is None else schema.horizons, float))
    end = horizons.max() if len(horizons) else time.high
    require(end > 0, "dataset.bounds", time.column, "a time needs an upper bound above 0.")
    start = time.low if schema.enters_late and 0 < time.low < end else 0.0
    if not len(horizons):
        unit = 10.0 ** (math.floor(math.log10((end - start) / TICKS)) - 1)
        end = start + TICKS * unit * math.ceil((end - start) / TICKS / unit - 1e-9)
    even = np.array([float(f"{each:.12g}") for each in np.linspace(start, end, _INTERVALS + 1)])
    return even[:: _INTERVALS // TICKS], np.union1d(even, horizons[horizons > start])


def _lacks_target(data: Dataset) -> np.ndarray:
    return np.zeros(len(data.train), bool) if data.train.blank is None else data.train.blank


def _is_ever_at_risk(data: Dataset, times: np.ndarray) -> np.ndarray:
    """Return whether each row has a follow-up, of which some lies within the times."""
    values, usable = np.asarray(data.train.values), ~_lacks_target(data)
    if times[0] > 0:
        usable = usable & (values[:, 0] > times[0])
    return usable & (values[:, 2] < times[-1]) if data.entry else usable
