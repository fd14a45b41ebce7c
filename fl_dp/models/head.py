"""Gives a user's module the affine map that was stored with it, such as its recalibration."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.models.adapters import TwoScores, as_written


def _mapped(matrix: Tensor, offsets: Tensor, module: nn.Module, _: Any, output: Tensor) -> Tensor:
    """Apply the affine map to a module's output, as a forward hook."""
    flat = output.reshape(-1, len(matrix))
    return (flat @ matrix.to(output) + offsets.to(output)).reshape(output.shape)


def _last_layer(module: nn.Module, shape: tuple[int, ...]) -> nn.Linear | None:
    """Find the dense layer whose output is the module's, if the map can be folded into it.

    It must have a bias, be called once, and share its weight with no other layer.
    """
    calls: list[tuple[nn.Linear, Tensor]] = []
    hooks = [
        layer.register_forward_hook(lambda called, _, result: calls.append((called, result)))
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
    layer, layer_output = calls[-1]
    is_output = (
        layer_output.data_ptr() == output.data_ptr()
        and layer_output.shape[-1] * 2 == output.numel()
    )
    names = [n for n, p in module.named_parameters(remove_duplicate=False) if p is layer.weight]
    used_once = len(names) == 1 and sum(call[0] is layer for call in calls) == 1
    # An operation in place, such as `relu_`, keeps the memory but replaces the `grad_fn`.
    untouched = type(layer_output.grad_fn).__name__ == "AddmmBackward0"
    return layer if is_output and used_once and untouched and layer.bias is not None else None


def with_head(
    module: nn.Module, shape: tuple[int, ...], matrix: list[list[float]], offsets: list[float]
) -> nn.Module:
    """Change the module so that it gives `scores @ matrix + offsets`, and return it.

    The map is folded into the last dense layer where that is possible, so that the `state_dict`
    includes it. Otherwise a forward hook applies it.
    """
    factors, shifts = torch.tensor(matrix), torch.tensor(offsets)
    if isinstance(module, TwoScores):  # its one logit is the difference of the two scores
        factors, shifts = factors[1:].diff(), shifts.diff()
    users_module = as_written(module)
    if layer := _last_layer(users_module, shape):
        with torch.no_grad():
            layer.weight.copy_(factors.T @ layer.weight)
            layer.bias.copy_(layer.bias @ factors + shifts)
    else:
        users_module.register_forward_hook(partial(_mapped, factors, shifts))
    return module
