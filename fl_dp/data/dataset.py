"""A table that is ready for training: split, encoded and labelled."""

from collections.abc import Mapping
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
    """The rows of one side of a split, as a model and its loss take them."""

    features: Any  # (rows, features) in float32: an array, or a compact form of `sparse.py`
    labels: np.ndarray  # indices into `Dataset.classes`
    groups: np.ndarray  # indices into `Dataset.groups`; -1 for a row of no known group
    # (rows, columns) in float32: what the loss is given, for a task whose targets are no classes
    values: np.ndarray | None = None
    # Whether each row cannot be used. Such rows stay where their number must be secret, and add
    # zero to every sum. None stands for no such row.
    blank: np.ndarray | None = None
    canaries: int = 0  # how many of the last rows an audit planted

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, rows: slice | np.ndarray) -> "Split":
        values = None if self.values is None else self.values[rows]
        blank = None if self.blank is None else self.blank[rows]
        return Split(self.features[rows], self.labels[rows], self.groups[rows], values, blank)

    @property
    def first_canary(self) -> int:
        """The index of the first row that an audit planted, or the number of rows."""
        return len(self) - self.canaries

    @property
    def real(self) -> np.ndarray:
        """Whether each row is one of the table's, and not a canary."""
        return np.arange(len(self)) < self.first_canary

    def targets(self, outputs: int) -> np.ndarray:
        """Return what a loss compares the scores with: the values, or else one-hot labels."""
        if self.values is not None:
            return self.values
        # Classes are the slow axis, as in the CPU's scores: NumPy is slow along a short one.
        return (np.arange(outputs)[:, None] == self.labels).T

    def without_blanks(self) -> "Split":
        """Return only the rows that can be used."""
        return self if self.blank is None else replace(self[~self.blank], blank=None)

    @classmethod
    def joined(cls, *splits: "Split") -> "Split":
        """Return the rows of all the splits in one, without their blanks."""
        splits = tuple(split.without_blanks() for split in splits)
        columns = zip(*((s.features, s.labels, s.groups, s.values) for s in splits), strict=True)
        return cls(*(None if parts[0] is None else joined(parts) for parts in columns))  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Dataset:
    """A table's training and held-out rows, with its schema and what else a run needs of it."""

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
    held_out_rows: np.ndarray | None = None  # their numbers in the table as read, from 0
    favourable: int = POSITIVE  # the class that people want; 0 only where there are two
    person: str | None = None  # the column that says whose each row is
    target: str | None = None  # the column that is predicted
    coins: np.ndarray | None = None  # with dataset.split=coins, each training row's validation coin
    validation_firsts: np.ndarray | None = None  # whether each validation row is its person's first
    named_positive: bool = False  # whether the settings name a positive class
    scale: Number | None = None  # the notation, range and scale of a target that is a number
    client_column: str | None = None  # the column that names each row's site
    encoded: str = ""  # a digest of the texts and images that were encoded, and of their encoders
    sealed: bool = False  # whether no row may stop the job, as in a release
    sites: int = 0  # how many sites the table has, whether or not their rows are usable
    validation_cells: pd.DataFrame = field(default_factory=pd.DataFrame)
    # With dataset.folds, each training row's fold. The held-out rows are then the same rows.
    folds: np.ndarray | None = None
    bands: dict[str, tuple[float, ...]] = field(default_factory=dict)  # protected numbers' cuts
    entry: str | None = None  # the column that has each row's time of entry, if rows may enter late
    exposure: str | None = None  # the column that the question is about
    reference: dict[str, str] = field(default_factory=dict)  # `dataset.reference`, by column
    bounded: tuple[str, ...] = ()  # the columns in `dataset.bounds`
    schema_share: float = 0.0  # of the training rows' precision, which its estimated schema took
    # By column, each category's noisy share of the rows, where a release's estimate counted it.
    level_shares: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    # What each of the encoding's inputs is multiplied by in these rows; None stands for 1.
    stretch: np.ndarray | None = None

    @property
    def has_positive(self) -> bool:
        """Whether one class is the positive one, as it is of two, or if the settings name it."""
        return self.named_positive or len(self.classes) == 2

    @property
    def held_out(self) -> Split:
        """The server's rows that only score a model."""
        return self.test[: len(self.test) - self.validation_rows]

    @property
    def validation(self) -> Split:
        """The server's rows on which thresholds and settings are chosen."""
        return self.test[len(self.test) - self.validation_rows :]

    @cached_property
    def people(self) -> np.ndarray:
        """The number of each training row's person. It needs `person` to be set."""
        return people_in(self.cells[self.person])

    @cached_property
    def about_sites(self) -> str:
        """A note on why fewer sites train than the table has, which is empty if all do."""
        if self.client_column is None or self.cells.empty:
            return ""
        tables = self.cells, self.held_out_cells, self.validation_cells
        names = [set(cells.each(t[self.client_column], cells.fold)) for t in tables if len(t)]
        training, used = len(names[0]), len(set().union(*names))
        if training == self.sites == used:
            return ""
        set_aside = "been set aside whole" if self.kept_whole else "only rows that were set aside"
        counts = {"no usable row": self.sites - used, set_aside: used - training}
        reasons = " and ".join(
            f"{n:,} {'has' if n == 1 else 'have'} {why}" for why, n in counts.items() if n
        )
        return f"{self.client_column} has {self.sites:,} sites. {reasons}, so {training:,} train"

    @property
    def width(self) -> int:
        """The number of features in a row."""
        return self.test.features.shape[1]

    @property
    def inputs(self) -> int | tuple[int, ...]:
        """What a model is built for: the width, or the shape of a row that has several axes."""
        return self.encoding.inputs if self.encoding.block else self.width

    def without_rows(self) -> "Dataset":
        """Return the classes, the encoding and the columns' roles alone."""
        no_rows = self.test[np.zeros(0, int)]
        roles: dict[str, Any] = {"exposure": self.exposure, "reference": self.reference}
        roles["bounded"] = self.bounded
        return Dataset(no_rows, no_rows, self.classes, encoding=self.encoding, **roles)

    def with_row_norm(self, norm: float) -> "Dataset":
        """Scale rows down to a length of `norm`: these, and all that the model is later given."""
        train, test = (
            replace(split, features=clip_rows(split.features, norm))
            for split in (self.train, self.test)
        )
        return replace(self, train=train, test=test, encoding=replace(self.encoding, row_norm=norm))
