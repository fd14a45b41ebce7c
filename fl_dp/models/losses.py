"""Losses, for arrays or tensors on any device.

`scores` is (..., rows, classes), and `own` is true at each row's own class. `value` gives every
row's loss, and `slope` its gradient in the scores.
"""

from dataclasses import dataclass
from typing import Protocol

from fl_dp.arrays import Array, namespace

HINGE_WIDTH = 0.5


class Loss(Protocol):
    def value(self, scores: Array, own: Array) -> Array: ...

    def slope(self, scores: Array, own: Array) -> Array: ...


def _below_top(scores: Array) -> Array:
    return scores - namespace(scores).amax(scores, axis=-1, keepdims=True)


def softmax(scores: Array) -> Array:
    odds = namespace(scores).exp(_below_top(scores))
    return odds / odds.sum(axis=-1, keepdims=True)


def _margins(scores: Array, own: Array) -> Array:
    return namespace(scores).where(own, scores, -scores)


@dataclass(frozen=True)
class CrossEntropy:
    def value(self, scores: Array, own: Array) -> Array:
        xp, logits = namespace(scores), _below_top(scores)
        return xp.log(xp.exp(logits).sum(axis=-1)) - (logits * own).sum(axis=-1)

    def slope(self, scores: Array, own: Array) -> Array:
        probabilities = softmax(scores)
        return namespace(scores).where(own, probabilities - 1, probabilities)


@dataclass(frozen=True)
class BinaryCrossEntropy:
    """Each class against the rest."""

    def value(self, scores: Array, own: Array) -> Array:
        xp = namespace(scores)
        return xp.logaddexp(xp.zeros_like(scores), -_margins(scores, own)).sum(axis=-1)

    def slope(self, scores: Array, own: Array) -> Array:
        xp = namespace(scores)
        wrong = xp.exp(-xp.logaddexp(xp.zeros_like(scores), _margins(scores, own)))
        return -_margins(wrong, own)


@dataclass(frozen=True)
class HuberHinge:
    """Each class against the rest, with the hinge's corner rounded off (Chapelle 2007)."""

    def _gaps(self, scores: Array, own: Array) -> tuple[Array, Array]:
        """How far each margin falls short, and the part of that on which the loss is curved."""
        gaps = (1 + HINGE_WIDTH - _margins(scores, own)).clip(min=0)
        return gaps, gaps.clip(max=2 * HINGE_WIDTH)

    def value(self, scores: Array, own: Array) -> Array:
        gaps, curved = self._gaps(scores, own)
        return (curved**2 / (4 * HINGE_WIDTH) + gaps - curved).sum(axis=-1)

    def slope(self, scores: Array, own: Array) -> Array:
        return -_margins(self._gaps(scores, own)[1] / (2 * HINGE_WIDTH), own)


def loss_of(hinge: bool) -> Loss:
    return HuberHinge() if hinge else CrossEntropy()
