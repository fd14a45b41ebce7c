"""What a user's module does to one row: its linear maps, its dropout and its need of memory.

A weight is *tapped* if the module only ever multiplies by it, in a dense layer or a convolution. A
row's gradient in it is then Σ delta ⊗ input over the places where it is applied, so the engine
needs only those two.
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

from fl_dp.models.maps import map_of
from fl_dp.models.rows_apart import same_draws

Shape = tuple[int, ...]
# These take an image whose channels are last in memory, as a convolution by patches leaves it, and
# pooling is then several times faster. Others refuse it, as `view` does, or crash, as GroupNorm.
_ANY_LAYOUT = {"relu", "tanh", "gelu", "max_pool2d", "avg_pool2d", "conv2d", "flatten", "reshape"}


def dropout_rate(func: Callable, kwargs: dict[str, Any]) -> float:
    """0 for any call but that of a dropout which is on, and returns a new tensor."""
    drops = func is functional.dropout and kwargs["training"] and not kwargs["inplace"]
    return kwargs["p"] if drops and kwargs["p"] < 1 else 0.0


@dataclass(frozen=True)
class Tapped:
    bias: str | None  # a trainable one, which is added wherever the weight is applied
    outputs: tuple[Shape, ...]  # of each call, with the units last


@dataclass(frozen=True)
class Anatomy:
    tapped: dict[str, Tapped]  # by the weight's name
    dropouts: tuple[tuple[Shape, float], ...]  # each one's shape and rate, in turn
    draws: bool  # whether it draws any other random numbers
    any_layout: bool  # whether its convolutions' results may keep their channels last
    floats: int  # that one row's step holds, roughly


class _Probe(TorchFunctionMode):
    """Cuts the gradient at each map, so that what is left shows a weight's other uses."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names, self.floats, self.any_layout = names, 0, True
        self.outputs: dict[tuple[str, str | None], list[Shape]] = defaultdict(list)
        self.dropouts: list[tuple[Shape, float]] = []

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (call := map_of(func, args, kwargs)) and id(call.weight) in self._names:
            bias, inputs = self._names.get(id(call.bias)), call.inputs()
            sums = functional.linear(inputs, call.matrix().detach(), None if bias else call.bias)
            self.outputs[self._names[id(call.weight)], bias].append(tuple(sums.shape))
            many = sums.numel() > sums.shape[-1]  # and so its gradient may be written out
            self.floats += inputs.numel() + sums.numel() + many * call.weight.numel()
            return call.result(sums + sums.new_zeros((), requires_grad=True)).contiguous()
        if rate := dropout_rate(func, kwargs):
            self.dropouts.append((tuple(args[0].shape), rate))
        result = args[0].clone() if rate else func(*args, **kwargs)
        if isinstance(result, Tensor):
            self.floats += result.numel()
            images = any(isinstance(each, Tensor) and each.dim() > 2 for each in args)
            self.any_layout &= getattr(func, "__name__", "") in _ANY_LAYOUT or not images
        return result


def anatomy_of(module: nn.Module, shape: Shape) -> Anatomy:
    """It draws from PyTorch's global generator, and leaves the module as it is."""
    own, row = deepcopy(module).train(), torch.randn(1, *shape)
    weights = {name: p for name, p in own.named_parameters() if p.requires_grad}
    in_python = draws_in_python(module, row)  # then its calls may differ from step to step
    probe = _Probe({} if in_python else {id(weight): name for name, weight in weights.items()})
    before = torch.get_rng_state()
    with probe:
        scores = own(row)
    draws = in_python or not torch.equal(before, torch.get_rng_state())
    others = torch.autograd.grad(scores.sum(), list(weights.values()), allow_unused=True)
    uses = [name for name, gradient in zip(weights, others, strict=True) if gradient is not None]
    uses += [name for pair in probe.outputs for name in pair if name]
    tapped = {
        weight: Tapped(bias, tuple(outputs))
        for (weight, bias), outputs in probe.outputs.items()
        if all(uses.count(name) == 1 for name in (weight, bias) if name)
    }
    written_out = (math.prod(p.shape) for name, p in weights.items() if name not in tapped)
    floats = 2 * (row.numel() + probe.floats + sum(written_out))
    dropouts = () if in_python else tuple(probe.dropouts)
    return Anatomy(tapped, dropouts, draws, probe.any_layout, floats)


def draws_in_python(module: nn.Module, rows: Tensor) -> bool:
    """Whether training takes numbers from Python's or NumPy's generator, which are put back."""
    with same_draws():
        unchanged = random.random(), np.random.random()
    with same_draws(), torch.no_grad():
        deepcopy(module).train()(rows.clone())
        return (random.random(), np.random.random()) != unchanged
