"""Whether the tensor engine can run a user's module, found out on a few rows before training."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode

from fl_dp.engines.precision import full_precision
from fl_dp.engines.tensor.per_example import PerExample, slopes_of
from fl_dp.errors import first_line
from fl_dp.models.adapters import trial_loss
from fl_dp.models.attention import unfused_attention
from fl_dp.models.custom import Wrapped, seeded, trainable
from fl_dp.models.rows_apart import Looped, restoring_rng, why_vmap_failed
from fl_dp.models.tracing import dropout_rate
from fl_dp.streams import Streams


class _WithoutDropout(TorchFunctionMode):
    """A mode in which dropout copies its input."""

    def __torch_function__(
        self, func: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention:
            with self:
                return unfused_attention(*args, **kwargs)
        return args[0] * 1 if dropout_rate(func, kwargs) else func(*args, **kwargs)


@lru_cache(8)
def obstacle(model: Wrapped) -> str:
    """Say why the tensor engine cannot follow this module, or return an empty string if it can.

    A stochastic module is compared on one row, since only then do both draw the same numbers.
    """
    if isinstance(model.rows_apart, Looped):
        return model.rows_apart.reason
    try:
        with seeded(Streams(0), "constants"), full_precision():
            if _writes_to_weights(model):
                return "its forward pass changes its weights"
            agrees = _agrees(model, 2)
            if model.trace.stochastic:
                agrees = _agrees(model, 1)
    except NotImplementedError as error:
        return f"it uses what that engine lacks ({first_line(error)})"
    except Exception as error:  # a module may raise anything
        return why_vmap_failed(error)
    if agrees:
        return ""
    return "its gradients on made-up rows come out differently there, as with a hook on a gradient"


@torch.no_grad()
def _writes_to_weights(model: Wrapped) -> bool:
    """Whether a forward pass changes the weights, which this engine would not keep."""
    weights = 100 * torch.randn(model.size)
    module = model.holding(weights).train()
    with restoring_rng():
        module(model.examples.draw(2))
    return not torch.equal(parameters_to_vector(trainable(module)), weights)


def _agrees(model: Wrapped, count: int) -> bool:
    """Whether the last of `count` lanes, of `count` rows each, gets the reference's gradient."""
    weights, total = torch.tensor(model.initial(Streams(0))), torch.zeros(count, model.size)
    rows = model.examples.draw(count**2).unflatten(0, (count, count))
    labels, loss = torch.eye(count, dtype=torch.int64), model.row_loss or trial_loss
    per_example = PerExample(model.thin_module(), model.trace, slopes_of(loss))
    reference = replace(model.rows_apart, loss=loss)
    dropouts = model.trace.dropouts
    masks = [torch.ones(count, count, *shape) for shape, _ in dropouts]
    with restoring_rng():
        gradients = per_example.gradients(weights.repeat(count, 1), rows.clone(), labels, masks)
    per_example.add(total, gradients, torch.ones(count, count))
    with restoring_rng(), _WithoutDropout() if dropouts else nullcontext():
        parts = reference.gradients(model.holding(weights), rows[-1], labels[-1])
    expected = torch.cat([part.sum(0).flatten() for part in parts])
    return bool((total[-1] - expected).norm() <= 1e-3 * expected.norm())
