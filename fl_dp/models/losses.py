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
_LEAST_LOG_ODDS = -30.0  # below this a hazard equals its odds, to float32's precision and beyond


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
    return namespace(scores).exp(-softplus(-scores))


def softplus(scores: Array) -> Array:
    """Return log(1 + exp(scores)), without overflow for large ones."""
    xp = namespace(scores)
    return xp.logaddexp(xp.zeros_like(scores), scores)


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
        return softplus(-_margins(scores, targets)).sum(axis=-1)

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


def _mixed(scores: Array) -> Array:
    """Weigh the intervals' mean and their departures from it. This map is its own transpose."""
    common = math.sqrt(scores.shape[-1]) - HAZARD_OWN
    return HAZARD_OWN * scores + common * scores.mean(axis=-1, keepdims=True)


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

    def log_odds(self, scores: Array) -> Array:
        """Return the log-odds of the event in each interval, for a row that has reached it."""
        return _mixed(scores) + HAZARD_START

    def exposure(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Return the part of each interval for which a row was at risk, and 1 at its event."""
        left = targets[..., :1] + 1 - namespace(scores).ones_like(scores).cumsum(-1)
        return left.clip(min=0, max=1), (left == 1) * targets[..., 1:2]

    def of_log_odds(self, odds: Array, targets: Array) -> Array:
        """Return each row's loss, given its log-odds in place of its scores."""
        exposed, events = self.exposure(odds, targets)
        return (exposed * softplus(odds) - events * odds).sum(axis=-1)

    def derivatives(self, odds: Array, targets: Array) -> tuple[Array, Array]:
        """Return the loss's slope in each of the log-odds, and its curvature there."""
        hazards = sigmoid(odds)
        exposed, events = self.exposure(odds, targets)
        return exposed * hazards - events, exposed * hazards * (1 - hazards)

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        return self.of_log_odds(self.log_odds(scores), targets)

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
        exposed, events = self.exposure(scores, targets)
        return _mixed(exposed * sigmoid(self.log_odds(scores)) - events)


@dataclass(frozen=True)
class CauseHazards:
    """The negative log-likelihood of a follow-up that may begin late, and end in several ways.

    The scores are each cause's in turn, one for each interval, and give log-odds as in `Hazard`.
    A cause's hazard is constant within an interval, and adds up to log(1 + odds) over it. So the
    odds are those of an event in the interval if no other cause acted. The loss of a follow-up is
    the same whether it comes as one row or is cut into several.

    A row's targets are the intervals that had passed when it ended, its cause (from 1, or 0 for
    none), and the intervals that had passed when it began.
    """

    causes: int = 1

    takes_logits: ClassVar = True

    def by_cause(self, values: Array) -> Array:
        """Reshape (..., outputs) to (..., causes, intervals)."""
        return values.reshape(*values.shape[:-1], self.causes, values.shape[-1] // self.causes)

    def log_odds(self, scores: Array) -> Array:
        """Return the log-odds for each cause and interval, in the shape of the scores."""
        return HAZARD.log_odds(self.by_cause(scores)).reshape(scores.shape)

    def exposure(self, scores: Array, targets: Array) -> tuple[Array, Array]:
        """Return the part of each interval for which a row was at risk, and 1 at its event."""
        ones = self.by_cause(namespace(scores).ones_like(scores))
        earlier, causes = ones.cumsum(-1) - 1, ones.cumsum(-2)
        ended, cause, began = (targets[..., column, None, None] for column in range(3))
        left = ended - earlier
        exposed = left.clip(min=0, max=1) - (began - earlier).clip(min=0, max=1)
        events = ones * ((left > 0) & (left <= 1) & (causes == cause))
        return exposed.reshape(scores.shape), events.reshape(scores.shape)

    def of_log_odds(self, odds: Array, targets: Array) -> Array:
        """Return each row's loss, given its log-odds in place of its scores."""
        exposed, events = self.exposure(odds, targets)
        held = odds.clip(min=_LEAST_LOG_ODDS)
        log_hazards = namespace(odds).log(softplus(held)) + (odds - held)
        return (exposed * softplus(odds) - events * log_hazards).sum(axis=-1)

    def derivatives(self, odds: Array, targets: Array) -> tuple[Array, Array]:
        """Return the loss's slope in each of the log-odds, and its expected curvature there."""
        exposed, events = self.exposure(odds, targets)
        held = odds.clip(min=_LEAST_LOG_ODDS)
        of_hazard, of_log_hazard = exposed * sigmoid(odds), sigmoid(held) / softplus(held)
        return of_hazard - events * of_log_hazard, of_hazard * of_log_hazard

    def value(self, scores: Array, targets: Array) -> Array:
        """Return each row's loss."""
        return self.of_log_odds(self.log_odds(scores), targets)

    def slope(self, scores: Array, targets: Array) -> Array:
        """Return the gradient of each row's loss in its scores."""
        slopes, _ = self.derivatives(self.log_odds(scores), targets)
        return _mixed(self.by_cause(slopes)).reshape(scores.shape)


CROSS_ENTROPY = CrossEntropy()
HINGE = HuberHinge()
SQUARED_ERROR = SquaredError()
HAZARD = Hazard()
