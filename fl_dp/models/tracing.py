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

from fl_dp.models.examples import Examples
from fl_dp.models.linear_ops import as_linear_op
from fl_dp.models.rows_apart import restoring_rng

Shape = tuple[int, ...]
# These take an image whose channels are last in memory, as a convolution by patches leaves it, and
# pooling is then several times faster. Others refuse it, as `view` does, or crash, as GroupNorm.
_TAKE_CHANNELS_LAST = {
    "relu",
    "tanh",
    "gelu",
    "max_pool2d",
    "avg_pool2d",
    "conv2d",
    "flatten",
    "reshape",
}


def dropout_rate(func: Callable, kwargs: dict[str, Any]) -> float:
    """The rate of a call to an active dropout that is not in place; 0 for any other call."""
    drops = func is functional.dropout and kwargs["training"] and not kwargs["inplace"]
    return kwargs["p"] if drops and kwargs["p"] < 1 else 0.0


@dataclass(frozen=True)
class LinearLayer:
    bias: str | None  # a trainable one, which is added wherever the weight is applied
    outputs: tuple[Shape, ...]  # of each call, with the units last


@dataclass(frozen=True)
class Trace:
    linear_layers: dict[str, LinearLayer]  # by the weight's name
    dropouts: tuple[tuple[Shape, float], ...]  # each one's shape and rate, in turn
    stochastic: bool  # whether it draws any other random numbers
    channels_last: bool  # whether its convolutions' results may keep their channels last
    floats_per_row: int  # that a step holds, roughly


class _Tracer(TorchFunctionMode):
    """Cuts the gradient at each linear layer, so that what is left shows a weight's other uses."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names, self.floats, self.channels_last = names, 0, True
        self.outputs: dict[tuple[str, str | None], list[Shape]] = defaultdict(list)
        self.dropouts: list[tuple[Shape, float]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (call := as_linear_op(func, args, kwargs)) and id(call.weight) in self._names:
            bias, inputs = self._names.get(id(call.bias)), call.inputs()
            sums = functional.linear(inputs, call.matrix().detach(), None if bias else call.bias)
            self.outputs[self._names[id(call.weight)], bias].append(tuple(sums.shape))
            self.floats += inputs.numel() + sums.numel()
            if sums.numel() > sums.shape[-1]:  # at several places, its gradient may be materialised
                self.floats += call.weight.numel()
            return call.result(sums + sums.new_zeros((), requires_grad=True)).contiguous()
        if rate := dropout_rate(func, kwargs):
            self.dropouts.append((tuple(args[0].shape), rate))
        result = args[0].clone() if rate else func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.floats += result.numel()
            images = any(isinstance(each, Tensor) and each.dim() > 2 for each in args)
            self.channels_last &= getattr(func, "__name__", "") in _TAKE_CHANNELS_LAST or not images
        return result


def trace_module(module: nn.Module, examples: Examples) -> Trace:
    """Trace a copy of the module. This draws from PyTorch's global generator."""
    own, row = deepcopy(module).train(), examples.draw(1)
    weights = {name: p for name, p in own.named_parameters() if p.requires_grad}
    in_python = draws_in_python(module, row)  # then its calls may differ from step to step
    tracer = _Tracer({} if in_python else {id(weight): name for name, weight in weights.items()})
    before = torch.get_rng_state()
    with tracer:
        scores = own(row)
    stochastic = in_python or not torch.equal(before, torch.get_rng_state())
    others = torch.autograd.grad(scores.sum(), list(weights.values()), allow_unused=True)
    uses = [name for name, gradient in zip(weights, others, strict=True) if gradient is not None]
    uses += [name for pair in tracer.outputs for name in pair if name]
    layers = {
        weight: LinearLayer(bias, tuple(outputs))
        for (weight, bias), outputs in tracer.outputs.items()
        if all(uses.count(name) == 1 for name in (weight, bias) if name)
    }
    materialised = (math.prod(p.shape) for name, p in weights.items() if name not in layers)
    floats = 2 * (row.numel() + tracer.floats + sum(materialised))
    dropouts = () if in_python else tuple(tracer.dropouts)
    return Trace(layers, dropouts, stochastic, tracer.channels_last, floats)


def draws_in_python(module: nn.Module, rows: Tensor) -> bool:
    """Whether training takes numbers from Python's or NumPy's generator, which are put back."""
    with restoring_rng():
        unchanged = random.random(), np.random.random()
    with restoring_rng(), torch.no_grad():
        deepcopy(module).train()(rows.clone())
        return (random.random(), np.random.random()) != unchanged
