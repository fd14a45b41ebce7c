"""Losses, for arrays or tensors on any device.

`scores` and `targets` are (..., rows, outputs). For classes, `targets` is true at each row's own.
"""

from dataclasses import dataclass
from typing import Protocol

from fl_dp.arrays import Array, namespace

HINGE_WIDTH = 0.5


class Loss(Protocol):
    """A frozen dataclass. The fused kernels have some losses, and the tensor engine runs any."""

    def value(self, scores: Array, targets: Array) -> Array:
        """Each row's loss."""

    def slope(self, scores: Array, targets: Array) -> Array:
        """The gradient of each row's loss in its scores."""


def _below_top(scores: Array) -> Array:
    return scores - namespace(scores).amax(scores, axis=-1, keepdims=True)


def softmax(scores: Array) -> Array:
    odds = namespace(scores).exp(_below_top(scores))
    return odds / odds.sum(axis=-1, keepdims=True)


def _margins(scores: Array, targets: Array) -> Array:
    return namespace(scores).where(targets, scores, -scores)


@dataclass(frozen=True)
class CrossEntropy:
    def value(self, scores: Array, targets: Array) -> Array:
        xp, logits = namespace(scores), _below_top(scores)
        return xp.log(xp.exp(logits).sum(axis=-1)) - (logits * targets).sum(axis=-1)

    def slope(self, scores: Array, targets: Array) -> Array:
        probabilities = softmax(scores)
        return namespace(scores).where(targets, probabilities - 1, probabilities)


@dataclass(frozen=True)
class BinaryCrossEntropy:
    """Each class against the rest."""

    def value(self, scores: Array, targets: Array) -> Array:
        xp = namespace(scores)
        return xp.logaddexp(xp.zeros_like(scores), -_margins(scores, targets)).sum(axis=-1)

    def slope(self, scores: Array, targets: Array) -> Array:
        xp = namespace(scores)
        wrong = xp.exp(-xp.logaddexp(xp.zeros_like(scores), _margins(scores, targets)))
        return -_margins(wrong, targets)


@dataclass(frozen=True)
class HuberHinge:
    """Each class against the rest, with the hinge's corner rounded off (Chapelle 2007)."""

    def _gaps(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """How far each margin falls short, and the part of that on which the loss is curved."""
        gaps = (1 + HINGE_WIDTH - _margins(scores, targets)).clip(min=0)
        return gaps, gaps.clip(max=2 * HINGE_WIDTH)

    def value(self, scores: Array, targets: Array) -> Array:
        gaps, curved = self._gaps(scores, targets)
        return (curved**2 / (4 * HINGE_WIDTH) + gaps - curved).sum(axis=-1)

    def slope(self, scores: Array, targets: Array) -> Array:
        return -_margins(self._gaps(scores, targets)[1] / (2 * HINGE_WIDTH), targets)


CROSS_ENTROPY, HINGE = CrossEntropy(), HuberHinge()
