"""Gradients and scores of a user's module, each from one row alone.

The module is only ever shown a batch of one row, and is a copy that is then thrown away. Whatever
it does across a batch or remembers, one row therefore moves one gradient. A module for which that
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

from fl_dp.models.adapters import RowLoss
from fl_dp.models.examples import Examples
from fl_dp.models.norms import refuse_live_norms
from fl_dp.streams import GLOBAL_GENERATORS

# `vmap` says this of an operation that it repeats for each row, which is only slower.
warnings.filterwarnings("ignore", "There is a performance drop")


@dataclass(frozen=True)
class Vectorised:
    """Takes all the rows at once, under `vmap`."""

    loss: RowLoss

    def gradients(self, module: nn.Module, rows: Tensor, targets: Tensor) -> list[Tensor]:
        """For each trainable parameter, (rows, *its shape)."""
        own = deepcopy(module)

        def loss(weights: dict[str, Tensor], row: Tensor, target: Tensor) -> Tensor:
            return self.loss(functional_call(own, weights, row[None]).reshape(1, -1), target[None])

        weights = {name: p.detach() for name, p in own.named_parameters() if p.requires_grad}
        by_row = vmap(grad(loss), (None, 0, 0), randomness="different")
        return list(by_row(weights, rows.clone(), targets).values())

    @torch.no_grad()
    def scores(self, module: nn.Module, rows: Tensor) -> Tensor:
        chunks = rows[:, None].clone().split(8192)
        found = [vmap(deepcopy(module).eval(), randomness="different")(each) for each in chunks]
        return torch.cat(found).reshape(len(rows), -1)


@dataclass(frozen=True)
class Looped:
    """Takes one row at a time, for what `vmap` cannot run, such as a branch on a value."""

    loss: RowLoss

    def gradients(self, module: nn.Module, rows: Tensor, targets: Tensor) -> list[Tensor]:
        by_row = []
        for row, target in zip(rows, targets, strict=True):
            own = deepcopy(module)
            weights = [parameter for parameter in own.parameters() if parameter.requires_grad]
            loss = self.loss(own(row[None].clone()).reshape(1, -1), target[None])
            by_row.append(torch.autograd.grad(loss, weights, materialize_grads=True))
        return [torch.stack(parts).detach() for parts in zip(*by_row, strict=True)]

    @torch.no_grad()
    def scores(self, module: nn.Module, rows: Tensor) -> Tensor:
        return torch.stack([deepcopy(module).eval()(row[None].clone()).ravel() for row in rows])


def rows_apart(
    module: nn.Module, examples: Examples, loss: RowLoss, tried_on: RowLoss
) -> Vectorised | Looped:
    """The faster of the two ways that works for this module. The module is not changed."""
    _refuse_unsuitable(module, examples)
    rows, labels = examples.draw(3), torch.zeros(3, dtype=torch.int64)
    try:
        Vectorised(tried_on).gradients(deepcopy(module).train(), rows, labels)
        Vectorised(tried_on).scores(deepcopy(module), rows)
    except Exception:  # a module may raise anything, and does so again below if it is at fault
        Looped(tried_on).gradients(deepcopy(module).train(), rows, labels)
        return Looped(loss)
    return Vectorised(loss)


def axis_advice(module: nn.Module) -> str:
    """What to add to a refusal, if a layer for sequences may have taken the rows for steps."""
    for name, layer in module.named_modules():
        if not getattr(layer, "batch_first", True):
            return (
                f". The layer {name!r} ({type(layer).__name__}) takes its first axis for the "
                "steps of a sequence; build it with batch_first=True"
            )
    return ""


@torch.no_grad()
def _refuse_unsuitable(module: nn.Module, examples: Examples) -> None:
    refuse_live_norms(module := deepcopy(module).train())
    if not (weights := [parameter for parameter in module.parameters() if parameter.requires_grad]):
        raise ValueError("it has no trainable parameters")
    for parameter in (each for each in weights if not each.any()):
        parameter.normal_(std=0.1)  # a layer that starts at zero would hide all before it
    many = examples.draw(16)
    first, second = (deepcopy(module).eval()(many.clone()) for _ in range(2))
    if not first.isfinite().all():
        raise ValueError("it gives NaN or infinity for random rows")
    if not _same(first, second):
        raise ValueError(
            "it draws random numbers in evaluation mode, so its predictions change from call to "
            "call. Give F.dropout training=self.training, and add noise only if self.training"
        )
    rows, others = examples.draw(4), examples.draw(4, scale=3)
    for mode, training in (("evaluation", False), ("training", True)):
        usual = _last_output(module.train(training), rows, rows)
        if not _same(_last_output(module, others, rows), usual):
            raise ValueError(f"in {mode} mode, its output depends on the rows of earlier batches")
        usual = _last_output(module, rows)
        for changed in torch.eye(len(rows), dtype=torch.bool):
            mixed = rows.index_put((changed,), others[changed])
            if not _same(_last_output(module, mixed)[~changed], usual[~changed]):
                raise ValueError(
                    f"in {mode} mode, its output for a row depends on the other rows of the batch"
                    + axis_advice(module)
                )
    alone = torch.cat([_last_output(module.eval(), row[None]) for row in rows])
    if not _same(alone, _last_output(module, rows)):
        raise ValueError(
            "its output for a row depends on its place in the batch, or on the number of other rows"
            + axis_advice(module)
        )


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
