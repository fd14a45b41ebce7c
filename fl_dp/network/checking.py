"""`site FILE --check STUDY`: whether a site's table fits a study, before anything is spent.

All of this reads the rows without noise, and is for the site's operator alone. Nothing is sent, and
a running site never calls it.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.columns import prepare
from fl_dp.data.doubts import doubt_copies
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.entry import doubt_unnamed_entry
from fl_dp.data.events import further_causes
from fl_dp.data.labels import reader_for
from fl_dp.data.reading import cells, meanings, notation, redcap
from fl_dp.data.stages import Raw
from fl_dp.errors import FlDpError
from fl_dp.network import tables
from fl_dp.network.files import TableFile
from fl_dp.network.site_table import SiteTable

# The shares of a column's filled cells beyond which it plainly does not fit.
_MOST_OUTSIDE, _MOST_UNKNOWN = 0.25, 0.05
_MOST_UNUSABLE_OUTCOMES = 0.02
_LEAST_OF_THE_RANGE = 1 / 15  # that the numbers must span; months in place of days span 1/30
_ROWS_TO_JUDGE_A_RANGE = 20
_IDENTIFIER = re.compile(r"(?i)(u?subj(ect)?|record|participant|case|study|p)?[\W_]?(id|no|nr)")


class Misfit(NamedTuple):
    """A way in which one column plainly does not fit the study."""

    column: str
    text: str


class Checked(NamedTuple):
    """What a site's operator is shown."""

    columns: pd.DataFrame  # a line for each of the study's columns
    outcome: list[str]  # lines about the file and the target, such as the share of events
    misfits: list[Misfit]


def check(settings: TableFile, setup: Setup) -> Checked:
    """Read a site's table as the study would, and compare it with what the study declares."""
    table = SiteTable(settings, tables.columns_of(setup))
    _raise_doubts(table, settings)
    frame = cells.without_marks(table.frame, tables.marks(setup))
    declared = tables.declarations(setup, settings.decimal_mark, settings.date_order or "dmy")
    lines, misfits = {}, [*_of_people(table), *_converted_marks(table, settings, setup)]
    notes = list(table.raw.frame.attrs.get("notes", ()))
    misfits += [Misfit(*note.rsplit(": ", 1)) for note in notes if "stray quote" in note]
    if table.person:
        notes.append(f"{len(set(table.units)):,} people have {len(frame):,} rows")
    for name in frame:
        filled = frame[name][cells.filled(frame[name])]
        values = sorted(set(cells.each(filled, cells.name)))
        found = ", ".join(values) if len(values) <= 4 else f"{len(values):,} distinct values"
        faults: list[str] = []
        if name in declared.categories:
            found, faults = _of_categories(filled, declared)
        elif name in declared.bounds:
            found, faults = _of_numbers(filled, declared)
        elif not settings.date_order and _holds_dates(filled):
            faults = ["it seems to hold dates, so set table.date_order"]
        lines[name] = {"missing": f"{1 - len(filled) / len(frame):.0%}", "cells": found}
        misfits += [Misfit(name, fault) for fault in faults]
    if setup.schema.event is not None:
        misfits += _of_follow_up(setup, table, frame)
    outcome, of_outcome = _of_outcome(setup, frame, declared)
    return Checked(pd.DataFrame(lines).T, notes + outcome, misfits + of_outcome)


def _raise_doubts(table: SiteTable, settings: TableFile) -> None:
    """Refuse what a simulation would refuse of the file as a whole, such as a row of totals."""
    titles = list(table.raw.frame)
    if redcap.has_later_rows(table.raw.frame):
        raise FlDpError(
            f"{settings.path} has REDCap's repeated rows. Give each its baseline's cells."
        )
    person = table.person
    wanted = {cells.fold(name) for name in table.frame}
    wanted |= {cells.fold(how.column) for how in settings.map.values() if how.column}
    used = [title for title in titles if cells.fold(title) in wanted and title != person]
    # A column stands in for the target, by which rows of units or of totals are noticed.
    prepared = replace(table.source, target=used[0]).prepared(table.raw, Schema(person=person))
    doubt_copies(prepared, set(used), [])
    for name in used:
        shown = notation.decimal_marks(prepared.frame[name])
        if shown and settings.decimal_mark not in shown:
            raise FlDpError(
                f"table.decimal={settings.decimal}: the numbers in {name} are written otherwise."
            )


def _of_people(table: SiteTable) -> Iterator[Misfit]:
    """Whatever suggests that one person is counted as several, and so would get several times ε."""
    frame, person = table.raw.frame, table.person
    if table.people is not None and (nameless := (~cells.filled(table.people)).sum()):
        yield Misfit(str(person), f"{nameless:,} rows name nobody, and each counts as a person")
    for name in map(str, frame):
        if name != person and (meanings.names_a_person(name) or _IDENTIFIER.fullmatch(name)):
            filled = np.asarray(cells.filled(frame[name]))
            names = cells.each(frame[name][filled], cells.name)
            units = pd.Series(table.units[filled]).groupby(names).nunique()
            if len(units) and (most := units.max()) > 1:
                counted = f"values of {person}" if person else "rows"
                yield Misfit(
                    name,
                    f"it seems to name people, and one has {most:,} {counted}, and so would get "
                    f"{most:,}ε. Under `table`, set `person: {name}`, and no `unit`",
                )


def _converted_marks(table: SiteTable, settings: TableFile, setup: Setup) -> Iterator[Misfit]:
    """The study's marks of a missing value that a site's `map` has turned into other numbers."""
    maps = {cells.fold(name): how for name, how in settings.map.items()}
    for name, marks in tables.marks(setup).items():
        if (how := maps.get(cells.fold(name))) and name in table.frame:
            before = cells.numbers(pd.Series(marks, dtype=object), ".")
            after = before * how.multiply / how.divide + how.add
            numbers = cells.numbers(table.frame[name], settings.decimal_mark)
            for mark in before[(after != before) & np.isin(after, numbers)]:
                text = f"its map converts {mark:g}, which means missing. List that in table.missing"
                yield Misfit(name, text)


def _holds_dates(filled: pd.Series) -> bool:
    are_numbers = ~np.isnan(cells.any_numbers(filled))
    are_dates = ~np.isnan(cells.years(filled, "dmy")) | ~np.isnan(cells.years(filled, "mdy"))
    return bool(len(filled) and np.mean(are_dates & ~are_numbers) > 0.5)


def _of_categories(filled: pd.Series, declared: Declarations) -> tuple[str, list[str]]:
    name = str(filled.name)
    values = {cells.name(value) for value in declared.categories[name]}
    counts = pd.Series(cells.each(filled, cells.name)).value_counts()
    unknown = counts[~counts.index.isin(values)]
    if unknown.empty:
        return "all declared", []
    share = unknown.sum() / len(filled)
    found = f"{share:.1%} undeclared: {', '.join(map(repr, unknown.index[:4]))}"
    # With codes 1 and 2 for 0 and 1, only the rarer answer is undeclared, and both are misread.
    is_shifted = len(values) == 2 and not values <= set(counts.index)
    if share <= _MOST_UNKNOWN and not is_shifted:
        return found, []
    study_has = ", ".join(map(str, declared.categories[name][:6]))
    advice = f"table.map.{name}: {{values: {{YOURS: THEIRS}}}}"
    return found, [f"{found}, where the study has {study_has}. Map them, as in `{advice}`"]


def _numbers(filled: pd.Series, declared: Declarations) -> np.ndarray:
    if filled.name in declared.dates:
        return cells.years(filled, f"{declared.date_order}{cells.SERIAL}")
    return cells.numbers(filled, str(declared.decimal))


def _of_numbers(filled: pd.Series, declared: Declarations) -> tuple[str, list[str]]:
    name, values = str(filled.name), _numbers(filled, declared)
    (low, high), numbers = declared.bounds[name], values[~np.isnan(values)]
    convert = f"If its unit differs, convert it, as in `table.map.{name}: {{divide: 10}}`"
    faults = []
    if len(filled) and (unreadable := np.isnan(values).mean()) > _MOST_UNKNOWN:
        example = filled[np.isnan(values)].iloc[0]
        faults.append(f"{unreadable:.0%} of its cells are no numbers, such as {example!r}")
    if not len(numbers):
        return "no numbers", faults
    outside = np.mean((numbers < low) | (numbers > high))
    span, bounds = f"{numbers.min():g} to {numbers.max():g}", f"{low:g} to {high:g}"
    can_be_judged = len(numbers) >= _ROWS_TO_JUDGE_A_RANGE and len(set(numbers)) > 2
    if outside > _MOST_OUTSIDE:
        faults.append(f"{outside:.0%} of its numbers lie outside the bounds {bounds}. {convert}")
    elif can_be_judged and np.ptp(numbers) < _LEAST_OF_THE_RANGE * (high - low):
        faults.append(f"its numbers span only {span}, of the bounds {bounds}. {convert}")
    return f"{span}; {outside:.1%} outside {bounds}", faults


def _of_follow_up(setup: Setup, table: SiteTable, frame: pd.DataFrame) -> Iterator[Misfit]:
    """Yield the signs of competing events and of late entry, which real sites cannot model."""
    target, event = str(setup.source.target), str(setup.schema.event)
    whole = table.raw.frame.assign(**{name: frame[name].array for name in frame})
    source = replace(table.source, target=target, positive=setup.source.positive)
    prepared = prepare(source, Raw(whole), Schema(event=event, person=table.person), sealed=True)
    if causes := further_causes(prepared):
        yield Misfit(
            event,
            f"{', '.join(map(repr, causes[:4]))} would count as censoring. If that is a competing "
            "event, the risks will be too high, and real sites cannot allow for it",
        )
    prepared.notes.clear()
    doubt_unnamed_entry(prepared)
    if prepared.notes:
        yield Misfit(target, "its rows seem to start after time 0, which real sites cannot model")


def _of_outcome(
    setup: Setup, frame: pd.DataFrame, declared: Declarations
) -> tuple[list[str], list[Misfit]]:
    """What the study would make of the target and of any event, with the misfits in that."""
    target = str(setup.source.target)
    column = target if setup.schema.event is None else str(setup.schema.event)
    no_rows = np.zeros(len(frame), bool)
    data = tables.table_of(setup, frame, no_rows, _completed(setup, frame, declared))
    usable = ~no_rows if data.train.blank is None else ~data.train.blank
    misfits = []

    present = cells.filled(frame[target]) & cells.filled(frame[column])
    if (lost := present & ~usable).sum() > _MOST_UNUSABLE_OUTCOMES * present.sum():
        common = pd.Series(cells.each(frame[column][lost], cells.text)).value_counts().index[:3]
        text = (
            f"{lost.sum():,} of {present.sum():,} outcomes would be left out, as where it is "
            f"{' or '.join(common)}. Map its codes to the study's, in `table.map.{column}.values`"
        )
        if setup.schema.event is not None and setup.source.positive is None:
            text += ": 1 for the event, and 0 for none"
        misfits.append(Misfit(column, text))
    elif not usable.any():
        misfits.append(Misfit(column, "no row has an outcome"))
    elif len(data.classes) > 1 and len(set(data.train.labels[usable])) == 1:
        only = data.classes[data.train.labels[usable][0]]
        misfits.append(Misfit(column, f"every outcome would be read as {only!r}. Check its codes"))
    if not usable.any():
        return [], misfits

    task = setup.job.task.fitted(data)
    if horizon := task.last_horizon:
        longest = np.nanmax(cells.numbers(frame[target], str(declared.decimal)))
        if longest < horizon / 2:
            text = (
                f"its longest follow-up is {longest:g}, and the study predicts to {horizon:g}. If "
                f"its unit differs, convert it, as in `table.map.{target}: {{multiply: 30.44}}`"
            )
            misfits.append(Misfit(target, text))
    rows = data.train.without_blanks()
    described = task.describe(replace(data, train=rows, test=rows))
    return [f"{usable.sum():,} of {len(frame):,} rows have an outcome", *described], misfits


def _completed(setup: Setup, frame: pd.DataFrame, declared: Declarations) -> Declarations:
    """The declarations, with stand-ins from the site's own rows for what would be estimated."""
    inputs, labels = tables.undeclared(setup)
    bounds, categories = dict(declared.bounds), dict(declared.categories)
    quantities = reader_for(setup.job.task.read).numbers(str(setup.source.target))
    for name in inputs:
        bounds[name] = 0.0, 1.0  # a feature's encoding has no part in the outcome
        if name in quantities:
            numbers = np.nan_to_num(cells.numbers(frame[name], str(declared.decimal)))
            bounds[name] = min(numbers.min(), 0.0), max(numbers.max(), 1.0)
    for name in labels:
        values = sorted(set(cells.each(frame[name], cells.name)) - {""})
        categories[name] = values if len(values) > 1 else [*values, "(other)", "(another)"][:2]
    return replace(declared, bounds=bounds, categories=categories)
