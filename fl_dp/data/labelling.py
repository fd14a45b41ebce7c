"""A table's target and protected columns, as classes and groups."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.known_labels import known_classes, known_groups
from fl_dp.data.labels import (
    Outcome,
    read_classes,
    read_groups,
    require_known_labels,
    spellings,
    with_marks_as_missing,
)
from fl_dp.data.outcomes import favourable_class
from fl_dp.data.quantities import read_events, read_quantity
from fl_dp.data.reading import cells
from fl_dp.data.settings import DatasetSettings, listed
from fl_dp.data.stages import Raw, Roles
from fl_dp.errors import require

TargetReader = Callable[[pd.Series, Sequence[object], list[str]], Outcome]


def labelled_rows(raw: Raw, target: str, notes: list[str]) -> np.ndarray:
    """Whether each row has a target."""
    labelled = cells.each(raw.frame[target], cells.name) != ""
    require(labelled.any(), "dataset.target", target, "the column has no values.")
    if not labelled.all():
        notes.append(f"left out {np.sum(~labelled):,} row(s) with no {target}")
    if raw.first_held_out is not None:
        require_known_labels(
            raw.frame[target][labelled], raw.row_numbers()[labelled] >= raw.first_held_out
        )
    return labelled


def outcome_of(
    settings: DatasetSettings,
    column: pd.Series,
    labelled: np.ndarray,
    declared: Mapping[str, Sequence[object]],
    schema: Schema,
    read: TargetReader,
    notes: list[str],
) -> Outcome:
    """For all the rows. One that has no usable target gets the label -1."""
    positive, names = listed(settings.positive), declared.get(column.name)
    values = set(cells.each(column[labelled] if names is None else pd.Series(names), cells.fold))
    if not positive and len(values) > 2:
        positive = listed(schema.favourable)
    if names is None or read is not read_classes:
        return read(column[labelled], positive, notes).among(labelled)
    if cells.fold(column.name) not in map(cells.fold, settings.categories):
        for each in positive:  # it counts as declared, unless it is mistyped
            cells.find(each, list(set(cells.each(column, cells.text))), "dataset.positive", "class")
        names = [*names, *(each for each in positive if cells.fold(each) not in values)]
    return known_classes(column, names, positive, notes)


def against_the_rest(
    settings: DatasetSettings, outcome: Outcome, schema: Schema, notes: list[str]
) -> Outcome:
    """With `dataset.one_vs_rest`, all classes but the positive one become one."""
    named = settings.positive is not None and schema.event is None
    advice = "name a class in dataset.positive."
    require(named or not schema.one_vs_rest, "dataset.one_vs_rest", "true", advice)
    if not named or len(outcome.classes) <= 2:
        return outcome
    positive, labels = outcome.classes[POSITIVE], outcome.labels
    if not schema.one_vs_rest:
        notes.append(f"to predict only {positive} or not, set dataset.one_vs_rest=true")
        return outcome
    return Outcome((f"not {positive}", positive), np.where(labels < 0, -1, labels == POSITIVE))


def event_column(frame: pd.DataFrame, roles: Roles, schema: Schema) -> str | None:
    if schema.event is None:
        return None
    event = cells.find(schema.event, list(frame), "dataset.event")
    advice = "that column is the target, which must be the time."
    require(event != roles.target, "dataset.event", event, advice)
    return event


def strata_of(
    settings: DatasetSettings,
    frame: pd.DataFrame,
    target: str,
    event: str | None,
    labelled: np.ndarray,
    notes: list[str],
) -> Outcome:
    """For a target that is a number. Each row's stratum follows from its own cells."""
    outcome = read_quantity(frame[target][labelled], (), notes)
    if event:
        outcome = read_events(frame[event][labelled], listed(settings.positive), notes)
    return outcome.among(labelled)


def favourable_of(
    settings: DatasetSettings,
    classes: Sequence[str],
    roles: Roles,
    schema: Schema,
    notes: list[str],
) -> int:
    guess = settings.positive is None and bool(roles.protected)
    named = not guess or schema.favourable is not None
    advice = f"fairness over {len(classes)} classes needs the favourable one named."
    require(len(classes) <= 2 or named, "dataset.positive", "null", advice)
    return favourable_class(classes, roles.target, schema.favourable, guess, notes)


def groups_in(
    settings: DatasetSettings,
    frame: pd.DataFrame,
    test: np.ndarray,
    declared: Mapping[str, Any],
    sealed: bool,
    notes: list[str],
) -> tuple[tuple[str, ...], int, np.ndarray]:
    """From the protected columns."""
    if not (protected := list(frame)):
        return (), 0, np.zeros(len(frame), np.int64)
    if sealed:
        own = [frame[name] for name in protected], [declared[name] for name in protected]
        return known_groups(*own, listed(settings.privileged), notes)
    columns = []
    for name in protected:
        spelt = spellings(frame[name], notes, exact := declared.get(name, ()))
        columns.append(with_marks_as_missing(spelt, name, exact, notes))
    return read_groups(columns, test, listed(settings.privileged), notes)
