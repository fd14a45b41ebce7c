"""The built-in models: stacks of dense layers, with their weights in one flat vector."""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.errors import require
from fl_dp.models.interface import Inputs, shape_of
from fl_dp.models.losses import CROSS_ENTROPY, HINGE, Loss
from fl_dp.streams import GLOBAL_GENERATORS, Streams

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Network:
    """Dense layers with ReLU or tanh between them."""

    sizes: tuple[int, ...]
    loss: Loss = CROSS_ENTROPY
    tanh: bool = False

    @classmethod
    def described(cls, description: dict[str, Any]) -> "Network":
        """The network of a description that `export` gave."""
        tanh = description.get("activation") == "tanh"
        return cls(
            tuple(description["sizes"]), HINGE if description["hinge"] else CROSS_ENTROPY, tanh
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sizes[:1]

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

    def scores(self, weights: Array, features: Array) -> Array:
        """The scores as (rows, classes), where the weights and the features are."""
        for index, layer in enumerate(self.layers(weights)):
            inputs = self.activate(features) if index else features
            features = inputs @ layer[:, :-1].T + layer[:, -1]
        return features

    def activate(self, sums: Array) -> Array:
        return namespace(sums).tanh(sums) if self.tanh else sums.clip(min=0)

    def slope(self, activations: Array) -> Array:
        """The activation's derivative, from its outputs."""
        return 1 - activations**2 if self.tanh else activations > 0

    def gradient_norms(self, weights: Array, features: Array, targets: Array) -> Array:
        """The norm of each row's gradient. In one layer it is ‖input‖·‖delta‖."""
        layers, inputs = self.layers(weights), [features]
        for layer in layers:
            sums = inputs[-1] @ layer[:, :-1].T + layer[:, -1]
            inputs.append(self.activate(sums))
        delta, squares = self.loss.slope(sums, targets), 0.0
        for layer, x in zip(layers[::-1], inputs[-2::-1], strict=True):
            squares = squares + ((x**2).sum(axis=1) + 1) * (delta**2).sum(axis=1)
            delta = (delta @ layer[:, :-1]) * self.slope(x)
        return squares**0.5

    def module(self) -> "torch.nn.Module":
        from torch import nn

        between = nn.Tanh if self.tanh else nn.ReLU
        with GLOBAL_GENERATORS:
            pairs = [
                (nn.Linear(inputs, units), between()) for inputs, units in pairwise(self.sizes)
            ]
        return nn.Sequential(*[layer for pair in pairs for layer in pair][:-1])

    def order(self) -> np.ndarray:
        state = self.export(np.arange(self.size))[1]
        return np.concatenate([array.ravel() for array in state.values()])

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        state = {}
        for index, layer in enumerate(self.layers(weights)):
            state[f"{2 * index}.weight"], state[f"{2 * index}.bias"] = layer[:, :-1], layer[:, -1]
        description = {"sizes": list(self.sizes), "hinge": self.loss == HINGE}
        return description | ({"activation": "tanh"} if self.tanh else {}), state


@dataclass(frozen=True)
class Mlp:
    hidden: tuple[int, ...]
    activation: Literal["relu", "tanh"] = field(default="relu", metadata={"neutral": True})
    dense: ClassVar[bool] = True

    def __post_init__(self) -> None:
        fits = all(1 <= units <= 65_536 for units in self.hidden)
        require(fits, "model.hidden", list(self.hidden), "a layer has 1 to 65,536 units.")
        small = sum(a * b for a, b in pairwise(self.hidden)) <= 10**8
        require(small, "model.hidden", list(self.hidden), "that is over 100 million weights.")

    @property
    def linear(self) -> bool:
        return not self.hidden

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Network:
        width = math.prod(shape_of(features))
        return Network((width, *self.hidden, outputs), loss, self.activation == "tanh")


@dataclass(frozen=True)
class Logistic:
    dense: ClassVar[bool] = True
    linear: ClassVar[bool] = True

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Network:
        return Network((math.prod(shape_of(features)), outputs), loss)


@dataclass(frozen=True)
class Svm(Logistic):
    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Network:
        require(loss == CROSS_ENTROPY, "model", "svm", "it predicts classes; use model=logistic.")
        return super().build(features, outputs, HINGE)
