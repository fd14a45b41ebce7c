"""Newton's method on sums over all the rows: to convergence without DP, and on a budget with it.

Under DP the first steps only find the neighbourhood of the answer. The later ones take most of the
budget, and their points and gradients are averaged. The loss is about quadratic there, so the mean
gradient is that of the mean point, with the noise of all those steps, whatever path they took.
"""

import math
from typing import NamedTuple

import numpy as np

from fl_dp.gate.query import Query
from fl_dp.methods.newton import queries
from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.families import Family
from fl_dp.methods.newton.queries import Bounds, Gradient, Hessian, Spread
from fl_dp.methods.newton.whitening import AskAll, Whitening, denoised, symmetric

# Shares of the precision, 1/σ². With those of the whitening they add up to 1.
_EARLY_GAINS, _EARLY_SHARE = (1.0, 1.0, 1.0, 1.0, 1.0, 0.8, 0.7, 0.6), 0.14
_LATE_STEPS, _LATE_SHARE, _LATE_GAIN = 10, 0.49, 0.4
_HESSIAN_SHARES = {2: 0.02, 5: 0.04}  # by the early step before which each is asked
_LAST_HESSIAN_SHARE, _SPREAD_SHARE = 0.14, 0.04

_MOST_EXACT_STEPS, _CONVERGED = 60, 1e-13
_NO_BOUNDS = Bounds(1e20, 1e20, 1e20)
_NO_LIMIT = 1e6
_LONGEST_STEP = 1.5  # in log-odds or log-hazard: for a level, and for the rows on average
# The limit on a residual, in their standard deviations: in a rather long row, and in any row.
_RESIDUALS, _LEAST_RESIDUALS = 3.5, 2.0
_SPREAD_SLACK = 1.5  # the most by which the bound of `Spread` grows
_LENIENCE = 1.2  # the prior expects coefficients so many times as long as they seem to be
# Where noise is less than these shares of the gradient's sampling error and of the Hessian, some of
# the room goes to larger bounds, so that fewer rows lose weight.
_HARMLESS_GRADIENT_NOISE, _HARMLESS_HESSIAN_NOISE = 0.35, 0.018


class Quadratic(NamedTuple):
    """What is known of the loss around a point, in the whitened coordinates."""

    point: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    spread: np.ndarray  # the gradient's variance from sampling
    gradient_noise: float = 0.0  # each is a standard deviation, for a matrix on its diagonal
    hessian_noise: float = 0.0
    spread_noise: float = 0.0


class Fitter:
    """Asks for a family's derivatives in whitened coordinates, and takes the steps."""

    def __init__(self, ask: AskAll, design: Design, family: Family, whitening: Whitening) -> None:
        self._ask, self._design, self._family, self._whitening = ask, design, family, whitening
        self._scale = queries.intercept_scale(family)
        start, fitted = whitening.start, len(whitening.moment)
        self._first = np.append(start.intercepts / self._scale, np.zeros(fitted))
        self._bounds, self._most_residual = _NO_BOUNDS, _NO_LIMIT
        self._followed = np.append(np.ones(family.intercepts - 1), _NO_LIMIT)

    def exact(self, by_person: bool) -> tuple[np.ndarray, Quadratic]:
        """Find the maximum of the likelihood, and the quadratic there."""
        point, units = self._first, self._whitening.units
        for _ in range(_MOST_EXACT_STEPS):
            gradient, _, squares = self._gradient(point, 1.0)
            hessian, _ = self._hessian(point, 1.0)
            step = -np.linalg.pinv(hessian, rcond=1e-11, hermitian=True) @ gradient
            if -step @ gradient < _CONVERGED * units:
                break
            point = point + step / max(self._excess(step).max(), 1)
        spread = hessian
        if by_person:
            spread, _ = self._spread(point, 1.0)
        elif not self._family.is_ratio:
            rows, rank = hessian[0, 0], np.linalg.matrix_rank(hessian, rtol=1e-9, hermitian=True)
            spread = hessian * squares / max(rows - rank, 1)
        return point, Quadratic(point, gradient, hessian, spread)

    def private(self) -> tuple[np.ndarray, Quadratic]:
        """Find the point that predicts best, which is shrunk for its noise, and the quadratic."""
        point, units, residual_std = self._first, self._whitening.units, 1.0
        self._followed = self._whitening.start.followed
        self._set_bounds(residual_std)
        hessian = guess = self._first_hessian()
        for number, gain in enumerate(_EARLY_GAINS):
            if share := _HESSIAN_SHARES.get(number):
                noisy, noise = self._hessian(point, share)
                hessian = self._steadied(noisy, guess, noise)
            gradient, noise, squares = self._gradient(point, _EARLY_SHARE / len(_EARLY_GAINS))
            length = _LENIENCE * self._likely_length(point, gradient, hessian, noise)
            point = point + gain * self._step(point, gradient, hessian, length)
            if not self._family.is_ratio:
                residual_std = float(np.clip(math.sqrt(max(squares, 0) / units), 0.02, 3))
                self._set_bounds(residual_std)

        points, gradients = [], []
        for _ in range(_LATE_STEPS):
            gradient, noise, _ = self._gradient(point, _LATE_SHARE / _LATE_STEPS)
            points.append(point)
            gradients.append(gradient)
            mean_point, mean_gradient = np.mean(points, axis=0), np.mean(gradients, axis=0)
            noise /= math.sqrt(len(points))
            length = _LENIENCE * self._likely_length(mean_point, mean_gradient, hessian, noise)
            point = point + _LATE_GAIN * self._step(point, gradient, hessian, length)
        point, gradient = mean_point, mean_gradient
        last_hessian, hessian_noise = self._hessian(point, _LAST_HESSIAN_SHARE)
        spread, spread_noise = self._spread(point, _SPREAD_SHARE)
        is_fitted = np.ones(len(point))
        is_fitted[: len(self._followed)] = self._followed > 0
        last_hessian *= np.outer(is_fitted, is_fitted)  # the rest is known to be noise
        noises = noise, hessian_noise, spread_noise
        best = point + self._step(point, gradient, hessian, length)
        return best, Quadratic(point, gradient, last_hessian, spread, *noises)

    def _set_bounds(self, residual_std: float) -> None:
        """Choose bounds that few rows need, or larger ones where their noise would do no harm."""
        whitening, start = self._whitening, self._whitening.start
        squared_length = 1.5 * (whitening.squared_length + self._scale**2)
        information = whitening.units * start.curvatures.sum()
        slope, sampling_error = start.most_slope, math.sqrt(information)
        if not self._family.is_ratio:
            slope, sampling_error = _RESIDUALS * residual_std, sampling_error * residual_std
        gradient = slope * math.sqrt(squared_length)
        harmless = _HARMLESS_GRADIENT_NOISE * sampling_error * math.sqrt(_LATE_SHARE)
        slack = math.sqrt(max(harmless / whitening.noise / gradient, 1))
        harmless = _HARMLESS_HESSIAN_NOISE * information * math.sqrt(_LAST_HESSIAN_SHARE)
        curvature = start.most_curvature * squared_length
        curvature *= max(harmless / whitening.noise / curvature, 1) ** self._family.growth
        self._bounds = Bounds(gradient * slack, curvature, gradient * min(slack, _SPREAD_SLACK))
        self._most_residual = _LEAST_RESIDUALS * residual_std

    def _first_hessian(self) -> np.ndarray:
        """The Hessian where all coefficients are zero, from the second moment."""
        curvatures, count = self._whitening.start.curvatures, self._family.intercepts
        hessian = np.zeros((len(self._first),) * 2)
        hessian[:count, :count] = np.diag(curvatures * self._scale**2)
        hessian[count:, count:] = curvatures.sum() * self._whitening.moment
        return self._whitening.units * hessian

    def _steadied(self, hessian: np.ndarray, guess: np.ndarray, noise: float) -> np.ndarray:
        """A noisy Hessian without the small eigenvalues that would make a step overshoot."""
        values, vectors = np.linalg.eigh(denoised(hessian, 0.7 * guess, noise))
        typical = np.trace(guess) / len(guess)
        floor = min(noise * math.sqrt(2 * len(values)), 0.7 * typical)
        return (vectors * values.clip(min=max(floor, 1e-3 * typical))) @ vectors.T

    def _step(
        self, point: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, prior_length: float
    ) -> np.ndarray:
        """A Newton step under a prior, which counts as far as the fit's noise hides a direction."""
        values, vectors = np.linalg.eigh(hessian)
        noise = self._whitening.noise * self._bounds.gradient / math.sqrt(_LATE_SHARE)
        sampling = 1.0 if self._family.is_ratio else 0.0
        count, fitted = self._family.intercepts, len(self._whitening.moment)
        precisions = np.repeat([1, fitted / prior_length**2], [count, fitted])
        penalty = (vectors * (sampling + noise**2 / values)) @ vectors.T
        penalty *= np.sqrt(np.outer(precisions, precisions))
        step = -np.linalg.solve(hessian + penalty, gradient + penalty @ (point - self._first))
        return step / max(self._excess(step).max(), 1)

    def _likely_length(
        self, point: np.ndarray, gradient: np.ndarray, hessian: np.ndarray, noise: float
    ) -> float:
        """Estimate the length of the coefficients from how far their pull exceeds the noise."""
        count = self._family.intercepts
        pull = (hessian @ (point - self._first) - gradient)[count:]
        signal = max(pull @ pull - len(pull) * noise**2, math.sqrt(2 * len(pull)) * noise**2)
        return math.sqrt(len(pull) * signal / max((hessian[count:] ** 2).sum(), 1e-12) + 1e-6)

    def _excess(self, step: np.ndarray) -> np.ndarray:
        """How many times too long a step is: for each intercept and level, and for all rows."""
        if not self._family.is_ratio:
            return np.zeros(1)
        intercepts, coefficients = np.split(step, [self._family.intercepts])
        levels = (self._whitening.to_plain @ coefficients)[self._design.flags]
        changes = [*(self._scale * intercepts), *levels, np.linalg.norm(coefficients)]
        return np.abs(changes) / _LONGEST_STEP

    def _sum(self, query: Query, point: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        size = self._family.intercepts + len(self._design.numbers)
        arrays = {"point": np.pad(point, (0, size - len(point))), "bounds": np.array(self._bounds)}
        arrays |= {"residual": np.array([self._most_residual]), "followed": self._followed}
        return self._ask(query, {**self._whitening.arrays, **arrays}, share)[:2]

    def _gradient(self, point: np.ndarray, share: float) -> tuple[np.ndarray, float, float]:
        """The gradient, its noise, and a sum of squared residuals that errs on the large side."""
        total, noise = self._sum(Gradient(self._family), point, share)
        unit = self._bounds.gradient / queries.gradient_part(self._family)
        squares = (max(total[-1], 0) + noise) * self._most_residual**2 / queries.RESIDUALS_PART
        return total[: len(point)] * unit, noise * unit, squares

    def _hessian(self, point: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        total, noise = self._sum(Hessian(self._family), point, share)
        return symmetric(total, len(point)) * self._bounds.curvature, noise * self._bounds.curvature

    def _spread(self, point: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        total, noise = self._sum(Spread(self._family), point, share)
        unit = self._bounds.spread**2
        return symmetric(total, len(point)) * unit, noise * unit
