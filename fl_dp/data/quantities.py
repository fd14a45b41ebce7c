"""A target that is a number: a quantity, or a time with whether its event was seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Number
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import fit_encoding
from fl_dp.data.entry import doubt_unnamed_entry, holds_dates
from fl_dp.data.events import Events, check_events
from fl_dp.data.reading import cells
from fl_dp.data.stages import Evidence, Prepared
from fl_dp.data.targets import Outcome, Target, TargetReader, has_value
from fl_dp.errors import FlDpError, require

_READABLE = 0.8  # the share of a column's filled cells that makes it one of numbers
_FARTHEST = 1e4  # in its scale; beyond that, a sealed table's target is taken for a mistake
_NO_NUMBERS = "it does not hold numbers, which this dataset.task needs."
_DATES = (
    "it holds dates. Name the column of the dates on which follow-up began in dataset.entry, and "
    "the time is then the days between."
)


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
    dates = [name for name in declarations.dates if name != target]  # it holds the days between
    return replace(declarations, readers={**declarations.readers, target: "number"}, dates=dates)


@dataclass(frozen=True)
class Strata(Target):
    """The labels of a target that is a number: how its follow-up ended, or one for all rows."""

    column: str
    events: Events | None

    @classmethod
    def of(cls, table: Prepared) -> "Strata":
        """Take them from the settings alone."""
        return cls(table.roles.target, Events.of(table) if table.roles.event else None)

    def read(self, frame: pd.DataFrame) -> Outcome:
        labelled = has_value(frame[self.column])
        if self.events is None:
            return Outcome(("all",), np.where(labelled, 0, -1))
        labels = cells.each(frame[self.events.column], self.events.label_of, int)
        return Outcome(self.events.endings, np.where(labelled, labels, -1))


@dataclass(frozen=True)
class Numbers(Target):
    """A row's values are its number and, for a time, its label and any entry.

    A row is of no use if its cell is no number, is a negative time, or lies beyond `reach` from the
    centre. With an entry, it must have been followed for some time, or else from time 0.
    """

    strata: Strata
    scale: Number
    reach: float
    entry: str | None = None  # a column in the target's own notation

    def read(self, frame: pd.DataFrame) -> Outcome:
        classes, labels, _ = self.strata.read(frame)
        values = self.scale.read(frame[self.strata.column])
        usable = (labels >= 0) & (abs(values - self.scale.centre) < self.reach)
        columns = [values]
        if self.strata.events:
            usable &= values >= 0
            columns.append(labels)
        if self.entry:
            entries = self.scale.read(frame[self.entry])
            usable &= (entries == 0) | ((entries > 0) & (entries < values))
            columns.append(entries)
        table = np.where(usable[:, None], np.column_stack(columns), 0)
        return Outcome(classes, np.where(usable, labels, -1), table)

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
            advice = _DATES if strata.events and holds_dates(column) else _NO_NUMBERS
            table.doubt(f"dataset.target={strata.column}: {advice}")
        if strata.events:
            check_events(table)
        if strata.events and not (table.roles.entry or table.settings.published):
            doubt_unnamed_entry(table)
        return strata

    def find(self, table: Prepared, draft: Target | None, evidence: Evidence) -> Target:
        strata, scale = Strata.of(table), _scale(table, evidence)
        reach = _FARTHEST * scale.scale if table.sealed else np.inf
        entry = table.roles.entry if table.schema.enters_late else None
        target = Numbers(strata, scale, reach, entry)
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
        if strata.events and (values < 0).any():
            table.doubt(
                f"dataset.target: {column.name} has the time {np.nanmin(values):g}, which is "
                "negative. If that marks a missing one, list it in dataset.missing."
            )
        if target.entry:
            timed = labelled & (values >= 0)
            _check_entries(table, scale.read(table.frame[target.entry])[timed], values[timed])
        return target


read_quantity = _NumberReader()


def _check_entries(table: Prepared, entries: np.ndarray, times: np.ndarray) -> None:
    """Doubt entries that cannot be on the times' scale, and note the rows that are left out."""
    name, target = table.roles.entry, table.roles.target
    if np.isnan(entries).all():
        table.doubt(f"dataset.entry={name}: it and {target} must both hold times, or both dates.")
    if (wrong := (entries < 0) | (entries > times)).any():
        table.doubt(
            f"dataset.entry={name}: {wrong.sum():,} row(s) begin before 0 or after their {target}, "
            f"as from {entries[wrong][0]:g} to {times[wrong][0]:g}. The target must be the time at "
            "which a row's follow-up ended, on the same scale, and not its length."
        )
    if unknown := np.isnan(entries).sum():
        table.notes.append(f"left out {unknown:,} row(s) with no {name}")
    if empty := np.sum((entries == times) & (entries > 0)):
        table.notes.append(f"left out {empty:,} row(s) that end at their {name}")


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
