"""The first two sums of a fit, which give inputs that are about uncorrelated and of unit variance.

The same noise on every input then hurts every coefficient alike, and few steps are needed. A rare
level is stretched less than that would take, or its rows would lie far outside any useful bound.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fl_dp.gate.query import Arrays, Query
from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.families import Family, Start
from fl_dp.methods.newton.queries import LARGEST_NUMBER, Means, SecondMoment

MEANS_SHARE, SECOND_MOMENT_SHARE = 0.06, 0.07  # of the precision, 1/σ²
_CLEAR = 2.5  # a level is rare unless its count is so many standard deviations of noise
_MOST_SKIPPED = 0.1  # of the rows
_LEAST_VARIANCE = 0.15  # an indicator is stretched as if it had at least this
_NO_LIMIT = 1e6


class Sum(NamedTuple):
    """A noisy sum over all the clients."""

    total: np.ndarray
    noise: float  # the standard deviation in each number
    units: int  # the rows or people that were asked, blank ones too


AskAll = Callable[[Query, Arrays, float], Sum]


class Whitening(NamedTuple):
    """The coordinates in which a fit is made."""

    to_plain: np.ndarray  # (inputs, fitted); takes coefficients to those of the plain inputs
    arrays: Arrays  # `basis` and `skipped`
    moment: np.ndarray  # (fitted, fitted); the whitened inputs' second moment, or rather more
    squared_length: float  # the mean of a row's whitened inputs
    rare: np.ndarray  # whether each input marks a level with too few rows to tell
    start: Start
    units: int
    noise: float  # of a sum with the bound 1 and all of the budget


def whiten(ask: AskAll, design: Design, family: Family) -> Whitening:
    """Ask for the inputs' means and second moment, and choose the coordinates."""
    width, length = len(design.numbers), math.sqrt(design.most_squared_length + 2)
    arrays = {"basis": design.plain, "skipped": np.zeros(width + 1)}
    sizes = {"numbers": 1.0 * design.numbers, "length": np.array([length])}
    total, noise_in_a_sum, units = ask(Means(family), arrays | sizes, MEANS_SHARE)
    means, squares, outcomes = np.split(total * length / units, [width, 2 * width])
    noise = noise_in_a_sum * length / units
    least = max(noise, 0.1 / units)

    fitted = ~design.redundant
    rare = design.flags & (means < _CLEAR * least)
    for places in design.categories:
        commonest = places[np.argmax(means[places])]  # for which the intercept stands
        fitted[commonest] = rare[commonest] = False
    if noise:
        rare &= ~design.exposed
    # A rare level's rows get no weight, which biases no other term as pooling them would. Where
    # that would lose many rows, the levels are fitted, and their doubt widens the intervals.
    skips = rare & (means[rare].sum() <= _MOST_SKIPPED)
    fitted &= ~skips
    skipped = design.plain @ skips

    # No indicator is stretched so far that it alone makes a row much longer than the others.
    shares = means.clip(least, 1 - least)
    variances = shares * (1 - shares)
    of_numbers = LARGEST_NUMBER**2 * ((squares - means**2).clip(min=0) + 2 * least)
    variances = np.where(design.numbers, of_numbers, variances)[fitted]
    centres = np.where(design.numbers, LARGEST_NUMBER * means, shares)[fitted]
    least_variance = np.where(design.numbers, 0, _LEAST_VARIANCE)[fitted]
    stretched = np.maximum(variances, least_variance)
    scaling = np.eye(width)[:, fitted] / np.sqrt(stretched)
    basis = design.plain @ scaling
    basis[-1] -= centres / np.sqrt(stretched)

    count, expected = len(variances), variances / stretched
    length = math.sqrt(1.5 * expected.sum() + 2) if noise else _NO_LIMIT
    arrays = {"basis": _padded(basis), "skipped": skipped, "length": np.array([length])}
    total, noise_in_a_sum, _ = ask(SecondMoment(), arrays, SECOND_MOMENT_SHARE)
    moment = symmetric(total, count) * length**2 / units
    moment_noise = noise_in_a_sum * length**2 / units
    values, vectors = np.linalg.eigh(denoised(moment, np.diag(expected), moment_noise))
    moment = (vectors * values.clip(min=0)) @ vectors.T
    floor = moment_noise * math.sqrt(count / 2) + 1e-3
    values, vectors = np.linalg.eigh(moment + np.diag(1 - expected))
    rotation = (vectors / np.sqrt(np.maximum(values, min(floor, 1)))) @ vectors.T
    moment = rotation @ moment @ rotation
    return Whitening(
        to_plain=scaling @ rotation,
        arrays={"basis": _padded(basis @ rotation), "skipped": skipped},
        moment=(moment + np.eye(count)) / 2,
        squared_length=float(np.trace(moment)),
        rare=rare,
        start=family.start(outcomes, least),
        units=units,
        noise=noise_in_a_sum * math.sqrt(SECOND_MOMENT_SHARE),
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


def _padded(basis: np.ndarray) -> np.ndarray:
    """Add columns of zeros, since a site takes only the shapes that were planned."""
    return np.pad(basis, [(0, 0), (0, len(basis) - 1 - basis.shape[1])])
