"""Losses in NumPy. Each maps scores to every row's loss and to its gradient in the scores."""

from collections.abc import Callable

import numpy as np
from scipy.special import expit, log_softmax

HINGE_WIDTH = 0.5

Loss = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


def signs(labels: np.ndarray, classes: int) -> np.ndarray:
    """(rows, classes): +1 for a row's own class and -1 for the rest."""
    return np.where(labels[:, None] == np.arange(classes), 1.0, -1.0)


def softmax(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    logs, own = log_softmax(scores, axis=1), targets > 0
    return -logs[own], np.exp(logs) - own


def sigmoid(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    margins = targets * scores
    return np.logaddexp(0, -margins).sum(axis=1), -targets * expit(-margins)


def hinge(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each class against the rest, with the Huber hinge of Chapelle 2007."""
    gaps = np.maximum(1 + HINGE_WIDTH - targets * scores, 0)
    bent = np.minimum(gaps, 2 * HINGE_WIDTH)
    losses = bent**2 / (4 * HINGE_WIDTH) + gaps - bent
    return losses.sum(axis=1), -targets * bent / (2 * HINGE_WIDTH)


def row_losses(scores: np.ndarray, labels: np.ndarray, hinged: bool) -> np.ndarray:
    return (hinge if hinged else softmax)(scores, signs(labels, scores.shape[1]))[0]
