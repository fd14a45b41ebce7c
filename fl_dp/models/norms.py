"""Batch norms. One in evaluation mode reads only its stored statistics, and so mixes no rows."""

from functools import partial

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm


def frozen_norms(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if isinstance(each, _BatchNorm) and not each.training]


def keep_frozen(module: nn.Module) -> None:
    """Keep the batch norms that are now in evaluation mode in it, whatever mode the module gets."""
    for norm in frozen_norms(module):
        vars(norm)["train"] = partial(_set_mode, norm, False)
    if module.train() is None:  # a `train` of one's own, to freeze layers, often returns nothing
        vars(module)["train"] = partial(_set_mode, module, True)


def _set_mode(module: nn.Module, may_train: bool, mode: bool = True) -> nn.Module:
    type(module).train(module, mode and may_train)
    return module


def refuse_live_norms(module: nn.Module) -> None:
    """The module must be in training mode."""
    for name, layer in module.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            advice = "use GroupNorm or LayerNorm"
            if layer.running_mean is not None:
                advice += ", or, if it is pretrained, call its .eval() to freeze its statistics"
            raise ValueError(
                f"the layer {name!r} ({type(layer).__name__}) mixes the rows of a batch; {advice}"
            )
