"""A user's own PyTorch module."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from fl_dp.errors import FlDpError
from fl_dp.identity import digest, own_code, plain_values, revisions
from fl_dp.models.rows_apart import rows_apart
from fl_dp.streams import Streams


@dataclass(frozen=True)
class Custom:
    factory: Callable[..., nn.Module]
    arguments: dict[str, Any]

    dense: ClassVar[bool] = False
    hinge: ClassVar[bool] = False
    linear: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if isinstance(self.factory, nn.Module) or not hasattr(self.factory, "__qualname__"):
            raise FlDpError(
                "model: give a module's class, or a function that builds one. Its arguments are "
                'settings, as in {"model.width": 32}.'
            )

    @property
    def target(self) -> str:
        return f"{self.factory.__module__}.{self.factory.__qualname__}"

    def digest(self, features: int, classes: int) -> str:
        """Of its code, its layers and what it computes, which shows any change that matters."""
        module, scores = self.probe(features, classes)
        kinds = [self.factory, *map(type, module.modules())]
        layers = [_describe(name, layer) for name, layer in module.named_modules()]
        return digest(own_code(kinds), revisions(kinds), layers, scores)

    def probe(self, features: int, classes: int) -> tuple[nn.Module, list[list[float]]]:
        """A module with fixed weights, and some of its scores for fixed rows."""
        with seeded(Streams(0), "constants"):
            module = self.construct(features, classes)
            scores = module_scores(module, torch.randn(2, features).numpy())
        return module, (scores[:, :4].astype(float).round(3) + 0).tolist()

    def construct(self, features: int, classes: int) -> nn.Module:
        """Give the sizes to `in_features` and `out_features`, or to the arguments left unset."""
        parameters = inspect.signature(self.factory).parameters
        sizes = {"in_features": features, "out_features": classes}
        given = {name: size for name, size in sizes.items() if name in parameters} | self.arguments
        unset = [
            name
            for name, parameter in parameters.items()
            if name not in given
            and parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        left = [size for name, size in sizes.items() if name not in given]
        module = self.factory(**given, **dict(zip(unset, left, strict=False)))
        for layer in module.modules():
            if getattr(layer, "inplace", False):  # the same result, and the rows stay as they are
                vars(layer)["inplace"] = False
        with torch.no_grad():
            shape = tuple(module.eval()(torch.zeros(3, features)).shape)  # also sizes lazy layers
        if shape != (3, classes):
            raise ValueError(f"3 rows gave shape {shape}, not a score for each class, {3, classes}")
        return module.train()

    def restore(
        self, features: int, classes: int, state: dict[str, np.ndarray]
    ) -> Callable[[np.ndarray], np.ndarray]:
        """The scoring function of a stored model."""
        module = self.build(features, classes).module()
        return partial(module_scores, holding(module, state, self.target))

    def build(self, features: int, classes: int) -> "Wrapped":
        try:
            return Wrapped(self, features, classes)
        except Exception as error:
            raise FlDpError(
                f"model._target_={self.target} cannot be trained on {features} features and "
                f"{classes} classes: {error}"
            ) from error


def holding(module: nn.Module, state: dict[str, np.ndarray], name: str) -> nn.Module:
    try:
        module.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
    except RuntimeError as error:
        raise FlDpError(f"{name} no longer fits the stored weights. {error}") from error
    return module


def _describe(name: str, layer: nn.Module) -> str:
    """A layer's class, its options such as a dropout rate, and the shapes of its parameters."""
    options = {key: value for key, value in sorted(vars(layer).items()) if key[0] != "_"}
    shapes = [(*p.shape, p.requires_grad) for p in layer.parameters(recurse=False)]
    return plain_values([name, type(layer).__qualname__, options, shapes])


@contextmanager
def seeded(streams: Streams, purpose: str, device: str = "cpu") -> Iterator[None]:
    """Seed the global generators that layers on `device` draw from, and restore them afterwards.

    No other GPU is touched, since that would fail where PyTorch cannot use it.
    """
    seed, place = int(streams.key(purpose).view(np.uint64)[0]), torch.device(device)
    gpus = [place.index or 0] if place.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class Wrapped:
    """Only trainable parameters are federated. Buffers and frozen layers stay as first built."""

    hinge = False

    def __init__(self, model: Custom, features: int, classes: int) -> None:
        self._model, self._sizes = model, (features, classes)
        with seeded(Streams(0), "constants"):
            self._module = model.construct(features, classes)
            self.rows_apart = rows_apart(self._module, features)

    def initial(self, streams: Streams) -> np.ndarray:
        with seeded(streams, "initial"):
            fresh = self._model.construct(*self._sizes)
        return nn.utils.parameters_to_vector(trainable(fresh)).detach().numpy()

    def module(self) -> nn.Module:
        return copy.deepcopy(self._module)

    def order(self) -> np.ndarray:
        return np.arange(sum(parameter.numel() for parameter in trainable(self._module)))

    def _holding(self, weights: np.ndarray) -> nn.Module:
        module = self.module()
        nn.utils.vector_to_parameters(torch.tensor(weights), trainable(module))
        return module

    def scores(self, weights: np.ndarray, features: np.ndarray) -> np.ndarray:
        return module_scores(self._holding(weights), features)

    def export(self, weights: np.ndarray) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        state = {name: value.numpy() for name, value in self._holding(weights).state_dict().items()}
        return {"target": self._model.target, "arguments": self._model.arguments}, state


def module_scores(module: nn.Module, features: np.ndarray) -> np.ndarray:
    return tensor_scores(module, torch.tensor(features)).numpy()


@torch.no_grad()
def tensor_scores(module: nn.Module, features: torch.Tensor) -> torch.Tensor:
    return torch.cat([module.eval()(chunk) for chunk in features.split(8192)])
