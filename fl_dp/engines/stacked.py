"""Runs a user's module that is a plain stack of dense layers in an engine for those."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fl_dp.arrays import Array
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Engine, Lane


class Stacked:
    """An engine for dense stacks, whose callers keep the weights in the order of a user's module.

    `places` has, for each of the network's weights, its index among the module's.
    """

    def __init__(self, engine: Engine, places: np.ndarray) -> None:
        self._engine = engine
        self._to_network = engine.put(places)
        self._to_module = engine.put(np.argsort(places))

    def on(self, data: Dataset, architecture: Any) -> "Stacked":
        """Return the same kind of engine on the same device, for other rows."""
        stack = architecture.stack
        return Stacked(self._engine.on(data, stack.network), stack.places)

    def put(self, array: np.ndarray) -> Array:
        """Return the array on the engine's device."""
        return self._engine.put(array)

    def train(self, lanes: Sequence[Lane]) -> Array:
        """Take each lane's steps, and return the weights as (lanes, weights)."""
        distinct = {id(lane.start): lane.start for lane in lanes}
        starts = {key: start[self._to_network] for key, start in distinct.items()}

        def rearranged(lane: Lane) -> Lane:
            drift = None if lane.drift is None else lane.drift[self._to_network]
            return replace(lane, start=starts[id(lane.start)], drift=drift)

        return self._engine.train(list(map(rearranged, lanes)))[:, self._to_module]

    def scores(self, models: Array, *, held_out: bool) -> Array:
        """Score `data.test`, or else the training rows, as (models, rows, outputs)."""
        return self._engine.scores(models[:, self._to_network], held_out=held_out)

    def gradient_norms(self, weights: Array, rows: np.ndarray) -> Array:
        """Return the norm of each of these training rows' gradients, as `Engine` describes."""
        return self._engine.gradient_norms(weights[self._to_network], rows)
