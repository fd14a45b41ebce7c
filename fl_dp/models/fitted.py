"""A fitted model: one that has been trained, and scores encoded rows without an engine.

There are three kinds. A stack of dense layers and a user's module are here, and boosted trees are
in `trees`. PyTorch is imported only once a module is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from fl_dp.models.dense import Network
from fl_dp.models.interface import Architecture

if TYPE_CHECKING:
    from torch import nn


class Head(NamedTuple):
    """The affine map `scores @ matrix + offsets`: a task's link, and then any recalibration."""

    matrix: list[list[float]]
    offsets: list[float]

    @classmethod
    def of(cls, affine: Callable[[np.ndarray], np.ndarray], outputs: int) -> "Head":
        """Find the numbers of an affine function of (rows, outputs), from a few of its values."""
        values = affine(np.eye(outputs + 1, outputs))  # at each unit vector, and then at zero
        return cls((values[:-1] - values[-1]).tolist(), values[-1].tolist())


class Fitted(Protocol):
    """A trained model, on the host."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row as `module()` takes it. `scores` takes flat rows."""

    @property
    def head(self) -> Head | None:
        """The map that must be stored with it, because its arrays do not include that map."""

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Compute the (rows, outputs) scores of (rows, features), after any head."""

    def with_head(self, head: Head) -> "Fitted":
        """Return the model whose scores are this one's after the map. This one must have none."""

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return a description, and the named arrays from which the model can be made again."""

    def module(self) -> "nn.Module":
        """Build a new PyTorch module, in evaluation mode, that gives the same scores."""


@dataclass(frozen=True, eq=False)
class FittedNetwork:
    """A stack of dense layers with its flat weights."""

    network: Network
    weights: np.ndarray

    head = None  # it is folded into the last layer

    @classmethod
    def from_export(
        cls, description: dict[str, Any], arrays: dict[str, np.ndarray]
    ) -> "FittedNetwork":
        """Make the model again from what `export` gave."""
        network = Network.described(description)
        weights = np.empty(network.size, np.float32)
        weights[network.order()] = np.concatenate([array.ravel() for array in arrays.values()])
        return cls(network, weights)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a row, which is (features,)."""
        return self.network.shape

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Compute the (rows, outputs) scores of (rows, features)."""
        return self.network.scores(self.weights, features)

    def with_head(self, head: Head) -> "FittedNetwork":
        """Return the network with the map folded into its last layer."""
        matrix, offsets = (np.array(numbers, np.float32) for numbers in head)
        weights = self.weights.copy()
        last = self.network.layers(weights)[-1]
        last[:, :-1] = matrix.T @ last[:, :-1]
        last[:, -1] = last[:, -1] @ matrix + offsets
        return replace(self, weights=weights)

    def with_stretch(self, factors: np.ndarray) -> "FittedNetwork":
        """Return the network for plain features, where this one takes them times `factors`."""
        description, arrays = self.export()
        arrays["0.weight"] = arrays["0.weight"] * factors
        return self.from_export(description, arrays)

    def narrowed(self, width: int) -> "FittedNetwork":
        """Return the network of the first `width` features, as if the others were always zero."""
        description, arrays = self.export()
        description["sizes"][0] = width
        arrays["0.weight"] = arrays["0.weight"][:, :width]
        return self.from_export(description, arrays)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the layers' sizes and kinds, and the `state_dict` of `module()`."""
        return self.network.export(self.weights)

    def module(self) -> "nn.Module":
        """Build the same layers in PyTorch, with the trained weights."""
        from fl_dp.models.custom import holding

        return holding(self.network.module(), self.export()[1], "The model").eval()


@dataclass(frozen=True, eq=False)
class FittedModule:
    """A user's PyTorch module with its trained state."""

    description: dict[str, Any]  # its class and arguments, or the pickled instance
    state: dict[str, np.ndarray]
    shape: tuple[int, ...]
    build: Callable[[], "nn.Module"]  # makes a new module that holds `state`, without the head
    head: Head | None = None

    @cached_property
    def _scoring_module(self) -> "nn.Module":
        return self.module()

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Compute the (rows, outputs) scores of (rows, features), after any head."""
        from fl_dp.models.custom import module_scores

        return module_scores(self._scoring_module, self.shape, features)

    def with_head(self, head: Head) -> "FittedModule":
        """Return the model with this head. Its state stays what the user's class would load."""
        return replace(self, head=head)

    def export(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return how the module is built, and its `state_dict` without any large frozen base."""
        return dict(self.description), self.state

    def module(self) -> "nn.Module":
        """Build the module with its trained state and its head."""
        from fl_dp.models.head import with_head

        module = self.build().eval()
        return with_head(module, self.shape, *self.head) if self.head else module


def fitted_with(architecture: Architecture, weights: np.ndarray, width: int) -> Fitted:
    """Join an architecture and its trained weights, as a model of the first `width` features.

    Only a network can have more features than that, which an audit added.
    """
    if isinstance(architecture, Network):
        return FittedNetwork(architecture, weights).narrowed(width)
    description, state = architecture.export(weights)

    def build() -> "nn.Module":
        from fl_dp.models.custom import holding

        return holding(architecture.module(), state, description["target"], description.get("base"))

    return FittedModule(description, state, architecture.shape, build)
