"""Gradients and scores of a user's module, each from one row alone.

The module is only ever shown a batch of one row, and is a copy that is then thrown away. So
whatever it does across a batch, or remembers, one row moves only its own gradient. A module is
refused if it would compute something else on whole batches than on single rows.

Under `vmap`, the copies share the frozen parameters. No row's value can be written to those, and a
module that writes anything else to them is not run under `vmap`.
"""

import math
import random
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

from fl_dp.errors import first_line
from fl_dp.models.adapters import RowLoss
from fl_dp.models.examples import Examples
from fl_dp.models.frozen import frozen_parameters, thin_copy
from fl_dp.models.norms import refuse_live_norms
from fl_dp.streams import GLOBAL_GENERATORS

# `vmap` says this of an operation that it repeats for each row, which is only slower.
warnings.filterwarnings("ignore", "There is a performance drop")


def rows_at_a_time(module: nn.Module, shape: tuple[int, ...]) -> int:
    """Choose how many rows of this shape to score at once.

    A wide row, such as an image, has many activations, so fewer of them fit in memory. An id
    becomes as wide as its embedding.
    """
    widths = (layer.embedding_dim for layer in module.modules() if isinstance(layer, nn.Embedding))
    return min(max(2**19 // (math.prod(shape) * max(widths, default=1)), 1), 8192)


@dataclass(frozen=True)
class Vectorised:
    """Runs a module on all the rows at once, with `vmap` keeping them apart."""

    loss: RowLoss

    def gradients(self, module: nn.Module, rows: Tensor, targets: Tensor) -> list[Tensor]:
        """Return each row's gradient, as one tensor of (rows, ...) for each trainable parameter."""
        duplicate = thin_copy(module)

        def loss(weights: dict[str, Tensor], row: Tensor, target: Tensor) -> Tensor:
            return self.loss(
                functional_call(duplicate, weights, row[None]).reshape(1, -1), target[None]
            )

        weights = {name: p.detach() for name, p in duplicate.named_parameters() if p.requires_grad}
        by_row = vmap(grad(loss), (None, 0, 0), randomness="different")
        return list(by_row(weights, rows.clone(), targets).values())

    @torch.no_grad()
    def scores(self, module: nn.Module, rows: Tensor) -> Tensor:
        """Return the (rows, outputs) scores of the module in evaluation mode."""
        chunks = rows[:, None].clone().split(rows_at_a_time(module, rows.shape[1:]))
        by_chunk = [
            vmap(thin_copy(module).eval(), randomness="different")(chunk) for chunk in chunks
        ]
        return torch.cat(by_chunk).reshape(len(rows), -1)


@dataclass(frozen=True)
class Looped:
    """Runs a module on one row at a time, if `vmap` cannot, as when it branches on a value."""

    loss: RowLoss
    reason: str = ""  # why `vmap` is not used, as a clause for the user

    def gradients(self, module: nn.Module, rows: Tensor, targets: Tensor) -> list[Tensor]:
        """Return each row's gradient, as one tensor of (rows, ...) for each trainable parameter."""
        by_row = []
        for row, target in zip(rows, targets, strict=True):
            duplicate = deepcopy(module)
            weights = [parameter for parameter in duplicate.parameters() if parameter.requires_grad]
            loss = self.loss(duplicate(row[None].clone()).reshape(1, -1), target[None])
            by_row.append(torch.autograd.grad(loss, weights, materialize_grads=True))
        return [torch.stack(parts).detach() for parts in zip(*by_row, strict=True)]

    @torch.no_grad()
    def scores(self, module: nn.Module, rows: Tensor) -> Tensor:
        """Return the (rows, outputs) scores of the module in evaluation mode."""
        return torch.stack([deepcopy(module).eval()(row[None].clone()).ravel() for row in rows])


def rows_apart(
    module: nn.Module, examples: Examples, loss: RowLoss, tried_on: RowLoss
) -> Vectorised | Looped:
    """Choose how to keep this module's rows apart: `Vectorised` if that works, or else `Looped`.

    The result trains on `loss`. The trial uses the loss `tried_on`, since made-up rows have no
    targets of the task. An unsuitable module raises `ValueError`. The module is not changed.
    """
    _refuse_unsuitable(module, examples)
    rows = examples.draw(3)
    labels = torch.zeros(3, dtype=torch.int64)
    if _writes_to_frozen(module, rows):
        return Looped(loss, "its forward pass changes its frozen weights")
    try:
        Vectorised(tried_on).gradients(deepcopy(module).train(), rows, labels)
        Vectorised(tried_on).scores(deepcopy(module), rows)
    except Exception as error:  # a module may raise anything, and does so again if it is at fault
        Looped(tried_on).gradients(deepcopy(module).train(), rows, labels)
        return Looped(loss, why_vmap_failed(error))
    return Vectorised(loss)


def why_vmap_failed(error: Exception) -> str:
    """Say what a module did that failed under `vmap`, and at which line outside PyTorch."""
    cause = f"it fails under vmap with {first_line(error).partition('. ')[0].rstrip('.')}"
    if "data-dependent control flow" in str(error) or ".item()" in str(error):
        cause = "it reads a tensor's value in Python, as `if` and `.item()` do"
    libraries = Path(torch.__file__).parent, Path(__file__).parents[1]
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not any(Path(frame.filename).is_relative_to(folder) for folder in libraries):
            return f"{cause} ({Path(frame.filename).name}, line {frame.lineno})"
    return cause


@torch.no_grad()
def _writes_to_frozen(module: nn.Module, rows: Tensor) -> bool:
    """Whether a forward pass, in training or in evaluation, changes a frozen parameter."""
    if not frozen_parameters(module):
        return False
    duplicate = deepcopy(module)
    with restoring_rng():
        for training in (True, False):
            duplicate.train(training)(rows.clone())
    pairs = zip(frozen_parameters(module), frozen_parameters(duplicate), strict=True)
    return not all(torch.equal(before, after) for before, after in pairs)


def axis_advice(module: nn.Module) -> str:
    """Return advice to append to an error, if a sequence layer lacks `batch_first=True`."""
    for name, layer in module.named_modules():
        if not getattr(layer, "batch_first", True):
            return (
                f". The layer {name!r} ({type(layer).__name__}) takes its first axis for the "
                "steps of a sequence; build it with batch_first=True"
            )
    return ""


@torch.no_grad()
def _refuse_unsuitable(module: nn.Module, examples: Examples) -> None:
    """Try the module on made-up rows, and raise `ValueError` if it cannot be trained row by row.

    Its predictions must be finite and repeatable. A row's output must not depend on earlier
    batches, on the other rows of its batch, or on its place among them.
    """
    module = deepcopy(module).train()
    refuse_live_norms(module)
    weights = [parameter for parameter in module.parameters() if parameter.requires_grad]
    if not weights:
        raise ValueError("it has no trainable parameters")
    for parameter in weights:
        if not parameter.any():  # a layer that starts at zero would hide all the layers before it
            parameter.normal_(std=0.1)
    batch = examples.draw(16)
    first, second = (deepcopy(module).eval()(batch.clone()) for _ in range(2))
    if not first.isfinite().all():
        raise ValueError("it gives NaN or infinity for random rows")
    if not _close(first, second):
        raise ValueError(
            "it draws random numbers in evaluation mode, so its predictions change from call to "
            "call. Give F.dropout training=self.training, and add noise only if self.training"
        )
    rows, other_rows = examples.draw(4), examples.draw(4, scale=3)
    for mode, training in (("evaluation", False), ("training", True)):
        usual = _last_output(module.train(training), rows, rows)
        if not _close(_last_output(module, other_rows, rows), usual):
            raise ValueError(f"in {mode} mode, its output depends on the rows of earlier batches")
        usual = _last_output(module, rows)
        for changed in torch.eye(len(rows), dtype=torch.bool):
            mixed = rows.index_put((changed,), other_rows[changed])
            if not _close(_last_output(module, mixed)[~changed], usual[~changed]):
                raise ValueError(
                    f"in {mode} mode, its output for a row depends on the other rows of the batch"
                    + axis_advice(module)
                )
    one_by_one = torch.cat([_last_output(module.eval(), row[None]) for row in rows])
    if not _close(one_by_one, _last_output(module, rows)):
        raise ValueError(
            "its output for a row depends on its place in the batch, or on the number of other rows"
            + axis_advice(module)
        )


def _last_output(module: nn.Module, *batches: Tensor) -> Tensor:
    """Run a copy of the module on the batches in turn, and return its output for the last.

    The random generators are put back, so that every call makes the same draws.
    """
    duplicate = deepcopy(module)
    with torch.no_grad(), restoring_rng():
        outputs = [duplicate(batch.clone()) for batch in batches]
    return outputs[-1].reshape(len(batches[-1]), -1)


@contextmanager
def restoring_rng() -> Iterator[None]:
    """Put the global generators of Python, NumPy and PyTorch back when the block ends."""
    with GLOBAL_GENERATORS, torch.random.fork_rng(devices=[]):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-4)
