"""A target that is a number: a quantity, or a time with whether its event was seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import fit_encoding
from fl_dp.data.names import text_counts
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed
from fl_dp.data.stages import Evidence, Prepared
from fl_dp.data.targets import Outcome, Target, TargetReader, has_value
from fl_dp.errors import FlDpError, require, suggest

_READABLE = 0.8  # the share of a column's filled cells that makes it one of numbers
_FARTHEST = 1e4  # in its scale; beyond that, a sealed table's target is taken for a mistake
_SEEN = {"1", "true", "yes", "y", "dead", "died", "death", "deceased", "event"}
_CENSORED = {"0", "false", "no", "n", "alive", "living", "censored"}
_NO_NUMBERS = "it does not hold numbers, which this dataset.task needs."


def distinct_numbers(column: pd.Series) -> pd.Series:
    """Count how often each number occurs, in their order. The result is empty unless most of the
    filled cells are numbers."""
    values = pd.Series(cells.any_numbers(column)[cells.filled(column)])
    plain = not isinstance(column.dtype, pd.CategoricalDtype) and values.notna().mean() >= _READABLE
    return (values if plain else values[:0]).value_counts().sort_index()


def as_number(declarations: Declarations, target: str) -> Declarations:
    """Return declarations under which the target is a number, whatever its name suggests."""
    advice = "a quantity or a time has dataset.bounds, and no categories."
    require(target not in declarations.categories, "dataset.categories", target, advice)
    return replace(declarations, readers={**declarations.readers, target: "number"})


@dataclass(frozen=True)
class Strata(Target):
    """The labels of a target that is a number: whether its event was seen, or one for all rows."""

    column: str
    event: str | None
    event_names: frozenset[str]  # from `dataset.positive`; any other value is then censoring

    @classmethod
    def of(cls, table: Prepared) -> "Strata":
        """Take them from the settings alone."""
        named = frozenset(map(cells.name, listed(table.settings.positive)))
        return cls(table.roles.target, table.roles.event, named)

    def read(self, frame: pd.DataFrame) -> Outcome:
        labelled = has_value(frame[self.column])
        if self.event is None:
            return Outcome(("all",), np.where(labelled, 0, -1))
        events = cells.each(frame[self.event], self.event_in, int)
        return Outcome(("censored", "event"), np.where(labelled, events, -1))

    def event_in(self, cell: object) -> int:
        """Return 1 for an event, 0 for censoring, and -1 for a cell that says neither."""
        name = cells.name(cell)
        if not name:
            return -1
        if self.event_names:
            return int(name in self.event_names)
        return 1 if name in _SEEN else 0 if name in _CENSORED else -1


@dataclass(frozen=True)
class Numbers(Target):
    """A row's values are its number and, for a time, its event. A row is of no use if its cell is
    no number, is a negative time, or lies beyond `reach` from the centre."""

    strata: Strata
    scale: Number
    reach: float

    def read(self, frame: pd.DataFrame) -> Outcome:
        classes, labels, _ = self.strata.read(frame)
        values = self.scale.read(frame[self.strata.column])
        usable = (labels >= 0) & (abs(values - self.scale.centre) < self.reach)
        if self.strata.event:
            usable &= values >= 0
        columns = [np.where(usable, values, 0)]
        if self.strata.event:
            columns.append(usable & (labels == 1))
        return Outcome(classes, np.where(usable, labels, -1), np.column_stack(columns))

    def number(self) -> Number:
        return self.scale


class _NumberReader(TargetReader):
    """Takes the target's notation, range and scale from the schema, as for a feature."""

    def __call__(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        require(len(distinct_numbers(column)) > 1, "dataset.target", column.name, _NO_NUMBERS)
        return Outcome(("all",), np.zeros(len(column), np.int64))

    def numbers(self, target: str) -> list[str]:
        return [target]

    def draft(self, table: Prepared) -> Target:
        strata = Strata.of(table)
        column = table.frame[strata.column]
        labelled = has_value(column)
        if len(distinct_numbers(column[labelled])) < 2:
            table.doubt(f"dataset.target={strata.column}: {_NO_NUMBERS}")
        if strata.event:
            _check_events(table, strata, table.frame[strata.event][labelled])
        return strata

    def find(self, table: Prepared, draft: Target | None, evidence: Evidence) -> Target:
        strata, scale = Strata.of(table), _scale(table, evidence)
        target = Numbers(strata, scale, _FARTHEST * scale.scale if table.sealed else np.inf)
        column = table.frame[strata.column]
        values = scale.read(column)
        labelled = strata.read(table.frame).labels >= 0
        faults = {
            "is no number": np.isnan(values),
            "lies far outside its range": abs(values - scale.centre) >= target.reach,
        }
        for fault, rows in faults.items():
            if len(odd := column[rows & labelled]):
                table.notes.append(
                    f"left out {len(odd):,} row(s) whose {column.name} {fault}: "
                    f"{cells.text(odd.iloc[0])!r}"
                )
        if strata.event and (values < 0).any():
            table.doubt(
                f"dataset.target: {column.name} has the time {np.nanmin(values):g}, which is "
                "negative. If that marks a missing one, list it in dataset.missing."
            )
        return target


read_quantity = _NumberReader()


def _check_events(table: Prepared, strata: Strata, column: pd.Series) -> None:
    """Doubt a column of events that has other words than expected, or no event at all."""
    counts = text_counts(column)
    names = sorted(set(map(cells.name, counts)) - {""})
    for value in map(cells.text, listed(table.settings.positive)):
        if cells.name(value) not in names:
            table.doubt(f"dataset.positive: there is no event {value!r}. {suggest(value, names)}")
    if unclear := [name for name in names if strata.event_in(name) < 0]:
        table.doubt(
            f"dataset.event: {column.name} holds {unclear[0]!r}, and not only 1 and 0, or yes and "
            "no. Give the value that means the event as dataset.positive. Any other is censoring."
        )
    if not any(strata.event_in(name) == 1 for name in names):
        table.doubt(f"dataset.event={column.name}: no row has the event.")
    if unknown := sum(rows for text, rows in counts.items() if strata.event_in(text) < 0):
        table.notes.append(f"left out {unknown:,} row(s) with no {column.name}")


def _scale(table: Prepared, evidence: Evidence) -> Number:
    """Return the target's notation, range and scale: as estimated, or fitted on held-out rows."""
    name, held_out = table.roles.target, evidence.held_out
    if evidence.estimate:
        features = evidence.estimate.features[name]
    else:
        rows, units = table.frame[[name]].iloc[held_out], evidence.units[held_out]
        encoding, _ = fit_encoding(rows, units, evidence.declarations, table.schema, None, [])
        features = list(encoding.features)
    if features and isinstance(features[0], Number) and features[0].reader == "number":
        return features[0]
    raise FlDpError(
        f"{name}: the held-out rows are too few to find its range under DP. Declare what is "
        f"publicly known, as in 'dataset.bounds.{name}=[LOW,HIGH]'."
    )
