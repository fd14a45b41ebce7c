"""A stored model's last affine map, for a user's module, whose weights cannot take it in."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.models.adapters import OneScore, TwoScores


def _mapped(matrix: Tensor, offsets: Tensor, module: nn.Module, _: Any, output: Tensor) -> Tensor:
    return output @ matrix.to(output) + offsets.to(output)


def _scaled(slope: float, offset: float, module: nn.Module, _: Any, output: Tensor) -> Tensor:
    return slope * output + offset


def with_head(module: nn.Module, matrix: list[list[float]], offsets: list[float]) -> nn.Module:
    """By a forward hook, so that the module keeps its class and its `state_dict`."""
    if isinstance(module, TwoScores):
        slope = matrix[1][1] - matrix[1][0]
        module.inner.register_forward_hook(partial(_scaled, slope, offsets[1] - offsets[0]))
    elif isinstance(module, OneScore):
        module.inner.register_forward_hook(partial(_scaled, matrix[0][0], offsets[0]))
    else:
        module.register_forward_hook(partial(_mapped, torch.tensor(matrix), torch.tensor(offsets)))
    return module
