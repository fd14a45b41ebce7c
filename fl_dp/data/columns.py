"""Which column plays which part, and which may become features."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from fl_dp.data.encoding.fitting import IDENTIFIER, MOST_VALUES, Declarations
from fl_dp.data.encoding.schema import Schema
from fl_dp.data.reading import cells
from fl_dp.data.reading.meanings import names_a_person, row_numbers_among
from fl_dp.data.settings import DatasetSettings, listed
from fl_dp.data.stages import Roles
from fl_dp.errors import require


def roles_of(
    settings: DatasetSettings, frame: pd.DataFrame, schema: Schema, notes: list[str]
) -> Roles:
    target = cells.find(settings.target, list(frame), "dataset.target")
    if cells.fold(target) != cells.fold(settings.target):
        notes.append(f"the target is {target!r}")
    named, person = schema.client_column, schema.person
    clients = named if named is None else settings.find_clients(named, frame)
    person = person if person is None else cells.find(person, list(frame), "dataset.person")
    protected = settings.columns_named(frame, "protected")
    others: dict[str, Sequence] = {
        "protected": protected,
        "drop": settings.columns_named(frame, "drop"),
        "person": [person],
    }
    for setting, columns in others.items():
        require(target not in columns, f"dataset.{setting}", target, "that column is the target.")
    return Roles(target, protected, clients, person, schema.hold_out == "clients")


def encoded_columns(frame: pd.DataFrame, schema: Schema) -> list[str]:
    """Those of free text, and those of images."""
    return [
        cells.find(name, list(frame), f"dataset.{setting}")
        for setting in ("text", "images")
        for name in listed(getattr(schema, setting))
    ]


def inputs_of(
    settings: DatasetSettings,
    frame: pd.DataFrame,
    roles: Roles,
    schema: Schema,
    screened: dict[str, str],
    private: bool,
) -> tuple[list[str], dict[str, str], Declarations]:
    """The possible features; the other columns, with the reason; and what is declared."""
    dates = [cells.find(name, list(frame), "dataset.dates") for name in listed(schema.dates)]
    known, in_file = (
        replace(settings.declarations(frame), dates=dates),
        frame.attrs.get("categories", {}),
    )
    in_file = {k: v for k, v in in_file.items() if not known.declares(k) and len(v) <= MOST_VALUES}
    if private or schema.schema == "declared":  # a file's own list is data, and no declaration
        known = replace(known, codes=list(in_file))
    else:
        known = replace(known, categories={**in_file, **known.categories})
    features = settings.columns_named(frame, "features")
    left_out = dict.fromkeys(settings.columns_named(frame, "drop"), "named in dataset.drop")
    left_out |= screened | roles.no_features(frame, features)
    if roles.clients not in (None, roles.target, *left_out) and settings.features is None:
        left_out[str(roles.clients)] = "it names the clients; list it in dataset.features to use it"
    encoded = encoded_columns(frame, schema)
    for name in encoded:
        advice = "a column to encode cannot be the target, be left out or be named twice."
        free = name not in (roles.target, *left_out) and encoded.count(name) == 1
        require(free, "dataset.text or dataset.images", name, advice)
    wanted = frame if settings.features is None or not (features or encoded) else features
    chosen = [c for c in frame if c in wanted and c not in (roles.target, *left_out, *encoded)]
    numbering = row_numbers_among([c for c in frame if c != roles.target])
    doubted = (c for c in chosen if known.infers and not known.declares(c))
    identifiers = {c: IDENTIFIER for c in doubted if c in numbering or names_a_person(c)}
    return [c for c in chosen if c not in identifiers], left_out | identifiers, known
