"""What the engines and the round loop need of a model."""

from typing import TYPE_CHECKING, Any, ClassVar, Protocol

import numpy as np

from fl_dp.models.losses import CROSS_ENTROPY, Loss
from fl_dp.streams import Streams

if TYPE_CHECKING:
    import torch


Inputs = int | tuple[int, ...]  # the number of features, or the shape of a row with several axes


def shape_of(inputs: Inputs) -> tuple[int, ...]:
    """Return the shape of one row, given that shape or the number of features."""
    return inputs if isinstance(inputs, tuple) else (inputs,)


class Architecture(Protocol):
    """A model whose numbers of features and outputs are known.

    It holds no trained weights. They are passed in as one flat vector.
    """

    @property
    def loss(self) -> Loss:
        """The loss that the model is trained on."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row as `module()` takes it. Everywhere else, rows are flat."""

    def initial(self, streams: Streams) -> np.ndarray:
        """Draw the flat weights from which training starts."""

    def scores(self, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Compute the (rows, outputs) scores, such as logits, of (rows, features)."""

    def module(self) -> "torch.nn.Module":
        """Build a new PyTorch module of this architecture, with untrained weights."""

    def order(self) -> np.ndarray:
        """Return the index in the flat weights of each trainable number of `module()`, in turn."""

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description from which the module can be built again, and its `state_dict`."""


class Model(Protocol):
    """The `model` settings: a kind of model, before the data has fixed its sizes."""

    dense: ClassVar[bool]  # whether it builds a `Network`

    @property
    def linear(self) -> bool:
        """Whether the scores are linear in the weights, as without hidden layers."""

    def build(self, features: Inputs, outputs: int, loss: Loss = CROSS_ENTROPY) -> Architecture:
        """Build the model for these sizes. It trains on the task's `loss` unless it has its own.

        Boosted trees give a `Forest` instead, which has only what a plan needs, and no engine.
        """
