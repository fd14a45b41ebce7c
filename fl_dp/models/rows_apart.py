"""Gradients and scores of a user's module, each from one row alone.

The module is only ever shown a batch of one row, and is a copy that is then thrown away. Whatever
it does across a batch or has_moments, one row therefore moves one gradient. A module for which that
is another function than on whole batches is refused.
"""

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy

from fl_dp.models.adapters import RowLoss
from fl_dp.streams import GLOBAL_GENERATORS

# `vmap` says this of an operation that it repeats for each row, which is only slower.
warnings.filterwarnings("ignore", "There is a performance drop")


@dataclass(frozen=True)
class Vectorised:
    """Takes all the rows at once, under `vmap`."""

    loss: RowLoss

    def gradients(self, module: nn.Module, rows: Tensor, labels: Tensor) -> list[Tensor]:
        """For each trainable parameter, (rows, *its shape)."""
        own = deepcopy(module)

        def loss(weights: dict[str, Tensor], row: Tensor, label: Tensor) -> Tensor:
            return self.loss(functional_call(own, weights, row[None]).reshape(1, -1), label[None])

        weights = {name: p.detach() for name, p in own.named_parameters() if p.requires_grad}
        by_row = vmap(grad(loss), (None, 0, 0), randomness="different")
        return list(by_row(weights, rows.clone(), labels).values())

    @torch.no_grad()
    def scores(self, module: nn.Module, rows: Tensor) -> Tensor:
        chunks = rows[:, None].clone().split(8192)
        found = [vmap(deepcopy(module).eval(), randomness="different")(each) for each in chunks]
        return torch.cat(found).reshape(len(rows), -1)


@dataclass(frozen=True)
class Looped:
    """Takes one row at a time, for what `vmap` cannot run, such as a branch on a value."""

    loss: RowLoss

    def gradients(self, module: nn.Module, rows: Tensor, labels: Tensor) -> list[Tensor]:
        by_row = []
        for row, label in zip(rows, labels, strict=True):
            own = deepcopy(module)
            weights = [parameter for parameter in own.parameters() if parameter.requires_grad]
            loss = self.loss(own(row[None].clone()).reshape(1, -1), label[None])
            by_row.append(torch.autograd.grad(loss, weights, materialize_grads=True))
        return [torch.stack(parts).detach() for parts in zip(*by_row, strict=True)]

    @torch.no_grad()
    def scores(self, module: nn.Module, rows: Tensor) -> Tensor:
        return torch.stack([deepcopy(module).eval()(row[None].clone()).ravel() for row in rows])


def rows_apart(
    module: nn.Module, shape: tuple[int, ...], own_loss: RowLoss | None = None
) -> Vectorised | Looped:
    """The faster of the two ways that works for this module. The module is not changed."""
    _refuse_unsuitable(module, shape)
    loss: RowLoss = own_loss or cross_entropy
    rows, labels = torch.randn(3, *shape), torch.zeros(3, dtype=torch.int64)
    try:
        Vectorised(loss).gradients(deepcopy(module).train(), rows, labels)
        Vectorised(loss).scores(deepcopy(module), rows)
    except Exception:  # a module may raise anything, and does so again below if it is at fault
        Looped(loss).gradients(deepcopy(module).train(), rows, labels)
        return Looped(loss)
    return Vectorised(loss)


def _refuse_unsuitable(module: nn.Module, shape: tuple[int, ...]) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise ValueError(
                f"the layer {name!r} ({type(layer).__name__}) mixes the rows of a batch; use "
                "GroupNorm or LayerNorm"
            )
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise ValueError("it has no trainable parameters")
    rows, others = torch.randn(4, *shape), 3 * torch.randn(4, *shape) + 1
    for mode, training in (("evaluation", False), ("training", True)):
        module = deepcopy(module).train(training)
        usual = _last_output(module, rows, rows)
        if not _same(_last_output(module, others, rows), usual):
            raise ValueError(f"in {mode} mode, its output depends on the rows of earlier batches")
        if not _same(_last_output(module, rows, torch.cat([rows[:2], others[2:]]))[:2], usual[:2]):
            raise ValueError(
                f"in {mode} mode, its output for a row depends on the other rows of the batch"
            )
    if not _same(_last_output(module.eval(), rows[:1]), _last_output(module, rows)[:1]):
        raise ValueError("its output for a row depends on the number of other rows in the batch")


def _last_output(module: nn.Module, *batches: Tensor) -> Tensor:
    """A copy's output for the last of the batches, always with the same random draws."""
    own = deepcopy(module)
    with torch.no_grad(), restoring_rng():
        outputs = [own(batch.clone()) for batch in batches]
    return outputs[-1].reshape(len(batches[-1]), -1)


@contextmanager
def restoring_rng() -> Iterator[None]:
    """Put the global generators of Python, NumPy and PyTorch back afterwards."""
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        of_python, of_numpy = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)
