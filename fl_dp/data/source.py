"""The settings that every dataset has, and the way from its raw table to a `Dataset`."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd

from fl_dp.data import cells
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.declaring import require_declared
from fl_dp.data.fitting import Declarations
from fl_dp.data.labels import read_classes, read_groups, spellings
from fl_dp.data.schema import Estimator, Schema, fit_encoding
from fl_dp.data.splitting import by_class, by_client, first_rows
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
    positive: Value | None = None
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

    def read(self) -> pd.DataFrame:
        """The raw table, with a distinct name for each column."""
        raise NotImplementedError

    def screen(self, frame: pd.DataFrame, held_out: np.ndarray) -> dict[str, str]:
        """Columns to leave out, with the reason. It may judge by `held_out` rows only."""
        return {}

    def usable(self, frame: pd.DataFrame) -> np.ndarray:
        """Which rows to keep, each judged by its own cells."""
        return np.ones(len(frame), bool)

    def load(self, schema: Schema | None = None, estimator: Estimator | None = None) -> Dataset:
        """Without an estimator, as without DP, a private schema is fitted like a held-out one."""
        frame, schema = self.read(), schema or Schema()
        fingerprint = _fingerprint(frame)
        notes = list(frame.attrs.get("notes", ()))
        target = cells.find(self.target, list(frame), "dataset.target")
        for setting in ("protected", "drop"):
            apart = target not in self._columns(frame, setting)
            require(apart, f"dataset.{setting}", target, "that column is the target.")
        labelled = cells.each(frame[target], cells.name) != ""
        require(labelled.any(), "dataset.target", target, "the column has no values.")
        if not labelled.all():
            notes.append(f"left out {np.sum(~labelled):,} row(s) with no {target}")
            frame = frame[labelled]
        classes, labels = read_classes(frame[target], self.positive, notes)

        named = schema.client_column
        of_clients = named if named is None else cells.find(named, list(frame), "partition.column")
        holders = np.arange(len(frame))  # whose each row is: its own, or its client's
        if schema.hold_out == "clients":
            holders = pd.factorize(cells.each(frame[of_clients], cells.fold), sort=True)[0]
            places = by_client(holders, self.test_fraction, self.split_seed)
        else:
            places = by_class(labels, self.test_fraction, self.split_seed)
        held_out = places < 0
        screened = self.screen(frame, held_out)
        usable = self.usable(frame.drop(columns=list(screened)))
        train = first_rows(np.where(usable & ~held_out, places, np.inf), self.train_rows)
        test = first_rows(np.where(usable & held_out, -places, np.inf), self.test_rows)

        left_out = dict.fromkeys(self._columns(frame, "drop"), "named in dataset.drop") | screened
        if of_clients not in (None, target, *left_out) and self.features is None:
            left_out[str(of_clients)] = (
                "it names the clients; list it in dataset.features to use it"
            )
        chosen = set(self._columns(frame, "features") or frame) - {target, *left_out}
        inputs = frame[[column for column in frame if column in chosen]]
        known, shown = self.declarations(frame), inputs.iloc[test]
        if schema.schema == "declared":
            require_declared(shown, known, self._columns(frame, "drop"))
        estimate = partial(estimator, fingerprint=fingerprint) if estimator else None
        encoding, useless = fit_encoding(shown, holders[test], known, schema, estimate, notes)
        notes += encoding.unreadable(inputs.iloc[np.concatenate([train, test])])
        names, privileged, groups = self._groups(frame, classes, test, notes)
        train_split, test_split = (
            Split(encoding.transform(inputs.iloc[rows]), labels[rows], groups[rows])
            for rows in (train, test)
        )
        return Dataset(
            train=train_split,
            test=test_split,
            classes=classes,
            groups=names,
            privileged=privileged,
            encoding=encoding,
            cells=frame.iloc[train],
            held_out_cells=frame.iloc[test],
            fingerprint=fingerprint,
            left_out=left_out | useless,
            notes=tuple(notes),
            kept_whole=of_clients if schema.hold_out == "clients" else None,
            protected=tuple(map(str, self._columns(frame, "protected"))),
        )

    def _columns(self, frame: pd.DataFrame, setting: str) -> list[str]:
        wanted, known = _listed(getattr(self, setting)), list(frame)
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
            readers=self.readers,
            decimal={"point": ".", "comma": ",", None: None}[self.decimal],
            date_order=self.date_order,
            standardise_categories=self.standardise_categories,
        )

    def _groups(
        self, frame: pd.DataFrame, classes: tuple[str, ...], test: np.ndarray, notes: list[str]
    ) -> tuple[tuple[str, ...], int, np.ndarray]:
        protected = self._columns(frame, "protected")
        if not protected:
            return (), 0, np.zeros(len(frame), np.int64)
        advice = f"fairness over {len(classes)} classes needs the favourable one named."
        require(len(classes) == 2 or self.positive is not None, "dataset.positive", "null", advice)
        declared = self._by_column(frame, "categories")
        columns = [spellings(frame[name], notes, declared.get(name, ())) for name in protected]
        return read_groups(columns, test, _listed(self.privileged), notes)


def _fingerprint(frame: pd.DataFrame) -> str:
    digest = hashlib.sha256(repr(list(frame.columns)).encode())
    for _, column in frame.items():
        hashable = column.map(repr) if column.dtype == object else column
        rows: Any = slice(None)
        if isinstance(column.dtype, pd.StringDtype):  # the same hashes, many times faster
            rows, distinct = pd.factorize(column, use_na_sentinel=False)
            hashable = pd.Series(distinct)
        digest.update(pd.util.hash_pandas_object(hashable, index=False).to_numpy()[rows])
    return digest.hexdigest()[:16]
