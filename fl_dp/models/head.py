"""Gives a user's module the affine map that was stored with it, such as its recalibration."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.models.adapters import TwoScores, as_written


def _mapped(matrix: Tensor, offsets: Tensor, module: nn.Module, _: Any, output: Tensor) -> Tensor:
    flat = output.reshape(-1, len(matrix))
    return (flat @ matrix.to(output) + offsets.to(output)).reshape(output.shape)


def _last_layer(module: nn.Module, shape: tuple[int, ...]) -> nn.Linear | None:
    """The dense layer whose output is the module's own, if its weights have no other use."""
    calls: list[tuple[nn.Linear, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda own, _, out: calls.append((own, out)))
        for layer in module.modules()
        if type(layer) is nn.Linear
    ]
    try:
        output = module(torch.zeros(2, *shape))
    finally:
        for hook in hooks:
            hook.remove()
    if not calls:
        return None
    layer, given = calls[-1]
    same = given.data_ptr() == output.data_ptr() and given.shape[-1] * 2 == output.numel()
    names = [n for n, p in module.named_parameters(remove_duplicate=False) if p is layer.weight]
    alone = len(names) == 1 and sum(call[0] is layer for call in calls) == 1
    untouched = type(given.grad_fn).__name__ == "AddmmBackward0"  # by any step in place
    return layer if same and alone and untouched and layer.bias is not None else None


def with_head(
    module: nn.Module, shape: tuple[int, ...], matrix: list[list[float]], offsets: list[float]
) -> nn.Module:
    """In its last dense layer, so that its `state_dict` has the map; or else by a forward hook."""
    factors, shifts = torch.tensor(matrix), torch.tensor(offsets)
    if isinstance(module, TwoScores):  # whose one logit is the difference of the two
        factors, shifts = factors[1:].diff(), shifts.diff()
    if layer := _last_layer(own := as_written(module), shape):
        with torch.no_grad():
            layer.weight.copy_(factors.T @ layer.weight)
            layer.bias.copy_(layer.bias @ factors + shifts)
    else:
        own.register_forward_hook(partial(_mapped, factors, shifts))
    return module
