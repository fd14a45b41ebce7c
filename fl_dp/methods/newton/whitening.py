"""The first two sums of a fit, which give inputs that are about uncorrelated and of unit variance.

The same noise on every input then hurts every coefficient alike, and few steps are needed. An
uncommon level is stretched less than that would take, or its rows would lie far outside any useful
bound. A level that is too rare to count is set apart, as `queries.py` describes. Its input comes
after the ordinary ones.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fl_dp.gate.query import Arrays, Query
from fl_dp.methods.newton.budget import (
    FOR_EFFECTS,
    FOR_PREDICTION,
    MEANS_SHARE,
    SECOND_MOMENT_SHARE,
    Budget,
    least_known_eigenvalue,
)
from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.families import Family, Start
from fl_dp.methods.newton.queries import LARGEST_NUMBER, NO_LIMIT, Means, SecondMoment

_CLEAR = 2.5  # a level is rare unless its count is so many standard deviations of noise
_MOST_APART = 0.1  # of the rows
_LEAST_VARIANCE = 0.15  # an indicator is stretched as if it had at least this
_DIAGONAL_SHARE = 0.3  # of the second moment, so that no eigenvalue seems smaller than it can be
# Effects are sought if the least eigenvalue that the Hessian can show is below this share of the
# expected one: that of a common input if there is an exposure, and else of three in four inputs.
_HOPEFUL_FOR_EXPOSURE, _HOPEFUL_FOR_ALL = 0.8, 0.3


class Sum(NamedTuple):
    """A noisy sum over all the clients."""

    total: np.ndarray
    noise: float  # the standard deviation in each number
    units: int  # the rows or people that were asked, blank ones too


AskAll = Callable[[Query, Arrays, float], Sum]


class Whitening(NamedTuple):
    """The coordinates in which a fit is made, and what else the first two sums tell."""

    to_plain: np.ndarray  # (inputs, fitted); takes coefficients to those of the plain inputs
    arrays: Arrays  # `basis` and `apart`
    moment: np.ndarray  # (ordinary, ordinary); the second moment of the ordinary inputs
    moments_apart: np.ndarray  # the mean square of each of the other inputs, or rather more
    squared_length: float  # the mean of a row's ordinary inputs
    centres: np.ndarray  # of the plain inputs
    variances: np.ndarray  # of the plain inputs, with long rows shortened
    rare: np.ndarray  # whether each plain input marks a level with too few rows to tell
    commonest: np.ndarray  # whether it marks the level for which the intercept stands
    start: Start
    budget: Budget
    units: int
    noise: float  # of a sum with the bound 1 and all of the budget


class _Marginals(NamedTuple):
    """What the first sum tells of each plain input by itself."""

    means: np.ndarray  # as they were measured, so a rare level's may be negative
    centres: np.ndarray
    variances: np.ndarray
    resolution: float  # the least share of the rows that can be told from none
    start: Start
    units: int
    noise: float  # as in `Whitening`


def whiten(ask: AskAll, design: Design, family: Family) -> Whitening:
    """Ask for the inputs' means and second moment, and choose the coordinates and the budget."""
    marginals = _marginals(ask, design, family)
    commonest, rare, apart = _levels(marginals, design)
    ordinary = ~(design.redundant | commonest | apart)
    if not marginals.noise:  # a rare level then has no row at all
        apart = np.zeros_like(apart)

    # No indicator is stretched so far that it alone makes a row much longer than the others.
    stretched = np.maximum(marginals.variances, np.where(design.numbers, 0, _LEAST_VARIANCE))
    variances = (marginals.variances / stretched)[ordinary]
    identity, count = np.eye(len(ordinary)), len(variances)
    of_ordinary = (identity / np.sqrt(stretched))[:, ordinary]
    to_plain = np.hstack([of_ordinary, identity[:, apart] * math.sqrt(variances.sum() + 1)])

    def arrays() -> Arrays:
        """The public arrays for `to_plain` as it is, in the shapes that a site has planned for."""
        basis = design.plain @ to_plain
        basis[-1, :count] -= marginals.centres @ to_plain[:, :count]
        padded = np.pad(basis, [(0, 0), (0, len(identity) - basis.shape[1])])
        return {"basis": padded, "apart": 1.0 * (np.arange(len(identity)) >= count)}

    length = math.sqrt(1.5 * variances.sum() + 2) if marginals.noise else NO_LIMIT
    answer = ask(SecondMoment(), {**arrays(), "length": np.array([length])}, SECOND_MOMENT_SHARE)
    unit = length**2 / answer.units
    measured, noise = answer.total * unit, answer.noise * unit
    rotation, moment = _decorrelated(symmetric(measured, count), variances, noise)
    to_plain[:, :count] = of_ordinary @ rotation
    plain_variances = marginals.variances.copy()  # which the second sum measures more closely
    plain_variances[ordinary] = measured.diagonal()[:count].clip(min=noise) * stretched[ordinary]
    return Whitening(
        to_plain=to_plain,
        arrays=arrays(),
        moment=(1 - _DIAGONAL_SHARE) * moment + _DIAGONAL_SHARE * np.diag(variances),
        moments_apart=measured.diagonal()[count : to_plain.shape[1]].clip(min=0) + noise,
        squared_length=float(np.trace(moment)),
        centres=marginals.centres,
        variances=plain_variances,
        rare=rare,
        commonest=commonest,
        start=marginals.start,
        budget=_budget(marginals, np.append(variances, np.ones(family.intercepts)), design),
        units=marginals.units,
        noise=marginals.noise,
    )


def _marginals(ask: AskAll, design: Design, family: Family) -> _Marginals:
    width, length = len(design.numbers), math.sqrt(design.most_squared_length + 2)
    arrays = {"basis": design.plain, "numbers": 1.0 * design.numbers, "length": np.array([length])}
    total, noise, units = ask(Means(family), arrays, MEANS_SHARE)
    means, squares, outcomes = np.split(total * length / units, [width, 2 * width])
    resolution = max(noise * length, 0.1) / units
    least_share = min(resolution, 0.5)
    shares = means.clip(least_share, 1 - least_share)
    of_numbers = LARGEST_NUMBER**2 * ((squares - means**2).clip(min=0) + 2 * resolution)
    return _Marginals(
        means=means,
        centres=np.where(design.numbers, LARGEST_NUMBER * means, shares),
        variances=np.where(design.numbers, of_numbers, shares * (1 - shares)),
        resolution=resolution,
        start=family.start(outcomes, resolution),
        units=units,
        noise=noise * math.sqrt(MEANS_SHARE),
    )


def _levels(marginals: _Marginals, design: Design) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Whether each input marks its column's commonest level, a rare one, and one to set apart."""
    commonest = np.zeros(len(design.numbers), bool)
    for places in design.categories:
        commonest[places[np.argmax(marginals.means[places])]] = True
    rare = design.flags & ~commonest & (marginals.means < _CLEAR * marginals.resolution)
    if marginals.noise:
        rare &= ~design.exposed
    # Where the other terms would lose many rows, the rare levels stay ordinary, and their doubt
    # widens the intervals.
    return commonest, rare, rare & (marginals.means[rare].sum() <= _MOST_APART)


def _decorrelated(
    measured: np.ndarray, variances: np.ndarray, noise: float
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix that takes away the inputs' correlations, and their second moment after it."""
    values, vectors = np.linalg.eigh(denoised(measured, np.diag(variances), noise))
    moment = (vectors * values.clip(min=0)) @ vectors.T
    floor = min(noise * math.sqrt(len(variances) / 2) + 1e-3, 1)
    values, vectors = np.linalg.eigh(moment + np.diag(1 - variances))
    rotation = (vectors / np.sqrt(values.clip(min=floor))) @ vectors.T
    return rotation, rotation @ moment @ rotation


def _budget(marginals: _Marginals, variances: np.ndarray, design: Design) -> Budget:
    """Choose by the Hessian's noise. `variances` are those of the inputs and the intercepts."""
    start = marginals.start
    bound = start.most_curvature * FOR_EFFECTS.room * variances.sum()
    noise = marginals.noise * bound / math.sqrt(FOR_EFFECTS.last_hessian_share)
    share = (
        _HOPEFUL_FOR_EXPOSURE
        if design.has_exposure
        else _HOPEFUL_FOR_ALL * np.quantile(variances, 0.25)
    )
    hopeful = share * marginals.units * start.curvatures.sum()
    return (
        FOR_EFFECTS if least_known_eigenvalue(noise, len(variances)) < hopeful else FOR_PREDICTION
    )


def symmetric(total: np.ndarray, count: int) -> np.ndarray:
    """The first rows and columns of a noisy matrix, averaged with their transpose."""
    return (total[:count, :count] + total[:count, :count].T) / 2


def denoised(matrix: np.ndarray, guess: np.ndarray, noise: float) -> np.ndarray:
    """Move a noisy symmetric matrix to a guess, in each direction as far as noise explains.

    Noise alone gives eigenvalues up to an edge, and inflates larger ones by a known amount
    (Benaych-Georges and Nadakuditi 2011).
    """
    values, vectors = np.linalg.eigh(matrix - guess)
    edge = noise * math.sqrt(2 * len(matrix))
    values = np.sign(values) * np.sqrt((values**2 - edge**2).clip(min=0))
    return guess + (vectors * values) @ vectors.T
