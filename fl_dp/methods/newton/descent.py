"""What the noisy gradients so far tell of the loss, and the Newton step that follows from it."""

import math
from typing import NamedTuple

import numpy as np

from fl_dp.methods.newton.prior import Prior


class Probe(NamedTuple):
    """A noisy gradient, with the point at which it was taken."""

    point: np.ndarray
    gradient: np.ndarray
    noise: float  # the standard deviation in each number

    @property
    def longest_noise(self) -> float:
        """A length that the gradient's noise seldom exceeds."""
        return self.noise * (math.sqrt(len(self.gradient)) + 2)


class Descent:
    """Keeps a rough Hessian and a prior, and mends both with each gradient."""

    def __init__(self, first: np.ndarray, hessian: np.ndarray, prior: Prior) -> None:
        """The prior is centred on the `first` point."""
        self.hessian = hessian
        self._first, self._prior, self._probes = first, prior, list[Probe]()
        self._inverse = self._error = np.zeros_like(hessian)

    def add(self, probe: Probe, averaged: int, dispersion: float) -> Probe:
        """Take in a probe, and return the mean of the last `averaged`, which the prior learns from.

        `dispersion` is the gradient's sampling variance over the Hessian.
        """
        if self._probes:
            self._stiffen(self._probes[-1], probe)
        self._probes.append(probe)
        points, gradients, noises = map(np.array, zip(*self._probes[-averaged:], strict=True))
        noise = float(np.linalg.norm(noises)) / averaged
        mean = Probe(points.mean(axis=0), gradients.mean(axis=0), noise)
        self._inverse = inverse = np.linalg.inv(self.hessian)
        self._error = dispersion * inverse + noise**2 * inverse @ inverse
        self._prior.learn(self._estimate(mean), self._error)
        return mean

    def step_from(self, probe: Probe) -> np.ndarray:
        """A Newton step, to a point that is shrunk for the error of the latest mean."""
        return self._first + self._prior.shrunk(self._estimate(probe), self._error) - probe.point

    def is_within_noise(self, step: np.ndarray, probe: Probe) -> bool:
        """Whether the probe's noise alone could have called for this step."""
        return bool(np.linalg.norm(self.hessian @ step) < probe.longest_noise)

    def _estimate(self, probe: Probe) -> np.ndarray:
        """Where a plain Newton step from the probe ends, measured from the first point."""
        return probe.point - self._inverse @ probe.gradient - self._first

    def _stiffen(self, before: Probe, after: Probe) -> None:
        """Raise the curvature along a step, if the gradient changed by clearly more than foretold.

        Where an outcome is rare and a few rows are at high risk, the steps would else swing about.
        """
        step = after.point - before.point
        foretold = self.hessian @ step
        # The step followed the first gradient's noise, so all of that noise may lie along it.
        doubt = np.linalg.norm(step) * before.longest_noise
        excess = step @ (after.gradient - before.gradient - foretold) - doubt
        if excess > 0:
            direction = foretold / (step @ foretold)
            self.hessian = self.hessian + excess * np.outer(direction, direction)
