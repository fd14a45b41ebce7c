"""The engine of `model=trees`: scikit-learn's histogram gradient boosting, on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fl_dp.data.dataset import Dataset, Split
from fl_dp.data.encoding.sparse import in_pieces
from fl_dp.engines.lane import Lane
from fl_dp.models.losses import CROSS_ENTROPY, HAZARD, HAZARD_START
from fl_dp.models.trees import Forest

_MOST_CELLS = 2 * 10**8  # of the training rows; beyond this, a random part of them is used
_ROWS_FOR_A_LEAF, _LEAVES = 2000, (4, 31)
_LEAST_TO_STOP_ON = 10  # rows of each class, for a tenth of them to say when to stop
_FLOOR = 1e-9  # of a probability


class TreeEngine:
    def __init__(self, data: Dataset, forest: Forest) -> None:
        self._data, self._forest = data, forest

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        """For each lane, the flat scores of `data.test` by trees that were fitted on its rows."""
        return np.array([self._fit_and_score(lane).ravel() for lane in lanes], np.float32)

    def scores(self, models: np.ndarray, *, held_out: bool) -> np.ndarray:
        assert held_out
        return models.reshape(len(models), len(self._data.test), -1)

    def _fit_and_score(self, lane: Lane) -> np.ndarray:
        generator, loss = lane.streams.generator("trees"), self._forest.loss
        copies = self._forest.outputs if loss == HAZARD else 1
        most = _MOST_CELLS // (self._data.width * copies)
        rows = self._data.train[np.sort(generator.permutation(lane.rows)[:most])]
        seed, tests = int(generator.integers(2**31)), in_pieces(self._data.test.features)
        if loss == HAZARD:
            return self._hazards(rows, seed)
        if loss == CROSS_ENTROPY:
            trees = _fitted(np.asarray(rows.features), rows.labels, None, seed)
            chances = np.zeros((len(self._data.test), self._forest.outputs))
            chances[:, trees.classes_] = np.vstack([trees.predict_proba(x) for x in tests])[
                :, : len(trees.classes_)
            ]
            return np.log(chances.clip(min=_FLOOR))
        trees = _fitted(np.asarray(rows.features), rows.targets(1)[:, 0], None, seed)
        return np.concatenate([trees.predict(some) for some in tests])

    def _hazards(self, rows: Split, seed: int) -> np.ndarray:
        """A row counts once for each interval that it reached, with the interval as an input."""
        count, features = self._forest.outputs, np.asarray(rows.features)
        exposed, events = HAZARD.exposure(np.zeros((len(rows), count)), rows.targets(count))
        row, interval = np.nonzero(exposed > 0)
        inputs = np.column_stack([features[row], interval])
        trees = _fitted(inputs, 1 * (events[row, interval] > 0), exposed[row, interval], seed)
        test = np.asarray(self._data.test.features)
        at = (np.column_stack([test, np.full(len(test), each)]) for each in range(count))
        log_odds = np.column_stack([trees.decision_function(inputs) for inputs in at])
        mixing = HAZARD.log_odds(np.eye(count)) - HAZARD_START
        return (log_odds - HAZARD_START) @ np.linalg.inv(mixing)


def _fitted(inputs: np.ndarray, targets: np.ndarray, weights: Any, seed: int) -> Any:
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    of_classes = targets.dtype.kind == "i"
    fewest = np.unique(targets, return_counts=True)[1].min() if of_classes else len(targets)
    stops = bool(fewest >= _LEAST_TO_STOP_ON)
    kind = HistGradientBoostingClassifier if of_classes else HistGradientBoostingRegressor
    leaves = int(np.clip(len(inputs) // _ROWS_FOR_A_LEAF, *_LEAVES))
    settings = {"max_iter": 500 if stops else 50, "max_leaf_nodes": leaves, "l2_regularization": 1}
    return kind(**settings, early_stopping=stops, random_state=seed).fit(inputs, targets, weights)
