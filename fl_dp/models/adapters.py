"""Adapts the forms in which users give a model, and tells one model or loss from another.

A module may be already built, may give one logit for two classes, or may come with its own loss.
"""

import hashlib
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fl_dp.identity import own_code, plain_values
from fl_dp.models.examples import Examples
from fl_dp.models.losses import CROSS_ENTROPY, Loss
from fl_dp.models.norms import frozen_norms

# The loss of one row, from its scores of shape (1, outputs) and its target. Under the cross-entropy
# of classification the target is a label of shape (1,). Otherwise it is a row of `Split.targets`.
RowLoss = Callable[[Tensor, Tensor], Tensor]


def _array_as_list(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def state_digest(module: nn.Module) -> str:
    """Hash a built module: its layers, their options and weights, and which of them train."""
    # A `repr` with a memory address would differ from one process to the next.
    digest = hashlib.sha256(repr(module).encode() if " at 0x" not in repr(module) else b"")
    for layer in module.modules():  # a tensor may be a plain attribute
        attributes = {
            key: _array_as_list(value) for key, value in vars(layer).items() if key[0] != "_"
        }
        digest.update(plain_values(attributes).encode())
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            digest.update(name.encode() + value.detach().cpu().double().numpy().tobytes())
    digest.update(bytes(parameter.requires_grad for parameter in module.parameters()))
    return digest.hexdigest()


def name_of(part: Any) -> str:
    """Name a class or function by its import path, or an instance by its class and a digest."""
    if isinstance(part, Instance):
        return part.name
    if hasattr(part, "__qualname__"):
        return f"{part.__module__}.{part.__qualname__}"
    state = state_digest(part) if isinstance(part, nn.Module) else _callable_digest(part)
    return f"{type(part).__qualname__} instance {state[:12]}"


def _callable_digest(part: Any) -> str:
    """Hash the code and the state of a callable object, such as a `functools.partial`."""
    state = (
        getattr(part, "args", ()),
        getattr(part, "keywords", None),
        getattr(part, "__dict__", {}),
    )
    return hashlib.sha256((repr(state) + "".join(loss_code(part))).encode()).hexdigest()


def loss_code(loss: Any) -> list[str]:
    """Return what identifies a user's loss: its name, source, closed-over values and defaults."""
    loss = getattr(loss, "func", loss)
    captured = [cell.cell_contents for cell in getattr(loss, "__closure__", None) or ()]
    captured += getattr(loss, "__defaults__", None) or ()
    definition = loss if hasattr(loss, "__qualname__") else type(loss)
    return [
        name_of(definition),
        *own_code([definition]),
        plain_values(list(map(_array_as_list, captured))),
    ]


class Instance:
    """A factory that stands for a module which the user has already built.

    Each call returns a copy of the module as it was given, so every seed starts from its weights.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = deepcopy(module).to("cpu", torch.float32)
        frozen = frozen_norms(self._module)
        self._module.train()
        for norm in frozen:
            norm.eval()
        self._module.zero_grad()
        self.name = name_of(self._module)

    def __call__(self) -> nn.Module:
        """Return a new copy of the module, on the CPU and in float32."""
        return deepcopy(self._module)


class TwoScores(nn.Module):
    """Wraps a module that gives one logit, so that it gives a score for each of two classes.

    The logit is the positive class's score, and the other class's is 0.
    """

    def __init__(self, inner: nn.Module, flat: bool) -> None:
        super().__init__()
        self.inner = inner
        self.flat = flat  # whether `inner` gives (rows,), and not (rows, 1)

    def forward(self, rows: Tensor) -> Tensor:
        """Compute the (rows, 2) scores, whose first column is zero."""
        return nn.functional.pad(self.inner(rows).reshape(-1, 1), (1, 0))


class OneScore(nn.Module):
    """Wraps a module that gives (rows,), so that it gives (rows, 1) for a task with one output."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, rows: Tensor) -> Tensor:
        """Compute the scores as (rows, 1)."""
        return self.inner(rows).reshape(-1, 1)


def as_written(module: nn.Module) -> nn.Module:
    """Return the user's own module, without any `TwoScores` or `OneScore` around it."""
    return module.inner if isinstance(module, TwoScores | OneScore) else module


@dataclass(frozen=True)
class TaskLoss:
    """A task's loss as a `RowLoss`, which autograd differentiates."""

    loss: Loss

    def __call__(self, scores: Tensor, target: Tensor) -> Tensor:
        """Compute the task's loss on one row."""
        if self.loss == CROSS_ENTROPY:
            return nn.functional.cross_entropy(scores, target)
        return self.loss.value(scores, target).sum()


def trial_loss(scores: Tensor, label: Tensor) -> Tensor:
    """Compute a stand-in loss for trying a module on made-up rows, which have no task's targets.

    It is the squared distance from fixed scores that differ by output and by label.
    """
    outputs = torch.arange(scores.shape[1])
    return ((scores - (outputs + label).cos()) ** 2).sum()


@dataclass(frozen=True)
class UserLoss:
    """A user's loss as a `RowLoss`, which is shown the output of the module as it was written.

    If that is one logit, the label is passed as a float of the same shape.
    """

    function: Callable[[Tensor, Tensor], Tensor]
    logit_shape: tuple[int, ...] | None  # None if the module gives a score for each class

    @classmethod
    def of(cls, loss: Any, module: nn.Module) -> "UserLoss":
        """Adapt a loss function, a loss module or its class to the outputs of `module`."""
        function = loss() if isinstance(loss, type) else deepcopy(loss)
        if getattr(function, "reduction", None) == "mean" and hasattr(function, "ignore_index"):
            function.reduction = "sum"  # a mean over one row would cancel the class's weight
        if not isinstance(module, TwoScores):
            return cls(function, None)
        return cls(function, (1,) if module.flat else (1, 1))

    def __call__(self, scores: Tensor, label: Tensor) -> Tensor:
        """Compute the user's loss on one row."""
        if self.logit_shape:
            scores = scores[:, 1].reshape(self.logit_shape)
            label = label.float().reshape(self.logit_shape)
        function = deepcopy(self.function)  # so that it remembers no row
        if isinstance(function, nn.Module):
            function.to(scores.device)
        return function(scores, label).sum()


def loss_gradients(loss: RowLoss, classes: int) -> Tensor:
    """Return a loss's gradients at fixed, arbitrary scores, for each of the first 20 labels.

    They identify a loss by what it computes, so they change with any global that it reads.
    """
    scores = (
        (torch.arange(3.0 * classes).reshape(3, 1, classes) * 2.3).sin().mul(3).requires_grad_()
    )
    labels = torch.arange(min(classes, 20))[:, None]
    totals = (torch.stack([loss(row, label) for row in scores]).sum() for label in labels)
    return torch.stack([torch.autograd.grad(total, scores)[0] for total in totals])


@torch.no_grad()
def output_activation(module: nn.Module, examples: Examples) -> str:
    """Return "softmax" or "sigmoid" if the outputs are probabilities, or else an empty string.

    This is judged from the range of the outputs under ever larger random weights, so it does not
    matter how the module was written. A single logit that cannot take both signs raises
    `ValueError`.
    """
    duplicate = deepcopy(as_written(module)).eval()
    all_outputs = torch.empty(0)
    for scale in torch.logspace(-3, 1, 40):
        outputs = duplicate(examples.draw(8, scale=3)).reshape(8, -1)
        all_outputs = torch.cat([all_outputs, outputs[outputs.isfinite().all(1)]])
        if not len(all_outputs) or all_outputs.min() < 0 < all_outputs.max():
            return ""
        for parameter in duplicate.parameters():
            if parameter.requires_grad:
                parameter.copy_(parameter / 2 + scale * torch.randn_like(parameter))
    probabilities = all_outputs.min() >= 0 and all_outputs.max() <= 1
    if isinstance(module, TwoScores):
        raise ValueError(
            "it ends in a sigmoid, and its output is taken as a logit. Remove the sigmoid, and use "
            "BCEWithLogitsLoss in place of any BCELoss"
            if probabilities
            else "its output is taken as a logit, but never changes sign, so it would always "
            "predict one class. Remove its last activation"
        )
    if not probabilities:
        return ""
    return "softmax" if (all_outputs.sum(1) - 1).abs().max() < 1e-3 else "sigmoid"
