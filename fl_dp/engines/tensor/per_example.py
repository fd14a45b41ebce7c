"""Per-example gradients of a user's module, for many lanes, mostly without materialising them.

The forward pass runs under `vmap`, over lanes and over rows, so the module is shown one row and
no row can move another's gradient. Each row has its own copy of whatever is differentiated: of a
linear layer's bias, whose gradient is that layer's delta, and of every parameter outside the
linear layers. The copies are views, and one ordinary backward pass gives all their gradients.

Axes are (lanes, batch, places, units), where a layer is applied at several places of a row.
"""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.linalg import vector_norm
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.engines.lane import SQUARE_FLOOR
from fl_dp.engines.tensor.rows import nan_where_scores_overflow
from fl_dp.models.adapters import RowLoss
from fl_dp.models.linear_ops import as_linear_op
from fl_dp.models.tracing import Trace, dropout_rate

Named = dict[str, Tensor]
Slopes = Callable[[Tensor, Tensor], Tensor]  # of scores and targets, as `Loss.slope`


class Materialised(NamedTuple):
    by_row: Tensor  # (lanes, batch, numbers)

    def squared_norms(self) -> Tensor:
        return vector_norm(self.by_row, dim=-1).square()

    def sum(self, factors: Tensor) -> Tensor:
        return factors[:, None] @ self.by_row.nan_to_num()


class Ghost(NamedTuple):
    """Σ delta ⊗ input over the places, kept as its factors: ghost clipping (Li et al. 2022)."""

    inputs: Tensor
    deltas: Tensor

    def squared_norms(self) -> Tensor:
        if self.inputs.shape[2] == 1:
            of_inputs = vector_norm(self.inputs[:, :, 0], dim=-1).square()
            of_deltas = vector_norm(self.deltas[:, :, 0], dim=-1).square()
            # Without a bias among the inputs, their square may be the one that underflows.
            return (of_inputs + SQUARE_FLOOR) * (of_deltas + SQUARE_FLOOR)
        # The places' terms may nearly cancel, and a norm that came out too small would not clip.
        inputs, deltas = self.inputs.double(), self.deltas.double()
        return ((inputs @ inputs.mT) * (deltas @ deltas.mT)).sum((2, 3)).clamp(min=0).float()

    def sum(self, factors: Tensor) -> Tensor:
        deltas = self.deltas.nan_to_num() * factors[..., None, None]
        return deltas.flatten(1, 2).mT @ self.inputs.nan_to_num().flatten(1, 2)


# Both give the rows' squared norms, as (lanes, batch), and their sum with a factor for each row.
Gradients = Materialised | Ghost


def _of_layer(inputs: Tensor, deltas: Tensor) -> Gradients:
    """A linear layer's per-example gradients, in the form that takes less work."""
    (places, width), units = inputs.shape[2:], deltas.shape[-1]
    if places == 1 or 2 * places * (width + units) < width * units:
        return Ghost(inputs, deltas)
    return Materialised((deltas.mT @ inputs).flatten(2))


class _Product(torch.autograd.Function):
    """inputs · matrixᵀ + bias. `vmap`'s own rule would copy the matrix for every row."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Nothing to save: autograd differentiates the `vmap` rule below."""

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], inputs: Tensor, matrix: Tensor, bias: Tensor
    ) -> tuple[Tensor, int]:
        """The rule over rows, which share the matrix and each have their own bias."""
        if axes[0] is None:
            inputs = inputs.expand(info.batch_size, *inputs.shape)
        else:
            inputs = inputs.movedim(axes[0], 0)
        bias = bias.movedim(axes[2], 0)
        return (inputs.flatten(0, -2) @ matrix.T).view(bias.shape) + bias, 0


def _look_up(
    ids: Tensor, table: Tensor, padding_idx: int | None, norm_type: float, **options: Any
) -> Tensor:
    """An embedding. `vmap`'s own rule joins the rows' copies of the table, so it would honour the
    padding in the first copy alone, and an id out of range would reach into another row's."""
    if any(options.values()):
        raise NotImplementedError(f"an embedding with {options}")
    found = table[torch.where(ids < 0, len(table), ids)]  # which refuses a negative id too
    if padding_idx is None:
        return found
    return torch.where(ids[..., None] == padding_idx % len(table), found.detach(), found)


class _Interceptor(TorchFunctionMode):
    """Gives each linear layer the row's bias and records its inputs. Applies the dropout masks."""

    def __init__(
        self, trace: Trace, weights: Named, biases: dict[str, list[Tensor]], masks: list[Tensor]
    ) -> None:
        super().__init__()
        self._trace, self._biases, self._masks = trace, biases, iter(masks)
        self._names = {id(weights[name]): name for name in biases}
        self.inputs: dict[str, list[Tensor]] = {name: [] for name in biases}

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (call := as_linear_op(func, args, kwargs)) and (
            name := self._names.get(id(call.weight))
        ):
            bias, inputs = self._biases[name][len(self.inputs[name])], call.inputs()
            self.inputs[name].append(inputs)
            sums = _Product.apply(inputs, call.matrix(), bias)
            included = call.bias is None or self._trace.linear_layers[name].bias
            result = call.result(sums if included else sums + call.bias)
            return result if self._trace.channels_last else result.contiguous()
        if func is functional.embedding:
            return _look_up(*args, **kwargs)
        if func is torch.embedding:
            raise NotImplementedError("torch.embedding, other than through nn.Embedding")
        if self._trace.dropouts and dropout_rate(func, kwargs):
            return args[0] * next(self._masks)
        return func(*args, **kwargs)


def slopes_of(loss: RowLoss) -> Slopes:
    """The gradient of each row's loss in its scores, given the rows' labels."""

    def slopes(scores: Tensor, labels: Tensor) -> Tensor:
        by_row = vmap(grad(loss), randomness="different")
        return by_row(scores.flatten(0, 1)[:, None], labels.reshape(-1, 1)).view(scores.shape)

    return slopes


class PerExample:
    def __init__(self, module: nn.Module, trace: Trace, slopes: Slopes) -> None:
        self._module, self._trace, self._slopes = module.train(), trace, slopes
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._shared = {
            *trace.linear_layers,
            *(layer.bias for layer in trace.linear_layers.values()),
        }

    def named(self, weights: Tensor) -> Named:
        """Views of (lanes, weights), each as (lanes, *its parameter's shape)."""
        parts = weights.split([parameter.numel() for parameter in self._trainable.values()], dim=1)
        return {
            name: part.view(len(part), *parameter.shape)
            for (name, parameter), part in zip(self._trainable.items(), parts, strict=True)
        }

    def gradients(
        self, weights: Tensor, rows: Tensor, targets: Tensor, masks: list[Tensor]
    ) -> dict[str, Gradients]:
        """By parameter, for `rows` of (lanes, batch, ...), which the module may write to."""
        named, sizes = self.named(weights.clone()), rows.shape[:2]  # it may write to those too

        def for_each_row(value: Tensor, shape: tuple[int, ...]) -> Tensor:
            spread = value.view(len(value), *[1] * (2 + len(shape) - value.dim()), *value.shape[1:])
            return spread.expand(*sizes, *shape).requires_grad_()

        shared = {name: value for name, value in named.items() if name in self._shared}
        own = {n: for_each_row(v, v.shape[1:]) for n, v in named.items() if n not in shared}
        zeros = weights.new_zeros(len(weights))
        biases = {
            name: [for_each_row(named.get(layer.bias or "", zeros), each) for each in layer.outputs]
            for name, layer in self._trace.linear_layers.items()
        }
        over_rows = vmap(self._one_row, (None, 0, 0, 0, 0), randomness="different")
        leaves = [*own.values(), *(bias for each in biases.values() for bias in each)]
        with torch.enable_grad():
            scores, inputs = vmap(over_rows, randomness="different")(
                shared, own, biases, masks, rows
            )
        slopes = nan_where_scores_overflow(self._slopes(scores.detach(), targets), scores.detach())
        # In PyTorch 2.9, the zeros of a parameter that is not used require a gradient themselves.
        found = map(
            Tensor.detach, torch.autograd.grad(scores, leaves, slopes, materialize_grads=True)
        )
        by_name: dict[str, Gradients] = {
            n: Materialised(next(found).reshape(*sizes, -1)) for n in own
        }
        return by_name | dict(self._of_linear_layers(inputs, found))

    def _of_linear_layers(
        self, inputs: dict[str, list[Tensor]], found: Iterator[Tensor]
    ) -> Iterator[tuple[str, Gradients]]:
        for name, layer in self._trace.linear_layers.items():
            deltas = _by_place([next(found) for _ in layer.outputs])
            yield name, _of_layer(_by_place(inputs[name]), deltas)
            if layer.bias:
                summed = deltas.sum(2) if deltas.shape[2] > 1 else deltas[:, :, 0]
                yield layer.bias, Materialised(summed)

    def _one_row(
        self, shared: Named, own: Named, biases: dict[str, list[Tensor]], masks: list, row: Tensor
    ) -> tuple[Tensor, dict[str, list[Tensor]]]:
        # A copy, so that it remembers nothing. Its trainable parameters are replaced anyway.
        module = deepcopy(self._module, {id(each): each for each in self._trainable.values()})
        interceptor, weights = _Interceptor(self._trace, shared, biases, masks), shared | own
        with interceptor:
            scores = functional_call(module, weights, row[None])
        return scores.reshape(-1), interceptor.inputs

    def add(self, total: Tensor, gradients: dict[str, Gradients], factors: Tensor) -> None:
        """Add the rows' gradients, times their factors, to (lanes, weights)."""
        for name, block in self.named(total).items():
            block = block.movedim(2, -1) if name in self._trace.linear_layers else block
            block += gradients[name].sum(factors).view(block.shape)


def _by_place(calls: list[Tensor]) -> Tensor:
    each = [call.detach().reshape(*call.shape[:2], -1, call.shape[-1]) for call in calls]
    return each[0] if len(each) == 1 else torch.cat(each, dim=2)
