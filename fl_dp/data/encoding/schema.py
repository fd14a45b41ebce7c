"""The settings that say where a table's schema may come from, and the encoding that follows."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd

from fl_dp.data.encoding.coarsening import coarsened
from fl_dp.data.encoding.features import Category, Encoding, Feature, Number
from fl_dp.data.encoding.fitting import (
    FREE_TEXT,
    Declarations,
    about_numbers,
    encoding_of,
    fit_columns,
    holds_sentences,
)
from fl_dp.data.reading.cells import fold
from fl_dp.data.settings import Value, Values, listed
from fl_dp.data.splitting.folds import MOST_FOLDS
from fl_dp.errors import require

_MOST_HORIZONS = 20


def _neutral(default: Any) -> Any:
    return field(default=default, metadata={"neutral": True})


@dataclass(frozen=True)
class Schema:
    """The `dataset` settings about the schema, the split and the columns' roles, which any source
    takes. A stored run that lacks one of them had its default here."""

    schema: Literal["held_out", "declared", "private"] = _neutral("held_out")
    schema_share: float = _neutral(1.0)
    schema_rows: Literal["auto", "held_out", "all"] = _neutral("auto")
    split: Literal["stratified", "coins"] = _neutral("stratified")
    coarsen: bool = _neutral(False)
    client_column: str | int | None = _neutral(None)
    hold_out: Literal["rows", "clients"] = _neutral("rows")
    person: str | int | None = _neutral(None)
    favourable: str | bool | int | float | None = _neutral(None)
    task: str = _neutral("auto")  # or the name of a file in conf/task/
    exposure: str | int | None = _neutral(None)
    reference: dict[str, Value] | None = field(default=None, metadata={"neutral": True})
    one_vs_rest: bool = _neutral(False)
    event: str | int | None = _neutral(None)
    competing: Values = field(default=None, metadata={"neutral": True})
    entry: str | int | None = _neutral(None)
    horizons: tuple[float, ...] | float | None = _neutral(None)
    bands: dict[str, tuple[float, ...]] | None = field(default=None, metadata={"neutral": True})
    dates: tuple[str | int, ...] | str | int | None = _neutral(None)

    text: tuple[str | int, ...] | str | int | None = _neutral(None)
    images: tuple[str | int, ...] | str | int | None = _neutral(None)
    knots: dict[str, tuple[float, ...]] | None = field(default=None, metadata={"neutral": True})
    folds: int | Literal["clients"] | None = _neutral(None)

    def __post_init__(self) -> None:
        advice = "give a number above 0 and at most 1."
        require(0 < self.schema_share <= 1, "dataset.schema_share", self.schema_share, advice)
        times = np.atleast_1d(self.horizons if self.horizons is not None else 1)
        valid = 0 < len(times) <= _MOST_HORIZONS and ((times > 0) & (times < np.inf)).all()
        advice = f"give 1 to {_MOST_HORIZONS} positive times, in the target's own units."
        require(valid, "dataset.horizons", times.tolist(), advice)
        for column, cuts in (self.bands or {}).items():
            advice = "give the numbers at which the bands change, in rising order."
            valid = len(cuts) > 0 and np.isfinite(cuts).all() and (np.diff(cuts) > 0).all()
            require(valid, f"dataset.bands.{column}", list(cuts), advice)
        for column, knots in (self.knots or {}).items():
            allowed = len(knots) > 1 and bool(
                np.isfinite(knots).all() and (np.diff(knots) > 0).all()
            )
            require(allowed, f"dataset.knots.{column}", list(knots), "give rising numbers.")
        advice = "use partition=column, or name the clients' column in dataset.client_column."
        for key, value in (("hold_out", self.hold_out), ("folds", self.folds)):
            require(
                value != "clients" or self.client_column is not None,
                f"dataset.{key}",
                value,
                advice,
            )
        if self.folds is not None:
            advice = f"give a number from 2 to {MOST_FOLDS}, or clients."
            allowed = self.folds == "clients" or 2 <= self.folds <= MOST_FOLDS
            require(allowed, "dataset.folds", self.folds, advice)
            advice = (
                "it trains on every row and scores every row, so it is for a study, with a seed "
                "and no private schema. Export the run afterwards."
            )
            allowed = self.split == "stratified" and self.schema != "private"
            require(allowed, "dataset.folds", self.folds, advice)

    @property
    def asks_all_rows(self) -> bool:
        """Whether what is not declared is estimated as for a release, from training rows too."""
        wanted = self.schema_rows == "all" or (self.schema_rows == "auto" and self.split == "coins")
        return wanted and self.schema != "held_out"

    @property
    def enters_by_date(self) -> bool:
        """Whether `entry` is among the `dates`. Every row's time then counts from its entry."""
        return self.entry is not None and fold(self.entry) in map(fold, listed(self.dates))

    @property
    def enters_late(self) -> bool:
        """Whether `entry` holds times on the target's scale, before which a row was not at risk."""
        return self.entry is not None and not self.enters_by_date


class Estimate(NamedTuple):
    """What noisy counts show of a table's columns."""

    features: Mapping[str, list[Feature]]  # for each column without declared categories
    names: Mapping[str, list[str]]  # the common values of the target and the protected columns
    training_share: float = 0.0  # of the training rows' precision, 1/σ², that the counts took
    level_shares: Mapping[str, Mapping[str, float]] = {}  # of the rows, by column and category

    def without(self, columns: Collection[str]) -> "Estimate":
        """Drop the features of these columns."""
        kept = {name: features for name, features in self.features.items() if name not in columns}
        return self._replace(features=kept)


class TrainingCells(NamedTuple):
    """The training rows that an estimator may ask too. No two of them are of one unit."""

    inputs: pd.DataFrame
    labels: pd.DataFrame
    clients: np.ndarray | None  # each row's client, from 0, if a column names them


class Estimator(Protocol):
    """Estimates a schema under DP, so that the rows themselves decide nothing."""

    def __call__(
        self,
        inputs: pd.DataFrame,
        labels: pd.DataFrame,
        declarations: Declarations,
        fingerprint: str,
        training: TrainingCells | None = None,
    ) -> Estimate:
        """Estimate the features of the `inputs` and the common values of the `labels`. Both have
        the same held-out rows, of which no two are of one unit."""


def fit_encoding(
    rows: pd.DataFrame,
    units: np.ndarray,
    declarations: Declarations,
    schema: Schema,
    estimate: Estimate | None,
    notes: list[str],
) -> tuple[Encoding, dict[str, str]]:
    """Return the encoding, and the columns that it leaves out, with the reason. A column's features
    come from the estimate if that has them, and otherwise from the held-out `rows`."""
    estimated = estimate.features if estimate else {}
    features, left_out = fit_columns(rows.drop(columns=list(estimated)), declarations, notes, rows)
    if schema.schema == "declared":  # the encoding must not tell whether any row has a gap
        features = [
            replace(f, flags_missing=True) if isinstance(f, Number) else f for f in features
        ]
    elif schema.coarsen and not estimate:
        exposure = None if schema.exposure is None else fold(schema.exposure)
        whole = [f for f in features if isinstance(f, Category) and fold(f.column) == exposure]
        others = [feature for feature in features if feature not in whole]
        features = [*whole, *coarsened(others, rows, units, declarations, notes)]
    for column, column_features in estimated.items():
        features += column_features
        if not column_features:
            unlike = "too few rows are alike to tell under DP; set its bounds or categories"
            left_out[column] = FREE_TEXT if holds_sentences(rows[column]) else unlike
    if declarations.infers:
        notes += about_numbers(rows, features, declarations)
    return encoding_of(features, left_out, bool(schema.text or schema.images)), left_out
