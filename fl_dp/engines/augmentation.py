"""Augmentation multiplicity (De et al. 2022): a row's gradient is the mean over its copies.

The mean is taken before clipping, so a row still adds at most the clip norm, and ε is unchanged.
This module has the settings, and does not import PyTorch. `copies` makes the copies.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fl_dp.arrays import Array, namespace
from fl_dp.errors import FlDpError

Uniform = Callable[..., Array]  # from a shape, as in `torch.rand`, to new numbers in [0, 1)


def crop_flip(image: Array, uniform: Uniform, pad: int = 4, flip: bool = True) -> Array:
    """Crop an image at random from one with `pad` mirrored pixels around it, and flip half of them.

    An image is (channels, height, width) or (height, width). The flip is from left to right.
    """
    if not (isinstance(pad, int) and pad >= 0 and isinstance(flip, bool)):
        raise ValueError("pad is a whole number of at least 0, and flip is true or false")
    if image.ndim not in (2, 3) or min(image.shape[-2:]) <= pad:
        raise ValueError(
            f"it takes images of (channels, height, width), over {pad} pixels a side, as "
            "dataset=mnist or arrays can give"
        )
    xp = namespace(image)

    def shifted(size: int) -> Array:
        pixels = xp.arange(size, device=image.device) + (uniform() * (2 * pad + 1)).long() - pad
        return size - 1 - (size - 1 - pixels.abs()).abs()  # mirrored at both edges

    height, width = image.shape[-2:]
    down, across = shifted(height), shifted(width)
    if flip:
        across = xp.where(uniform() < 0.5, across.flip(0), across)
    places = (down[:, None] * width + across).flatten()
    pixels = image.flatten(-2)
    return pixels.gather(-1, places.expand(pixels.shape)).reshape(image.shape)


@dataclass(frozen=True)
class Augment:
    """`training.augment`: what makes one random copy of one row.

    `target` is a function of (row, uniform, **arguments), or a class that is built from the
    `arguments` and then called with (row, uniform).
    """

    target: Callable[..., Any]
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not (inspect.isfunction(self.target) or inspect.isclass(self.target)):
            raise FlDpError(
                f"training.augment={self.target}: give crop_flip, or a function of (row, uniform) "
                "or its name, as in my_module.jitter."
            )

    def __call__(self, row: Array, uniform: Uniform) -> Array:
        """Return a copy of the row. A class is built anew, so that it remembers no other row."""
        if inspect.isclass(self.target):
            instance: Any = self.target(**self.arguments)
            return instance(row, uniform)
        return self.target(row, uniform, **self.arguments)

    @property
    def name(self) -> str:
        """The name by which the target is logged, and from which it can be imported again."""
        if self.target is crop_flip:
            return crop_flip.__name__
        return f"{self.target.__module__}.{self.target.__qualname__}"

    @property
    def setting(self) -> str | dict[str, Any]:
        """The value of `training.augment` that gives this."""
        arguments = dict(sorted(self.arguments.items()))
        return {"_target_": self.name, **arguments} if arguments else self.name


class Augmentation(NamedTuple):
    """How a step copies each row of its batch, and how many times."""

    augment: Augment
    copies: int
