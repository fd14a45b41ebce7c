"""A dataset, and the way from its raw table to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.bands import band_names, bands_of, in_bands
from fl_dp.data.columns import encoded_columns, inputs_of, roles_of
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.data.encoding.declaring import require_declared
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.fitting import Declarations
from fl_dp.data.encoding.schema import Estimator, Schema, fit_encoding
from fl_dp.data.encoding.sparse import Features
from fl_dp.data.labelling import (
    TargetReader,
    against_the_rest,
    event_column,
    favourable_of,
    groups_in,
    labelled_rows,
    outcome_of,
    strata_of,
)
from fl_dp.data.labels import (
    Outcome,
    read_classes,
)
from fl_dp.data.missing import marks_of
from fl_dp.data.quantities import as_number, read_quantity, scale_of, with_values
from fl_dp.data.reading import cells
from fl_dp.data.reading.copies import check_copies
from fl_dp.data.settings import DatasetSettings
from fl_dp.data.splitting.folds import folds_of
from fl_dp.data.splitting.held_out import (
    as_in_two_files,
    by_class,
    by_client,
    by_coins,
    first_rows,
    rows_by_coins,
)
from fl_dp.data.splitting.people import clients_in, units_of
from fl_dp.data.stages import Chosen, Encoded, Raw, Roles
from fl_dp.errors import require
from fl_dp.streams import Streams


@dataclass(frozen=True, kw_only=True)
class Source(DatasetSettings):
    """A dataset is a subclass with a `read` method."""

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

    def completed(self, raw: Raw, roles: Roles, notes: list[str]) -> Raw:
        """The table, with any cells that a person's other rows supply."""
        return raw

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
        """As `splitting` describes them."""
        return by_class(labels, self.test_fraction, self.split_seed)

    def adjust_encoding(self, encoding: Encoding) -> Encoding:
        return encoding

    def screen(self, frame: pd.DataFrame, held_out: np.ndarray) -> dict[str, str]:
        """Columns to leave out, with the reason. It may judge by `held_out` rows only."""
        return {}

    def usable(self, frame: pd.DataFrame) -> np.ndarray:
        """Which rows to keep, each judged by its own cells."""
        return np.ones(len(frame), bool)

    def training_rows(self, raw: Raw, folded: bool = False) -> int:
        """About how many of its rows train, whatever they hold."""
        if folded:
            return len(raw.frame)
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
        roles, by_coin = roles_of(self, raw.frame, schema, notes), schema.split == "coins"
        raw, marks = self.completed(raw, roles, notes), marks_of(self, raw, roles)
        raw = raw._replace(frame=cells.without_marks(raw.frame, marks))
        declared = self.by_column(raw.frame, "categories")
        # Whether the classes and groups, too, may come only from declarations and the estimator.
        numeric = read_target is read_quantity
        sealed = bool(by_coin and estimator and (numeric or read_target is read_classes))
        sites = len(set(clients_in(raw.frame[roles.clients]))) if roles.clients else 0
        labelled = labelled_rows(raw, roles.target, notes)
        outcome, event = None, event_column(raw.frame, roles, schema)
        if numeric:
            outcome = strata_of(self, raw.frame, roles.target, event, labelled, notes)
            labelled = outcome.labels >= 0
        elif not sealed:
            outcome = outcome_of(
                self, raw.frame[roles.target], labelled, declared, schema, read_target, notes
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

        if schema.folds:
            train = test = np.union1d(train, test)
        screened |= {event: "it says whether the event was seen"} if event else {}
        inputs, unused, known = self.inputs_among(frame, roles, schema, screened, bool(estimator))
        asked, known = (
            ([*inputs, roles.target], as_number(known, roles.target))
            if numeric
            else (inputs, known)
        )
        bands = bands_of(frame, roles.protected, test, declared, schema, sealed, notes)
        protected = in_bands(frame[roles.protected], bands)
        declared |= {name: band_names(cuts) for name, cuts in bands.items()}
        if schema.schema == "declared":
            require_declared(frame[asked].iloc[test], known, self.columns_named(frame, "drop"))
        estimate = None
        if estimator:
            shown = frame.iloc[test[~pd.Series(units[test]).duplicated().to_numpy()]]
            named = [*declared, *asked[len(inputs) :]]
            unnamed = [c for c in (roles.target, *roles.protected) if sealed and c not in named]
            estimate = estimator(shown[asked], shown[unnamed], known, fingerprint)
            declared = {**estimate.names, **declared}
        outcome = outcome or outcome_of(
            self, frame[roles.target], labelled, declared, schema, read_target, notes
        )
        outcome = against_the_rest(self, outcome, schema, notes)
        scale = None
        if numeric:
            scale = scale_of(frame[roles.target].iloc[test], units[test], known, schema, estimate)
            outcome = with_values(outcome, frame[roles.target], scale, bool(event), notes)
            estimate = estimate and estimate.without(roles.target)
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
            frame,
            used,
            [*self.columns_named(frame, "drop"), *self.columns_named(frame, "features")],
        )
        names, privileged, groups = groups_in(self, protected, test, declared, sealed, notes)

        folds = None
        if schema.folds:
            whole = (
                units_of(frame, roles.clients, roles.person) if schema.folds == "clients" else units
            )
            site = clients_in(frame[roles.clients]) if roles.clients else 0
            strata = site * len(outcome.classes) + outcome.labels
            folds = folds_of(schema.folds, strata[train], whole[train], self.split_seed)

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
            encoding=encoded.encoding.with_marks(
                marks, [*roles.protected, *encoded_columns(frame, schema)]
            ),
            cells=frame.iloc[train],
            held_out_cells=frame.iloc[test],
            fingerprint=fingerprint,
            left_out=unused | encoded.left_out,
            favourable=POSITIVE
            if outcome.values is not None
            else favourable_of(self, outcome.classes, roles, schema, notes),
            notes=tuple(notes),
            kept_whole=roles.kept_whole,
            protected=tuple(map(str, roles.protected)),
            held_out_rows=numbers[test] - (raw.first_held_out or 0),
            person=roles.person,
            target=str(roles.target),
            coins=generator.random(units.max() + 1)[units[train]] if by_coin else None,
            named_positive=self.positive is not None or schema.favourable is not None,
            scale=scale,
            bands=bands,
            client_column=roles.clients,
            sites=sites,
            folds=folds,
        )

    def _sides(self, raw: Raw) -> tuple[float, float]:
        """The expected numbers of training and held-out rows."""
        rows, held_out = len(raw.frame), len(raw.frame) * self.test_fraction
        if raw.first_held_out is not None:
            held_out = float(np.sum(raw.row_numbers() >= raw.first_held_out))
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

    def inputs_among(
        self,
        frame: pd.DataFrame,
        roles: Roles,
        schema: Schema,
        screened: dict[str, str],
        private: bool,
    ) -> tuple[list[str], dict[str, str], Declarations]:
        return inputs_of(self, frame, roles, schema, screened, private)

    def encode_rows(self, rows: Chosen, schema: Schema) -> Encoded:
        inputs, notes = rows.raw.frame[rows.inputs], rows.notes
        shown = inputs.iloc[rows.test], rows.units[rows.test]
        fitted, useless = fit_encoding(*shown, rows.known, schema, rows.estimate, notes)
        encoding = self.adjust_encoding(fitted)
        used = inputs.iloc[np.concatenate([rows.train, rows.test])]
        if rows.estimate:
            encoding.require_readable(used)
        notes += encoding.unreadable(used)
        if rows.estimate and (pooled := encoding.with_other_values(used)):
            notes.append(
                f"rare values count as unseen, unless dataset.categories has them: {pooled}"
            )
        encode = (
            encoding.as_indices if self.keeps_indices and encoding.features else encoding.transform
        )
        train, test = (encode(inputs.iloc[some]) for some in (rows.train, rows.test))
        return Encoded(encoding, train, test, useless)
