"""Newton's method on sums over all the rows: to convergence without DP, and on a budget with it.

Under DP the first steps only find the neighbourhood of the answer. The later ones take most of the
budget, and their points and gradients are averaged. The loss is about quadratic there, so the mean
gradient is that of the mean point, with the noise of all those steps, whatever path they took.
"""

import math
from typing import NamedTuple

import numpy as np

from fl_dp.gate.query import Arrays, Query
from fl_dp.methods.newton import queries
from fl_dp.methods.newton.descent import Descent, Probe
from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.families import Family
from fl_dp.methods.newton.prior import Prior
from fl_dp.methods.newton.queries import NO_LIMIT, Bounds, Gradient, Hessian, Spread
from fl_dp.methods.newton.shift import Omitted, tail_shares
from fl_dp.methods.newton.whitening import AskAll, Whitening, denoised, symmetric

_MOST_EXACT_STEPS, _CONVERGED = 60, 1e-13
_NO_BOUNDS = Bounds(1e20, 1e20, 1e20)
_LONGEST_STEP = 1.5  # in log-odds or log-hazard: for a level, and for the rows on average
# The part of a Newton step that is taken. The early steps end once they are down to their noise.
_EARLY_GAINS, _LATE_GAIN = (1.0, 1.0, 0.8, 0.8, *[0.6] * 8), 0.4
_STEPS_BEFORE_HESSIAN, _LEAST_EARLY_STEPS = 4, 6
_FLATTENING = 0.7  # the Hessian at the answer, as a share of that where all coefficients are zero
# The limit on a residual, in their standard deviations: in a rather long row, and in any row.
_RESIDUALS, _LEAST_RESIDUALS = 3.5, 2.0
_SPREAD_SLACK = 1.5  # the bound of `Spread` grows as the gradient's does up to this, then slower
_RESIDUAL_TAIL_ROOM = 8.0  # how fast the omitted gradient's bound grows with the residuals' tail
_HARMLESS_HESSIAN_NOISE = 0.018  # its bound grows while its noise is less than this share of it


class Quadratic(NamedTuple):
    """What is known of the loss around a point, in the intercepts and the ordinary inputs."""

    point: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    spread: np.ndarray  # the gradient's variance from sampling
    gradient_noise: float = 0.0  # each is a standard deviation, for a matrix on its diagonal
    hessian_noise: float = 0.0
    spread_noise: float = 0.0
    omitted: Omitted | None = None  # without DP nothing is left out


class Fitter:
    """Asks for a family's derivatives in whitened coordinates, and takes the steps."""

    def __init__(self, ask: AskAll, design: Design, family: Family, whitening: Whitening) -> None:
        self._ask, self._design, self._family, self._whitening = ask, design, family, whitening
        self._scale = queries.intercept_scale(family)
        self._ordinary = family.intercepts + len(whitening.moment)  # levels set apart follow these
        fitted = whitening.to_plain.shape[1]
        self._first = np.append(whitening.start.intercepts / self._scale, np.zeros(fitted))
        self._bounds, self._most_residual, self._residual_std = _NO_BOUNDS, NO_LIMIT, 1.0
        self._followed = np.append(np.ones(family.intercepts - 1), NO_LIMIT)

    def exact(self, by_person: bool) -> tuple[np.ndarray, Quadratic]:
        """Find the maximum of the likelihood, and the quadratic there."""
        point, units = self._first, self._whitening.units
        for _ in range(_MOST_EXACT_STEPS):
            (_, gradient, _), squares = self._gradient(point, 1.0)
            hessian, _ = self._matrix(Hessian, point, 1.0)
            step = -np.linalg.pinv(hessian, rcond=1e-11, hermitian=True) @ gradient
            if -step @ gradient < _CONVERGED * units:
                break
            point = point + self._limited(step)
        spread = hessian
        if by_person:
            spread, _ = self._matrix(Spread, point, 1.0)
        elif not self._family.is_ratio:
            rows, rank = hessian[0, 0], np.linalg.matrix_rank(hessian, rtol=1e-9, hermitian=True)
            spread = hessian * squares / max(rows - rank, 1)
        return point, Quadratic(point, gradient, hessian, spread)

    def private(self) -> tuple[np.ndarray, Quadratic | None]:
        """Find the point that predicts best, and the quadratic if the budget pays for one."""
        budget = self._whitening.budget
        self._followed = self._whitening.start.followed
        self._set_bounds()
        prior = Prior(self._design, self._whitening, self._family.intercepts)
        hessian = self._with_levels_apart(_FLATTENING * self._first_hessian())
        descent = Descent(self._first, hessian, prior)

        point = self._first
        for taken, gain in enumerate(_EARLY_GAINS, 1):
            probe, squares = self._gradient(point, budget.early_share)
            descent.add(probe, averaged=taken - (taken - 1) // 2, dispersion=self._residual_std**2)
            step = descent.step_from(probe)
            point = point + gain * self._limited(step)
            if not self._family.is_ratio:
                self._residual_std = min(max(math.sqrt(squares / self._whitening.units), 0.02), 3)
                self._set_bounds()
            if taken == _STEPS_BEFORE_HESSIAN and budget.gives_effects:
                measured, noise = self._matrix(Hessian, point, budget.first_hessian_share)
                descent.hessian = self._with_levels_apart(self._steadied(measured, noise))
            if taken >= _LEAST_EARLY_STEPS and descent.is_within_noise(step, probe):
                break

        # A level that is set apart has only a rough and rather large curvature, so it takes whole
        # steps, and its best value is the mean of its later points.
        is_apart, points = np.arange(len(point)) >= self._ordinary, []
        for late in range(1, budget.late_steps + 1):
            probe, _ = self._gradient(point, budget.late_share(taken) / budget.late_steps)
            mean = descent.add(probe, averaged=late, dispersion=self._residual_std**2)
            step = self._limited(descent.step_from(probe))
            point = point + np.where(is_apart, 1, _LATE_GAIN) * step
            points.append(point)
        best = mean.point + self._limited(descent.step_from(mean))
        best[is_apart] = np.mean(points[len(points) // 2 :], axis=0)[is_apart]
        return best, self._quadratic(mean) if budget.gives_effects else None

    def _quadratic(self, probe: Probe) -> Quadratic:
        """Ask for the two matrices, and for what the bounds left out, at a probe's point."""
        budget, ordinary = self._whitening.budget, slice(self._ordinary)
        hessian, hessian_noise = self._matrix(Hessian, probe.point, budget.last_hessian_share)
        spread, spread_noise = self._matrix(Spread, probe.point, budget.spread_share)
        is_fitted = np.ones(self._ordinary)
        is_fitted[: len(self._followed)] = self._followed > 0
        hessian *= np.outer(is_fitted, is_fitted)  # the rest is known to be noise
        noises = probe.noise, hessian_noise, spread_noise
        point, gradient = probe.point[ordinary], probe.gradient[ordinary]
        return Quadratic(point, gradient, hessian, spread, *noises, self._omitted(probe.point))

    def _omitted(self, point: np.ndarray) -> Omitted:
        """Ask for the part of the gradient that the bounds left out, and for the tails."""
        tails = self._tails(point)
        unit = self._bounds.gradient * (1 + _RESIDUAL_TAIL_ROOM * tails[-1])
        self._bounds = self._bounds._replace(omitted=unit)
        query, share = queries.OmittedGradient(self._family), self._whitening.budget.omitted_share
        total, noise = self._sum(query, point, share)
        gradient = total[: self._ordinary] * unit
        return Omitted(gradient, noise * unit, tails[:-1], tails[-1], self._residual_std)

    def _tails(self, point: np.ndarray) -> np.ndarray:
        """The tail's share for each plain input that is a line, and last for the residuals."""
        whitening = self._whitening
        is_asked = np.append(self._design.lines, not self._family.is_ratio)
        stds = np.append(np.sqrt(whitening.variances), self._residual_std)
        arrays = {"centres": np.append(whitening.centres, 0), "scales": is_asked / stds}
        arrays["length"] = np.sqrt([1 + 2 * is_asked.sum()])
        query, share = queries.Shapes(self._family), whitening.budget.shapes_share
        total, noise, _ = self._ask(query, {**self._arrays(point), **arrays}, share)
        imbalances, bulks = np.split(total[1:] / max(total[0], noise), 2)
        return np.where(is_asked, tail_shares(imbalances, bulks), 0)

    def _set_bounds(self) -> None:
        """Choose the bounds that the budget has room for, or larger ones if noise is slight."""
        whitening, start, budget = self._whitening, self._whitening.start, self._whitening.budget
        squared_length = budget.room * (whitening.squared_length + self._scale**2)
        information = whitening.units * start.curvatures.sum()
        slope = start.most_slope if self._family.is_ratio else _RESIDUALS * self._residual_std
        gradient = slope * math.sqrt(squared_length)
        harmless = self._family.harmless_noise * self._residual_std * math.sqrt(information)
        slack = self._slack(gradient, budget.late_share(_LEAST_EARLY_STEPS), harmless)
        curvature = start.most_curvature * squared_length
        harmless = _HARMLESS_HESSIAN_NOISE * information
        curvature *= self._slack(curvature, budget.last_hessian_share, harmless)
        spread = gradient * min(slack, max(_SPREAD_SLACK, math.sqrt(slack)))
        self._bounds = Bounds(gradient * slack, curvature, spread)
        self._most_residual = _LEAST_RESIDUALS * self._residual_std

    def _slack(self, bound: float, share: float, harmless_noise: float) -> float:
        """By how much a bound grows: the root of the factor that would bring its noise to that."""
        return math.sqrt(max(harmless_noise * math.sqrt(share) / self._whitening.noise / bound, 1))

    def _first_hessian(self) -> np.ndarray:
        """The Hessian where all coefficients are zero, from the second moment."""
        curvatures, count = self._whitening.start.curvatures, self._family.intercepts
        hessian = np.zeros((self._ordinary, self._ordinary))
        hessian[:count, :count] = np.diag(curvatures * self._scale**2)
        hessian[count:, count:] = curvatures.sum() * self._whitening.moment
        return self._whitening.units * hessian

    def _steadied(self, hessian: np.ndarray, noise: float) -> np.ndarray:
        """A noisy Hessian, which is nowhere smaller than the first guess by what noise could do."""
        guess = _FLATTENING * self._first_hessian()
        root = np.linalg.cholesky(guess)
        unroot = np.linalg.inv(root)
        values, vectors = np.linalg.eigh(unroot @ denoised(hessian, guess, noise) @ unroot.T)
        floor = np.clip(noise * math.sqrt(2 * len(guess)) / guess.diagonal().mean(), 1e-3, 1)
        return (root @ vectors * values.clip(min=floor)) @ (root @ vectors).T

    def _with_levels_apart(self, hessian: np.ndarray) -> np.ndarray:
        """Extend the ordinary inputs' Hessian, with curvatures that are rather too large."""
        whitening = self._whitening
        curvature = whitening.units * min(whitening.start.most_curvature, 1)
        extended = np.diag(np.append(np.zeros(len(hessian)), curvature * whitening.moments_apart))
        extended[: len(hessian), : len(hessian)] = hessian
        return extended

    def _limited(self, step: np.ndarray) -> np.ndarray:
        """Shorten a step that is too long for an intercept, for a level, or for the mean row.

        A level that is set apart is shortened by itself.
        """
        if not self._family.is_ratio:
            return step
        to_plain, moment = self._whitening.to_plain, self._whitening.moment
        intercepts = step[: self._family.intercepts]
        coefficients = step[self._family.intercepts : self._ordinary]
        levels = to_plain[self._design.flags, : len(moment)] @ coefficients
        of_rows = math.sqrt(coefficients @ moment @ coefficients)
        longest = max(self._scale * abs(intercepts).max(), abs(levels).max(initial=of_rows))
        lengths = np.full(len(step), longest)
        lengths[self._ordinary :] = (
            abs(step[self._ordinary :]) * to_plain.sum(axis=0)[len(moment) :]
        )
        return step / np.maximum(lengths / _LONGEST_STEP, 1)

    def _arrays(self, point: np.ndarray) -> Arrays:
        """The public arrays of a query at this point."""
        padded = np.zeros(self._family.intercepts + len(self._design.numbers))
        padded[: len(point)] = point
        arrays = {"point": padded, "bounds": np.array(self._bounds)}
        arrays |= {"residual": np.array([self._most_residual]), "followed": self._followed}
        return {**self._whitening.arrays, **arrays}

    def _sum(self, query: Query, point: np.ndarray, share: float) -> tuple[np.ndarray, float]:
        return self._ask(query, self._arrays(point), share)[:2]

    def _gradient(self, point: np.ndarray, share: float) -> tuple[Probe, float]:
        """The gradient, and for a quantity a sum of squared residuals that is rather large."""
        total, noise = self._sum(Gradient(self._family), point, share)
        squares = 0.0
        if not self._family.is_ratio:
            squares = (max(total[0], 0) + noise) * self._most_residual**2 / queries.RESIDUALS_PART
            total = total[1:]
        unit = self._bounds.gradient / queries.gradient_part(self._family)
        return Probe(point, total[: len(point)] * unit, noise * unit), squares

    def _matrix(
        self, kind: type[Hessian | Spread], point: np.ndarray, share: float
    ) -> tuple[np.ndarray, float]:
        """One of the two matrices, for the intercepts and the ordinary inputs, and its noise."""
        total, noise = self._sum(kind(self._family), point, share)
        unit = self._bounds.curvature if kind is Hessian else self._bounds.spread**2
        return symmetric(total, self._ordinary) * unit, noise * unit
