"""The settings that every dataset has, and the way from its raw table to a `Dataset`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.declaring import require_declared
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.fitting import IDENTIFIER, MOST_VALUES, Declarations
from fl_dp.data.encoding.schema import Estimator, Schema, fit_encoding
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.known_labels import known_classes, known_groups
from fl_dp.data.labels import (
    Outcome,
    read_classes,
    read_groups,
    require_known_labels,
    spellings,
    with_marks_as_missing,
)
from fl_dp.data.outcomes import favourable_class
from fl_dp.data.reading import cells
from fl_dp.data.reading.copies import check_copies
from fl_dp.data.reading.meanings import names_a_person
from fl_dp.data.splitting.held_out import (
    as_in_two_files,
    by_class,
    by_client,
    by_coins,
    first_rows,
    rows_by_coins,
)
from fl_dp.data.splitting.people import units_of
from fl_dp.data.stages import Chosen, Encoded, Raw, Roles
from fl_dp.errors import require
from fl_dp.streams import Streams

Value = str | bool | int | float
TargetReader = Callable[[pd.Series, Sequence[object], list[str]], Outcome]
Values = tuple[Value, ...] | Value | None


def _listed(values: Values) -> tuple[Value, ...]:
    return values if isinstance(values, tuple) else () if values is None else (values,)


def _labelled(raw: Raw, target: str, notes: list[str]) -> np.ndarray:
    """Whether each row has a target."""
    labelled = cells.each(raw.frame[target], cells.name) != ""
    require(labelled.any(), "dataset.target", target, "the column has no values.")
    if not labelled.all():
        notes.append(f"left out {np.sum(~labelled):,} row(s) with no {target}")
    if raw.first_held_out is not None:
        require_known_labels(
            raw.frame[target][labelled], raw.row_numbers()[labelled] >= raw.first_held_out
        )
    return labelled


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

    def training_rows(self, raw: Raw) -> int:
        """About how many of its rows train, whatever they hold."""
        return min(round(self._sides(raw)[0]), self.train_rows or len(raw.frame))

    def load(
        self,
        schema: Schema | None = None,
        estimator: Estimator | None = None,
        read_target: TargetReader = read_classes,
        raw: Raw | None = None,
        coins: Streams | None = None,
    ) -> Dataset:
        """Split, label and encode the table.

        With `dataset.split=coins` and an estimator, the result can be released: no row decides
        anything but its own features, label and side, except through the estimator's noise.
        """
        raw, schema = raw or self.read_all(), schema or Schema()
        fingerprint, notes = raw.fingerprint(), list(raw.frame.attrs.get("notes", ()))
        roles, by_coin = self._roles(raw.frame, schema, notes), schema.split == "coins"
        declared = self._by_column(raw.frame, "categories")
        # Whether the classes and groups, too, may come only from declarations and the estimator.
        sealed = bool(by_coin and estimator and read_target is read_classes)
        labelled = _labelled(raw, roles.target, notes)
        outcome = None
        if not sealed:
            outcome = self._outcome(
                raw.frame[roles.target], labelled, declared, schema, read_target, notes
            )
            labelled = outcome.labels >= 0
        numbers = raw.row_numbers()
        if outcome and not by_coin:  # with coins, a row's place must not depend on the others
            raw, numbers, outcome = raw.rows(labelled), numbers[labelled], outcome.rows(labelled)
        frame = raw.frame
        units = units_of(frame, roles.kept_whole, roles.person)
        generator = (coins or Streams(self.split_seed)).generator(f"split {fingerprint}")
        places = self._places(raw, numbers, units, roles, None if by_coin else outcome, generator)
        screened = self.screen(frame, places < 0)
        usable = self.usable(frame.drop(columns=list(screened)))
        train, test = self._rows(raw, places if by_coin else places * usable, by_coin)

        inputs, unused, known = self._inputs(frame, roles, schema, screened, bool(estimator))
        if schema.schema == "declared":
            require_declared(frame[inputs].iloc[test], known, self._columns(frame, "drop"))
        estimate = None
        if estimator:
            shown = frame.iloc[test[~pd.Series(units[test]).duplicated().to_numpy()]]
            unnamed = [c for c in (roles.target, *roles.protected) if sealed and c not in declared]
            estimate = estimator(shown[inputs], shown[unnamed], known, fingerprint)
            declared = {**estimate.names, **declared}
        outcome = outcome or self._outcome(
            frame[roles.target], labelled, declared, schema, read_target, notes
        )
        usable = usable & (outcome.labels >= 0)
        train, test = train if sealed else train[usable[train]], test[usable[test]]
        require(
            len(test), "dataset.test_fraction", self.test_fraction, "no usable row is held out."
        )

        encoded = self.encode_rows(
            Chosen(raw, train, test, units, roles, inputs, known, estimate, notes), schema
        )
        used = {*roles.columns, *encoded.encoding.columns}
        check_copies(
            frame, used, [*self._columns(frame, "drop"), *self._columns(frame, "features")]
        )
        names, privileged, groups = self._groups(
            frame, roles.protected, test, declared, sealed, notes
        )

        def split(rows: np.ndarray, features: Features) -> Split:
            _, labels, values = outcome.rows(rows)
            blank = None if usable[rows].all() else ~usable[rows]
            return Split(features, labels.clip(min=0), groups[rows], values, blank)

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
            left_out=unused | encoded.left_out,
            favourable=self._favourable(outcome.classes, roles, schema, notes),
            notes=tuple(notes),
            kept_whole=roles.kept_whole,
            protected=tuple(map(str, roles.protected)),
            held_out_rows=numbers[test] - (raw.first_held_out or 0),
            person=roles.person,
            target=str(roles.target),
            coins=generator.random(units.max() + 1)[units[train]] if by_coin else None,
        )

    def _sides(self, raw: Raw) -> tuple[float, float]:
        """The expected numbers of training and held-out rows."""
        rows, held_out = len(raw.frame), len(raw.frame) * self.test_fraction
        if raw.first_held_out is not None:
            held_out = np.count_nonzero(raw.row_numbers() >= raw.first_held_out)
        return rows - held_out, held_out

    def _places(
        self,
        raw: Raw,
        numbers: np.ndarray,
        units: np.ndarray,
        roles: Roles,
        outcome: Outcome | None,
        generator: np.random.Generator,
    ) -> np.ndarray:
        """As `splitting.held_out` describes them. Without an outcome, by each unit's own coin."""
        if raw.first_held_out is not None:
            places = as_in_two_files(numbers >= raw.first_held_out, units, self.split_seed)
            return places if outcome else by_coins(units, places < 0, generator)
        if not outcome:
            return by_coins(units, self.test_fraction, generator)
        if roles.kept_whole or roles.person:
            return by_client(units, self.test_fraction, self.split_seed)
        return self.held_out_places(raw.frame, outcome.labels)

    def _rows(self, raw: Raw, places: np.ndarray, by_coin: bool) -> list[np.ndarray]:
        """The training rows and the held-out ones, within `train_rows` and `test_rows`."""
        sides = zip(
            (places, -places), self._sides(raw), (self.train_rows, self.test_rows), strict=True
        )
        if by_coin:
            return [rows_by_coins(*side) for side in sides]
        return [first_rows(np.where(own > 0, own, np.inf), most) for own, _, most in sides]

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
        column: pd.Series,
        labelled: np.ndarray,
        declared: Mapping[str, Sequence[object]],
        schema: Schema,
        read: TargetReader,
        notes: list[str],
    ) -> Outcome:
        """For all the rows. One that has no usable target gets the label -1."""
        positive, names = _listed(self.positive), declared.get(column.name)
        values = set(
            cells.each(column[labelled] if names is None else pd.Series(names), cells.fold)
        )
        if not positive and len(values) > 2:
            positive = _listed(schema.favourable)
        if names is None or read is not read_classes:
            return read(column[labelled], positive, notes).among(labelled)
        if cells.fold(column.name) not in map(cells.fold, self.categories):
            for each in positive:  # it counts as declared, unless it is mistyped
                cells.find(
                    each, list(set(cells.each(column, cells.text))), "dataset.positive", "class"
                )
            names = [*names, *(each for each in positive if cells.fold(each) not in values)]
        return known_classes(column, names, positive, notes)

    def _favourable(
        self, classes: Sequence[str], roles: Roles, schema: Schema, notes: list[str]
    ) -> int:
        guess = self.positive is None and bool(roles.protected)
        named = not guess or schema.favourable is not None
        advice = f"fairness over {len(classes)} classes needs the favourable one named."
        require(len(classes) <= 2 or named, "dataset.positive", "null", advice)
        return favourable_class(classes, roles.target, schema.favourable, guess, notes)

    def _inputs(
        self,
        frame: pd.DataFrame,
        roles: Roles,
        schema: Schema,
        screened: dict[str, str],
        private: bool,
    ) -> tuple[list[str], dict[str, str], Declarations]:
        """The columns that may become features; the others, with the reason; and what is declared."""
        dates = [cells.find(name, list(frame), "dataset.dates") for name in _listed(schema.dates)]
        known, listed = (
            replace(self.declarations(frame), dates=dates),
            frame.attrs.get("categories", {}),
        )
        listed = {
            k: v for k, v in listed.items() if not known.declares(k) and len(v) <= MOST_VALUES
        }
        if private or schema.schema == "declared":  # a file's own list is data, and no declaration
            known = replace(known, codes=list(listed))
        else:
            known = replace(known, categories={**listed, **known.categories})
        features = self._columns(frame, "features")
        left_out = dict.fromkeys(self._columns(frame, "drop"), "named in dataset.drop")
        left_out |= screened | roles.no_features(frame, features)
        if roles.clients not in (None, roles.target, *left_out) and self.features is None:
            left_out[str(roles.clients)] = (
                "it names the clients; list it in dataset.features to use it"
            )
        chosen = [
            c for c in frame if c in (features or frame) and c not in (roles.target, *left_out)
        ]
        people = [c for c in chosen if known.infers and not known.declares(c) and names_a_person(c)]
        return (
            [c for c in chosen if c not in people],
            left_out | dict.fromkeys(people, IDENTIFIER),
            known,
        )

    def encode_rows(self, rows: Chosen, schema: Schema) -> Encoded:
        inputs, notes = rows.raw.frame[rows.inputs], rows.notes
        shown = inputs.iloc[rows.test], rows.units[rows.test]
        fitted, useless = fit_encoding(*shown, rows.known, schema, rows.estimate, notes)
        encoding = self.adjust_encoding(fitted)
        used = inputs.iloc[np.concatenate([rows.train, rows.test])]
        if rows.estimate:
            encoding.require_readable(used)
        notes += encoding.unreadable(used)
        encode = encoding.as_indices if self.keeps_indices else encoding.transform
        return Encoded(
            encoding, *(encode(inputs.iloc[some]) for some in (rows.train, rows.test)), useless
        )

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
        return Declarations(
            bounds=self._by_column(frame, "bounds"),
            categories=self._by_column(frame, "categories"),
            infers=not (self.published or self.synthetic),
            readers=self.readers,
            decimal={"point": ".", "comma": ",", None: None}[self.decimal],
            date_order=self.date_order,
            standardise_categories=self.standardise_categories,
        )

    def _groups(
        self,
        frame: pd.DataFrame,
        protected: list[str],
        test: np.ndarray,
        declared: Mapping[str, Any],
        sealed: bool,
        notes: list[str],
    ) -> tuple[tuple[str, ...], int, np.ndarray]:
        if not protected:
            return (), 0, np.zeros(len(frame), np.int64)
        if sealed:
            own = [frame[name] for name in protected], [declared[name] for name in protected]
            return known_groups(*own, _listed(self.privileged), notes)
        columns = []
        for name in protected:
            spelt = spellings(frame[name], notes, exact := declared.get(name, ()))
            columns.append(with_marks_as_missing(spelt, name, exact, notes))
        return read_groups(columns, test, _listed(self.privileged), notes)
