"""A user's own PyTorch module."""

import copy
import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from opacus import GradSampleModule
from opacus.validators import ModuleValidator
from torch import nn

from fl_dp.errors import FlDpError
from fl_dp.identity import digest, own_code
from fl_dp.streams import Streams

# PyTorch says this of Opacus's hooks on the first layer, whose input needs no gradient.
warnings.filterwarnings("ignore", "Full backward hook is firing")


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
        with seeded(Streams(0), "constants"):
            module = self.construct(features, classes)
            scores = module_scores(module, torch.randn(2, features).numpy())
        code = own_code([self.factory, *map(type, module.modules())])
        layers = re.sub(r" at 0x\w+", "", repr(module))
        return digest(code, layers, (scores[:, :4].astype(float).round(3) + 0).tolist())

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
            if getattr(layer, "inplace", False):  # the same result, in a way that Opacus can follow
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
        try:
            module.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
        except RuntimeError as error:
            raise FlDpError(f"{self.target} no longer fits the stored weights. {error}") from error
        return partial(module_scores, module)

    def build(self, features: int, classes: int) -> "Wrapped":
        try:
            return Wrapped(self, features, classes)
        except Exception as error:
            raise FlDpError(
                f"model._target_={self.target} cannot be trained on {features} features and "
                f"{classes} classes: {error}"
            ) from error


@contextmanager
def seeded(streams: Streams, purpose: str) -> Iterator[None]:
    """Seed PyTorch's global generator, which layers draw from, and restore it afterwards."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(streams.key(purpose).view(np.uint64)[0]))
        yield


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class Wrapped:
    """Only trainable parameters are federated. Buffers and frozen layers stay as first built."""

    def __init__(self, model: Custom, features: int, classes: int) -> None:
        self._model, self._sizes = model, (features, classes)
        with seeded(Streams(0), "constants"):
            self._module = model.construct(features, classes)
            _validate(self.module(), features)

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
        model = self._model
        return {
            "target": model.target,
            "arguments": model.arguments,
            "digest": model.digest(*self._sizes),
        }, state


@torch.no_grad()
def module_scores(module: nn.Module, features: np.ndarray) -> np.ndarray:
    device = next(module.parameters()).device
    chunks = torch.tensor(features).split(8192)
    return torch.cat([module.eval()(chunk.to(device)).cpu() for chunk in chunks]).numpy()


def _validate(module: nn.Module, features: int) -> None:
    for name, layer in reversed(list(module.named_modules())):  # a layer before its container
        validator = ModuleValidator.VALIDATORS.get(type(layer))
        # Opacus passes a batch norm that has no parameters, but that mixes rows all the same.
        if (validator and validator(layer)) or GradSampleModule.validate(layer):
            raise ValueError(
                f"Opacus cannot bound one row's effect on the layer {name!r} "
                f"({type(layer).__name__}). Use GroupNorm or LayerNorm for batch statistics, and "
                "opacus.layers for recurrence and attention."
            )
    if not trainable(module):
        raise ValueError("it has no trainable parameters")
    rows = torch.randn(4, features)
    with torch.no_grad():
        alone, together = module.eval()(rows[:2]), module(rows)[:2]
    if not torch.allclose(alone, together, rtol=1e-3, atol=1e-4):
        raise ValueError("its output for a row depends on the other rows of the batch")
    GradSampleModule(module.train(), loss_reduction="sum")(rows).sum().backward()
    for name, parameter in module.named_parameters():
        if parameter.requires_grad and getattr(parameter, "grad_sample", None) is None:
            raise ValueError(
                f"the parameter {name!r} gets no per-row gradient; remove or freeze it"
            )
