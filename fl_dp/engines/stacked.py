"""Runs a user's module that is a plain stack of dense layers in an engine for those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane


class Stacked:
    """A job's weights stay in the module's order, and are rearranged on their way in and out."""

    def __init__(self, engine: Engine, places: np.ndarray) -> None:
        self._engine, self._places = engine, places
        self._in, self._out = engine.put(places), engine.put(np.argsort(places))

    def on(self, data: Dataset, architecture: Any) -> "Stacked":
        stack = architecture.stack
        return Stacked(self._engine.on(data, stack.network), stack.places)

    def put(self, array: np.ndarray) -> Array:
        return self._engine.put(array)

    def train(self, lanes: Sequence[Lane]) -> Array:
        distinct = {id(lane.start): lane.start for lane in lanes}
        starts = {key: start[self._in] for key, start in distinct.items()}

        def rearranged(lane: Lane) -> Lane:
            drift = None if lane.drift is None else lane.drift[self._in]
            return replace(lane, start=starts[id(lane.start)], drift=drift)

        return self._engine.train(list(map(rearranged, lanes)))[:, self._out]

    def scores(self, models: Array, *, held_out: bool) -> Array:
        return self._engine.scores(models[:, self._in], held_out=held_out)

    def gradient_norms(self, weights: Array, rows: np.ndarray) -> Array:
        return self._engine.gradient_norms(weights[self._in], rows)
