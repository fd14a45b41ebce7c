"""The built-in models: stacks of dense layers, with their weights in one flat vector."""

from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fl_dp.errors import require
from fl_dp.streams import Streams

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Network:
    """Dense layers with ReLU between them."""

    sizes: tuple[int, ...]
    hinge: bool = False

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """Each layer's shape in the flat weights, its bias counted as one more input.

        Hidden layers are (inputs, units) and the last is (classes, inputs), so that the side that
        is usually long is the contiguous one.
        """
        *hidden, last = [(inputs + 1, units) for inputs, units in pairwise(self.sizes)]
        return [*hidden, (last[1], last[0])]

    @property
    def size(self) -> int:
        return sum(rows * columns for rows, columns in self.blocks)

    def layers(self, weights: Any) -> list[Any]:
        """Views of an array or tensor of (..., weights), each as (..., units, inputs + 1)."""
        views, start = [], 0
        for rows, columns in self.blocks:
            block = weights[..., start : start + rows * columns]
            views.append(block.reshape(*weights.shape[:-1], rows, columns))
            start += rows * columns
        return [view.swapaxes(-1, -2) for view in views[:-1]] + views[-1:]

    def initial(self, streams: Streams) -> np.ndarray:
        """Zeros for a linear model; otherwise uniform within ±1/√inputs, as in PyTorch."""
        weights, generator = np.zeros(self.size, np.float32), streams.generator("initial")
        if len(self.sizes) > 2:
            for layer, inputs in zip(self.layers(weights), self.sizes, strict=False):
                layer[:] = generator.uniform(-1, 1, layer.shape) / np.sqrt(inputs)
        return weights

    def scores(self, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
        """(rows, classes), on the host."""
        for index, layer in enumerate(self.layers(weights)):
            inputs = np.maximum(features, 0) if index else features
            features = inputs @ layer[:, :-1].T + layer[:, -1]
        return features

    def module(self) -> "torch.nn.Module":
        from torch import nn

        pairs = [(nn.Linear(inputs, units), nn.ReLU()) for inputs, units in pairwise(self.sizes)]
        return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])

    def order(self) -> np.ndarray:
        state = self.export(np.arange(self.size))[1]
        return np.concatenate([array.ravel() for array in state.values()])

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        state = {}
        for index, layer in enumerate(self.layers(weights)):
            state[f"{2 * index}.weight"], state[f"{2 * index}.bias"] = layer[:, :-1], layer[:, -1]
        return {"sizes": list(self.sizes), "hinge": self.hinge}, state


@dataclass(frozen=True)
class Mlp:
    hidden: tuple[int, ...]
    dense: ClassVar[bool] = True
    hinge: ClassVar[bool] = False

    def __post_init__(self) -> None:
        fits = all(1 <= units <= 65_536 for units in self.hidden)
        require(fits, "model.hidden", list(self.hidden), "a layer has 1 to 65,536 units.")

    @property
    def linear(self) -> bool:
        return not self.hidden

    def build(self, features: int, classes: int) -> Network:
        return Network((features, *self.hidden, classes))


@dataclass(frozen=True)
class Logistic:
    dense: ClassVar[bool] = True
    hinge: ClassVar[bool] = False
    linear: ClassVar[bool] = True

    def build(self, features: int, classes: int) -> Network:
        return Network((features, classes), self.hinge)


@dataclass(frozen=True)
class Svm(Logistic):
    hinge: ClassVar[bool] = True
