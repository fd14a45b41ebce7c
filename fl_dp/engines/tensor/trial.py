"""Whether the tensor engine can run a user's module, found out on a few rows before training."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

from fl_dp.engines.tensor.by_row import ByRow
from fl_dp.models.anatomy import dropout_rate
from fl_dp.models.custom import Wrapped, seeded, trainable
from fl_dp.models.rows_apart import same_draws
from fl_dp.streams import Streams


class _KeepingAll(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] * 1 if dropout_rate(func, kwargs or {}) else func(*args, **kwargs or {})


@lru_cache(8)
def follows(model: Wrapped) -> bool:
    """It must give the reference's gradients. Two sides draw alike only for a single row."""
    try:
        with seeded(Streams(0), "constants"):
            if not model.vectorised or _moves_its_weights(model):
                return False
            agrees = _agrees(model, 2)
            return _agrees(model, 1) if model.anatomy.draws else agrees
    except Exception:  # a module may raise anything; the terminal says which engine it gets
        return False


@torch.no_grad()
def _moves_its_weights(model: Wrapped) -> bool:
    """As a constraint on them does. Without DP the reference lets that last, and this would not."""
    weights = 100 * torch.randn(model.size)
    module = model.holding(weights).train()
    with same_draws():
        module(torch.randn(2, *model.shape))
    return not torch.equal(parameters_to_vector(trainable(module)), weights)


def _agrees(model: Wrapped, count: int) -> bool:
    """In the last of `count` lanes of `count` rows."""
    weights, total = torch.tensor(model.initial(Streams(0))), torch.zeros(count, model.size)
    rows, labels = torch.randn(count, count, *model.shape), torch.eye(count, dtype=torch.int64)
    by_row, dropouts = ByRow(model.module(), model.anatomy, model.row_loss), model.anatomy.dropouts
    masks = [torch.ones(count, count, *shape) for shape, _ in dropouts]
    with same_draws():
        gradients = by_row.gradients(weights.repeat(count, 1), rows.clone(), labels, masks)
    by_row.add(total, gradients, torch.ones(count, count))
    with same_draws(), _KeepingAll() if dropouts else nullcontext():
        parts = model.rows_apart.gradients(model.holding(weights), rows[-1], labels[-1])
    expected = torch.cat([part.sum(0).flatten() for part in parts])
    return bool((total[-1] - expected).norm() <= 1e-3 * expected.norm())
