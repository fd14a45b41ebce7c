"""A table under a study's declarations. No row can make this fail, or change another's encoding."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_dp.config.jobs.setup import Setup
from fl_dp.data.bands import band_names, in_bands
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.data.encoding.features import Category, Feature, Number
from fl_dp.data.encoding.fitting import Declarations, declared_features, encoding_of
from fl_dp.data.known_labels import known_classes
from fl_dp.data.labelling import against_the_rest, favourable_of, groups_in
from fl_dp.data.labels import Outcome
from fl_dp.data.missing import marks_of
from fl_dp.data.quantities import known_events
from fl_dp.data.reading import cells
from fl_dp.data.settings import listed, marks_by_column
from fl_dp.data.stages import Raw, Roles

_FARTHEST = 1e4  # in its declared scale; a target beyond that is taken for a mistake


def _names(values: object) -> list[str]:
    return list(map(str, listed(values)))  # type: ignore[arg-type]


def columns_of(setup: Setup) -> list[str]:
    """Those that the job reads."""
    source = setup.source
    named = source.target, source.features, source.protected, setup.schema.event
    return list(dict.fromkeys(name for each in named for name in _names(each)))


def declarations(setup: Setup, decimal: str = ".", date_order: str = "dmy") -> Declarations:
    """Each column is spelt as `columns_of` has it."""
    spelt = {cells.fold(name): name for name in columns_of(setup)}
    bounds, categories = (
        {spelt[cells.fold(k)]: own for k, own in given.items() if cells.fold(k) in spelt}
        for given in (setup.source.bounds, setup.source.categories)
    )
    dates = [spelt.get(cells.fold(name), name) for name in _names(setup.schema.dates)]
    return Declarations(bounds, categories, {}, decimal, date_order, dates=dates)  # type: ignore[arg-type]


def undeclared(setup: Setup) -> tuple[list[str], list[str]]:
    """The features or quantities that lack a declaration, and the classes or groups that do."""
    known, target = declarations(setup), str(setup.source.target)
    of_classes = setup.schema.task == "classification"
    grouped = [name for name in _names(setup.source.protected) if name not in _bands(setup)]
    labels = [name for name in [target] * of_classes + grouped if name not in known.categories]
    inputs = [n for n in _names(setup.source.features) if not (known.declares(n) or n in labels)]
    return inputs + [target] * (not of_classes and target not in known.bounds), labels


def _bands(setup: Setup) -> dict[str, tuple[float, ...]]:
    protected = _names(setup.source.protected)
    given = (setup.schema.bands or {}).items()
    return {cells.find(k, protected, "dataset.bands", "protected column"): v for k, v in given}


def _roles(setup: Setup) -> Roles:
    return Roles(str(setup.source.target), _names(setup.source.protected), None, None, False)


def marks(setup: Setup) -> dict[str, list[str]]:
    """Of a missing value, for each of the job's columns."""
    columns = [*columns_of(setup), *marks_by_column(setup.source.missing)]
    return marks_of(
        setup.source, Raw(pd.DataFrame(columns=pd.unique(pd.Series(columns)))), _roles(setup)
    )


def table_of(
    setup: Setup, frame: pd.DataFrame, held_out: np.ndarray, known: Declarations
) -> Dataset:
    """`frame` has the job's columns, without their marks. The coordinator's has no rows."""
    source, roles, bands = setup.source, _roles(setup), _bands(setup)
    notes: list[str] = []
    inputs = [name for name in _names(source.features) if name != roles.target]
    encoding = encoding_of((f for name in inputs for f in _features(name, known)), {})
    outcome, scale = _outcome(setup, frame, known, notes)
    named = {**known.categories, **{name: band_names(cuts) for name, cuts in bands.items()}}
    protected = in_bands(frame[roles.protected], bands)
    names, privileged, groups = groups_in(source, protected, held_out, named, True, notes)

    def split(rows: np.ndarray) -> Split:
        _, labels, values = outcome.rows(rows)
        features = encoding.transform(frame[rows])
        return Split(features, labels.clip(min=0), groups[rows], values, labels < 0)

    return Dataset(
        train=split(~held_out),
        test=split(held_out),
        classes=outcome.classes,
        groups=names,
        privileged=privileged,
        encoding=encoding.with_marks(marks(setup), roles.protected),
        cells=frame[~held_out],
        held_out_cells=frame[held_out],
        protected=tuple(roles.protected),
        favourable=POSITIVE
        if scale
        else favourable_of(source, outcome.classes, roles, setup.schema, notes),
        target=roles.target,
        named_positive=source.positive is not None or setup.schema.favourable is not None,
        scale=scale,
        bands=bands,
        notes=tuple(notes + encoding.unknown(frame)),
    )


def _features(name: str, known: Declarations) -> list[Feature]:
    if name in known.categories:
        return [Category(name, tuple(dict.fromkeys(map(cells.name, known.categories[name]))))]
    if name in known.dates:
        return declared_features(name, "year", f"{known.date_order}{cells.SERIAL}", True, known)
    return declared_features(name, "number", str(known.decimal), True, known)


def _outcome(
    setup: Setup, frame: pd.DataFrame, known: Declarations, notes: list[str]
) -> tuple[Outcome, Number | None]:
    """A row with no usable target gets the label -1."""
    source, schema, target = setup.source, setup.schema, str(setup.source.target)
    positive = listed(source.positive)
    if schema.task == "classification":
        names = known.categories[target]
        positive = positive or (listed(schema.favourable) if len(names) > 2 else ())
        outcome = known_classes(frame[target], names, positive, notes)
        return against_the_rest(source, outcome, schema, notes), None
    scale = _features(target, replace(known, categories={}, dates=()))[0]
    assert isinstance(scale, Number)
    values = scale.read(frame[target])
    usable = abs(values - scale.centre) < _FARTHEST * scale.scale
    if schema.event is None:
        return Outcome(("all",), usable - 1, np.where(usable, values, 0)[:, None]), scale
    labels = np.where(usable & (values >= 0), known_events(frame[str(schema.event)], positive), -1)
    both = np.column_stack([np.where(labels < 0, 0, values), labels == 1])
    return Outcome(("censored", "event"), labels, both), scale
