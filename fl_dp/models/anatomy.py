"""What a user's module does to one row: its linear maps, its dropout and its need of memory.

A weight is *tapped* if the module only ever multiplies by it, in a dense layer or a convolution. A
row's gradient in it is then Σ delta ⊗ input over the places where it is applied, so the engine
needs only those two. A convolution is a dense layer on the patches of its input.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

Shape = tuple[int, ...]
_CONVOLUTIONS = torch.conv1d, torch.conv2d, torch.conv3d


class Map(NamedTuple):
    """One call of a dense layer or of a convolution."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    window: tuple[tuple[int, int, int], ...] = ()  # for each axis: stride, padding and dilation

    def inputs(self) -> Tensor:
        """(..., inputs). A patch has its channels last."""
        if not self.window:
            return self.x
        axes, padding = len(self.window), [pad for _, pad, _ in self.window[::-1] for _ in "lr"]
        x = (functional.pad(self.x, padding) if any(padding) else self.x).movedim(1, -1)
        for axis, (stride, _, dilation) in enumerate(self.window):
            reach = (self.weight.shape[2 + axis] - 1) * dilation + 1
            x = x.unfold(1 + axis, reach, stride)
            x = x[..., ::dilation] if dilation > 1 else x
        return x.movedim(1 + axes, -1).flatten(1 + axes)

    def matrix(self) -> Tensor:
        """(units, inputs)."""
        return self.weight.movedim(1, -1).flatten(1)

    def result(self, sums: Tensor) -> Tensor:
        """What the call returns, from (..., units)."""
        return sums.movedim(-1, 1) if self.window else sums


def linear_arguments(
    input: Tensor, weight: Tensor, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor | None]:
    return input, weight, bias


def _convolution(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Map | None:
    axes = weight.dim() - 2
    if groups != 1 or isinstance(padding, str) or input.dim() != weight.dim():
        return None
    each = (np.broadcast_to(option, axes).tolist() for option in (stride, padding, dilation))
    return Map(input, weight, bias, tuple(zip(*each, strict=True)))


def map_of(func: Callable, args: Any, kwargs: dict[str, Any]) -> Map | None:
    if func is functional.linear:
        call = Map(*linear_arguments(*args, **kwargs))
        return call if call.weight.dim() == 2 else None
    return _convolution(*args, **kwargs) if func in _CONVOLUTIONS else None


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
    floats: int  # that one row's step holds, roughly


class _Probe(TorchFunctionMode):
    """Cuts the gradient at each map, so that what is left shows a weight's other uses."""

    def __init__(self, names: dict[int, str]) -> None:
        super().__init__()
        self._names, self.floats = names, 0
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
            return call.result(sums + sums.new_zeros((), requires_grad=True))
        if rate := dropout_rate(func, kwargs):
            self.dropouts.append((tuple(args[0].shape), rate))
        result = args[0].clone() if rate else func(*args, **kwargs)
        self.floats += result.numel() if isinstance(result, Tensor) else 0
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
    return Anatomy(tapped, () if in_python else tuple(probe.dropouts), draws, floats)


def draws_in_python(module: nn.Module, rows: Tensor) -> bool:
    """Whether training takes numbers from Python's or NumPy's generator, which are put back."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    with torch.no_grad():
        deepcopy(module).train()(rows.clone())
    after = random.random(), np.random.random()
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    unchanged = random.random(), np.random.random()
    random.setstate(of_python)
    np.random.set_state(of_numpy)
    return after != unchanged
