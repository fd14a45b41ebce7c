"""The settings that every dataset has, and the way from its raw table to a `Dataset`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.declaring import require_declared
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.fitting import MOST_VALUES, Declarations
from fl_dp.data.encoding.schema import Estimator, Schema, fit_encoding
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.labels import (
    Outcome,
    read_classes,
    read_groups,
    spellings,
    with_marks_as_missing,
)
from fl_dp.data.outcomes import favourable_class
from fl_dp.data.reading import cells
from fl_dp.data.reading.copies import check_copies
from fl_dp.data.splitting.held_out import as_in_two_files, by_class, by_client, first_rows
from fl_dp.data.splitting.people import units_of
from fl_dp.data.stages import Chosen, Encoded, Raw, Roles
from fl_dp.errors import require

Value = str | bool | int | float
TargetReader = Callable[[pd.Series, Sequence[object], list[str]], Outcome]
Values = tuple[Value, ...] | Value | None


def _listed(values: Values) -> tuple[Value, ...]:
    return values if isinstance(values, tuple) else () if values is None else (values,)


@dataclass(frozen=True, kw_only=True)
class Source:
    """A dataset is a subclass with a `read` method."""

    path: str | None = None
    target: Value | None = None
    positive: Values = None
    protected: Values = None
    privileged: Values = None
    features: Values = None
    drop: Values = None
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    categories: dict[str, tuple[Value, ...]] = field(default_factory=dict)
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
        grouped = self.privileged is None or _listed(self.protected)
        require(grouped, "dataset.privileged", self.privileged, "also set dataset.protected.")
        require(self.split_seed >= 0, "dataset.split_seed", self.split_seed, "give zero or more.")
        for name, rows in (("train_rows", self.train_rows), ("test_rows", self.test_rows)):
            require(rows is None or rows > 0, f"dataset.{name}", rows, "give at least 1, or null.")
        for column, (low, high) in self.bounds.items():
            advice = "give two finite numbers, the lower one first."
            require(
                -math.inf < low < high < math.inf, f"dataset.bounds.{column}", [low, high], advice
            )

    def require_own_split(self) -> None:
        advice = "this dataset has its own split; dataset.test_rows takes fewer of its rows."
        usual = self.test_fraction == Source.test_fraction
        require(usual, "dataset.test_fraction", self.test_fraction, advice)

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str | None:
        """The column of its own clients, if it has any, given the `dataset` settings."""
        return None

    @property
    def privacy_leak(self) -> str:
        """How its preparation reads training rows without noise, if it does."""
        return ""

    def read(self) -> pd.DataFrame:
        """The raw table, with a distinct name for each column."""
        raise NotImplementedError

    def read_with_inputs(self) -> Raw:
        return Raw(self.read())

    def read_all(self) -> Raw:
        return self.read_with_inputs()

    def protected_among(self, columns: list[str]) -> tuple[Value, ...]:
        return _listed(self.protected)

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
        """As `splitting` describes them."""
        return by_class(labels, self.test_fraction, self.split_seed)

    def find_clients(self, named: object, frame: pd.DataFrame) -> str:
        return cells.find(named, list(frame), "partition.column")

    def adjust_encoding(self, encoding: Encoding) -> Encoding:
        return encoding

    def screen(self, frame: pd.DataFrame, held_out: np.ndarray) -> dict[str, str]:
        """Columns to leave out, with the reason. It may judge by `held_out` rows only."""
        return {}

    def usable(self, frame: pd.DataFrame) -> np.ndarray:
        """Which rows to keep, each judged by its own cells."""
        return np.ones(len(frame), bool)

    def load(
        self,
        schema: Schema | None = None,
        estimator: Estimator | None = None,
        read_target: TargetReader = read_classes,
    ) -> Dataset:
        """Without an estimator, as without DP, a private schema is fitted like a held-out one."""
        raw, schema = self.read_all(), schema or Schema()
        fingerprint, notes = raw.fingerprint(), list(raw.frame.attrs.get("notes", ()))
        roles = self._roles(raw.frame, schema, notes)
        raw, numbers = raw.labelled(roles.target, notes)
        frame = raw.frame
        outcome, favourable = self._outcome(frame, roles, schema, read_target, notes)
        units = units_of(frame, roles.kept_whole, roles.person)
        if raw.first_held_out is not None:
            places = as_in_two_files(numbers >= raw.first_held_out, units, self.split_seed)
        elif roles.kept_whole or roles.person:
            places = by_client(units, self.test_fraction, self.split_seed)
        else:
            places = self.held_out_places(frame, outcome.labels)
        screened = self.screen(frame, places < 0)
        places[~self.usable(frame.drop(columns=list(screened)))] = 0
        train = first_rows(np.where(places > 0, places, np.inf), self.train_rows)
        test = first_rows(np.where(places < 0, -places, np.inf), self.test_rows)
        features = self._columns(frame, "features")
        unused = screened | roles.no_features(frame, features)
        chosen = Chosen(raw, fingerprint, train, test, units, roles, unused, notes)
        encoded = self.encode_rows(chosen, schema, estimator)
        used = {*roles.columns, *encoded.encoding.columns}
        check_copies(frame, used, [*self._columns(frame, "drop"), *features])
        names, privileged, groups = self._groups(frame, roles.protected, test, notes)

        def split(rows: np.ndarray, inputs: Features) -> Split:
            values = None if outcome.values is None else outcome.values[rows]
            return Split(inputs, outcome.labels[rows], groups[rows], values)

        return Dataset(
            train=split(train, encoded.train),
            test=split(test, encoded.test),
            classes=outcome.classes,
            groups=names,
            privileged=privileged,
            encoding=encoded.encoding,
            cells=frame.iloc[train],
            held_out_cells=frame.iloc[test],
            fingerprint=fingerprint,
            left_out=encoded.left_out,
            notes=tuple(notes),
            kept_whole=roles.kept_whole,
            protected=tuple(map(str, roles.protected)),
            held_out_rows=numbers[test] - (raw.first_held_out or 0),
            favourable=favourable,
            person=roles.person,
        )

    def _roles(self, frame: pd.DataFrame, schema: Schema, notes: list[str]) -> Roles:
        target = cells.find(self.target, list(frame), "dataset.target")
        if cells.fold(target) != cells.fold(self.target):
            notes.append(f"the target is {target!r}")
        named, person = schema.client_column, schema.person
        clients = named if named is None else self.find_clients(named, frame)
        person = person if person is None else cells.find(person, list(frame), "dataset.person")
        protected = self._columns(frame, "protected")
        others: dict[str, Sequence] = {
            "protected": protected,
            "drop": self._columns(frame, "drop"),
            "person": [person],
        }
        for setting, columns in others.items():
            require(
                target not in columns, f"dataset.{setting}", target, "that column is the target."
            )
        return Roles(target, protected, clients, person, schema.hold_out == "clients")

    def _outcome(
        self,
        frame: pd.DataFrame,
        roles: Roles,
        schema: Schema,
        read: TargetReader,
        notes: list[str],
    ) -> tuple[Outcome, int]:
        """With the index of the favourable class."""
        column, positive = frame[roles.target], _listed(self.positive)
        wanted = _listed(schema.favourable)
        if wanted and not positive and len(set(cells.each(column, cells.fold))) > 2:
            positive = wanted
        classes = (outcome := read(column, positive, notes)).classes
        guess = not positive and bool(roles.protected)
        advice = f"fairness over {len(classes)} classes needs the favourable one named."
        require(len(classes) <= 2 or not guess, "dataset.positive", "null", advice)
        return outcome, favourable_class(classes, roles.target, schema.favourable, guess, notes)

    def encode_rows(self, rows: Chosen, schema: Schema, estimator: Estimator | None) -> Encoded:
        frame, notes, dropped = rows.raw.frame, rows.notes, self._columns(rows.raw.frame, "drop")
        left_out = dict.fromkeys(dropped, "named in dataset.drop") | rows.unused
        if rows.roles.clients not in (None, rows.roles.target, *left_out) and self.features is None:
            reason = "it names the clients; list it in dataset.features to use it"
            left_out[str(rows.roles.clients)] = reason
        chosen = set(self._columns(frame, "features") or frame) - {rows.roles.target, *left_out}
        inputs = frame[[column for column in frame if column in chosen]]
        dates = [cells.find(name, list(frame), "dataset.dates") for name in _listed(schema.dates)]
        known = replace(self.declarations(frame), dates=dates)
        shown = inputs.iloc[rows.test]
        if schema.schema == "declared":
            require_declared(shown, known, dropped)
        estimate = partial(estimator, fingerprint=rows.fingerprint) if estimator else None
        fitted, useless = fit_encoding(shown, rows.units[rows.test], known, schema, estimate, notes)
        encoding = self.adjust_encoding(fitted)
        notes += encoding.unreadable(inputs.iloc[np.concatenate([rows.train, rows.test])])
        encode = encoding.as_indices if self.keeps_indices else encoding.transform
        train, test = (encode(inputs.iloc[some]) for some in (rows.train, rows.test))
        return Encoded(encoding, train, test, left_out | useless)

    def _columns(self, frame: pd.DataFrame, setting: str) -> list[str]:
        wanted, known = _listed(getattr(self, setting)), list(frame)
        wanted = self.protected_among(known) if setting == "protected" else wanted
        return [cells.find(name, known, f"dataset.{setting}") for name in wanted]

    def _by_column(self, frame: pd.DataFrame, setting: str) -> dict[str, Any]:
        known = list(frame)
        return {
            name if name in frame else cells.find(name, known, f"dataset.{setting}"): value
            for name, value in getattr(self, setting).items()
        }

    def declarations(self, frame: pd.DataFrame) -> Declarations:
        bounds, in_file = self._by_column(frame, "bounds"), frame.attrs.get("categories", {})
        in_file = {k: v for k, v in in_file.items() if k not in bounds and len(v) <= MOST_VALUES}
        return Declarations(
            bounds=bounds,
            categories=in_file | self._by_column(frame, "categories"),
            infers=not (self.published or self.synthetic),
            readers=self.readers,
            decimal={"point": ".", "comma": ",", None: None}[self.decimal],
            date_order=self.date_order,
            standardise_categories=self.standardise_categories,
        )

    def _groups(
        self, frame: pd.DataFrame, protected: list[str], test: np.ndarray, notes: list[str]
    ) -> tuple[tuple[str, ...], int, np.ndarray]:
        if not protected:
            return (), 0, np.zeros(len(frame), np.int64)
        declared, columns = self._by_column(frame, "categories"), []
        for name in protected:
            spelt = spellings(frame[name], notes, exact := declared.get(name, ()))
            columns.append(with_marks_as_missing(spelt, name, exact, notes))
        return read_groups(columns, test, _listed(self.privileged), notes)
