"""From a study's declarations to the schema that its coordinator and all its sites apply."""

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.columns import marks_of
from fl_dp.data.dataset import Dataset
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.finding import declared_schema
from fl_dp.data.grouping import declared_bands
from fl_dp.data.labels import reader_for
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed, marks_by_column
from fl_dp.data.stages import Prepared, Raw, Roles


def _names(values: object) -> list[str]:
    return list(map(str, listed(values)))  # type: ignore[arg-type]


def columns_of(setup: Setup) -> list[str]:
    """Return the columns that the job reads, each as its settings first spell it."""
    source = setup.source
    settings = source.target, source.features, source.protected, setup.schema.event
    return list(dict.fromkeys(name for setting in settings for name in _names(setting)))


def declarations(setup: Setup, decimal: str = ".", date_order: str = "dmy") -> Declarations:
    """Return what the study declares of its columns, with one site's notation."""
    source = setup.source
    column_of = {cells.fold(name): name for name in columns_of(setup)}
    used = [name for name in (*source.bounds, *source.categories) if cells.fold(name) in column_of]
    spelt = {name: column_of[cells.fold(name)] for name in used}
    bounds = {spelt[name]: ends for name, ends in source.bounds.items() if name in spelt}
    categories = {spelt[name]: vs for name, vs in source.categories.items() if name in spelt}
    dates = [column_of.get(cells.fold(name), name) for name in _names(setup.schema.dates)]
    return Declarations(bounds, categories, {}, decimal, date_order, dates=dates)


def undeclared(setup: Setup) -> tuple[list[str], list[str]]:
    """Return the features and quantities that lack a declaration, and the columns of classes and
    groups that do."""
    declared, roles, reader = declarations(setup), _roles(setup), reader_for(setup.job.task.read)
    bands = declared_bands(setup.schema.bands, roles.protected)
    named = [*reader.names(roles.target), *(c for c in roles.protected if c not in bands)]
    labels = [name for name in named if name not in declared.categories]
    inputs = [c for c in _names(setup.source.features) if not (declared.declares(c) or c in labels)]
    inputs += [name for name in reader.numbers(roles.target) if name not in declared.bounds]
    return inputs, labels


def marks(setup: Setup) -> dict[str, list[str]]:
    """Return the study's marks of a missing value, by column."""
    columns = dict.fromkeys([*columns_of(setup), *marks_by_column(setup.source.missing)])
    return marks_of(setup.source, Raw(pd.DataFrame(columns=list(columns))), _roles(setup))


def table_of(
    setup: Setup, frame: pd.DataFrame, held_out: np.ndarray, known: Declarations
) -> Dataset:
    """Apply the study's schema to a site's rows, or to the coordinator's table, which has none.

    `frame` has the job's columns with their marks cleared, and `held_out` is a mask of its rows.
    Every row stays, and one that cannot be used is blank.
    """
    source, roles = setup.source, _roles(setup)
    table = Prepared(
        Raw(frame),
        source,
        setup.schema,
        roles,
        marks(setup),
        known.categories,
        sealed=True,
        notes=[],
    )
    features = [name for name in _names(source.features) if name != roles.target]
    schema = declared_schema(table, features, reader_for(setup.job.task.read), known)
    return schema.apply(table, np.flatnonzero(~held_out), np.flatnonzero(held_out))


def _roles(setup: Setup) -> Roles:
    """Return the columns' roles. A site's own file, and not the study, says who its people are."""
    source, event = setup.source, setup.schema.event
    event = None if event is None else str(event)
    return Roles(str(source.target), _names(source.protected), None, None, False, event)
