"""The settings that every dataset has, and the way from its raw table to a `Dataset`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.data.encoding.declaring import require_declared
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.fitting import MOST_VALUES, Declarations
from fl_dp.data.encoding.schema import Estimator, Schema, fit_encoding
from fl_dp.data.labels import (
    read_classes,
    read_groups,
    require_known_labels,
    spellings,
    with_marks_as_missing,
)
from fl_dp.data.outcomes import favourable_class
from fl_dp.data.reading import cells
from fl_dp.data.reading.copies import check_copies
from fl_dp.data.splitting.held_out import as_in_two_files, by_class, by_client, first_rows
from fl_dp.data.splitting.people import holders_of
from fl_dp.data.stages import Chosen, Encoded, Raw
from fl_dp.errors import require

Value = str | bool | int | float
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

    def load(self, schema: Schema | None = None, estimator: Estimator | None = None) -> Dataset:
        """Without an estimator, as without DP, a private schema is fitted like a held-out one."""
        raw, schema = self.read_all(), schema or Schema()
        frame, fingerprint = raw.frame, raw.fingerprint()
        notes = list(frame.attrs.get("notes", ()))
        target = cells.find(self.target, list(frame), "dataset.target")
        if cells.fold(target) != cells.fold(self.target):
            notes.append(f"the target is {target!r}")
        for setting in ("protected", "drop"):
            apart = target not in self._columns(frame, setting)
            require(apart, f"dataset.{setting}", target, "that column is the target.")
        labelled = cells.each(frame[target], cells.name) != ""
        require(labelled.any(), "dataset.target", target, "the column has no values.")
        if not labelled.all():
            notes.append(f"left out {np.sum(~labelled):,} row(s) with no {target}")
            frame = frame[labelled]
        numbers = raw.row_numbers()[labelled]
        if raw.first_held_out is not None:
            require_known_labels(frame[target], numbers >= raw.first_held_out)
        corrected: set[str] = set()
        positive, wanted = _listed(self.positive), _listed(schema.favourable)
        if wanted and not positive and len(set(cells.each(frame[target], cells.fold))) > 2:
            positive = wanted
        classes, labels = read_classes(frame[target], positive, notes, corrected)
        protected = self._columns(frame, "protected")
        guess = not positive and bool(protected)
        favourable = favourable_class(classes, target, schema.favourable, guess, notes)
        if favourable != POSITIVE and not wanted:
            corrected.add(target)

        named, person = schema.client_column, schema.person
        of_clients = named if named is None else self.find_clients(named, frame)
        person = person if person is None else cells.find(person, list(frame), "dataset.person")
        require(person != target, "dataset.person", person, "that column is the target.")
        whole = of_clients if schema.hold_out == "clients" else None
        holders = holders_of(frame, whole, person)
        if raw.first_held_out is not None:
            places = as_in_two_files(numbers >= raw.first_held_out, holders, self.split_seed)
        elif whole or person:
            places = by_client(holders, self.test_fraction, self.split_seed)
        else:
            places = self.held_out_places(frame, labels)
        held_out = places < 0
        screened = self.screen(frame, held_out)
        usable = self.usable(frame.drop(columns=list(screened)))
        train = first_rows(np.where(usable & ~held_out, places, np.inf), self.train_rows)
        test = first_rows(np.where(usable & held_out, -places, np.inf), self.test_rows)

        rows = raw._replace(frame=frame), fingerprint, train, test, holders
        features = self._columns(frame, "features")
        unused = {
            copy: f"it repeats the name {first}"
            for copy, first in frame.attrs.get("copies", {}).items()
            if copy not in features
        }
        unused |= {person: "it names the people"} if person and person != of_clients else {}
        encoded = self.encode_rows(
            Chosen(*rows, target, of_clients, screened | unused, notes, corrected),
            schema,
            estimator,
        )
        used = {target, of_clients, person, *protected, *encoded.encoding.columns}
        check_copies(frame, used, [*self._columns(frame, "drop"), *features])
        advice = f"fairness over {len(classes)} classes needs the favourable one named."
        require(len(classes) == 2 or positive or not protected, "dataset.positive", "null", advice)
        names, privileged, groups = self._groups(frame, test, notes, corrected)
        return Dataset(
            train=Split(encoded.train, labels[train], groups[train]),
            test=Split(encoded.test, labels[test], groups[test]),
            classes=classes,
            groups=names,
            privileged=privileged,
            encoding=encoded.encoding,
            cells=frame.iloc[train],
            held_out_cells=frame.iloc[test],
            fingerprint=fingerprint,
            left_out=encoded.left_out,
            notes=tuple(notes),
            kept_whole=whole,
            protected=tuple(map(str, protected)),
            held_out_rows=numbers[test] - (raw.first_held_out or 0),
            favourable=favourable,
            person=person,
            corrected=bool(corrected),
        )

    def encode_rows(self, rows: Chosen, schema: Schema, estimator: Estimator | None) -> Encoded:
        frame, notes, dropped = rows.raw.frame, rows.notes, self._columns(rows.raw.frame, "drop")
        left_out = dict.fromkeys(dropped, "named in dataset.drop") | rows.screened
        if rows.client_column not in (None, rows.target, *left_out) and self.features is None:
            reason = "it names the clients; list it in dataset.features to use it"
            left_out[str(rows.client_column)] = reason
        chosen = set(self._columns(frame, "features") or frame) - {rows.target, *left_out}
        inputs = frame[[column for column in frame if column in chosen]]
        dates = [cells.find(name, list(frame), "dataset.dates") for name in _listed(schema.dates)]
        known = replace(self.declarations(frame), dates=dates, corrected=rows.corrected)
        shown = inputs.iloc[rows.test]
        if schema.schema == "declared":
            require_declared(shown, known, dropped)
        estimate = partial(estimator, fingerprint=rows.fingerprint) if estimator else None
        fitted, useless = fit_encoding(
            shown, rows.holders[rows.test], known, schema, estimate, notes
        )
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
        self, frame: pd.DataFrame, test: np.ndarray, notes: list[str], corrected: set[str]
    ) -> tuple[tuple[str, ...], int, np.ndarray]:
        protected = self._columns(frame, "protected")
        if not protected:
            return (), 0, np.zeros(len(frame), np.int64)
        declared, columns = self._by_column(frame, "categories"), []
        for name in protected:
            spelt = spellings(frame[name], notes, exact := declared.get(name, ()))
            columns.append(with_marks_as_missing(spelt, name, exact, notes, corrected))
        return read_groups(columns, test, _listed(self.privileged), notes)
