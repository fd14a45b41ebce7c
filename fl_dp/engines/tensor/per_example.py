"""Per-example gradients of a user's module, for many lanes, mostly without materialising them.

The forward pass runs under `vmap`, over lanes and over rows, so the module is shown one row and
no row can move another's gradient. Each row has its own copy of whatever is differentiated: of a
linear layer's bias, whose gradient is that layer's delta, and of every parameter outside the
linear layers. The copies are views, and one ordinary backward pass gives all their gradients.

Axes are (lanes, batch, places, units), where a layer is applied at several places of a row.
"""

from collections import OrderedDict
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fl_dp.engines.tensor import images
from fl_dp.engines.tensor.frozen_layers import FrozenLayers
from fl_dp.engines.tensor.gradients import Gradients, Materialised, joined_copies, of_layer
from fl_dp.engines.tensor.image_layers import rows_first
from fl_dp.engines.tensor.rows import nan_where_scores_overflow
from fl_dp.models.adapters import RowLoss
from fl_dp.models.attention import unfused_attention
from fl_dp.models.linear_ops import LinearOp, as_linear_op
from fl_dp.models.tracing import LinearLayer, Trace, dropout_rate

Named = dict[str, Tensor]
Slopes = Callable[[Tensor, Tensor], Tensor]  # of scores and targets, as `Loss.slope`


class _Product(torch.autograd.Function):
    """The function inputs · matrixᵀ + bias, for which `vmap` would copy the matrix for each row."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        """Save nothing, since autograd differentiates the `vmap` rule below."""

    @staticmethod
    def vmap(
        info: Any, axes: tuple[Any, ...], inputs: Tensor, matrix: Tensor, bias: Tensor
    ) -> tuple[Tensor, int]:
        """Apply the product to many rows, which share the matrix and each have a bias."""
        inputs = rows_first(inputs, axes[0], info.batch_size)
        bias = bias.movedim(axes[2], 0)
        return (inputs.flatten(0, -2) @ matrix.T).view(bias.shape) + bias, 0


def _look_up(
    ids: Tensor, table: Tensor, padding_idx: int | None, norm_type: float, **options: Any
) -> Tensor:
    """Look up an embedding by plain indexing.

    `vmap`'s rule joins the rows' copies of the table. It would honour the padding in the first copy
    alone, and an id out of range would reach into another row's.
    """
    if any(options.values()):
        raise NotImplementedError(f"an embedding with {options}")
    vectors = table[torch.where(ids < 0, len(table), ids)]  # which refuses a negative id too
    if padding_idx is None:
        return vectors
    return torch.where(ids[..., None] == padding_idx % len(table), vectors.detach(), vectors)


class _Interceptor(TorchFunctionMode):
    """A mode that gives linear layers a row's biases, notes their inputs, and masks dropout."""

    def __init__(
        self,
        trace: Trace,
        frozen: FrozenLayers,
        weights: Named,
        biases: dict[str, list[Tensor]],
        masks: list[Tensor],
        is_one_lane: bool,
    ) -> None:
        super().__init__()
        self._trace, self._biases, self._masks = trace, biases, iter(masks)
        self._frozen = frozen
        self._is_one_lane = is_one_lane
        self._names = {id(weights[name]): name for name in biases}
        self.inputs: dict[str, list[Tensor]] = {name: [] for name in biases}

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if (call := as_linear_op(func, args, kwargs)) and (
            name := self._names.get(id(call.weight))
        ):
            return self._linear_layer(name, call)
        if call and self._frozen.takes(call):
            return self._frozen.apply(call)
        if func is functional.scaled_dot_product_attention:
            with self:
                return unfused_attention(*args, **kwargs)
        if func in images.QUICK_ON_CPU and args and args[0].is_cpu:
            return self._laid_out(images.QUICK_ON_CPU[func](*args, **kwargs))
        if func in (Tensor.view, Tensor.view_as):
            return images.view_or_copy(func, *args, **kwargs)
        if func is functional.embedding:
            return _look_up(*args, **kwargs)
        if func is torch.embedding:
            raise NotImplementedError("torch.embedding, other than through nn.Embedding")
        if self._trace.dropouts and dropout_rate(func, kwargs):
            return args[0] * next(self._masks)
        return func(*args, **kwargs)

    def _laid_out(self, result: Tensor) -> Tensor:
        """Leave an image's channels last in memory, unless that could reorder random draws."""
        return result.contiguous() if self._trace.stochastic else result

    def _linear_layer(self, name: str, call: LinearOp) -> Tensor:
        bias = self._biases[name][len(self.inputs[name])]
        self.inputs[name].append(call.x)
        if call.window:
            sums = self._laid_out(images.convolve(call, bias))
        elif self._is_one_lane:  # for which `vmap` makes one product anyway
            sums = functional.linear(call.x, call.weight) + bias
        else:
            sums = _Product.apply(call.x, call.weight, bias)
        if call.bias is None or self._trace.linear_layers[name].bias:
            return sums
        return sums + call.bias.reshape(-1, *[1] * (call.weight.dim() - 2))


def slopes_of(loss: RowLoss) -> Slopes:
    """Return a function from scores and labels to the gradient of each row's loss in its scores."""

    def slopes(scores: Tensor, labels: Tensor) -> Tensor:
        by_row = vmap(grad(loss), randomness="different")
        return by_row(scores.flatten(0, 1)[:, None], labels.reshape(-1, 1)).view(scores.shape)

    return slopes


class PerExample:
    """The per-example gradients of one module, under the weights of many lanes at once."""

    def __init__(self, module: nn.Module, trace: Trace, slopes: Slopes) -> None:
        self._module, self._trace, self._slopes = module.train(), trace, slopes
        self._trainable = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._frozen = FrozenLayers(module)
        self._shared = {
            *trace.linear_layers,
            *(layer.bias for layer in trace.linear_layers.values()),
        }

    def named(self, weights: Tensor) -> Named:
        """Split (lanes, weights) into a view of each parameter, as (lanes, *its shape)."""
        parts = weights.split([parameter.numel() for parameter in self._trainable.values()], dim=1)
        return {
            name: part.view(len(part), *parameter.shape)
            for (name, parameter), part in zip(self._trainable.items(), parts, strict=True)
        }

    def gradients(
        self, weights: Tensor, rows: Tensor, targets: Tensor, masks: list[Tensor], copies: int = 1
    ) -> dict[str, Gradients]:
        """Return the rows' gradients by parameter. The module may write to the `rows`.

        `rows` are (lanes, batch, ...), and `masks` has the factors of each dropout. Each run of so
        many `copies` counts as one row, whose gradient is the mean of theirs.
        """
        # These are copies, since the module may write to its weights too.
        named = {name: value.clone() for name, value in self.named(weights).items()}
        sizes = rows.shape[:2]

        def for_each_row(value: Tensor, shape: tuple[int, ...]) -> Tensor:
            new_axes = [1] * (2 + len(shape) - value.dim())
            aligned = value.view(len(value), *new_axes, *value.shape[1:])
            return aligned.expand(*sizes, *shape).requires_grad_()

        shared = {name: value for name, value in named.items() if name in self._shared}
        copied = {
            name: for_each_row(value, value.shape[1:])
            for name, value in named.items()
            if name not in shared
        }
        zeros = weights.new_zeros(len(weights))
        biases = {}
        for name, layer in self._trace.linear_layers.items():
            pixels = [1] * (named[name].dim() - 3)
            bias = named.get(layer.bias or "", zeros).view(len(weights), -1, *pixels)
            biases[name] = [for_each_row(bias, shape) for shape in layer.outputs]
        over_rows = vmap(
            partial(self._one_row, len(weights) == 1), (None, 0, 0, 0, 0), randomness="different"
        )
        leaves = [*copied.values(), *(bias for calls in biases.values() for bias in calls)]
        with torch.enable_grad():
            scores, inputs = _over_lanes(over_rows, len(weights))(
                shared, copied, biases, masks, rows
            )
        slopes = nan_where_scores_overflow(self._slopes(scores.detach(), targets), scores.detach())
        slopes /= copies
        # In PyTorch 2.9, the zeros of a parameter that is not used require a gradient themselves.
        of_leaves = map(
            Tensor.detach, torch.autograd.grad(scores, leaves, slopes, materialize_grads=True)
        )
        by_name: dict[str, Gradients] = {
            name: _summed(joined_copies(next(of_leaves).reshape(*sizes, -1), copies))
            for name in copied
        }
        for name, layer in self._trace.linear_layers.items():
            deltas = [next(of_leaves) for _ in layer.outputs]
            if layer.bias:
                by_name[layer.bias] = _of_bias(layer, deltas, copies)
            by_name[name] = _of_linear_layer(layer, inputs[name], deltas, copies)
        return by_name

    def _one_row(
        self,
        is_one_lane: bool,
        shared: Named,
        copied: Named,
        biases: dict[str, list[Tensor]],
        masks: list,
        row: Tensor,
    ) -> tuple[Tensor, dict[str, list[Tensor]]]:
        interceptor = _Interceptor(self._trace, self._frozen, shared, biases, masks, is_one_lane)
        module = self._fresh_module()
        with interceptor:
            scores = functional_call(module, shared | copied, row[None])
        return scores.reshape(-1), interceptor.inputs

    def _fresh_module(self) -> nn.Module:
        """Return a copy of the module, so that nothing is remembered from one call to the next.

        It shares the parameters. The trainable ones are replaced anyway, and `vmap` lets no row's
        value into the frozen ones.
        """
        made: dict[int, Any] = {id(weight): weight for weight in self._module.parameters()}
        # Each layer has a dozen empty tables of hooks, which `deepcopy` is slow to make itself.
        for layer in self._module.modules():
            for value in vars(layer).values():
                if type(value) in (dict, OrderedDict, set) and not value:
                    made[id(value)] = type(value)()
        return deepcopy(self._module, made)

    def add(self, total: Tensor, gradients: dict[str, Gradients], factors: Tensor) -> None:
        """Add the rows' gradients, times their factors, to (lanes, weights)."""
        for name, block in self.named(total).items():
            block = block.movedim(2, -1) if name in self._trace.linear_layers else block
            block += gradients[name].sum(factors).view(block.shape)


def _summed(by_place: Tensor) -> Materialised:
    """Add up the terms of each row's gradient, which are (lanes, batch, places, numbers)."""
    return Materialised(by_place.sum(2) if by_place.shape[2] > 1 else by_place[:, :, 0])


def _of_linear_layer(
    layer: LinearLayer, inputs: list[Tensor], deltas: list[Tensor], copies: int
) -> Gradients:
    """Return the rows' gradients in a layer's weight, from the tensors of each of its calls."""
    inputs, deltas = ([_joined(call, copies) for call in calls] for calls in (inputs, deltas))
    only_window = layer.windows[0] if len(layer.windows) == 1 else None
    if only_window and (kernels := images.by_kernel(inputs[0], deltas[0], only_window)):
        return kernels
    for call, window in enumerate(layer.windows):
        if window:
            inputs[call] = images.patches(inputs[call], window)
            deltas[call] = deltas[call].movedim(3, -1)
    return of_layer(_by_place(inputs), _by_place(deltas))


def _of_bias(layer: LinearLayer, deltas: list[Tensor], copies: int) -> Materialised:
    """Return the rows' gradients in a layer's bias, from the deltas of each of its calls."""
    if layer.windows[0]:
        deltas = [call.sum(tuple(range(4, call.dim()))) for call in deltas]
    return _summed(joined_copies(_by_place(deltas), copies))


def _joined(call: Tensor, copies: int) -> Tensor:
    """Join each row's copies along the axis that the module took for its batch."""
    call = call.detach() if call.dim() > 3 else call.detach()[:, :, None]
    return call.unflatten(1, (-1, copies)).flatten(2, 3)


def _by_place(calls: list[Tensor]) -> Tensor:
    """Join the tensors of a layer's calls as (lanes, batch, places, units)."""
    parts = [call.reshape(*call.shape[:2], -1, call.shape[-1]) for call in calls]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def _over_lanes(function: Callable[..., Any], lanes: int) -> Callable[..., Any]:
    """Map a function over the lanes. A single one is spared `vmap`, which changes layouts."""
    if lanes > 1:
        return vmap(function, randomness="different")

    def of_one_lane(*arguments: Any) -> Any:
        results = function(*_map_tensors(lambda x: x.squeeze(0), arguments))
        return _map_tensors(lambda x: x[None], results)

    return of_one_lane


def _map_tensors(function: Callable[[Tensor], Tensor], nested: Any) -> Any:
    """Apply a function to each tensor in nested lists, tuples and dicts."""
    if isinstance(nested, Tensor):
        return function(nested)
    if isinstance(nested, dict):
        return {key: _map_tensors(function, item) for key, item in nested.items()}
    return [_map_tensors(function, item) for item in nested]
