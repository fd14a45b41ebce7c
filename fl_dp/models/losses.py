"""Losses, for arrays or tensors on any device.

`scores` are (..., rows, outputs). For classes, `targets` has that shape and is true at each row's
class. For any other task it has the columns that the task gives a row.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Protocol

from fl_dp.arrays import Array, namespace

HINGE_WIDTH = 0.5  # the hinge is curved for margins within this of 1
HAZARD_START = -3.2  # the log-odds of an event in an interval, where the scores are zero
HAZARD_OWN = 0.3  # how much an interval's departure from the scores' mean counts


class Loss(Protocol):
    """A loss is a frozen dataclass. The fused kernels have four, and the tensor engine runs any."""

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""


def _below_top(scores: Array) -> Array:
    return scores - namespace(scores).amax(scores, axis=-1, keepdims=True)


def softmax(scores: Array) -> Array:
    """Turn each row's scores into probabilities that add up to 1."""
    odds = namespace(scores).exp(_below_top(scores))
    return odds / odds.sum(axis=-1, keepdims=True)


def sigmoid(scores: Array) -> Array:
    """Turn log-odds into probabilities, without overflow for large ones."""
    xp = namespace(scores)
    return xp.exp(-xp.logaddexp(xp.zeros_like(scores), -scores))


def _margins(scores: Array, targets: Array) -> Array:
    """Negate the scores of all classes but each row's true one."""
    return namespace(scores).where(targets, scores, -scores)


@dataclass(frozen=True)
class CrossEntropy:
    """The negative logarithm of the probability that the softmax gives a row's class."""

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        xp, logits = namespace(scores), _below_top(scores)
        return xp.log(xp.exp(logits).sum(axis=-1)) - (logits * targets).sum(axis=-1)

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
        probabilities = softmax(scores)
        return namespace(scores).where(targets, probabilities - 1, probabilities)


@dataclass(frozen=True)
class BinaryCrossEntropy:
    """The sum of the logistic losses of each class against the rest."""

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        xp = namespace(scores)
        return xp.logaddexp(xp.zeros_like(scores), -_margins(scores, targets)).sum(axis=-1)

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
        return -_margins(sigmoid(-_margins(scores, targets)), targets)


@dataclass(frozen=True)
class HuberHinge:
    """The hinge loss of each class against the rest, with its corner rounded (Chapelle 2007)."""

    def _gaps(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Return how far each margin falls short, and the part of that where the loss is curved."""
        gaps = (1 + HINGE_WIDTH - _margins(scores, targets)).clip(min=0)
        return gaps, gaps.clip(max=2 * HINGE_WIDTH)

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        gaps, curved = self._gaps(scores, targets)
        return (curved**2 / (4 * HINGE_WIDTH) + gaps - curved).sum(axis=-1)

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
        return -_margins(self._gaps(scores, targets)[1] / (2 * HINGE_WIDTH), targets)


@dataclass(frozen=True)
class SquaredError:
    """Half the squared distance of the one score from a row's first target."""

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        return self.slope(scores, targets)[..., 0] ** 2 / 2

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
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
        """Weigh the scores' mean and their departures from it. This map is its own transpose."""
        common = math.sqrt(scores.shape[-1]) - HAZARD_OWN
        return HAZARD_OWN * scores + common * scores.mean(axis=-1, keepdims=True)

    def log_odds(self, scores: Array) -> Array:
        """Return the log-odds of the event in each interval, for a row that has reached it."""
        return self._mixed(scores) + HAZARD_START

    def exposure(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Return the part of each interval for which a row was at risk, and 1 at its event."""
        left = targets[..., :1] + 1 - namespace(scores).ones_like(scores).cumsum(-1)
        return left.clip(min=0, max=1), (left == 1) * targets[..., 1:2]

    def of_log_odds(self, odds: Array, targets: Array) -> Array:
        """Return each row's loss, given its log-odds in place of its scores."""
        xp = namespace(odds)
        exposed, events = self.exposure(odds, targets)
        return (exposed * xp.logaddexp(xp.zeros_like(odds), odds) - events * odds).sum(axis=-1)

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        return self.of_log_odds(self.log_odds(scores), targets)

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
        exposed, events = self.exposure(scores, targets)
        return self._mixed(exposed * sigmoid(self.log_odds(scores)) - events)


CROSS_ENTROPY = CrossEntropy()
HINGE = HuberHinge()
SQUARED_ERROR = SquaredError()
HAZARD = Hazard()
