"""Minimise a strongly convex loss to a gradient norm that was fixed beforehand."""

import math
from dataclasses import dataclass

import numpy as np

from fl_dp.models.losses import Loss

_MOST_STEPS = 100_000


@dataclass(frozen=True, eq=False)
class Problem:
    """The function mean(row weight · loss(inputs·Wᵀ)) + ridge/2·‖W‖² + tilt·W.

    W has the shape of `tilt`.
    """

    inputs: np.ndarray
    one_hot: np.ndarray  # (rows, classes), true at each row's label
    row_weights: np.ndarray
    loss: Loss
    ridge: float
    tilt: np.ndarray

    def __call__(self, flat: np.ndarray) -> tuple[float, np.ndarray]:
        """The value and the gradient at these flat weights."""
        weights, shares = flat.reshape(self.tilt.shape), self.row_weights / len(self.inputs)
        scores = self.inputs @ weights.T
        losses = self.loss.value(scores, self.one_hot)
        slopes = self.loss.slope(scores, self.one_hot)
        value = shares @ losses + np.sum((self.ridge / 2 * weights + self.tilt) * weights)
        gradient = (slopes * shares[:, None]).T @ self.inputs + self.ridge * weights + self.tilt
        return value, gradient.ravel()


def minimise(problem: Problem, tolerance: float) -> np.ndarray:
    """Weights whose gradient has a norm of at most `tolerance`. The guarantees rest on that."""
    from scipy.optimize import minimize

    size = problem.tilt.size
    options = {"gtol": tolerance / math.sqrt(size), "ftol": 0, "maxcor": 20}
    point = minimize(problem, np.zeros(size), jac=True, method="L-BFGS-B", options=options).x
    # L-BFGS stalls when rounding hides the loss's fall. Nesterov's method needs only gradients.
    smoothness = problem.ridge + np.mean(np.sum(problem.inputs**2, axis=1))
    root = math.sqrt(problem.ridge / smoothness)
    previous = point
    for _ in range(_MOST_STEPS):
        gradient = problem(point)[1]
        if np.linalg.norm(gradient) <= tolerance:
            return point.reshape(problem.tilt.shape)
        ahead = point - gradient / smoothness
        point, previous = ahead + (1 - root) / (1 + root) * (ahead - previous), ahead
    raise ArithmeticError("the solver did not converge, so nothing was released; raise training.l2")
