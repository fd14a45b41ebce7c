"""What the engines and the round loop need of a model."""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from fl_dp.models.losses import CROSS_ENTROPY, Loss
from fl_dp.streams import Streams

if TYPE_CHECKING:
    import torch


Inputs = int | tuple[int, ...]  # the number of features, or the shape of a row with several axes


def shape_of(inputs: Inputs) -> tuple[int, ...]:
    return inputs if isinstance(inputs, tuple) else (inputs,)


class Architecture(Protocol):
    """A model whose numbers of features and outputs are known."""

    @property
    def loss(self) -> Loss: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """A row's shape, as `module()` takes it. Everywhere else, rows are flat."""

    def initial(self, streams: Streams) -> np.ndarray: ...

    def scores(self, weights: np.ndarray, features: np.ndarray) -> np.ndarray: ...

    def module(self) -> "torch.nn.Module": ...

    def order(self) -> np.ndarray:
        """For each trainable number of `module()`, in turn, its place in the flat weights."""

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """A description that JSON can hold, and the module's state."""


class Model(Protocol):
    dense: ClassVar[bool]  # whether it builds a `Network`

    @property
    def linear(self) -> bool: ...

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Architecture:
        """The model for these sizes. It trains on the task's `loss`, unless it has its own."""
