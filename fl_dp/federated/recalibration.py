"""`calibration=auto`: after the last round, fit one slope, and an offset for each output.

Clipping shortens the rarer outcome's gradients most, and skewed clients pull apart, so a model can
rank rows well and still get their risks wrong. This is logistic recalibration (Cox 1958), by
Newton's method. Each step is one query, for the sums of the rows' gradients and curvatures. The
steps together are one Gaussian release in each client's ledger. The server weighs each step against
its noise, as a Kalman filter does, so that a sum that is mostly noise moves little.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fl_dp.accounting.budget import Privacy
from fl_dp.arrays import Array, beside, by_columns, cast, namespace
from fl_dp.federated.round import Memory
from fl_dp.gate.client import ClientPlan
from fl_dp.gate.query import Arrays, Ask, Public, Query
from fl_dp.gate.rows import ScoredRows
from fl_dp.tasks.task import Task

KEY, STEPS = "calibration", 8
LEAST_SHARE, _MOST_SHARE = 0.01, 0.1  # of the budget
_WANTED_NOISE, _MOST_NOISE = 0.002, 0.15  # as standard deviations in a mean over all the rows
_OFFSET_PRIOR_STD, _SLOPE_PRIOR_STD = 1.0, 0.4  # how unsure each is before the first step
_LONGEST_OFFSET_STEP, _LONGEST_SLOPE_STEP = 1.0, 0.5
_STD_ADDED_BY_A_STEP = 0.5  # as a share of its length, since Newton's method may overshoot


class _Terms(NamedTuple):
    """The five parts of what a row adds to a step.

    Let r and w be the loss's first and second derivatives in an output, d that output's distance
    from its centre, and u that distance held within ±1.
    """

    offset_gradient: Array  # r, for each output
    slope_gradient: Array  # r·u
    offset_curvature: Array  # w, for each output
    cross_curvature: Array  # w·d, for each output
    slope_curvature: Array  # w·u·d


_SHARES_OF_SQUARED_NORM = _Terms(0.5, 0.3, 0.1, 0.05, 0.05)


@dataclass(frozen=True)
class Derivatives(Query):
    """The sums that one Newton step needs, at the public `slope`, `offsets` and `centre`."""

    task: Task

    key = KEY
    purpose = KEY

    @property
    def bounds(self) -> _Terms:
        """The norm to which each part is held, so that one part cannot crowd out the others."""
        first, second = self.task.derivative_bounds
        return _Terms(first, 2.0, second, second, second)

    @property
    def units(self) -> _Terms:
        """The unit in which each part is sent. All the parts then have a norm of at most 1."""
        pairs = zip(self.bounds, _SHARES_OF_SQUARED_NORM, strict=True)
        return _Terms(*(bound / math.sqrt(share) for bound, share in pairs))

    def is_asked_of(self, client: ClientPlan, round: int) -> bool:
        """Every client that has trained answers, even if it sat out the last round."""
        return client.size > 0 and client.plain_steps.steps > 0

    def contributions(self, rows: ScoredRows, public: Arrays) -> Array:
        """Each row's `_Terms`, side by side."""
        outputs = outputs_of(self.task, rows.scores, public)
        places, r, w = self.task.derivatives(outputs, by_columns(rows.targets))
        d = places - public["centre"]
        u = d.clip(min=-1, max=1)
        terms = _Terms(r, (r * u).sum(-1)[:, None], w, w * d, (w * u * d).sum(-1)[:, None])
        scaled = zip(terms, self.bounds, self.units, strict=True)
        return namespace(outputs).hstack([_within(t, bound) / unit for t, bound, unit in scaled])


def first_arrays(outputs: int) -> dict[str, np.ndarray]:
    """The public arrays of the first step, whose slope and offsets change nothing."""
    zeros = np.zeros(outputs, np.float32)
    return {"slope": np.ones(1, np.float32), "offsets": zeros, "centre": zeros}


def budget_share(privacy: Privacy, neighbours: str, noise_in_a_mean: float) -> float:
    """The share of the budget that recalibration gets: enough to know a mean risk well.

    It is 0 where even the most would tell nothing. `noise_in_a_mean` is the standard deviation in
    a mean over all the rows, at a noise multiplier of 1.
    """
    from fl_dp.accounting.gaussian import multiplier

    epsilon = min([privacy.epsilon, *privacy.budgets.values()])
    if privacy.noise_multiplier:  # from which ε follows only later
        epsilon = 1.0
    if epsilon == math.inf:
        return LEAST_SHARE
    noise = multiplier(epsilon, privacy.delta) * noise_in_a_mean * Query().sensitivity(neighbours)
    # A share s of ε buys about 2s of the precision where it is composed jointly with
    # Gaussian training, and otherwise s².
    factor, power = (2, 1) if privacy.composes_jointly and neighbours != "replace" else (1, 2)
    if noise**2 / (factor * _MOST_SHARE**power) > _MOST_NOISE**2:
        return 0.0
    wanted = ((noise / _WANTED_NOISE) ** 2 / factor) ** (1 / power)
    return float(np.clip(round(wanted, 2), LEAST_SHARE, _MOST_SHARE))


def outputs_of(task: Task, scores: Array, fit: Arrays | None) -> Array:
    """What a model is taken to say: its scores after the task's link and any recalibration."""
    outputs = task.link(scores)
    return outputs * fit["slope"] + fit["offsets"] if fit else outputs


def recalibrate(ask: Ask, task: Task, about: Public, outputs: int, steepest: float) -> Memory:
    """The `slope` and `offsets` for the model in `about`, on its device.

    The slope is at most `steepest`. Nothing here waits for the device.
    """
    query = Derivatives(task)
    first = {name: beside(about.weights, array) for name, array in first_arrays(outputs).items()}
    slope, offsets, centre = first["slope"], first["offsets"], first["centre"]
    offset_variance, slope_variance = _OFFSET_PRIOR_STD**2, _SLOPE_PRIOR_STD**2
    spans = list(pairwise(np.cumsum([0, outputs, 1, outputs, outputs, 1]).tolist()))

    for step in range(STEPS):
        arrays = {"slope": slope, "offsets": offsets, "centre": centre}
        answers = ask(query, about._replace(arrays=arrays), 1 / STEPS)
        rows = sum(client.size for client in answers.clients)
        total, std = answers.total / rows, answers.pooled_noise / rows
        parts = zip(spans, query.units, strict=True)
        mean = _Terms(*(total[start:end] * unit for (start, end), unit in parts))
        noise = _Terms(*(std * unit + 1e-9 for unit in query.units))

        # At the curvature-weighted mean of the outputs, the offsets and the slope are independent.
        curvature = mean.offset_curvature.clip(min=noise.offset_curvature)
        damped = curvature / (curvature**2 + (2 * noise.cross_curvature) ** 2)
        centre_error = (mean.cross_curvature * damped).clip(min=-2, max=2)
        shift, offset_variance = _newton_step(
            mean.offset_gradient,
            curvature,
            noise.offset_gradient,
            offset_variance,
            _LONGEST_OFFSET_STEP,
        )
        new_slope = slope
        if step > 1:  # by when the centre has been found
            change, slope_variance = _newton_step(
                mean.slope_gradient - (centre_error * mean.offset_gradient).sum(),
                mean.slope_curvature.clip(min=noise.slope_curvature),
                noise.slope_gradient,
                slope_variance,
                _LONGEST_SLOPE_STEP,
            )
            new_slope = (slope * (1 + change)).clip(max=steepest)
        centre = centre + centre_error
        offsets = cast(centre + shift + (offsets - centre) * new_slope / slope, "float32")
        slope, centre = cast(new_slope, "float32"), cast(centre + shift, "float32")
    return {"slope": slope, "offsets": offsets}


def _within(rows: Array, norm: float) -> Array:
    """Each row scaled down to at most `norm`, with a margin for float32's rounding."""
    lengths = (rows**2).sum(-1)[:, None] ** 0.5 * (1 + 1e-5)
    return rows * (norm / lengths.clip(min=norm))


def _newton_step(
    gradient: Array, curvature: Array, noise: float, variance: Array, longest: float
) -> tuple[Array, Array]:
    """A Newton step, shortened as far as its noise calls for, and the variance that is left."""
    gain = variance * curvature / (variance * curvature**2 + noise**2)
    step = (-gain * gradient).clip(min=-longest, max=longest)
    return step, variance * (1 - gain * curvature) + (_STD_ADDED_BY_A_STEP * step) ** 2 + 1e-6
