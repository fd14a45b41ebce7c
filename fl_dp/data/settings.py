"""The settings that every dataset has."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import pandas as pd

from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.reading import cells
from fl_dp.errors import require

Value = str | bool | int | float
Values = tuple[Value, ...] | Value | None
ALL_COLUMNS = "*"  # as a key of `dataset.missing`


def listed(values: Values) -> tuple[Value, ...]:
    """Return a setting that may be one value, several or null as a tuple."""
    return values if isinstance(values, tuple) else () if values is None else (values,)


def marks_by_column(missing: Any) -> dict[str, Any]:
    """Return `dataset.missing` as a mapping by column. A plain list is for all columns."""
    if isinstance(missing, dict):
        return {str(column): marks for column, marks in missing.items()}
    return {} if missing is None else {ALL_COLUMNS: missing}


@dataclass(frozen=True, kw_only=True)
class DatasetSettings:
    """The `dataset` settings of any source, which docs/reference/data.md describes."""

    path: str | None = None
    target: Value | None = None
    positive: Values = None
    protected: Values = None
    privileged: Values = None
    features: Values = None
    drop: Values = None
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    categories: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    dictionary: str | None = field(default=None, metadata={"neutral": True})  # a file of both
    missing: dict[str, Values] | Values = field(default=None, metadata={"neutral": True})
    units: dict[str, str] | None = field(default=None, metadata={"neutral": True})
    decimal: Literal["point", "comma"] | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    split_seed: int = 0
    test_fraction: float = 0.2
    train_rows: int | None = None
    test_rows: int | None = None
    log_counts: bool = False

    synthetic: ClassVar[bool] = False
    published: ClassVar[bool] = False  # whether anyone may see its rows
    readers: ClassVar[Mapping[str, str]] = {}  # for columns that are not plain numbers
    standardise_categories: ClassVar[bool] = False
    keeps_indices: ClassVar[bool] = False  # whether its features are `SparseRows`

    def __post_init__(self) -> None:
        require(self.target is not None, "dataset.target", "null", "name the column to predict.")
        advice = "give a number between 0 and 1."
        require(0 < self.test_fraction < 1, "dataset.test_fraction", self.test_fraction, advice)
        grouped = self.privileged is None or listed(self.protected)
        require(grouped, "dataset.privileged", self.privileged, "also set dataset.protected.")
        require(self.split_seed >= 0, "dataset.split_seed", self.split_seed, "give zero or more.")
        for name, rows in (("train_rows", self.train_rows), ("test_rows", self.test_rows)):
            require(rows is None or rows > 0, f"dataset.{name}", rows, "give at least 1, or null.")
        for column, (low, high) in self.bounds.items():
            advice = "give two finite numbers, the lower one first."
            require(
                -math.inf < low < high < math.inf, f"dataset.bounds.{column}", [low, high], advice
            )

    def protected_among(self, columns: list[str]) -> tuple[Value, ...]:
        """Return the names that `dataset.protected` gives, for a table with these columns."""
        return listed(self.protected)

    def find_clients(self, named: object, frame: pd.DataFrame) -> str:
        """Return the column that names the clients."""
        return cells.find(named, list(frame), "partition.column")

    def columns_named(self, frame: pd.DataFrame, setting: str) -> list[str]:
        """Return the columns that a setting lists, as the table spells them."""
        columns = list(frame)
        wanted = listed(getattr(self, setting))
        if setting == "protected":
            wanted = self.protected_among(columns)
        return [cells.find(name, columns, f"dataset.{setting}") for name in wanted]

    def by_column(self, frame: pd.DataFrame, setting: str) -> dict[str, Any]:
        """Return a setting that has a value for each column, under the table's own names."""
        columns = list(frame)
        return {
            name if name in frame else cells.find(name, columns, f"dataset.{setting}"): value
            for name, value in (getattr(self, setting) or {}).items()
        }

    def declarations(self, frame: pd.DataFrame) -> Declarations:
        """Return what the settings and the dataset say of the columns, without reading a row."""
        self.by_column(frame, "units")  # which only a model's card reads, so a slip must stop here
        return Declarations(
            bounds=self.by_column(frame, "bounds"),
            categories=self.by_column(frame, "categories"),
            infers=not (self.published or self.synthetic),
            readers=self.readers,
            decimal={"point": ".", "comma": ",", None: None}[self.decimal],
            date_order=self.date_order,
            standardise_categories=self.standardise_categories,
        )
