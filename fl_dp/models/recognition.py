"""Recognises a user's module that is a plain stack of dense layers, which the fused kernels run.

It must call nothing but dense layers, one activation and reshapes, and give the network's scores
and gradients on random weights and rows. The network is then what trains, so no guarantee rests on
this check.
"""

from collections.abc import Callable
from copy import deepcopy
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fl_dp.models.dense import Network
from fl_dp.models.linear_ops import linear_arguments
from fl_dp.models.losses import Loss
from fl_dp.models.tracing import draws_in_python

_RELU, _TANH = {"relu", "relu_"}, {"tanh", "tanh_"}
_HARMLESS = {"flatten", "view", "reshape", "contiguous", "float", "size", "dim", "__len__"}
_ROW_SCALES = 0.03, 1.0, 30.0  # of the random rows on which the two are compared


class Stack(NamedTuple):
    """The built-in network that a user's module is equal to, and how their weights correspond."""

    network: Network
    places: np.ndarray  # for each of the network's weights, its index among the module's


class _CallRecorder(TorchFunctionMode):
    """Records the PyTorch functions that a module calls while this mode is active."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[tuple[Tensor, Tensor | None]] = []  # each dense layer's weight and bias
        self.uses_tanh = False
        self.plain = True  # whether all the calls could be those of a dense stack

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if name == "linear":
            self.layers.append(linear_arguments(*args, **kwargs)[1:])
        elif name in _RELU | _TANH:
            self.uses_tanh |= name in _TANH
        elif name == "dropout":
            self.plain &= kwargs.get("p") == 0
        elif name == "__get__":  # reading an attribute, such as a shape
            self.plain &= not isinstance(result, Tensor)
        else:
            self.plain &= name in _HARMLESS
        return result


def dense_stack(module: nn.Module, shape: tuple[int, ...], loss: Loss) -> Stack | None:
    """Return the dense stack that the module is equal to, or None if there is none.

    This draws from PyTorch's global generator.
    """
    duplicate = deepcopy(module).train()
    calls = _CallRecorder()
    rows = torch.randn(5, *shape)
    if draws_in_python(duplicate, rows):
        return None
    with calls:
        duplicate(rows)
    parameters = list(duplicate.parameters())
    called: list[Any] = [tensor for layer in calls.layers for tensor in layer]
    each_used_once = sorted(map(id, called)) == sorted(map(id, parameters))
    if not (calls.plain and each_used_once and all(p.requires_grad for p in parameters)):
        return None
    sizes = rows[0].numel(), *(len(weight) for weight, _ in calls.layers)
    if [weight.shape[1] for weight, _ in calls.layers] != list(sizes[:-1]):
        return None
    network = Network(sizes, loss, tanh=calls.uses_tanh)
    ends = np.cumsum([parameter.numel() for parameter in parameters])
    spans = {
        id(p): np.arange(end - p.numel(), end) for p, end in zip(parameters, ends, strict=True)
    }
    places = np.empty(network.size, np.int64)
    places[network.order()] = np.concatenate([spans[id(parameter)] for parameter in called])
    stack = Stack(network, places)
    return stack if _same_function(duplicate, stack, shape) else None


def _same_function(module: nn.Module, stack: Stack, shape: tuple[int, ...]) -> bool:
    """Whether the module and the stack give the same scores and gradients on random rows.

    The module's weights are overwritten with random ones.
    """
    parameters = list(module.parameters())
    built_in = stack.network.module()
    for parameter in parameters:
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    order = stack.places[stack.network.order()]
    weights = nn.utils.parameters_to_vector(parameters).detach()
    nn.utils.vector_to_parameters(weights[order], built_in.parameters())
    for training, scale in product((True, False), _ROW_SCALES):
        rows = scale * torch.randn(32, *shape)
        slopes = torch.randn(32, stack.network.sizes[-1])
        scores, gradient = _scores_and_gradient(module.train(training), rows.clone(), slopes)
        expected = _scores_and_gradient(built_in, rows.flatten(1), slopes)
        pairs = zip((scores, gradient[order]), expected, strict=True)
        if not all((actual - wanted).norm() <= 1e-4 * wanted.norm() for actual, wanted in pairs):
            return False
    return True


def _scores_and_gradient(module: nn.Module, rows: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the scores, and the flat gradient in the weights of the sum of `slopes * scores`."""
    scores = module(rows)
    parts = torch.autograd.grad(scores, list(module.parameters()), slopes, materialize_grads=True)
    return scores.detach(), nn.utils.parameters_to_vector([part.contiguous() for part in parts])
