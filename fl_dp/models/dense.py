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
    """A stack of dense layers with ReLU or tanh between them.

    `sizes` has the number of features, the units of each hidden layer, and the number of outputs.
    """

    sizes: tuple[int, ...]
    loss: Loss = CROSS_ENTROPY
    tanh: bool = False

    @classmethod
    def described(cls, description: dict[str, Any]) -> "Network":
        """Rebuild a network from the description that `export` gave."""
        loss = HINGE if description["hinge"] else CROSS_ENTROPY
        tanh = description.get("activation") == "tanh"
        return cls(tuple(description["sizes"]), loss, tanh)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row, which is (features,)."""
        return self.sizes[:1]

    @property
    def blocks(self) -> list[tuple[int, int]]:
        """The shape of each layer in the flat weights, with its bias counted as one more input.

        Hidden layers are (inputs, units) and the last is (classes, inputs), so that the side that
        is usually long is the contiguous one.
        """
        *hidden, last = [(inputs + 1, units) for inputs, units in pairwise(self.sizes)]
        return [*hidden, (last[1], last[0])]

    @property
    def size(self) -> int:
        """The number of weights, biases included."""
        return sum(rows * columns for rows, columns in self.blocks)

    def layers(self, weights: Any) -> list[Any]:
        """Split an array or tensor of (..., weights) into a view for each layer.

        Each view is (..., units, inputs + 1), with the bias in the last column.
        """
        views, start = [], 0
        for rows, columns in self.blocks:
            block = weights[..., start : start + rows * columns]
            views.append(block.reshape(*weights.shape[:-1], rows, columns))
            start += rows * columns
        return [view.swapaxes(-1, -2) for view in views[:-1]] + views[-1:]

    def initial(self, streams: Streams) -> np.ndarray:
        """Draw the first weights: zeros if linear, or else uniform in ±1/√inputs as in PyTorch."""
        weights = np.zeros(self.size, np.float32)
        generator = streams.generator("initial")
        if len(self.sizes) > 2:
            for layer, inputs in zip(self.layers(weights), self.sizes, strict=False):
                layer[:] = generator.uniform(-1, 1, layer.shape) / np.sqrt(inputs)
        return weights

    def scores(self, weights: Array, features: Array) -> Array:
        """Compute the (rows, outputs) scores, on the device of the weights and the features."""
        for index, layer in enumerate(self.layers(weights)):
            inputs = self.activate(features) if index else features
            features = inputs @ layer[:, :-1].T + layer[:, -1]
        return features

    def activate(self, sums: Array) -> Array:
        """Apply the activation function to a hidden layer's weighted sums."""
        return namespace(sums).tanh(sums) if self.tanh else sums.clip(min=0)

    def slope(self, activations: Array) -> Array:
        """Compute the derivative of the activation function from its outputs."""
        return 1 - activations**2 if self.tanh else activations > 0

    def gradient_norms(self, weights: Array, features: Array, targets: Array) -> Array:
        """Compute the L2 norm of each row's gradient, without forming the gradients.

        In one layer that norm is ‖input‖·‖delta‖, where delta is the loss's gradient in the layer's
        weighted sums, and the input includes a 1 for the bias.
        """
        layers = self.layers(weights)
        inputs = [features]
        for layer in layers:
            sums = inputs[-1] @ layer[:, :-1].T + layer[:, -1]
            inputs.append(self.activate(sums))
        delta = self.loss.slope(sums, targets)
        squares = 0.0
        for layer, x in zip(layers[::-1], inputs[-2::-1], strict=True):
            squares = squares + ((x**2).sum(axis=1) + 1) * (delta**2).sum(axis=1)
            delta = (delta @ layer[:, :-1]) * self.slope(x)
        return squares**0.5

    def module(self) -> "torch.nn.Module":
        """Build the same network as a PyTorch module, with untrained weights."""
        from torch import nn

        activation = nn.Tanh if self.tanh else nn.ReLU
        layers: list[nn.Module] = []
        with GLOBAL_GENERATORS:
            for inputs, units in pairwise(self.sizes):
                layers += [nn.Linear(inputs, units), activation()]
        return nn.Sequential(*layers[:-1])  # the last layer has no activation

    def order(self) -> np.ndarray:
        """Return the index in the flat weights of each number of `module()`, in turn."""
        _, state = self.export(np.arange(self.size))
        return np.concatenate([array.ravel() for array in state.values()])

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description that JSON can hold, and the weights as `module()`'s state."""
        state = {}
        for index, layer in enumerate(self.layers(weights)):
            position = 2 * index  # in the module, an activation follows each dense layer
            state[f"{position}.weight"] = layer[:, :-1]
            state[f"{position}.bias"] = layer[:, -1]
        description: dict[str, Any] = {"sizes": list(self.sizes), "hinge": self.loss == HINGE}
        if self.tanh:
            description["activation"] = "tanh"
        return description, state


@dataclass(frozen=True)
class Mlp:
    """`model=mlp`: a multilayer perceptron, with `hidden` units in each hidden layer."""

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
        """Whether the model is linear, which it is without hidden layers."""
        return not self.hidden

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Network:
        """Build the network for these sizes. A row with several axes is flattened."""
        width = math.prod(shape_of(features))
        return Network((width, *self.hidden, outputs), loss, self.activation == "tanh")


@dataclass(frozen=True)
class Logistic:
    """`model=logistic`: a linear model, which is trained on the task's loss."""

    dense: ClassVar[bool] = True
    linear: ClassVar[bool] = True

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Network:
        """Build a network of one dense layer for these sizes."""
        return Network((math.prod(shape_of(features)), outputs), loss)


@dataclass(frozen=True)
class Svm(Logistic):
    """`model=svm`: a linear classifier that is trained on the hinge loss."""

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Network:
        """Build one dense layer with the hinge loss. Any task but classification is refused."""
        require(loss == CROSS_ENTROPY, "model", "svm", "it predicts classes; use model=logistic.")
        return super().build(features, outputs, HINGE)
