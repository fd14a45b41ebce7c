"""Every row's gradient in a user's module, for many lanes, without writing most of them out.

The forward pass runs under `vmap`, over lanes and over rows, so the module is shown one row and
no row can move another's gradient. Each row has a copy of its own of whatever is differentiated: of
a tapped layer's bias, whose gradient is that layer's delta, and of every parameter that is not
tapped. The copies are views, and one ordinary backward pass gives them all.

Axes are (lanes, batch, places, units), where a layer is applied at several places of a row.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.linalg import vector_norm
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.models.adapters import RowLoss
from fl_dp.models.anatomy import Anatomy, dropout_rate
from fl_dp.models.losses import CrossEntropy
from fl_dp.models.maps import map_of

Named = dict[str, Tensor]


class Gradients(Protocol):
    def squared_norms(self) -> Tensor:
        """(lanes, batch)."""

    def sum(self, factors: Tensor) -> Tensor:
        """Over the batch, with a factor for each row: (lanes, ...)."""


class WrittenOut(NamedTuple):
    by_row: Tensor  # (lanes, batch, numbers)

    def squared_norms(self) -> Tensor:
        return vector_norm(self.by_row, dim=-1).square()

    def sum(self, factors: Tensor) -> Tensor:
        return factors[:, None] @ self.by_row


class Ghost(NamedTuple):
    """Σ delta ⊗ input over the places (Goodfellow 2015; Li et al. 2022)."""

    inputs: Tensor
    deltas: Tensor

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[2] == 1:
            of_inputs, of_deltas = (vector_norm(each[:, :, 0], dim=-1) for each in self)
            return (of_inputs * of_deltas).square()
        # The places' terms may nearly cancel, and a norm that came out too small would not clip.
        inputs, deltas = self.inputs.double(), self.deltas.double()
        return ((inputs @ inputs.mT) * (deltas @ deltas.mT)).sum((2, 3)).clamp(min=0).float()

    def sum(self, factors: Tensor) -> Tensor:
        return (self.deltas * factors[..., None, None]).flatten(1, 2).mT @ self.inputs.flatten(1, 2)


def _of_layer(inputs: Tensor, deltas: Tensor) -> Gradients:
    """The form that takes less work."""
    (places, width), units = inputs.shape[2:], deltas.shape[-1]
    if places == 1 or 2 * places * (width + units) < width * units:
        return Ghost(inputs, deltas)
    return WrittenOut((deltas.mT @ inputs).flatten(2))


class _Product(torch.autograd.Function):
    """inputs · matrixᵀ + tap. `vmap`'s own rule would copy the matrix for every row."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """It only ever runs under `vmap`, whose rule below autograd can follow."""

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], inputs: Tensor, matrix: Tensor, tap: Tensor
    ) -> tuple[Tensor, int]:
        """Over the rows, which share the matrix and each have a tap."""
        same = axes[0] is None
        inputs = (
            inputs.expand(info.batch_size, *inputs.shape) if same else inputs.movedim(axes[0], 0)
        )
        tap = tap.movedim(axes[2], 0)
        return (inputs.flatten(0, -2) @ matrix.T).view(tap.shape) + tap, 0


def _look_up(
    ids: Tensor, table: Tensor, padding_idx: int | None, norm_type: float, **options: Any
) -> Tensor:
    """`vmap`'s own rule joins the rows' copies of the table into one. It would then honour the
    padding in the first alone, and an id out of range would reach into another row's."""
    if any(options.values()):
        raise NotImplementedError(f"an embedding with {options}")
    found = table[torch.where(ids < 0, len(table), ids)]  # which refuses a negative id too
    if padding_idx is None:
        return found
    return torch.where(ids[..., None] == padding_idx % len(table), found.detach(), found)


class _Tapping(TorchFunctionMode):
    """Adds its tap to each tapped layer's sums, keeps its inputs, and applies the given masks."""

    def __init__(
        self, anatomy: Anatomy, weights: Named, taps: dict[str, list[Tensor]], masks: list[Tensor]
    ) -> None:
        super().__init__()
        self._anatomy, self._taps, self._masks = anatomy, taps, iter(masks)
        self._names = {id(weights[name]): name for name in taps}
        self.inputs: dict[str, list[Tensor]] = {name: [] for name in taps}

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (call := map_of(func, args, kwargs)) and (name := self._names.get(id(call.weight))):
            tap, inputs = self._taps[name][len(self.inputs[name])], call.inputs()
            self.inputs[name].append(inputs)
            sums = _Product.apply(inputs, call.matrix(), tap)
            in_tap = call.bias is None or self._anatomy.tapped[name].bias
            result = call.result(sums if in_tap else sums + call.bias)
            return result if self._anatomy.any_layout else result.contiguous()
        if func is functional.embedding:
            return _look_up(*args, **kwargs)
        if func is torch.embedding:
            raise NotImplementedError("torch.embedding, other than through nn.Embedding")
        if self._anatomy.dropouts and dropout_rate(func, kwargs):
            return args[0] * next(self._masks)
        return func(*args, **kwargs)


class ByRow:
    def __init__(self, module: nn.Module, anatomy: Anatomy, loss: RowLoss | None) -> None:
        self._module, self._anatomy, self._loss = module.train(), anatomy, loss
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._shared = {*anatomy.tapped, *(layer.bias for layer in anatomy.tapped.values())}

    def named(self, weights: Tensor) -> Named:
        """Views of (lanes, weights), each as (lanes, *its parameter's shape)."""
        parts = weights.split([parameter.numel() for parameter in self._trainable.values()], dim=1)
        return {
            name: part.view(len(part), *parameter.shape)
            for (name, parameter), part in zip(self._trainable.items(), parts, strict=True)
        }

    def gradients(
        self, weights: Tensor, rows: Tensor, labels: Tensor, masks: list[Tensor]
    ) -> dict[str, Gradients]:
        """`rows` is (lanes, batch, *a row's shape). The module may write to it."""
        named, sizes = self.named(weights.clone()), labels.shape  # it may write to those too

        def for_each_row(value: Tensor, shape: tuple[int, ...]) -> Tensor:
            spread = value.view(len(value), *[1] * (2 + len(shape) - value.dim()), *value.shape[1:])
            return spread.expand(*sizes, *shape).requires_grad_()

        shared = {name: value for name, value in named.items() if name in self._shared}
        own = {n: for_each_row(v, v.shape[1:]) for n, v in named.items() if n not in shared}
        zeros = weights.new_zeros(len(weights))
        taps = {
            name: [for_each_row(named.get(layer.bias or "", zeros), each) for each in layer.outputs]
            for name, layer in self._anatomy.tapped.items()
        }
        over_rows = vmap(self._one_row, (None, 0, 0, 0, 0), randomness="different")
        leaves = [*own.values(), *(tap for each in taps.values() for tap in each)]
        with torch.enable_grad():
            scores, inputs = vmap(over_rows, randomness="different")(shared, own, taps, masks, rows)
        slopes = self._slopes(scores.detach(), labels)
        # In PyTorch 2.9, the zeros of a parameter that is not used require a gradient themselves.
        found = map(
            Tensor.detach, torch.autograd.grad(scores, leaves, slopes, materialize_grads=True)
        )
        by_name: dict[str, Gradients] = {
            n: WrittenOut(next(found).reshape(*sizes, -1)) for n in own
        }
        return by_name | dict(self._of_tapped(inputs, found))

    def _slopes(self, scores: Tensor, labels: Tensor) -> Tensor:
        """The gradient of each row's loss in its scores."""
        if self._loss is None:
            classes = torch.arange(scores.shape[-1], device=labels.device)
            return CrossEntropy().slope(scores, labels[..., None] == classes)
        by_row = vmap(grad(self._loss), randomness="different")
        return by_row(scores.flatten(0, 1)[:, None], labels.reshape(-1, 1)).view(scores.shape)

    def _of_tapped(
        self, inputs: dict[str, list[Tensor]], found: Iterator[Tensor]
    ) -> Iterator[tuple[str, Gradients]]:
        for name, layer in self._anatomy.tapped.items():
            deltas = _by_place([next(found) for _ in layer.outputs])
            yield name, _of_layer(_by_place(inputs[name]), deltas)
            if layer.bias:
                yield (
                    layer.bias,
                    WrittenOut(deltas.sum(2) if deltas.shape[2] > 1 else deltas[:, :, 0]),
                )

    def _one_row(
        self, shared: Named, own: Named, taps: dict[str, list[Tensor]], masks: list, row: Tensor
    ) -> tuple[Tensor, dict[str, list[Tensor]]]:
        # A copy, so that it remembers nothing. Its trainable parameters are replaced anyway.
        module = deepcopy(self._module, {id(each): each for each in self._trainable.values()})
        tapping, weights = _Tapping(self._anatomy, shared, taps, masks), shared | own
        with tapping:
            scores = functional_call(module, weights, row[None])
        return scores.reshape(-1), tapping.inputs

    def add(self, total: Tensor, gradients: dict[str, Gradients], factors: Tensor) -> None:
        """Add the rows' gradients, times their factors, to (lanes, weights)."""
        for name, block in self.named(total).items():
            block = block.movedim(2, -1) if name in self._anatomy.tapped else block
            block += gradients[name].sum(factors).view(block.shape)


def _by_place(calls: list[Tensor]) -> Tensor:
    each = [call.detach().reshape(*call.shape[:2], -1, call.shape[-1]) for call in calls]
    return each[0] if len(each) == 1 else torch.cat(each, dim=2)
