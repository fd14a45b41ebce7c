"""A dataset, and the way from its raw table to a `Dataset`: split it, find a schema, apply that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from fl_dp.data.columns import Inputs, inputs_of, prepare
from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.embedding import image_folder, lacks_image
from fl_dp.data.encoding.features import Encoding
from fl_dp.data.encoding.schema import Estimator, Schema
from fl_dp.data.entry import with_days_between
from fl_dp.data.finding import find_schema, fit_on_held_out, note_odd_cells
from fl_dp.data.labels import ReadTarget, read_classes, reader_for
from fl_dp.data.names import text_counts
from fl_dp.data.reading import cells
from fl_dp.data.settings import DatasetSettings, listed
from fl_dp.data.splitting.held_out import by_class
from fl_dp.data.splitting.sides import expected_sizes, folds_in, split_by_coins, split_by_labels
from fl_dp.data.stages import Evidence, Prepared, Raw, Sides
from fl_dp.data.targets import has_value
from fl_dp.errors import require
from fl_dp.streams import Streams


@dataclass(frozen=True, kw_only=True)
class Source(DatasetSettings):
    """A dataset is a subclass with a `read` method. The other methods are the steps of `load`."""

    def read(self) -> pd.DataFrame:
        """Return the raw table, with a distinct name for each column."""
        raise NotImplementedError

    def load(
        self,
        schema: Schema | None = None,
        estimator: Estimator | None = None,
        read_target: ReadTarget = read_classes,
        raw: Raw | None = None,
        coins: Streams | None = None,
    ) -> Dataset:
        """Split the table, find its schema, and apply that to the rows.

        With `dataset.split=coins`, an estimator and a built-in task, the table is sealed, and the
        result can be released: no row decides anything but its own features, target, group and
        side, except through the estimator's noise.
        """
        raw, schema = raw or self.read_all(), schema or Schema()
        reader = reader_for(read_target)
        by_coins = schema.split == "coins"
        sealed = by_coins and estimator is not None and reader.can_be_sealed
        fingerprint = raw.fingerprint()
        table = self.prepared(raw, schema, sealed)
        sites = _count_sites(table)
        _note_unlabelled(table)
        draft = reader.draft(table)
        row_numbers = raw.row_numbers()

        if by_coins:
            generator = (coins or Streams(self.split_seed)).generator(f"split {fingerprint}")
            sides = split_by_coins(self, table, generator)
        else:  # the rows without a label are gone before any place is drawn
            assert draft
            labels = draft.read(table.frame).labels
            kept = labels >= 0
            table = replace(table, raw=table.raw.rows(kept))
            draft, row_numbers = draft.rows(kept), row_numbers[kept]
            sides = split_by_labels(self, table, labels[kept], row_numbers)

        table_schema, sides = find_schema(self, table, sides, reader, draft, estimator, fingerprint)
        data = table_schema.apply(table, sides.train, sides.test, sides.usable)
        return replace(
            data,
            train=_without_empty_mask(data.train),
            test=_without_empty_mask(data.test),
            fingerprint=fingerprint,
            held_out_rows=row_numbers[sides.test] - (raw.first_held_out or 0),
            coins=None if sides.coins is None else sides.coins[sides.train],
            sites=sites,
            folds=folds_in(table, sides, data),
        )

    def read_with_inputs(self) -> Raw:
        """Read one file or table, with any inputs and marks that are not among its cells."""
        return Raw(self.read())

    def read_all(self) -> Raw:
        """Read all the rows, including those of a second file that is held out."""
        return self.read_with_inputs()

    def prepared(self, raw: Raw, schema: Schema, sealed: bool = False) -> Prepared:
        """Give the columns their roles, complete the cells, and clear the marks of missing ones."""
        table = prepare(self, raw, schema, sealed)
        raw = self.completed(table)
        frame = cells.without_marks(raw.frame, table.marks)
        if schema.enters_by_date:
            frame = with_days_between(table, frame)
        if sealed:
            frame = _without_lost_images(table, frame)
        return replace(table, raw=raw._replace(frame=frame))

    def completed(self, table: Prepared) -> Raw:
        """Check the cells as they were read, and fill in any that a person's other rows supply."""
        return table.raw

    def held_out_places(self, frame: pd.DataFrame, labels: np.ndarray) -> np.ndarray:
        """Return each row's place in a stratified split, as `splitting.held_out` describes it."""
        return by_class(labels, self.test_fraction, self.split_seed)

    def screen(self, frame: pd.DataFrame, held_out: np.ndarray) -> dict[str, str]:
        """Return columns to leave out, with the reason. It may judge by `held_out` rows only."""
        return {}

    def usable(self, frame: pd.DataFrame) -> np.ndarray:
        """Whether to keep each row, judged by its own cells."""
        return np.ones(len(frame), bool)

    def find_inputs(self, table: Prepared, screened: dict[str, str], private: bool) -> Inputs:
        """Choose the columns that may become features. With `private`, an estimator reads them."""
        return inputs_of(table, screened, private)

    def find_encoding(
        self, table: Prepared, columns: list[str], sides: Sides, evidence: Evidence
    ) -> tuple[Encoding, dict[str, str]]:
        """Return the encoding of these columns, and those that it leaves out, with the reason."""
        encoding, left_out = fit_on_held_out(table, columns, evidence)
        encoding = self.adjust_encoding(encoding)
        note_odd_cells(table, encoding, sides, evidence.estimate is not None)
        return encoding, left_out

    def adjust_encoding(self, encoding: Encoding) -> Encoding:
        """Change the fitted encoding, as a published preparation of the dataset may require."""
        return encoding

    def training_rows(self, raw: Raw, folded: bool = False) -> int:
        """Return about how many of the rows will train. It does not depend on their cells."""
        if folded:
            return len(raw.frame)
        training, _ = expected_sizes(raw, self.test_fraction)
        return min(round(training), self.train_rows or len(raw.frame))

    def require_own_split(self) -> None:
        """Refuse `dataset.test_fraction`, for a dataset that comes with a split."""
        advice = "this dataset has its own split; dataset.test_rows takes fewer of its rows."
        usual = self.test_fraction == Source.test_fraction
        require(usual, "dataset.test_fraction", self.test_fraction, advice)

    @classmethod
    def client_column_in(cls, settings: Mapping[str, Any]) -> str | None:
        """Return the column of the dataset's own clients, if it has any under these settings."""
        return None

    @property
    def privacy_leak(self) -> str:
        """How the dataset's preparation reads training rows without noise, if it does."""
        return ""


def _without_lost_images(table: Prepared, frame: pd.DataFrame) -> pd.DataFrame:
    """Empty each cell whose image is not there, which would otherwise stop the encoder."""
    folder = image_folder(table.settings.path)
    for setting in listed(table.schema.images):
        name = cells.find(setting, list(frame), "dataset.images")
        lost = cells.each(frame[name], lambda cell: lacks_image(cell, folder), bool)
        if lost.any():
            example = cells.text(frame[name][lost].iloc[0])
            table.notes.append(
                f"{name}: {lost.sum():,} image(s), such as {example!r}, are missing, and count as "
                "empty cells"
            )
            frame = frame.assign(**{name: cells.cleared(frame[name], lost)})
    return frame


def _count_sites(table: Prepared) -> int:
    clients = table.roles.clients
    return len(set(map(cells.fold, text_counts(table.frame[clients])))) if clients else 0


def _note_unlabelled(table: Prepared) -> None:
    target = table.roles.target
    labelled = has_value(table.frame[target])
    if not labelled.any():
        table.doubt(f"dataset.target={target}: the column has no values.")
    if not labelled.all():
        table.notes.append(f"left out {np.sum(~labelled):,} row(s) with no {target}")


def _without_empty_mask(split: Split) -> Split:
    return split if split.blank is None or split.blank.any() else replace(split, blank=None)
