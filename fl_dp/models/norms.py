"""Keeps a user's batch norms from mixing the rows of a batch.

One in evaluation mode reads only its stored statistics, so it is allowed, and is held in that mode.
Any other is refused.
"""

from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def frozen_norms(module: nn.Module) -> list[nn.Module]:
    """List the module's batch norms that are in evaluation mode."""
    return [
        layer for layer in module.modules() if isinstance(layer, _BatchNorm) and not layer.training
    ]


def keep_frozen(module: nn.Module) -> None:
    """Hold the batch norms that are in evaluation mode there, whatever mode the module gets."""
    for norm in frozen_norms(module):
        vars(norm)["train"] = partial(_set_mode, norm, False)
    # A user who overrides `train` to freeze layers often forgets to return the module.
    if module.train() is None:
        vars(module)["train"] = partial(_set_mode, module, True)


def _set_mode(module: nn.Module, may_train: bool, mode: bool = True) -> nn.Module:
    """Stand in for a module's `train` method. Unless `may_train`, it stays in evaluation mode."""
    type(module).train(module, mode and may_train)
    return module


def refuse_live_norms(module: nn.Module) -> None:
    """Raise `ValueError` if a batch norm would use the statistics of its batch.

    The module must be in training mode.
    """
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            advice = "use GroupNorm or LayerNorm"
            if layer.running_mean is not None:
                advice += ", or, if it is pretrained, call its .eval() to freeze its statistics"
            raise ValueError(
                f"the layer {name!r} ({type(layer).__name__}) mixes the rows of a batch; {advice}"
            )
