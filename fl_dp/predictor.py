"""A stored model, with its feature encoding."""

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import softmax

from fl_dp.config.composing.construct import construct, locate
from fl_dp.config.parsing.python import Settings, as_array, tracking_from
from fl_dp.data.bands import in_bands
from fl_dp.data.encoding.features import Encoding, lacking
from fl_dp.data.labels import groups_of
from fl_dp.data.reading import cells
from fl_dp.data.reading.headers import with_named_index
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import predict, predict_by_group
from fl_dp.models.dense import Network
from fl_dp.models.interface import shape_of
from fl_dp.models.losses import CROSS_ENTROPY, HINGE, Loss
from fl_dp.reporting.runs.results import id_of
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.task import Task
from fl_dp.tracking.models import Stored, read_folder, read_model
from fl_dp.tracking.store import Store

if TYPE_CHECKING:
    from torch import nn

# A table's rows; or arrays' inputs, alone or as {"inputs": ..., "groups": ...}.
Rows: TypeAlias = pd.DataFrame | np.ndarray | Mapping[str, Any]


@dataclass(frozen=True, repr=False)
class Predictor:
    """A trained model that takes raw rows. `fl_dp.load_model` gives one."""

    classes: tuple[str, ...]  # empty unless the target is a class
    _encoding: Encoding
    _scores: Callable[[np.ndarray], np.ndarray]
    _task: Task
    _loss: Loss
    _chosen: dict[str, float]  # by the run's `decision`
    _groups: dict[str, Any] | None  # their columns, names and bands, for thresholds by group
    _shape: tuple[int, ...]  # of a row, as the module takes it
    _module: Callable[[], "nn.Module"]
    # Its `epsilon`, `delta`, `unit`, `trust`, `guarantee` and `noise`, where they are known.
    privacy: dict[str, Any]

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that `predict` needs."""
        protected = (self._groups or {}).get("columns", ())
        return tuple(dict.fromkeys([*self._encoding.columns, *protected]))

    @property
    def epsilon(self) -> float:
        """The ε that its run spent: infinity without DP, and NaN if the record is missing."""
        spent = self.privacy.get("epsilon", math.nan)
        return math.inf if spent is None else spent

    def module(self) -> "nn.Module":
        """Build a PyTorch module with the trained weights. It takes what `encode` gives."""
        from fl_dp.models.adapters import as_written

        return as_written(self._module())

    def __repr__(self) -> str:
        block = self._encoding.block
        inputs = f"arrays of {block.shape}" if block else f"{len(self.columns):,} columns"
        gives = self._task.gives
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
        chosen = {name: np.array([value]) for name, value in self._chosen.items()}
        if not self._groups:
            scores = self._score(rows)[None]
            predictions = predict(scores, chosen) if chosen else self._task.predict(scores)
            return self._task.decode(predictions[0], self.classes)
        columns = _other_arrays(rows) if self._encoding.block else _table(rows)
        self._require_columns(columns)
        columns = cells.without_marks(columns, self._encoding.missing)
        groups = self._groups_of(columns, **self._groups)
        scores, coins = self._score(rows)[None], np.random.default_rng(seed).random(len(groups))
        predictions = predict_by_group(scores, chosen, self._groups["names"], groups, coins)
        return self._task.decode(predictions[0], self.classes)

    def _require_columns(self, rows: pd.DataFrame) -> None:
        """Refuse rows that lack several columns, and name them all. One gets its advice later."""
        present = set(map(cells.fold, rows))
        missing = [column for column in self.columns if cells.fold(column) not in present]
        if len(missing) > 1:
            raise FlDpError(lacking(missing))

    def _groups_of(
        self, rows: pd.DataFrame, columns: list[str], names: list[str], bands: Any = None
    ) -> np.ndarray:
        if not columns:
            raise FlDpError(
                "This model has thresholds by group, and its dataset's own `load` did not say "
                "which columns make them. Use predict_proba, or set `Dataset.protected` there."
            )
        headers = {cells.fold(column): column for column in rows} | {str(c): c for c in rows}
        matched = [headers.get(column, headers.get(cells.fold(column))) for column in columns]
        if None in matched:
            raise FlDpError(
                "This model has thresholds by group, so predict needs the protected column "
                f"{columns[matched.index(None)]!r}, for every row. predict_proba does not apply "
                "them."
            )
        banded = in_bands(rows[matched].set_axis(columns, axis=1), bands or {})
        groups = groups_of([banded[column] for column in columns], names)
        if unknown := np.count_nonzero(groups < 0):
            message = (
                f"{unknown:,} row(s) are of no group that has thresholds, and get the usual one."
            )
            warnings.warn(message, stacklevel=3)
        return groups

    def predict_proba(self, rows: Rows) -> np.ndarray:
        """Return each raw row's probabilities, as (rows, classes) in the order of `classes`."""
        if self._loss != CROSS_ENTROPY:
            what = "model=svm" if self._loss == HINGE else "This model's task"
            other = "predict_risk" if self._task.last_horizon else "predict"
            raise FlDpError(f"{what} gives no probabilities; use {other}.")
        return softmax(self._score(rows), axis=1)

    def predict_risk(self, rows: Rows) -> pd.DataFrame:
        """Return a survival model's chance of the event, for each raw row and by several times.

        The times head the columns, and the horizons are among them.
        """
        if not self._task.last_horizon:
            raise FlDpError(
                "predict_risk is for dataset.task=survival; use predict_proba or predict."
            )
        index = rows.index if isinstance(rows, pd.DataFrame) else None
        return pd.DataFrame(self._task.risks_by_time(self._score(rows)), index)

    def encode(self, rows: Rows) -> np.ndarray:
        """Turn raw rows into the module's inputs."""
        return self._features(rows).reshape(-1, *self._shape)

    def _score(self, rows: Rows) -> np.ndarray:
        return self._scores(self._features(rows))

    def _features(self, rows: Rows) -> np.ndarray:
        if not self._encoding.block:
            table = _table(rows)
            if notes := self._encoding.unknown(table):
                warnings.warn(f"Of {len(table):,} row(s): {'; '.join(notes)}.", stacklevel=4)
            return self._encoding.transform(table)
        features = self._encoding.of_array(_inputs(rows))
        if not np.isfinite(features).all():
            raise FlDpError("The inputs hold NaN or infinity.")
        return features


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


def _table(rows: Rows) -> pd.DataFrame:
    if not isinstance(rows, pd.DataFrame):
        raise FlDpError("Give the rows as a DataFrame; for one row, pd.DataFrame([row]).")
    return with_named_index(rows)


def load_model(
    run: str | os.PathLike | pd.Series | pd.DataFrame,
    *settings: Settings,
    model: Any = None,
    client: object = None,
    **more: Any,
) -> Predictor:
    """Load the final model of a run, given its id, its row of results, or its downloaded folder.

    A custom model's class is imported by the name that the run stored, unless `model` gives it.
    Where each client has a model of its own, `client` names the one to load.
    """
    stored, state = _read(run, settings, more, client)
    described, classes = stored["model"], tuple(stored["classes"])
    encoding, task = Encoding.from_json(stored["encoding"]), _task_of(stored)

    def module() -> "nn.Module":
        from fl_dp.config.stored_model import module_of

        return module_of(stored, state, model)

    if "sizes" in described:
        network = Network.described(described)
        weights = np.empty(network.size, np.float32)
        weights[network.order()] = np.concatenate([array.ravel() for array in state.values()])
        scores, shape = partial(network.scores, weights), network.shape
        loss = HINGE if network.loss == HINGE else task.loss
    else:
        from fl_dp.config.stored_model import custom_of, outputs_of
        from fl_dp.models.custom import module_scores

        shape, loss = shape_of(encoding.inputs), task.loss
        scores, custom = partial(module_scores, module(), shape), custom_of(described, model)
        comparable = "digest" in described and "instance" not in custom.target.split()
        if comparable and described["digest"] != custom.digest(encoding.inputs, outputs_of(stored)):
            warnings.warn(f"{custom.target} has changed since this run trained it.", stacklevel=2)
    chosen, groups = stored.get("decision", {}), stored.get("groups")
    privacy = stored.get("privacy", {})
    classes = classes if task.has_classes else ()
    return Predictor(classes, encoding, scores, task, loss, chosen, groups, shape, module, privacy)


def _task_of(stored: dict[str, Any]) -> Task:
    """Build the stored task. A user's own is imported by its name, as their model's class is."""
    if not (task := stored.get("task")):
        return Classification()
    return construct(locate("dataset.task", task["_target_"]), task)


def _read(run: Any, settings: tuple[Settings, ...], more: dict[str, Any], client: object) -> Stored:
    folder = isinstance(run, str) and ("/" in run or (Path(run).is_dir() and len(run) != 32))
    if folder or isinstance(run, os.PathLike):
        return read_folder(Path(run).expanduser(), client)
    run_id, where = id_of(run)
    return read_model(Store.at(*tracking_from((where, *settings), more)), run_id, client)
