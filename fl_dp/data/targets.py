"""The target's part of a table's schema, and the interface through which a task finds it."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE
from fl_dp.data.encoding.features import Number
from fl_dp.data.reading import cells
from fl_dp.data.stages import Evidence, Prepared


class Outcome(NamedTuple):
    """A target's column, as a task reads it."""

    classes: tuple[str, ...]
    labels: np.ndarray  # each row's index into `classes`, or -1 for a row that cannot be used
    values: np.ndarray | None = None  # (rows, columns), if the loss needs more than that

    def rows(self, rows: np.ndarray) -> "Outcome":
        """Keep the rows that a mask or an array of places picks."""
        values = None if self.values is None else self.values[rows]
        return Outcome(self.classes, self.labels[rows], values)


class Target:
    """What a schema knows of the target: enough to read each row's from its own cells."""

    def read(self, frame: pd.DataFrame) -> Outcome:
        """Read every row's target. No cell makes it fail."""
        raise NotImplementedError

    def rows(self, kept: np.ndarray) -> "Target":
        """Return the target for a table of which only the rows of this mask are left."""
        return self

    def favourable(self, table: Prepared) -> int:
        """Return the index of the class that people want."""
        return POSITIVE

    def number(self) -> Number | None:
        """Return the notation, range and scale of a target that is a number."""
        return None


class TargetReader:
    """How a task finds its `Target`. Calling it reads one column as `Task.read` does."""

    # Whether it can do with declarations and noisy counts alone, as a release must.
    can_be_sealed: ClassVar[bool] = True

    def __call__(self, column: pd.Series, positive: Sequence[object], notes: list[str]) -> Outcome:
        raise NotImplementedError

    def numbers(self, target: str) -> list[str]:
        """Return the columns whose range must be declared or found, as a feature's is."""
        return []

    def names(self, target: str) -> list[str]:
        """Return the columns whose values a release must have declared or estimated."""
        return []

    def draft(self, table: Prepared) -> Target | None:
        """Check the table before it is split, and return the target by whose labels the split is
        stratified. That may be None for a sealed table, which is split by coins."""
        raise NotImplementedError

    def find(self, table: Prepared, draft: Target | None, evidence: Evidence) -> Target:
        """Return the target as the schema keeps it, and note the rows that it cannot use."""
        raise NotImplementedError


def has_value(column: pd.Series) -> np.ndarray:
    """Whether each cell is neither empty nor a usual mark of a missing value."""
    return cells.each(column, lambda cell: cells.name(cell) != "", bool)
