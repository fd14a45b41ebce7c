"""Puts one site's column names, codes and units into those of a study. Each cell goes by itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fl_dp.data.reading import cells
from fl_dp.data.settings import Value


@dataclass(frozen=True)
class ColumnMap:
    """How one of a study's columns is made from a site's.

    For example, `ColumnMap(column="krea", divide=88.4)` takes a creatinine in µmol/L to mg/dL, and
    `ColumnMap(values={"M": "male", "F": "female"})` respells two codes.
    """

    column: str | None = None  # the site's name for it, if that differs
    values: dict[Value, Value | None] = field(default_factory=dict)  # null makes a cell missing
    multiply: float = 1.0
    divide: float = 1.0
    add: float = 0.0  # after multiplying and dividing

    def __post_init__(self) -> None:
        numbers = self.multiply, self.divide, self.add
        if not (all(map(math.isfinite, numbers)) and self.multiply and self.divide):
            raise ValueError("multiply, divide and add must be finite, and the first two not 0")

    @property
    def converts(self) -> bool:
        """Whether it changes the unit of numbers."""
        return (self.multiply, self.divide, self.add) != (1, 1, 0)

    def apply(self, column: pd.Series, decimal: str) -> pd.Series:
        """The column with its `values` replaced all at once, and then its numbers converted.

        A value that is not listed stays as it is, and so does a cell that is no number.
        """
        if self.values:
            new = {cells.fold(old): value for old, value in self.values.items()}
            replaced = cells.each(column, lambda cell: new.get(cells.fold(cell), cell))
            column = pd.Series(replaced, column.index, object)
        if not self.converts:
            return column
        numbers = cells.numbers(column, decimal) * self.multiply / self.divide + self.add
        return pd.Series(np.where(np.isnan(numbers), column, numbers), column.index, object)


def mapped(
    frame: pd.DataFrame, maps: Mapping[str, ColumnMap], decimal: str, setting: str
) -> pd.DataFrame:
    """The table with each of `maps` applied, under its key as the column's name.

    A column that is renamed no longer appears under its old name. `setting` is for errors.
    """
    titles, made, replaced = list(frame), {}, set()
    for name, how in maps.items():
        source = cells.find(how.column or name, titles, f"{setting}.{name}")
        made[name] = how.apply(frame[source], decimal)
        replaced |= {source, *(title for title in titles if cells.fold(title) == cells.fold(name))}
    return frame.drop(columns=list(replaced)).assign(**made)
