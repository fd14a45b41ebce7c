"""`calibration=auto`: after the last round, fit one slope, and an offset for each output.

Clipping shortens the rarer outcome's gradients most, and skewed clients pull apart, so a model can
rank rows well and still get their risks wrong. This is logistic recalibration (Cox 1958), by
Newton's method. In each step, every client releases a sum over its rows of gradients and
curvatures, each row's within a norm of 1. The steps together are one Gaussian release in that
client's ledger. The server weighs each step against its noise, as a Kalman filter does, so that a
sum that is mostly noise moves little.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.arrays import Array, beside, cast, namespace
from fl_dp.federated.round import Memory
from fl_dp.tasks.task import Task

KEY, STEPS = "calibration", 8
LEAST_SHARE, _MOST_SHARE = 0.01, 0.1  # of the budget
_WANTED_NOISE, _MOST_NOISE = 0.002, 0.15  # in a mean over all the rows
_SHARES = 0.5, 0.3, 0.1, 0.05, 0.05  # of a row's squared norm, in the order of `_Sums`
_FIRST_DOUBT = 1.0, 0.4  # the standard deviations of an offset and of the slope, before any step
_LONGEST_STEP = 1.0, 0.5
_OVERSHOOT = 0.5  # the doubt that a step adds, as a share of its length

# From each row's terms, as a function of its scores and targets, to their noisy mean over all the
# clients' rows, and the standard deviation of that noise.
Ask = Callable[[Callable[[Array, Array], Array]], tuple[Array, float]]


class _Sums(NamedTuple):
    """With r and w the loss's first and second derivatives in an output, d that output's distance
    from its centre, and u that distance held within ±1."""

    of_offsets: Array  # r, for each output
    of_slope: Array  # r·u
    weight: Array  # w, for each output
    lean: Array  # w·d, for each output
    spread: Array  # w·u·d


def sensitivity(neighbours: str) -> float:
    return 2.0 if neighbours == "replace" else 1.0


def numbers_in_a_step(outputs: int) -> int:
    """That pass between the server and a client: the fit and its centre, and then the sums."""
    return (2 * outputs + 1) + (3 * outputs + 2)


def budget_share(privacy: Privacy, neighbours: str, noise_in_a_mean: float) -> float:
    """Enough to know a mean risk well, within limits; 0 where even the most would tell nothing.

    `noise_in_a_mean` is that of a mean over all the rows, at a noise multiplier of 1.
    """
    from fl_dp.accounting.gaussian import multiplier

    epsilon = min([privacy.epsilon, *privacy.budgets.values()])
    if privacy.noise_multiplier:  # from which ε follows only later
        epsilon = 1.0
    if epsilon == math.inf:
        return LEAST_SHARE
    noise = multiplier(epsilon, privacy.delta) * noise_in_a_mean
    noise *= sensitivity(neighbours)
    # A share s of ε buys about 2s of the precision where it is composed jointly with
    # Gaussian training, and otherwise s².
    factor, power = (2, 1) if privacy.composes_jointly and neighbours != "replace" else (1, 2)
    if noise**2 / (factor * _MOST_SHARE**power) > _MOST_NOISE**2:
        return 0.0
    wanted = ((noise / _WANTED_NOISE) ** 2 / factor) ** (1 / power)
    return float(np.clip(round(wanted, 2), LEAST_SHARE, _MOST_SHARE))


def outputs_of(task: Task, scores: Array, fit: Memory | None) -> Array:
    """What a model is taken to say, from the scores that it was trained to give."""
    outputs = task.link(scores)
    return outputs * fit["slope"] + fit["offsets"] if fit else outputs


def _scales(task: Task) -> tuple[tuple[float, ...], list[float]]:
    """The bound on each of a row's `_Sums`, and the unit that it is sent in."""
    first, second = task.derivative_bounds
    bounds = first, 2.0, second, second, second
    return bounds, [bound / math.sqrt(share) for bound, share in zip(bounds, _SHARES, strict=True)]


@dataclass(frozen=True, eq=False)
class Terms:
    """What each row adds to one step's sums."""

    task: Task
    fit: Memory
    centre: Array

    def __call__(self, scores: Array, targets: Array) -> Array:
        xp = namespace(scores)
        places, r, w = self.task.derivatives(outputs_of(self.task, scores, self.fit), targets)
        d = places - self.centre
        u = d.clip(min=-1, max=1)
        each = r, (r * u).sum(-1)[:, None], w, w * d, (w * u * d).sum(-1)[:, None]
        parts = zip(map(xp.nan_to_num, each), *_scales(self.task), strict=True)
        return xp.hstack([_within(part, bound) / unit for part, bound, unit in parts])


def recalibrate(task: Task, ask: Ask, outputs: int, like: Array, steepest: float) -> Memory:
    """The `slope` and `offsets`, on the device of `like`. Nothing here waits for it."""
    zeros, units = beside(like, np.zeros(outputs, np.float32)), _scales(task)[1]
    ends = np.cumsum([0, outputs, 1, outputs, outputs, 1]).tolist()
    fit, centre = {"slope": zeros[:1] + 1, "offsets": zeros}, zeros
    variances = [doubt**2 for doubt in _FIRST_DOUBT]

    for step in range(STEPS):
        mean, std = ask(Terms(task, fit, centre))
        found = _Sums(*(mean[ends[i] : ends[i + 1]] * unit for i, unit in enumerate(units)))
        noise = _Sums(*(std * unit + 1e-9 for unit in units))
        weight = found.weight.clip(min=noise.weight)
        lean = (found.lean * weight / (weight**2 + (2 * noise.lean) ** 2)).clip(min=-2, max=2)
        shift, variances[0] = _step(found.of_offsets, weight, noise.of_offsets, variances[0], 0)
        slope = fit["slope"]
        if step > 1:  # by when the centre has been found
            gradient = found.of_slope - (lean * found.of_offsets).sum()
            spread = found.spread.clip(min=noise.spread)
            change, variances[1] = _step(gradient, spread, noise.of_slope, variances[1], 1)
            slope = (slope * (1 + change)).clip(max=steepest)
        centre = centre + lean
        offsets = centre + shift + (fit["offsets"] - centre) * slope / fit["slope"]
        fit = {"slope": cast(slope, "float32"), "offsets": cast(offsets, "float32")}
        centre = cast(centre + shift, "float32")
    return fit


def _within(rows: Array, norm: float) -> Array:
    """Each row scaled down to at most `norm`, with a margin for float32's rounding."""
    lengths = (rows**2).sum(-1)[:, None] ** 0.5 * (1 + 1e-5)
    return rows * (norm / lengths.clip(min=norm))


def _step(
    gradient: Array, curvature: Array, noise: float, variance: Array, kind: int
) -> tuple[Array, Array]:
    """A Newton step, shortened as far as its noise calls for, and the variance that is left."""
    gain, most = variance * curvature / (variance * curvature**2 + noise**2), _LONGEST_STEP[kind]
    step = (-gain * gradient).clip(min=-most, max=most)
    return step, variance * (1 - gain * curvature) + (_OVERSHOOT * step) ** 2 + 1e-6
