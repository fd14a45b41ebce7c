"""Users' models as they come: already built, with one logit, or with a loss of their own."""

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

# Of one row's scores, (1, outputs), and its target. Under the cross-entropy of classification that
# is its label, (1,); under any other task's loss it is its row of `Split.targets`.
RowLoss = Callable[[Tensor, Tensor], Tensor]


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def state_digest(module: nn.Module) -> str:
    digest = hashlib.sha256(repr(module).encode() if " at 0x" not in repr(module) else b"")
    for layer in module.modules():  # a tensor may be a plain attribute
        own = {key: _listed(value) for key, value in vars(layer).items() if key[0] != "_"}
        digest.update(plain_values(own).encode())
    for name, value in module.state_dict().items():
        if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
            digest.update(name.encode() + value.detach().cpu().double().numpy().tobytes())
    digest.update(bytes(parameter.requires_grad for parameter in module.parameters()))
    return digest.hexdigest()


def name_of(part: Any) -> str:
    """A class or function by its import path; an instance by its class and its numbers."""
    if isinstance(part, Instance):
        return part.name
    if hasattr(part, "__qualname__"):
        return f"{part.__module__}.{part.__qualname__}"
    state = state_digest(part) if isinstance(part, nn.Module) else _callable_digest(part)
    return f"{type(part).__qualname__} instance {state[:12]}"


def _callable_digest(part: Any) -> str:
    """A digest of a callable object, such as a `functools.partial`."""
    held = getattr(part, "args", ()), getattr(part, "keywords", None), getattr(part, "__dict__", {})
    return hashlib.sha256((repr(held) + "".join(loss_code(part))).encode()).hexdigest()


def loss_code(loss: Any) -> list[str]:
    """A loss's source, and the values that it has closed over."""
    loss = getattr(loss, "func", loss)
    closed = [cell.cell_contents for cell in getattr(loss, "__closure__", None) or ()]
    closed += getattr(loss, "__defaults__", None) or ()
    named = loss if hasattr(loss, "__qualname__") else type(loss)
    return [name_of(named), *own_code([named]), plain_values(list(map(_listed, closed)))]


class Instance:
    """Builds copies of a module as it was when it was given, so every seed starts from that."""

    def __init__(self, module: nn.Module) -> None:
        self._module = deepcopy(module).to("cpu", torch.float32)
        frozen = frozen_norms(self._module)
        self._module.train()
        for norm in frozen:
            norm.eval()
        self._module.zero_grad()
        self.name = name_of(self._module)

    def __call__(self) -> nn.Module:
        return deepcopy(self._module)


class TwoScores(nn.Module):
    """A module with one logit, which is the positive class's score. The other's is 0."""

    def __init__(self, inner: nn.Module, flat: bool) -> None:
        super().__init__()
        self.inner, self.flat = inner, flat  # whether it gives (rows,), and not (rows, 1)

    def forward(self, rows: Tensor) -> Tensor:
        return nn.functional.pad(self.inner(rows).reshape(-1, 1), (1, 0))


class OneScore(nn.Module):
    """A module that gives (rows,), for a task with one output."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, rows: Tensor) -> Tensor:
        return self.inner(rows).reshape(-1, 1)


def as_written(module: nn.Module) -> nn.Module:
    return module.inner if isinstance(module, TwoScores | OneScore) else module


@dataclass(frozen=True)
class TaskLoss:
    """A task's loss as a `RowLoss`, which autograd differentiates."""

    loss: Loss

    def __call__(self, scores: Tensor, target: Tensor) -> Tensor:
        if self.loss == CROSS_ENTROPY:
            return nn.functional.cross_entropy(scores, target)
        return self.loss.value(scores, target).sum()


def trial_loss(scores: Tensor, label: Tensor) -> Tensor:
    """A `RowLoss` for trying a module on made-up rows, which have no task's targets."""
    places = torch.arange(scores.shape[1])
    return ((scores - (places + label).cos()) ** 2).sum()


@dataclass(frozen=True)
class UserLoss:
    """Shows a user's loss the module's own output. One logit comes with a label of its shape."""

    function: Callable[[Tensor, Tensor], Tensor]
    logit_shape: tuple[int, ...] | None

    @classmethod
    def of(cls, loss: Any, module: nn.Module) -> "UserLoss":
        function = loss() if isinstance(loss, type) else deepcopy(loss)
        if getattr(function, "reduction", None) == "mean" and hasattr(function, "ignore_index"):
            function.reduction = "sum"  # a mean over one row would cancel the class's weight
        one_logit = isinstance(module, TwoScores)
        return cls(function, ((1,) if module.flat else (1, 1)) if one_logit else None)

    def __call__(self, scores: Tensor, label: Tensor) -> Tensor:
        if self.logit_shape:
            scores, label = (x.reshape(self.logit_shape) for x in (scores[:, 1], label.float()))
        function = deepcopy(self.function)  # so that it remembers no row
        if isinstance(function, nn.Module):
            function.to(scores.device)
        return function(scores, label).sum()


def loss_gradients(loss: RowLoss, classes: int) -> Tensor:
    """A loss's gradient at fixed scores, for each label. It changes with any global it reads."""
    fixed = (torch.arange(3.0 * classes).reshape(3, 1, classes) * 2.3).sin().mul(3).requires_grad_()
    labels = torch.arange(min(classes, 20))[:, None]
    totals = (torch.stack([loss(row, label) for row in fixed]).sum() for label in labels)
    return torch.stack([torch.autograd.grad(total, fixed)[0] for total in totals])


@torch.no_grad()
def output_activation(module: nn.Module, examples: Examples) -> str:
    """The name "softmax" or "sigmoid" if the outputs are probabilities already; else empty.

    That is judged by their range under ever more random weights, and so however it was written.
    One logit is refused if it cannot take both signs.
    """
    own, found = deepcopy(as_written(module)).eval(), torch.empty(0)
    for scale in torch.logspace(-3, 1, 40):
        outputs = own(examples.draw(8, scale=3)).reshape(8, -1)
        found = torch.cat([found, outputs[outputs.isfinite().all(1)]])
        if not len(found) or found.min() < 0 < found.max():
            return ""
        for parameter in (each for each in own.parameters() if each.requires_grad):
            parameter.copy_(parameter / 2 + scale * torch.randn_like(parameter))
    probabilities = found.min() >= 0 and found.max() <= 1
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
    return "softmax" if (found.sum(1) - 1).abs().max() < 1e-3 else "sigmoid"
