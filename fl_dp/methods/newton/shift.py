"""How far the limits on a row may have moved each term from the exact fit's estimate.

Weights move nothing if the model is right, but it seldom is. One sum measures the part of the
gradient that the bounds left out. That sum has little of the budget, so it shows only a shift that
is large beside the noise. A second sum tells where to expect a smaller one: in the slope of a
number with a long tail, and in every term if the residuals have one. The rows of a tail are too few
to count, but its length shows in the shape of all the other rows.

A range that was not declared cuts a tail before any sum sees it, so no budget lessens that doubt.
"""

from typing import NamedTuple

import numpy as np

from fl_dp.methods.newton.design import Design

# Normal values have no imbalance and a bulk of about 0.52. A tail begins at the usual values, and
# each unit beyond them adds so much to the share of a term that is in doubt.
_USUAL_IMBALANCE, _PER_IMBALANCE = 0.13, 2.6
_USUAL_BULK, _PER_BULK = 0.49, 3.0
_LEAST_DOUBTED = 0.2  # residual standard deviations; a cut residual can shift even a term that is 0
_SEEN = 0.5  # the share of the omitted gradient that is taken to be within its own sum's bound
_CLEAR = 3.3  # standard deviations of noise, beyond which a shift counts though none was expected


class Omitted(NamedTuple):
    """What is known of the part of the gradient that the bounds left out."""

    gradient: np.ndarray
    noise: float  # the standard deviation in each of its numbers
    tails: np.ndarray  # for each plain input, as `tail_shares` gives them
    residual_tail: float
    residual_std: float


def tail_shares(imbalances: np.ndarray, bulks: np.ndarray) -> np.ndarray:
    """The share of a slope that a tail puts in doubt, from the two means of `queries.Shapes`."""
    of_skew = _PER_IMBALANCE * (abs(imbalances) - _USUAL_IMBALANCE)
    return np.maximum(of_skew, _PER_BULK * (_USUAL_BULK - bulks)).clip(0, 1)


def likely_shifts(
    omitted: Omitted,
    design: Design,
    effects: np.ndarray,
    contrasts: np.ndarray,
    influence: np.ndarray,
) -> np.ndarray:
    """The root of each term's mean squared shift.

    `contrasts` takes the whitened coefficients to the terms, and `influence` a gradient.
    """
    uses = design.contrasts != 0
    of_tails = ((uses @ omitted.tails) * effects) ** 2
    of_ranges = ((uses @ (omitted.tails * ~design.bounded)) * effects) ** 2
    least = (_LEAST_DOUBTED * omitted.residual_std) ** 2 * (contrasts**2).sum(axis=1)
    expected = of_tails + omitted.residual_tail**2 * (effects**2 + least)

    # A slope's shift passes to each other term as far as their estimates are correlated.
    covariance = influence @ contrasts.T
    passed = (covariance / covariance.diagonal().clip(min=1e-300)) ** 2
    np.fill_diagonal(passed, 0)
    of_slopes = np.where(of_tails > 0, _updated(expected, omitted, influence), 0)
    of_slopes = np.minimum(of_slopes, effects**2)  # one step far overshoots a large shift
    of_bounds = _updated(expected + passed @ of_slopes, omitted, influence)
    return np.sqrt(of_bounds + of_ranges + passed @ of_ranges)


def _updated(expected: np.ndarray, omitted: Omitted, influence: np.ndarray) -> np.ndarray:
    """Update each term's expected squared shift with the omitted gradient.

    The prior is normal, and is widened to fit a measurement that noise does not explain.
    """
    measured = influence @ omitted.gradient / _SEEN
    noise = (influence**2).sum(axis=1) * (omitted.noise / _SEEN) ** 2
    prior = np.maximum(expected, measured**2 - _CLEAR**2 * noise)
    trust = prior / (prior + noise).clip(min=1e-300)
    return (trust * measured) ** 2 + trust * noise
