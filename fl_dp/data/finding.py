"""Find a table's schema: from held-out rows, through an estimator, or from declarations alone.

The schema ships with the model, so training rows reach its encoding only through noise. A study
takes its classes and the spellings of its groups from all the rows. A sealed table's come, like the
rest of its schema, from declarations and noisy counts only.
"""

from functools import reduce
from typing import Protocol

import numpy as np
import pandas as pd
import yaml

from fl_dp.data.columns import Inputs, encoded_columns
from fl_dp.data.doubts import doubt_copies
from fl_dp.data.encoding.features import Category, Encoding, Feature, Number
from fl_dp.data.encoding.fitting import (
    Declarations,
    declared_category,
    declared_features,
    encoding_of,
    fit_columns,
)
from fl_dp.data.encoding.schema import Estimate, Estimator, TrainingCells, fit_encoding
from fl_dp.data.exposure import require_whole
from fl_dp.data.grouping import declared_bands, find_bands, find_groups
from fl_dp.data.quantities import as_number
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import clients_in
from fl_dp.data.stages import Evidence, Prepared, Sides
from fl_dp.data.table_schema import TableSchema
from fl_dp.data.targets import Target, TargetReader
from fl_dp.errors import FlDpError, require

_OFTEN = 0.05  # the share of the rows beyond an estimated range, of which the user is told


class InputChooser(Protocol):
    """The steps of a `Source` that choose and encode the model's inputs."""

    def find_inputs(self, table: Prepared, screened: dict[str, str], private: bool) -> Inputs: ...

    def find_encoding(
        self, table: Prepared, columns: list[str], sides: Sides, evidence: Evidence
    ) -> tuple[Encoding, dict[str, str]]: ...


def find_schema(
    source: InputChooser,
    table: Prepared,
    sides: Sides,
    reader: TargetReader,
    draft: Target | None,
    estimator: Estimator | None,
    fingerprint: str,
) -> tuple[TableSchema, Sides]:
    """Find the schema from the held-out rows, or from an estimator's noisy counts if there is one.

    Return it with the sides less the rows that it cannot use. A sealed table's training rows all
    stay, since their number must not tell how many are usable.
    """
    frame, roles = table.frame, table.roles
    inputs = source.find_inputs(table, sides.screened, estimator is not None)
    numbers = reader.numbers(roles.target)
    declarations = reduce(as_number, numbers, inputs.declarations)
    bands = find_bands(table, sides.test)
    measured = [*inputs.columns, *numbers]
    if table.schema.schema == "declared":
        dropped = table.settings.columns_named(frame, "drop")
        _require_declared(frame[measured].iloc[sides.test], declarations, dropped)
    estimate = None
    if estimator:
        named = [*reader.names(roles.target), *roles.protected] if table.sealed else []
        unnamed = [name for name in named if name not in (*table.categories, *bands)]
        rows, training = frame.iloc[_one_of_each_unit(sides.test, sides)], None
        if table.schema.asks_all_rows and not roles.kept_whole:
            others = frame.iloc[_one_of_each_unit(sides.train, sides)]
            clients = clients_in(others[roles.clients]) if roles.clients else None
            training = TrainingCells(others[measured], others[unnamed], clients)
        estimate = estimator(rows[measured], rows[unnamed], declarations, fingerprint, training)
    evidence = Evidence(sides.test, sides.units, declarations, estimate)

    target = _find_target(table, reader, draft, evidence)
    sides = _usable_sides(table, sides, target)
    evidence = Evidence(
        sides.test, sides.units, declarations, estimate and estimate.without(numbers)
    )
    encoding, useless = source.find_encoding(table, inputs.columns, sides, evidence)
    decided = [
        *table.settings.columns_named(frame, "drop"),
        *table.settings.columns_named(frame, "features"),
    ]
    doubt_copies(table, {*roles.columns, *encoding.columns}, decided)
    groups = find_groups(table, sides.test, evidence.names(table), bands)
    also_read = [*roles.protected, *encoded_columns(frame, table.schema)]
    encoding = encoding.with_marks(table.marks, also_read)
    left_out = inputs.left_out | useless
    require_whole(table, encoding, left_out, declarations, estimate is not None)
    favourable = target.favourable(table)
    return TableSchema(encoding, target, groups, favourable, left_out, estimate), sides


def _one_of_each_unit(places: np.ndarray, sides: Sides) -> np.ndarray:
    return places[~pd.Series(sides.units[places]).duplicated().to_numpy()]


def declared_schema(
    table: Prepared, columns: list[str], reader: TargetReader, declarations: Declarations
) -> TableSchema:
    """Make the schema of a sealed table from declarations that cover its `columns` of features,
    its target, its groups and its notation. The rows only add notes, and there may be none."""
    roles, no_rows = table.roles, np.zeros(0, np.int64)
    features = [feature for name in columns for feature in _declared(name, declarations)]
    encoding = encoding_of(features, {}).with_marks(table.marks, roles.protected)
    scales = {name: _declared_number(name, declarations) for name in reader.numbers(roles.target)}
    evidence = Evidence(no_rows, no_rows, declarations, Estimate(scales, {}))
    target = _find_target(table, reader, None, evidence)
    bands = declared_bands(table.schema.bands, roles.protected)
    groups = find_groups(table, no_rows, table.categories, bands)
    schema = TableSchema(encoding, target, groups, target.favourable(table))
    table.notes.extend(encoding.unknown(table.frame))
    return schema


def _declared(name: str, declarations: Declarations) -> list[Feature]:
    if name in declarations.categories:
        return [declared_category(name, declarations)]
    if name in declarations.dates:
        order = f"{declarations.date_order}{cells.SERIAL}"
        return declared_features(name, "year", order, True, declarations)
    return _declared_number(name, declarations)


def _declared_number(name: str, declarations: Declarations) -> list[Feature]:
    return declared_features(name, "number", str(declarations.decimal), True, declarations)


def _find_target(
    table: Prepared, reader: TargetReader, draft: Target | None, evidence: Evidence
) -> Target:
    if table.schema.one_vs_rest:
        named = table.settings.positive is not None and table.roles.event is None
        require(named, "dataset.one_vs_rest", "true", "name a class in dataset.positive.")
    return reader.find(table, draft, evidence)


def _usable_sides(table: Prepared, sides: Sides, target: Target) -> Sides:
    usable = sides.usable & (target.read(table.frame).labels >= 0)
    train = sides.train if table.sealed else sides.train[usable[sides.train]]
    test = sides.test[usable[sides.test]]
    fraction = table.settings.test_fraction
    require(len(test), "dataset.test_fraction", fraction, "no usable row is held out.")
    return sides._replace(train=train, test=test, usable=usable)


def fit_on_held_out(
    table: Prepared, columns: list[str], evidence: Evidence
) -> tuple[Encoding, dict[str, str]]:
    """Return the encoding of these columns, and those that it leaves out, with the reason."""
    rows, units = table.frame[columns].iloc[evidence.held_out], evidence.units[evidence.held_out]
    return fit_encoding(
        rows, units, evidence.declarations, table.schema, evidence.estimate, table.notes
    )


def note_odd_cells(table: Prepared, encoding: Encoding, sides: Sides, estimated: bool) -> None:
    """Tell the user of cells that the encoding reads as missing or as unseen."""
    rows = table.frame[list(encoding.columns)].iloc[np.concatenate([sides.train, sides.test])]
    if estimated:
        for advice in encoding.mostly_unreadable(rows):
            table.doubt(advice)
    table.notes.extend(encoding.unreadable(rows))
    if estimated and (pooled := encoding.with_other_values(rows)):
        table.notes.append(
            f"rare values count as unseen, unless dataset.categories has them: {pooled}"
        )
    if estimated and (clipped := _often_clipped(encoding, rows, table)):
        table.notes.append(
            f"numbers beyond a noisy range count as its end, unless declared: {', '.join(clipped)}"
        )


def _often_clipped(encoding: Encoding, rows: pd.DataFrame, table: Prepared) -> list[str]:
    """List the undeclared columns with many numbers beyond their bounds, each with that share."""
    declared, listed = table.settings.by_column(table.frame, "bounds"), []
    for feature in encoding.features:
        if isinstance(feature, Number) and feature.column not in declared:
            values = feature.read(rows[feature.column])
            if (share := np.mean((values < feature.low) | (values > feature.high))) > _OFTEN:
                listed.append(f"{feature.column} ({share:.0%} of the rows)")
    return listed


def _require_declared(rows: pd.DataFrame, declarations: Declarations, dropped: list[str]) -> None:
    """Refuse columns that are not declared. The error has a preset to fill in, which names the
    columns and none of their values."""
    lacking = [column for column in rows if not declarations.declares(column)]
    if not lacking:
        return
    features, useless = fit_columns(rows[lacking], declarations, [], rows)
    kinds = {feature.column: type(feature) for feature in features}
    settings = {
        "schema": "declared",
        "bounds": {c: ["LOW", "HIGH"] for c, kind in kinds.items() if kind is not Category},
        "categories": {c: ["VALUE", "VALUE"] for c, kind in kinds.items() if kind is Category},
        "drop": [*dropped, *useless] if useless else [],
    }
    template = yaml.safe_dump(
        {"dataset": {key: value for key, value in settings.items() if value}},
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
    )
    raise FlDpError(
        f"dataset.schema=declared: {len(lacking):,} column(s) have neither bounds nor categories. "
        "Fill this in from what is publicly known, with a date's bounds in years. Save it as "
        "conf/experiment/declared.yaml, and add `--config-dir conf experiment=declared`.\n\n"
        f"# @package _global_\n{template}"
    )
