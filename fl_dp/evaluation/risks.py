"""Whether predicted risks are right: the Brier score, the mean error and the calibration slope."""

import numpy as np

from fl_dp.arrays import Array, beside, namespace, ranks
from fl_dp.evaluation.ranking import Ranking

_BINS = 1024
_SUREST = 1e-12


def logit(risks: Array) -> Array:
    risks = risks.clip(min=_SUREST, max=1 - _SUREST)
    return namespace(risks).log(risks / (1 - risks))


def binned(ranking: Ranking) -> Array:
    """(models, 3, bins): even steps of log-odds, with the rows and the positive rows at each."""
    xp, ends = namespace(ranking.everyone), logit(ranking.everyone[:, :: max(ranking.rows - 1, 1)])
    low, width = ends[:, :1], ends[:, -1:] - ends[:, :1]
    edges = low + width * beside(low, np.linspace(0, 1, _BINS + 1))
    cuts = 1 / (1 + xp.exp(-edges))
    cuts[:, 0], cuts[:, -1] = -1, 2
    below = [1.0 * ranks(among, cuts, "left") for among in ranking]
    counts = [each[:, 1:] - each[:, :-1] for each in below]
    return xp.stack([(edges[:, 1:] + edges[:, :-1]) / 2, *(each + 0 * low for each in counts)], 1)


def logistic_line(odds: np.ndarray, rows: np.ndarray, events: np.ndarray) -> np.ndarray:
    """The intercept and the slope of a logistic regression on the log-odds (Cox 1958), given the
    weight of the rows and of the events at each. They are NaN where no finite line fits best."""
    from scipy.special import expit

    odds, rows, events = (each[rows > 0] for each in (odds, rows, events))
    with_event, without = odds[events > 0], odds[events < rows]
    if not (len(with_event) and len(without)):
        return np.full(2, np.nan)
    if not (with_event.min() < without.max() and without.min() < with_event.max()):
        return np.full(2, np.nan)
    inputs, line = np.stack([np.ones_like(odds), odds]), np.zeros(2)
    for _ in range(50):
        risks = expit(line @ inputs)
        curvature = (inputs * (rows * risks * (1 - risks))) @ inputs.T
        step = np.linalg.lstsq(curvature, inputs @ (events - rows * risks))[0]
        line += step
        if abs(step).max() < 1e-6:
            return line
    return np.full(2, np.nan)
