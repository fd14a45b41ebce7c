"""Divide a table into the rows that train and those that are held out."""

from typing import Protocol

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset
from fl_dp.data.splitting.folds import folds_of
from fl_dp.data.splitting.held_out import (
    as_in_two_files,
    by_client,
    by_coins,
    first_rows,
    rows_by_coins,
)
from fl_dp.data.splitting.people import clients_in, units_of
from fl_dp.data.stages import Prepared, Raw, Sides


class RowChooser(Protocol):
    """The steps of a `Source` that decide which rows are used, and on which side."""

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray: ...

    def screen(self, frame: pd.DataFrame, held_out: np.ndarray) -> dict[str, str]: ...

    def usable(self, frame: pd.DataFrame) -> np.ndarray: ...


def expected_sizes(raw: Raw, test_fraction: float) -> tuple[float, float]:
    """Return the expected numbers of training and of held-out rows."""
    held_out = len(raw.frame) * test_fraction
    if raw.first_held_out is not None:
        held_out = float(np.sum(raw.row_numbers() >= raw.first_held_out))
    return len(raw.frame) - held_out, held_out


def split_by_coins(source: RowChooser, table: Prepared, generator: np.random.Generator) -> Sides:
    """Give each unit its side by a coin of its own, whatever its cells and the other rows hold."""
    raw = table.raw
    units = units_of(table.frame, table.roles.kept_whole, table.roles.person)
    held_out: float | np.ndarray = table.settings.test_fraction
    if raw.first_held_out is not None:
        in_test_file = raw.row_numbers() >= raw.first_held_out
        held_out = as_in_two_files(in_test_file, units, table.settings.split_seed) < 0
    places = by_coins(units, held_out, generator)
    coins = generator.random(units.max() + 1)[units]
    screened, usable = _screened(source, table, places)
    training_size, held_out_size = expected_sizes(raw, table.settings.test_fraction)
    train = rows_by_coins(places, training_size, table.settings.train_rows)
    test = rows_by_coins(-places, held_out_size, table.settings.test_rows)
    return Sides(train, test, units, usable, screened, coins)


def split_by_labels(
    source: RowChooser, table: Prepared, labels: np.ndarray, row_numbers: np.ndarray
) -> Sides:
    """Hold out the second file, whole clients or people, or else a share of each label's rows.
    With `dataset.folds`, both sides have all the rows."""
    roles, first_held_out = table.roles, table.raw.first_held_out
    units = units_of(table.frame, roles.kept_whole, roles.person)
    if first_held_out is not None:
        places = as_in_two_files(row_numbers >= first_held_out, units, table.settings.split_seed)
    elif roles.kept_whole or roles.person:
        places = by_client(units, table.settings.test_fraction, table.settings.split_seed)
    else:
        places = source.held_out_places(table.frame, labels)
    screened, usable = _screened(source, table, places)
    train = first_rows(np.where(usable & (places > 0), places, np.inf), table.settings.train_rows)
    test = first_rows(np.where(usable & (places < 0), -places, np.inf), table.settings.test_rows)
    if table.schema.folds:
        train = test = np.union1d(train, test)
    return Sides(train, test, units, usable, screened)


def _screened(
    source: RowChooser, table: Prepared, places: np.ndarray
) -> tuple[dict[str, str], np.ndarray]:
    """Return the columns that the source leaves out, and whether it can then use each row."""
    screened = source.screen(table.frame, places < 0)
    return screened, source.usable(table.frame.drop(columns=list(screened)))


def folds_in(table: Prepared, sides: Sides, data: Dataset) -> np.ndarray | None:
    """With `dataset.folds`, return each training row's fold, stratified by site and label."""
    setting, roles = table.schema.folds, table.roles
    if not setting:
        return None
    units, strata = sides.units, data.train.labels
    if setting == "clients":
        units = units_of(table.frame, roles.clients, roles.person)
    if roles.clients:
        strata = strata + clients_in(table.frame[roles.clients])[sides.train] * len(data.classes)
    return folds_of(setting, strata, units[sides.train], table.settings.split_seed)
