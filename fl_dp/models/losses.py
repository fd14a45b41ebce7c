"""Losses, for arrays or tensors on any device.

`scores` are (..., rows, outputs). For classes, `targets` has that shape and is true at each row's
own. For any other task it has the columns that the task gives a row.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

from fl_dp.arrays import Array, namespace

HINGE_WIDTH = 0.5
HAZARD_START, HAZARD_OWN = -3.2, 0.3  # see `Hazard`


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


def sigmoid(scores: Array) -> Array:
    xp = namespace(scores)
    return xp.exp(-xp.logaddexp(xp.zeros_like(scores), -scores))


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
        return -_margins(sigmoid(-_margins(scores, targets)), targets)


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


@dataclass(frozen=True)
class SquaredError:
    """Half the squared distance of the one score from a row's first target."""

    def value(self, scores: Array, targets: Array) -> Array:
        return self.slope(scores, targets)[..., 0] ** 2 / 2

    def slope(self, scores: Array, targets: Array) -> Array:
        return scores - targets[..., :1]


@dataclass(frozen=True)
class Hazard:
    """The negative log-likelihood of a time that is cut into intervals, one for each score.

    A row's first target is the intervals that it lasted, and its second is 1 if it had the event
    in the last of them. A censored row counts for the part of an interval that it was followed.

    What the scores have in common counts in full, and each one's departure from that by
    HAZARD_OWN. So the hazards stay nearly proportional unless the rows say otherwise, and get less
    noise. Scores of zero give the log-odds HAZARD_START.
    """

    takes_logits: ClassVar = True

    def _mixed(self, scores: Array) -> Array:
        common = math.sqrt(scores.shape[-1]) - HAZARD_OWN
        return HAZARD_OWN * scores + common * scores.mean(axis=-1, keepdims=True)

    def log_odds(self, scores: Array) -> Array:
        return self._mixed(scores) + HAZARD_START

    def exposure(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """In each interval, the part for which a row was at risk, and 1 if it had the event."""
        left = targets[..., :1] + 1 - namespace(scores).ones_like(scores).cumsum(-1)
        return left.clip(min=0, max=1), (left == 1) * targets[..., 1:2]

    def of_log_odds(self, odds: Array, targets: Array) -> Array:
        xp, (exposed, events) = namespace(odds), self.exposure(odds, targets)
        return (exposed * xp.logaddexp(xp.zeros_like(odds), odds) - events * odds).sum(axis=-1)

    def value(self, scores: Array, targets: Array) -> Array:
        return self.of_log_odds(self.log_odds(scores), targets)

    def slope(self, scores: Array, targets: Array) -> Array:
        exposed, events = self.exposure(scores, targets)
        return self._mixed(exposed * sigmoid(self.log_odds(scores)) - events)


CROSS_ENTROPY, HINGE, SQUARED_ERROR, HAZARD = CrossEntropy(), HuberHinge(), SquaredError(), Hazard()
