"""A stored model, with its feature encoding."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy.special import softmax

from fl_dp.config.former import former_model_digest
from fl_dp.config.python import Settings, as_array, tracking_from
from fl_dp.config.schema import locate
from fl_dp.data import cells
from fl_dp.data.encoding import Encoding
from fl_dp.data.files import with_named_index
from fl_dp.data.labels import groups_of
from fl_dp.errors import FlDpError
from fl_dp.evaluation.decision import predict, predict_by_group
from fl_dp.models.dense import Network
from fl_dp.tracking.models import read_model
from fl_dp.tracking.store import Store

# A table's rows; or arrays' inputs, alone or as {"inputs": ..., "groups": ...}.
Rows: TypeAlias = pd.DataFrame | np.ndarray | Mapping[str, Any]


@dataclass(frozen=True)
class Predictor:
    classes: tuple[str, ...]
    _encoding: Encoding
    _scores: Callable[[np.ndarray], np.ndarray]
    _hinge: bool
    _chosen: dict[str, float]  # by the run's `decision`
    _groups: dict[str, list[str]] | None = None  # their columns and names, for thresholds by group

    def predict(self, rows: Rows, seed: int | None = None) -> np.ndarray:
        """The name of each raw row's class. Thresholds by group leave some rows to chance, which
        `seed` makes repeatable."""
        chosen = {name: np.array([value]) for name, value in self._chosen.items()}
        classes = np.array(self.classes, object)
        if not self._groups:
            return classes[predict(self._score(rows)[None], chosen)[0]]
        beside = _beside_the_inputs(rows) if self._encoding.block else _table(rows)
        groups = self._groups_of(beside, **self._groups)
        scores, coins = self._score(rows)[None], np.random.default_rng(seed).random(len(groups))
        return classes[predict_by_group(scores, chosen, self._groups["names"], groups, coins)[0]]

    def _groups_of(self, rows: pd.DataFrame, columns: list[str], names: list[str]) -> np.ndarray:
        if not columns:
            raise FlDpError(
                "This model has thresholds by group, and its dataset's own `load` did not say "
                "which columns make them. Use predict_proba, or set `Dataset.protected` there."
            )
        given = {cells.fold(column): column for column in rows} | {str(c): c for c in rows}
        found = [given.get(column, given.get(cells.fold(column))) for column in columns]
        if None in found:
            raise FlDpError(
                "This model has thresholds by group, so predict needs the protected column "
                f"{columns[found.index(None)]!r}, for every row. predict_proba does not apply them."
            )
        groups = groups_of([rows[column] for column in found], names)
        if unknown := np.count_nonzero(groups < 0):
            message = (
                f"{unknown:,} row(s) are of no group that has thresholds, and get the usual one."
            )
            warnings.warn(message, stacklevel=3)
        return groups

    def predict_proba(self, rows: Rows) -> np.ndarray:
        """(rows, classes), in the order of `classes`."""
        if self._hinge:
            raise FlDpError("model=svm gives no probabilities; use predict.")
        return softmax(self._score(rows), axis=1)

    def _score(self, rows: Rows) -> np.ndarray:
        if not self._encoding.block:
            return self._scores(self._encoding.transform(_table(rows)))
        features = self._encoding.of_array(_inputs(rows))
        if not np.isfinite(features).all():
            raise FlDpError("The inputs hold NaN or infinity.")
        return self._scores(features)


def _inputs(rows: Rows) -> np.ndarray:
    if isinstance(rows, Mapping) and "inputs" not in rows:
        raise FlDpError('Give the array of inputs itself, or a dict that has it under "inputs".')
    return as_array(rows["inputs"] if isinstance(rows, Mapping) else rows, "inputs")


def _beside_the_inputs(rows: Rows) -> pd.DataFrame:
    """The arrays that have a value for each row."""
    count, named = len(_inputs(rows)), rows.items() if isinstance(rows, Mapping) else ()
    flat = {name: as_array(each, name).ravel() for name, each in named if name != "inputs"}
    return pd.DataFrame({name: array for name, array in flat.items() if len(array) == count})


def _table(rows: Rows) -> pd.DataFrame:
    if not isinstance(rows, pd.DataFrame):
        raise FlDpError("Give the rows as a DataFrame; for one row, pd.DataFrame([row]).")
    return with_named_index(rows)


def load_model(
    run: str | pd.Series | pd.DataFrame, *settings: Settings, model: Any = None, **more: Any
) -> Predictor:
    """The final model of a run, given its id or its row of results.

    A custom model's class is imported by the name that the run stored, unless `model` gives it.
    """
    if not isinstance(run, str):
        if "tracking.uri" in run.attrs:
            settings = ({"tracking.uri": run.attrs["tracking.uri"]}, *settings)
        ids = np.atleast_1d(run["run_id"])
        if len(ids) != 1:
            raise FlDpError(f"Give one row of results, not {len(ids)}.")
        run = str(ids[0])
    stored, state = read_model(Store.at(*tracking_from(settings, more)), run)
    described, classes = stored["model"], tuple(stored["classes"])
    encoding, chosen = Encoding.from_json(stored["encoding"]), stored.get("decision", {})
    if "sizes" in described:
        network = Network.described(described)
        weights = np.empty(network.size, np.float32)
        weights[network.order()] = np.concatenate([array.ravel() for array in state.values()])
        return Predictor(
            classes,
            encoding,
            partial(network.scores, weights),
            network.hinge,
            chosen,
            stored.get("groups"),
        )

    from fl_dp.models.custom import Custom

    custom = Custom(locate("model", model or described["target"]), described["arguments"])
    scores = custom.restore(encoding.inputs, len(classes), state)
    sizes = encoding.inputs, len(classes)
    if described["digest"] not in (custom.digest(*sizes), former_model_digest(custom, *sizes)):
        warnings.warn(f"{custom.target} has changed since this run trained it.", stacklevel=2)
    return Predictor(classes, encoding, scores, False, chosen, stored.get("groups"))
