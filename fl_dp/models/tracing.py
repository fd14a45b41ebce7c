"""Traces a user's module on one row: its linear layers, its dropout and its need of memory.

A weight counts as a linear layer if the module only ever multiplies by it, in a dense layer or a
convolution. A row's gradient in it is then Σ delta ⊗ input over the places where it is applied,
which allows ghost clipping.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.models.attention import unfused_attention
from fl_dp.models.examples import Examples
from fl_dp.models.linear_ops import LinearOp, Window, as_linear_op
from fl_dp.models.rows_apart import restoring_rng

Shape = tuple[int, ...]


def dropout_rate(func: Callable, kwargs: dict[str, Any]) -> float:
    """Return the rate of a call to an active dropout that is not in place, or else 0."""
    drops = func is functional.dropout and kwargs["training"] and not kwargs["inplace"]
    return kwargs["p"] if drops and kwargs["p"] < 1 else 0.0


@dataclass(frozen=True)
class LinearLayer:
    """A trainable weight that the module uses only in dense layers or convolutions."""

    bias: str | None  # the name of a trainable bias that is added wherever the weight is applied
    outputs: tuple[Shape, ...]  # the shape of each call's result
    windows: tuple[Window | None, ...]  # of each call


@dataclass(frozen=True)
class Trace:
    """What one forward pass in training mode showed about a module."""

    linear_layers: dict[str, LinearLayer]  # by the weight's name
    dropouts: tuple[tuple[Shape, float], ...]  # each one's shape and rate, in turn
    stochastic: bool  # whether it draws any other random numbers
    pools: bool  # whether it takes the maxima of an image's pixels
    floats_per_row: int  # roughly how many numbers a step holds in memory for each row

    @property
    def convolves(self) -> bool:
        """Whether any of the linear layers is a convolution."""
        return any(any(layer.windows) for layer in self.linear_layers.values())


class _Tracer(TorchFunctionMode):
    """Records a module's linear layers, dropouts and activations while this mode is active.

    It detaches each weight where it is used as a linear layer. A weight that still gets a gradient
    therefore has some other use.
    """

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names = names  # of the trainable parameters, by their `id`
        self.floats = 0
        self.pools = False
        self.outputs: dict[tuple[str, str | None], list[Shape]] = defaultdict(list)
        self.windows: dict[str, list[Window | None]] = defaultdict(list)
        self.dropouts: list[tuple[Shape, float]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            with self:
                return unfused_attention(*args, **kwargs)
        if (call := as_linear_op(func, args, kwargs)) and id(call.weight) in self._names:
            return self._linear_layer(func, call)
        self.pools |= func is functional.max_pool2d
        if rate := dropout_rate(func, kwargs):
            self.dropouts.append((tuple(args[0].shape), rate))
        result = args[0].clone() if rate else func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.floats += result.numel()
        return result

    def _linear_layer(self, func: Callable, call: LinearOp) -> Tensor:
        """Record a call that has a trainable weight, and compute it with that weight detached."""
        name, bias_name = self._names[id(call.weight)], self._names.get(id(call.bias))
        options = call.window.options if call.window else ()
        sums = func(call.x, call.weight.detach(), None if bias_name else call.bias, *options)
        self.outputs[name, bias_name].append(tuple(sums.shape))
        self.windows[name].append(call.window)
        places = sums.numel() // len(call.weight)
        self.floats += places * call.weight[0].numel() + sums.numel()  # with any patches
        # A weight that is applied at several places may need its gradient materialised.
        if places > 1:
            self.floats += call.weight.numel()
        # The added zero keeps the scores differentiable, although the weight is detached.
        return (sums + sums.new_zeros((), requires_grad=True)).contiguous()


def trace_module(module: nn.Module, examples: Examples) -> Trace:
    """Trace a copy of the module on one made-up row. This draws from PyTorch's global generator."""
    duplicate = deepcopy(module).train()
    row = examples.draw(1)
    weights = {name: p for name, p in duplicate.named_parameters() if p.requires_grad}
    in_python = draws_in_python(module, row)  # then its calls may differ from step to step
    tracer = _Tracer({} if in_python else {id(weight): name for name, weight in weights.items()})
    rng_state = torch.get_rng_state()
    with tracer:
        scores = duplicate(row)
    stochastic = in_python or not torch.equal(rng_state, torch.get_rng_state())
    other_gradients = torch.autograd.grad(scores.sum(), list(weights.values()), allow_unused=True)
    uses = [
        name
        for name, gradient in zip(weights, other_gradients, strict=True)
        if gradient is not None
    ]
    uses += [name for pair in tracer.outputs for name in pair if name]
    layers = {
        weight: LinearLayer(bias, tuple(outputs), tuple(tracer.windows[weight]))
        for (weight, bias), outputs in tracer.outputs.items()
        if all(uses.count(name) == 1 for name in (weight, bias) if name)
    }
    materialised = (math.prod(p.shape) for name, p in weights.items() if name not in layers)
    floats = 2 * (row.numel() + tracer.floats + sum(materialised))
    dropouts = () if in_python else tuple(tracer.dropouts)
    return Trace(layers, dropouts, stochastic, tracer.pools, floats)


def draws_in_python(module: nn.Module, rows: Tensor) -> bool:
    """Whether the module, in training mode, draws from Python's or NumPy's global generator.

    Both generators are left as they were.
    """
    with restoring_rng():
        next_draws = random.random(), np.random.random()
    with restoring_rng(), torch.no_grad():
        deepcopy(module).train()(rows.clone())
        return (random.random(), np.random.random()) != next_draws
