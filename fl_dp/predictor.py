"""`load_model`, and the predictor that it gives: a stored model that takes raw rows."""

import math
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import softmax

from fl_dp.config.parsing.python import Settings, as_array, tracking_from
from fl_dp.data.encoding import misfits
from fl_dp.data.encoding.features import lacking
from fl_dp.data.encoding.sparse import Features, in_pieces
from fl_dp.data.groups import Groups
from fl_dp.data.reading import cells
from fl_dp.data.reading.files import Reading, read_table
from fl_dp.data.reading.headers import with_named_index
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import predict, predict_by_group
from fl_dp.models.losses import CROSS_ENTROPY, HINGE
from fl_dp.reporting.runs.results import id_of
from fl_dp.runner.model_files import StoredModel
from fl_dp.tracking.models import Stored, read_folder, read_model
from fl_dp.tracking.store import Store

if TYPE_CHECKING:
    from torch import nn

# A table's rows or its file; or arrays' inputs, alone or as {"inputs": ..., "groups": ...}.
Rows: TypeAlias = pd.DataFrame | str | os.PathLike | np.ndarray | Mapping[str, Any]
_ADVICE = "Mend them, or score them as they are with load_model(..., check=False)."


@dataclass(frozen=True, repr=False)
class Predictor:
    """A trained model that takes raw rows. `fl_dp.load_model` gives one."""

    _model: StoredModel
    _refuses_misfits: bool = True

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes that it predicts. It is empty if the target is no class."""
        return self._model.classes if self._model.task.has_classes else ()

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that `predict` needs."""
        protected = self._model.groups.columns if self._model.groups else ()
        return tuple(dict.fromkeys([*self._model.encoding.columns, *protected]))

    @property
    def privacy(self) -> dict[str, Any]:
        """Its `epsilon`, `delta`, `unit`, `trust`, `guarantee` and `noise`, as far as known."""
        return self._model.privacy

    @property
    def epsilon(self) -> float:
        """The ε that its run spent: infinity without DP, and NaN if the record is missing."""
        spent = self.privacy.get("epsilon", math.nan)
        return math.inf if spent is None else spent

    def module(self) -> "nn.Module":
        """Build a PyTorch module with the trained weights. It takes what `encode` gives."""
        from fl_dp.models.adapters import as_written

        return as_written(self._model.fitted.module())

    def __repr__(self) -> str:
        block = self._model.encoding.block
        inputs = f"arrays of {block.shape}" if block else f"{len(self.columns):,} columns"
        gives = self._model.task.gives
        if self.classes:
            two = len(self.classes) == 2
            gives = " or ".join(self.classes) if two else f"{len(self.classes):,} classes"
        return f"<Predictor: {inputs} to {gives}, {self._privacy_in_words()}>"

    def _privacy_in_words(self) -> str:
        if self.epsilon == math.inf:
            return "no DP"
        spent = "ε = unknown" if math.isnan(self.epsilon) else f"ε = {self.epsilon:.3g}"
        marks = [self.privacy.get(key) for key in ("guarantee", "unit")]
        caveats = [mark for mark in marks if mark in ("nominal", "simulated", "person", "client")]
        return f"{spent} ({', '.join(caveats)})" if caveats else spent

    def predict(self, rows: Rows, seed: int | None = None) -> np.ndarray:
        """Predict each raw row's class, its quantity, or its risk by the last horizon.

        Thresholds by group leave some rows to chance, which `seed` makes repeatable.
        """
        task, groups = self._model.task, self._model.groups
        chosen = {name: np.array([value]) for name, value in self._model.decision.items()}
        if groups:
            row_groups = self._groups_of(rows, groups)
            scores = self._score(rows)[None]
            coins = np.random.default_rng(seed).random(len(row_groups))
            predictions = predict_by_group(scores, chosen, groups.names, row_groups, coins)
        else:
            scores = self._score(rows)[None]
            predictions = predict(scores, chosen) if chosen else task.predict(scores)
        return task.decode(predictions[0], self.classes)

    def _require_columns(self, rows: pd.DataFrame) -> None:
        """Refuse rows that lack several columns, and name them all. One gets its advice later."""
        present = set(map(cells.fold, rows))
        missing = [column for column in self.columns if cells.fold(column) not in present]
        if len(missing) > 1:
            raise FlDpError(lacking(missing))

    def _groups_of(self, rows: Rows, groups: Groups) -> np.ndarray:
        """Find each row's index among the groups that have thresholds, or -1."""
        encoding, columns = self._model.encoding, list(groups.columns)
        table = _other_arrays(rows) if encoding.block else self._table(rows)
        self._require_columns(table)
        table = cells.without_marks(table, encoding.missing)
        if not columns:
            raise FlDpError(
                "This model has thresholds by group, and its dataset's own `load` did not say "
                "which columns make them. Use predict_proba, or set `Dataset.protected` there."
            )
        headers = {cells.fold(column): column for column in table} | {str(c): c for c in table}
        matched = [headers.get(column, headers.get(cells.fold(column))) for column in columns]
        if None in matched:
            raise FlDpError(
                "This model has thresholds by group, so predict needs the protected column "
                f"{columns[matched.index(None)]!r}, for every row. predict_proba does not apply "
                "them."
            )
        row_groups = groups.read(table[matched].set_axis(columns, axis=1))
        if unknown := np.count_nonzero(row_groups < 0):
            message = (
                f"{unknown:,} row(s) are of no group that has thresholds, and get the usual one."
            )
            warnings.warn(message, stacklevel=3)
        return row_groups

    def predict_proba(self, rows: Rows) -> np.ndarray:
        """Return each raw row's probabilities, as (rows, classes) in the order of `classes`."""
        if self._model.loss != CROSS_ENTROPY:
            what = "model=svm" if self._model.loss == HINGE else "This model's task"
            other = "predict_risk" if self._model.task.last_horizon else "predict"
            raise FlDpError(f"{what} gives no probabilities; use {other}.")
        return softmax(self._score(rows), axis=1)

    def predict_risk(self, rows: Rows) -> pd.DataFrame:
        """Return a survival model's chance of the event, for each raw row and by several times.

        The times head the columns, and the horizons are among them.
        """
        if not self._model.task.last_horizon:
            raise FlDpError(
                "predict_risk is for dataset.task=survival; use predict_proba or predict."
            )
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(self._model.task.risks_by_time(self._score(rows)), index)

    def marks(self, rows: Rows) -> pd.Series:
        """Say what is odd about each row of a table, such as a number outside the model's range.

        An ordinary row gets an empty text. This never refuses rows for not fitting.
        """
        table = self._table(rows)
        encoding = misfits.in_shown_notation(self._model.encoding, table)
        marks = misfits.examine(encoding, table, self._model.card).marks
        return pd.Series(marks, rows.index if isinstance(rows, pd.DataFrame) else None, "str")

    def encode(self, rows: Rows) -> np.ndarray:
        """Turn raw rows into the module's inputs."""
        return np.asarray(self._features(rows)).reshape(-1, *self._model.fitted.shape)

    def _score(self, rows: Rows) -> np.ndarray:
        pieces = in_pieces(self._features(rows))
        return np.concatenate([self._model.fitted.scores(piece) for piece in pieces])

    def _features(self, rows: Rows) -> Features:
        if not self._model.encoding.block:
            table = self._table(rows)
            encoding = misfits.in_shown_notation(self._model.encoding, table)
            findings = misfits.examine(encoding, table, self._model.card)
            if findings.misfits and self._refuses_misfits:
                raise FlDpError(misfits.refusal(findings.misfits, _ADVICE))
            if notes := [*findings.misfits, *findings.notes]:
                warnings.warn(f"Of {len(table):,} row(s): {'; '.join(notes)}.", stacklevel=4)
            folder = Path(rows).parent if isinstance(rows, str | os.PathLike) else Path()
            return encoding.compactly(table, folder)
        features = self._model.encoding.of_array(_inputs(rows))
        if not np.isfinite(features).all():
            raise FlDpError("The inputs hold NaN or infinity.")
        return features

    def _table(self, rows: Rows) -> pd.DataFrame:
        """Return the rows as a table. A file is read as training reads one."""
        if isinstance(rows, pd.DataFrame):
            return with_named_index(rows)
        if not isinstance(rows, str | os.PathLike) or not self.columns:
            raise FlDpError(
                "Give the rows as a DataFrame or a file's path; for one row, pd.DataFrame([row])."
            )
        marks = {cells.fold(name): marks for name, marks in self._model.encoding.missing.items()}
        try:
            return read_table(Path(rows), Reading(self.columns[0], marks=marks))
        except FlDpError as error:
            if "dataset." not in str(error):
                raise
            raise FlDpError(f"{error} Those are for training; here, give a DataFrame.") from None


def _inputs(rows: Rows) -> np.ndarray:
    if isinstance(rows, Mapping) and "inputs" not in rows:
        raise FlDpError('Give the array of inputs itself, or a dict that has it under "inputs".')
    return as_array(rows["inputs"] if isinstance(rows, Mapping) else rows, "inputs")


def _other_arrays(rows: Rows) -> pd.DataFrame:
    """Gather the arrays besides the inputs that have a value for each row."""
    count = len(_inputs(rows))
    named = rows.items() if isinstance(rows, Mapping) else ()
    flat = {name: as_array(array, name).ravel() for name, array in named if name != "inputs"}
    return pd.DataFrame({name: array for name, array in flat.items() if len(array) == count})


def load_model(
    run: str | os.PathLike | pd.Series | pd.DataFrame,
    *settings: Settings,
    model: Any = None,
    client: object = None,
    check: bool = True,
    **more: Any,
) -> Predictor:
    """Load the final model of a run, given its id, its row of results, or its downloaded folder.

    A custom model's class is imported by the name that the run stored, unless `model` gives it.
    Where each client has a model of its own, `client` names the one to load. The model refuses
    a table that plainly does not fit it, as one in other units does, unless `check` is false.
    """
    stored = StoredModel.load(_read(run, settings, more, client), model)
    for embedding in stored.encoding.embeddings:
        embedding.require_same_encoder()
    return Predictor(stored, check)


def _read(run: Any, settings: tuple[Settings, ...], more: dict[str, Any], client: object) -> Stored:
    folder = isinstance(run, str) and ("/" in run or (Path(run).is_dir() and len(run) != 32))
    if folder or isinstance(run, os.PathLike):
        return read_folder(Path(run).expanduser(), client)
    run_id, where = id_of(run)
    return read_model(Store.at(*tracking_from((where, *settings), more)), run_id, client)
