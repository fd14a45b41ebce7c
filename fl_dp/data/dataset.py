"""A table that is ready for training: split, encoded and labelled."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.encoding.features import Encoding, Number, clip_rows
from fl_dp.data.encoding.sparse import joined
from fl_dp.data.reading import cells
from fl_dp.data.splitting.people import people_in

POSITIVE = 1  # the index of the positive class


@dataclass(frozen=True, eq=False)
class Split:
    features: Any  # (rows, features) in float32: an array, or `SparseRows` where a source says so
    labels: np.ndarray  # indices into `Dataset.classes`
    groups: np.ndarray  # indices into `Dataset.groups`; -1 for a row of no known group
    # (rows, columns) in float32: what the loss is given, for a task whose targets are no classes
    values: np.ndarray | None = None
    # Where the number of usable rows is not to be told, the others stay as blanks, and train
    # nothing.
    blank: np.ndarray | None = None
    canaries: int = 0  # how many of the last rows an audit planted

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "Split":
        values, blank = (None if each is None else each[rows] for each in (self.values, self.blank))
        return Split(self.features[rows], self.labels[rows], self.groups[rows], values, blank)

    @property
    def first_canary(self) -> int:
        return len(self) - self.canaries

    @property
    def real(self) -> np.ndarray:
        """Whether each row is the table's, and no canary."""
        return np.arange(len(self)) < self.first_canary

    def targets(self, outputs: int) -> np.ndarray:
        """What a loss compares the scores with."""
        if self.values is not None:
            return self.values
        # Classes are the slow axis, as in the CPU's scores: NumPy is slow along a short one.
        return (np.arange(outputs)[:, None] == self.labels).T

    def without_blanks(self) -> "Split":
        return self if self.blank is None else replace(self[~self.blank], blank=None)

    @classmethod
    def joined(cls, *splits: "Split") -> "Split":
        splits = tuple(split.without_blanks() for split in splits)
        columns = zip(*((s.features, s.labels, s.groups, s.values) for s in splits), strict=True)
        return cls(*(None if parts[0] is None else joined(parts) for parts in columns))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Split
    test: Split  # the server's rows: the held-out ones, and then any for validation
    classes: tuple[str, ...]
    groups: tuple[str, ...] = ()  # empty without a protected attribute
    privileged: int = 0
    encoding: Encoding = field(default_factory=Encoding)
    cells: pd.DataFrame = field(default_factory=pd.DataFrame)  # the training rows, as read
    fingerprint: str = ""
    left_out: dict[str, str] = field(default_factory=dict)  # columns, with the reason
    notes: tuple[str, ...] = ()  # anything else about the reading that the user should know
    validation_rows: int = 0
    held_out_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    kept_whole: str | None = None  # the column of clients, if whole ones are held out
    protected: tuple[str, ...] = ()  # the columns that make the groups
    held_out_rows: np.ndarray | None = None  # each one's number in the table as read, from 0
    favourable: int = POSITIVE  # the class that people want; 0 only where there are two
    person: str | None = None  # the column that says whose each row is
    target: str | None = None  # the column that is predicted
    coins: np.ndarray | None = None  # with dataset.split=coins, each training row's for validation
    validation_firsts: np.ndarray | None = None  # whether each validation row is its person's first
    named_positive: bool = False  # whether the settings name a positive class
    scale: Number | None = None  # of a target that is a number
    client_column: str | None = None  # the column that names each row's site
    encoded: str = ""  # a digest of the texts and images that were encoded, and of their encoders
    sites: int = 0  # how many of those the table has, whether or not their rows are usable
    validation_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    # With dataset.folds, each training row's fold. The held-out rows are then the same rows.
    folds: np.ndarray | None = None
    bands: dict[str, tuple[float, ...]] = field(default_factory=dict)  # of protected numbers

    @property
    def has_positive(self) -> bool:
        return self.named_positive or len(self.classes) == 2

    @property
    def held_out(self) -> Split:
        return self.test[: len(self.test) - self.validation_rows]

    @property
    def validation(self) -> Split:
        return self.test[len(self.test) - self.validation_rows :]

    @cached_property
    def people(self) -> np.ndarray:
        """Whose each training row is, where `person` is set."""
        return people_in(self.cells[self.person])

    @cached_property
    def about_sites(self) -> str:
        """Why fewer sites train than the table has; nothing if all do."""
        if self.client_column is None or self.cells.empty:
            return ""
        tables = self.cells, self.held_out_cells, self.validation_cells
        each = [set(cells.each(t[self.client_column], cells.fold)) for t in tables if len(t)]
        training, used = len(each[0]), len(set().union(*each))
        reasons = {
            "no usable row": self.sites - used,
            "been set aside whole" if self.kept_whole else "only rows that were set aside": used
            - training,
        }
        told = " and ".join(
            f"{n:,} {'has' if n == 1 else 'have'} {why}" for why, n in reasons.items() if n
        )
        return (
            told and f"{self.client_column} has {self.sites:,} sites. {told}, so {training:,} train"
        )

    @property
    def width(self) -> int:
        return self.test.features.shape[1]

    @property
    def inputs(self) -> int | tuple[int, ...]:
        """What a model is built for: the width, or the shape of a row that has several axes."""
        return self.encoding.inputs if self.encoding.block else self.width

    def with_row_norm(self, norm: float) -> "Dataset":
        """Scale rows down to `norm`: these, and every row that the model is later given."""
        train, test = (
            replace(split, features=clip_rows(split.features, norm))
            for split in (self.train, self.test)
        )
        return replace(self, train=train, test=test, encoding=replace(self.encoding, row_norm=norm))
