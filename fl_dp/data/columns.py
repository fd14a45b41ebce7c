"""Which column plays which part, and which may become features."""

from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from fl_dp.data.encoding.fitting import IDENTIFIER, MOST_VALUES, Declarations
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.exposure import exposure_in
from fl_dp.data.reading import cells
from fl_dp.data.reading.meanings import names_a_person, names_weights, row_numbers_among
from fl_dp.data.settings import ALL_COLUMNS, DatasetSettings, listed, marks_by_column
from fl_dp.data.stages import Prepared, Raw, Roles
from fl_dp.errors import require

WEIGHTS = "sampling weights, which are not applied; declare its bounds if it is a feature"


class Inputs(NamedTuple):
    """The columns that may become features, as far as their names and the settings tell."""

    columns: list[str]
    left_out: dict[str, str]  # other columns, with the reason
    declarations: Declarations


def prepare(settings: DatasetSettings, raw: Raw, schema: Schema, sealed: bool = False) -> Prepared:
    """Find the columns that the settings name. The marks of missing values are not yet cleared."""
    notes = list(raw.frame.attrs.get("notes", ()))
    roles = _roles(settings, raw.frame, schema, notes)
    marks = marks_of(settings, raw, roles)
    categories = settings.by_column(raw.frame, "categories")
    return Prepared(raw, settings, schema, roles, marks, categories, sealed, notes)


def _roles(
    settings: DatasetSettings, frame: pd.DataFrame, schema: Schema, notes: list[str]
) -> Roles:
    target = cells.find(settings.target, list(frame), "dataset.target")
    if cells.fold(target) != cells.fold(settings.target):
        notes.append(f"the target is {target!r}")
    clients = person = event = entry = None
    if schema.client_column is not None:
        clients = settings.find_clients(schema.client_column, frame)
    if schema.person is not None:
        person = cells.find(schema.person, list(frame), "dataset.person")
    protected = settings.columns_named(frame, "protected")
    advice = "that column is the target."
    require(target not in protected, "dataset.protected", target, advice)
    require(target not in settings.columns_named(frame, "drop"), "dataset.drop", target, advice)
    require(target != person, "dataset.person", target, advice)
    if schema.event is not None:
        event = cells.find(schema.event, list(frame), "dataset.event")
        advice = "that column is the target, which must be the time."
        require(event != target, "dataset.event", event, advice)
    if schema.entry is not None:
        entry = cells.find(schema.entry, list(frame), "dataset.entry")
        advice = "that column is the target or the event."
        require(entry not in (target, event), "dataset.entry", entry, advice)
    return Roles(target, protected, clients, person, schema.hold_out == "clients", event, entry)


def named_marks(settings: DatasetSettings, frame: pd.DataFrame) -> dict[str, tuple[object, ...]]:
    """Return the marks of the columns that `dataset.missing` names one by one."""
    return {
        cells.find(name, list(frame), "dataset.missing"): listed(marks)
        for name, marks in marks_by_column(settings.missing).items()
        if name != ALL_COLUMNS
    }


def marks_of(settings: DatasetSettings, raw: Raw, roles: Roles) -> dict[str, list[str]]:
    """Return each column's marks of a missing value, from `dataset.missing` and the file's header.

    An empty list exempts a column from the marks for all columns. People and clients are exempt
    too: patient 999 would otherwise become a person for each row.
    """
    shared = listed(marks_by_column(settings.missing).get(ALL_COLUMNS))
    named = named_marks(settings, raw.frame)
    by_column = {}
    for name in raw.frame:
        exempt = named.get(name) == () or name in (roles.person, roles.clients)
        if marks := (*(() if exempt else shared), *named.get(name, ()), *raw.marks.get(name, ())):
            by_column[name] = list(dict.fromkeys(map(cells.text, marks)))
    return by_column


def encoded_columns(frame: pd.DataFrame, schema: Schema) -> list[str]:
    """Return the columns of free text, and then those of images."""
    return [
        cells.find(name, list(frame), f"dataset.{setting}")
        for setting in ("text", "images")
        for name in listed(getattr(schema, setting))
    ]


def inputs_of(table: Prepared, screened: dict[str, str], private: bool) -> Inputs:
    """Choose the possible features. It reads no cell. With `private`, the schema is estimated."""
    settings, frame, roles = table.settings, table.frame, table.roles
    declarations = _declarations(table, private)
    features = settings.columns_named(frame, "features")
    left_out = dict.fromkeys(settings.columns_named(frame, "drop"), "named in dataset.drop")
    left_out |= screened
    if roles.event:
        left_out[roles.event] = "it says whether the event was seen"
    if roles.entry:
        left_out[roles.entry] = "it says when follow-up began"
    left_out |= roles.no_features(frame, features)
    if roles.clients not in (None, roles.target, *left_out) and settings.features is None:
        left_out[str(roles.clients)] = "it names the clients; list it in dataset.features to use it"
    encoded = encoded_columns(frame, table.schema)
    for name in encoded:
        advice = "a column to encode cannot be the target, be left out or be named twice."
        free = name not in (roles.target, *left_out) and encoded.count(name) == 1
        require(free, "dataset.text or dataset.images", name, advice)
    exposure = exposure_in(table)
    takes_all = settings.features is None or not (features or encoded)
    wanted = list(frame) if takes_all else [*features, exposure]
    chosen = [c for c in frame if c in wanted and c not in (roles.target, *left_out, *encoded)]
    numbering = row_numbers_among([c for c in frame if c != roles.target])
    doubted = [c for c in chosen if declarations.infers and not declarations.declares(c)]
    doubted = [c for c in doubted if c != exposure]
    left_out |= {c: IDENTIFIER for c in doubted if c in numbering or names_a_person(c)}
    left_out |= {c: WEIGHTS for c in doubted if names_weights(c) and c not in features}
    return Inputs([c for c in chosen if c not in left_out], left_out, declarations)


def _declarations(table: Prepared, private: bool) -> Declarations:
    """Return what the settings declare, with what a file's header says of its categories."""
    frame, schema = table.frame, table.schema
    dates = [cells.find(name, list(frame), "dataset.dates") for name in listed(schema.dates)]
    declared = replace(table.settings.declarations(frame), dates=dates)
    in_file = {
        name: values
        for name, values in frame.attrs.get("categories", {}).items()
        if not declared.declares(name) and len(values) <= MOST_VALUES
    }
    if private or schema.schema == "declared":  # a file's own list is data, and no declaration
        return replace(declared, codes=list(in_file))
    return replace(declared, categories={**in_file, **declared.categories})
