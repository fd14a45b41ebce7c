"""The likelihoods that Newton's method fits, one for each task.

A row has one linear predictor for each of the family's intercepts: the intercept, plus the row's
whitened inputs times their coefficients. Only survival has more than one intercept.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import logit

from fl_dp.data.dataset import POSITIVE, Split
from fl_dp.models.losses import HAZARD_OWN, HAZARD_START
from fl_dp.tasks.classification import Classification
from fl_dp.tasks.regression import Regression
from fl_dp.tasks.survival import Survival
from fl_dp.tasks.task import Task

_LARGEST_LOG_HAZARD = 20.0
_LAST_FOLLOWED = 1.5  # under DP, the last interval goes on to so many times its length
# Under DP an interval is left out if noise hides its events, and it has less than these shares of
# the most rows at risk, or of the mean number of events.
_LEAST_FOLLOWED, _LEAST_EVENTS = 0.15, 0.25


class Derivatives(NamedTuple):
    """The derivatives of each row's loss in its predictors, and the slopes' largest sizes."""

    slopes: np.ndarray  # (intercepts, rows)
    curvatures: np.ndarray  # (intercepts, rows)
    most_slope: np.ndarray  # (rows,); of the slopes' sum, in size
    most_length: np.ndarray  # (rows,); of the slopes as a vector


class Predictor(NamedTuple):
    """A row has a predictor for each intercept, which is that intercept plus the row's score."""

    intercepts: np.ndarray
    scores: np.ndarray  # (rows,)


class Limits(NamedTuple):
    """How much of each row's outcome counts."""

    residuals: np.ndarray  # (rows,); a quantity's residual counts up to this size
    followed: np.ndarray  # (intercepts,); for how many of its lengths each interval counts


class Start(NamedTuple):
    """The fit without any input, and what it leads one to expect of a row."""

    intercepts: np.ndarray
    curvatures: np.ndarray  # the mean in each predictor
    most_slope: float = 1.0  # few rows can have more than this
    most_curvature: float = 1.0
    followed: np.ndarray = np.ones(1)  # for how many of its lengths each interval counts


@dataclass(frozen=True)
class Family:
    """A likelihood whose slopes in a row are limited by that row's inputs alone."""

    measure: ClassVar[str]
    is_ratio: ClassVar[bool] = True  # whether a coefficient is the logarithm of its measure
    # The gradient's bound grows while its noise is less than this share of its sampling error.
    harmless_noise: ClassVar[float] = 0.35

    @property
    def intercepts(self) -> int:
        """The number of a row's predictors."""
        return 1

    @property
    def unit(self) -> float:
        """What a predictor of 1 is, in the outcome's own units."""
        return 1.0

    def outcomes(self, rows: Split) -> np.ndarray:
        """The numbers whose means `start` needs, as (numbers, rows).

        A row's have a squared length of at most 2.
        """
        raise NotImplementedError

    def start(self, means: np.ndarray, noise: float) -> Start:
        """Fit the intercepts to the means of `outcomes`, which have this much noise."""
        raise NotImplementedError

    def derivatives(self, rows: Split, predictor: Predictor, limits: Limits) -> Derivatives:
        """Differentiate each row's loss."""
        raise NotImplementedError

    def layer(self, intercepts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The linear model's weights, as (outputs, inputs + 1), where `slopes` ends with a bias."""
        raise NotImplementedError


@dataclass(frozen=True)
class Binomial(Family):
    """Logistic regression."""

    measure: ClassVar = "odds ratio"

    def outcomes(self, rows: Split) -> np.ndarray:
        return 1.0 * (rows.labels == [[1 - POSITIVE], [POSITIVE]])

    def start(self, means: np.ndarray, noise: float) -> Start:
        shares = means.clip(min=noise)
        risk = shares[1] / shares.sum()
        variance = risk * (1 - risk)
        return Start(logit([risk]), np.array([variance]), 1.0, min(3 * variance, 0.25))

    def derivatives(self, rows: Split, predictor: Predictor, limits: Limits) -> Derivatives:
        risks = 1 / (1 + np.exp(-predictor.intercepts - predictor.scores))
        slopes, curvatures = risks - (rows.labels == POSITIVE), risks * (1 - risks)
        most = np.maximum(risks, 1 - risks)
        return Derivatives(slopes[None], curvatures[None], most, most)

    def layer(self, intercepts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return np.outer([-0.5, 0.5], np.append(slopes[:-1], slopes[-1] + intercepts[0]))


@dataclass(frozen=True)
class Gaussian(Family):
    """Least squares. Under DP a residual is limited, as in Huber (1964)."""

    scale: float = 1.0

    measure: ClassVar = "difference"
    is_ratio: ClassVar = False

    @property
    def unit(self) -> float:
        return self.scale

    def outcomes(self, rows: Split) -> np.ndarray:
        return (rows.targets(1).T[:1] / 2).clip(-math.sqrt(2), math.sqrt(2))

    def start(self, means: np.ndarray, noise: float) -> Start:
        return Start(2 * means / (1 + (2 * noise) ** 2), np.ones(1), most_curvature=2.5)

    def derivatives(self, rows: Split, predictor: Predictor, limits: Limits) -> Derivatives:
        residuals = predictor.intercepts + predictor.scores - rows.targets(1).T[:1]
        most = limits.residuals
        slopes = np.minimum(np.maximum(residuals, -most), most)
        return Derivatives(slopes, 1.0 * (slopes == residuals), most, most)

    def layer(self, intercepts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        return np.append(slopes[:-1], slopes[-1] + intercepts[0])[None]


@dataclass(frozen=True)
class PiecewiseExponential(Family):
    """Proportional hazards, with a baseline that is constant within each interval (Holford 1980).

    Unlike Cox's likelihood, it is a sum over the rows. The last interval goes on past its end.
    """

    ends: tuple[float, ...] = ()

    measure: ClassVar = "hazard ratio"
    # Hazards are seldom quite proportional, and a ratio then shifts as risky rows lose weight.
    harmless_noise: ClassVar = 0.9

    @property
    def intercepts(self) -> int:
        return len(self.ends)

    def _at_risk_and_events(
        self, rows: Split, followed: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How long a row was at risk in each interval, in its lengths, and which has its event."""
        time, label = rows.targets(0)[:, -2:].T.astype(float)
        edges = np.array([0, *self.ends])[:, None]
        lasted, followed = (time - edges[:-1]) / np.diff(edges, axis=0), followed[:, None]
        has_ended = (label > 0) & (lasted <= followed) & (followed > 0)
        has_ended[1:] &= lasted[1:] > 0  # an event at the time 0 is in the first interval
        return np.minimum(np.maximum(lasted, 0), followed), has_ended

    def outcomes(self, rows: Split) -> np.ndarray:
        at_risk, events = self._at_risk_and_events(rows, np.ones(self.intercepts))
        return np.vstack([at_risk / math.sqrt(self.intercepts), events])

    def start(self, means: np.ndarray, noise: float) -> Start:
        at_risk, events = np.split(means.clip(min=noise), 2)
        at_risk = at_risk * math.sqrt(self.intercepts)
        # Each hazard is drawn towards their mean, as far as its count may be noise.
        hazards = (events + noise) / (at_risk + noise * at_risk.sum() / events.sum())
        followed = at_risk >= _LEAST_FOLLOWED * at_risk.max()
        followed &= events >= _LEAST_EVENTS * events[followed].mean()
        followed |= events >= 2 * noise
        lengths = np.append(followed[:-1], _LAST_FOLLOWED * followed[-1])
        total = float(hazards @ lengths)
        return Start(np.log(hazards), events, max(1.0, 1.5 * total), 2 * total, lengths)

    def derivatives(self, rows: Split, predictor: Predictor, limits: Limits) -> Derivatives:
        at_risk, events = self._at_risk_and_events(rows, limits.followed)
        baseline, ratios = (np.exp(np.minimum(logs, _LARGEST_LOG_HAZARD)) for logs in predictor)
        expected, most = at_risk * baseline[:, None] * ratios, limits.followed * baseline
        total, most_length = most.sum() * ratios, np.sqrt(1 + (most @ most) * ratios**2)
        return Derivatives(expected - events, expected, np.maximum(total, 1), most_length)

    def layer(self, intercepts: np.ndarray, slopes: np.ndarray) -> np.ndarray:
        """The stored model is linear in each interval's log-odds. It is the tangent to this fit at
        the mean row, so it ranks rows alike, and its risks differ where hazards are high."""
        hazards = np.exp(intercepts.clip(-_LARGEST_LOG_HAZARD, 3))
        odds = np.outer(hazards / -np.expm1(-hazards), slopes)
        odds[:, -1] += np.log(np.expm1(hazards)) - HAZARD_START
        mean = odds.mean(axis=0)  # this undoes `Hazard.log_odds`
        return mean / math.sqrt(self.intercepts) + (odds - mean) / HAZARD_OWN


def family_of(task: Task) -> Family | None:
    """The family that fits this task, or None if there is none."""
    if type(task) is Classification:
        return Binomial()
    if type(task) is Regression:
        return Gaussian(task.scale)
    if type(task) is Survival and not task.competing and task.origin is None:
        return PiecewiseExponential(task.ends)
    return None
