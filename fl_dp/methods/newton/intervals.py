"""Each term's estimate and standard error, from a noisy quadratic.

The estimate is one plain Newton step from the quadratic's point, which undoes the shrinking on the
way there. Its variance is a sandwich, with the gradient's noise added to the middle. The Hessian is
noisy too, so each of its eigenvalues is taken to be rather smaller than it looks. A direction whose
eigenvalue noise could have made is unknown, and a term that leans on one gets no number.

The square of a term's likely shift (see `shift.py`) is added to its variance. A term whose shift
would be most of its interval gets no number either.
"""

from enum import IntEnum

import numpy as np

from fl_dp.federated.round import Memory
from fl_dp.methods.newton.budget import least_known_eigenvalue
from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.families import Family
from fl_dp.methods.newton.fitting import Quadratic
from fl_dp.methods.newton.shift import likely_shifts
from fl_dp.methods.newton.whitening import Whitening

_MARGIN = 1.0  # standard deviations of noise that are taken off each eigenvalue
# The variance is itself noisy. It is raised by a number of that noise's standard deviations which
# grows with their share of it, as Student's quantile does.
_SPREAD_MARGIN, _MOST_SPREAD_MARGIN = 2.5, 1.2
_UNKNOWN_STD = 0.6  # of a whitened coefficient in an unknown direction
_MOST_UNKNOWN, _MOST_ALIASED = 0.12, 1e-6  # of a term's squared length, with and without noise
_STEP_ERROR = 0.3  # the share of the last step that the loss's third derivative may put wrong
_MOST_ERROR = 1.0  # of a level's log-ratio under DP; beyond it the loss is far from quadratic
_MOST_SHIFT = 3.0  # in standard errors without it
_SEPARATED = 1e-7  # an exact eigenvalue below this share of the largest is taken for zero


class Verdict(IntEnum):
    """Whether a term has a number, or else why it has none."""

    ESTIMATED = 0
    NO_ROWS = 1  # as far as the noise lets one tell
    UNKNOWN = 2
    NOT_SOUGHT = 3  # the whole budget went to predicting
    SHIFTED = 4


def estimates(
    quadratic: Quadratic | None, design: Design, family: Family, whitening: Whitening
) -> Memory:
    """For each of the design's terms, its `estimate`, `error`, `noise` and `verdict`."""
    numbers = np.zeros((3, len(design.terms)))
    verdicts = np.full(len(design.terms), Verdict.NOT_SOUGHT)
    if quadratic:
        numbers, verdicts = _from_quadratic(quadratic, design, family, whitening)
    is_rare = [whitening.rare[list(term.levels)].any() for term in design.terms]
    verdicts[is_rare] = Verdict.NO_ROWS
    estimate, error, noise = np.where(verdicts == Verdict.ESTIMATED, family.unit * numbers, 0)
    return {"estimate": estimate, "error": error, "noise": noise, "verdict": verdicts}


def _from_quadratic(
    quadratic: Quadratic, design: Design, family: Family, whitening: Whitening
) -> tuple[np.ndarray, np.ndarray]:
    """The terms' estimates, errors and the noise in those, as (3, terms), and their verdicts."""
    plain = design.contrasts
    ordinary = whitening.to_plain[:, : len(whitening.moment)]
    contrasts = np.pad(plain @ ordinary, [(0, 0), (family.intercepts, 0)])
    values, vectors = np.linalg.eigh(quadratic.hessian)
    noise, is_private = quadratic.hessian_noise, quadratic.hessian_noise > 0
    least = least_known_eigenvalue(noise, len(values))
    known = values > max(least, _SEPARATED * values[-1])
    # Where the rows could not give so much, only noise can have lifted an eigenvalue above it.
    known &= whitening.units * whitening.start.curvatures.sum() > least
    along = contrasts @ vectors
    unknown = (along[:, ~known] ** 2).sum(axis=1)
    along, values, vectors = along[:, known], values[known], vectors[:, known]

    step = -vectors.T @ quadratic.gradient / values
    influence = along / (values - _MARGIN * noise) @ vectors.T
    squared_influence = (influence**2).sum(axis=1)
    sampling = np.einsum("ij,jk,ik->i", influence, quadratic.spread, influence).clip(min=0)
    of_noise = quadratic.gradient_noise**2 + noise**2 * (step @ step)
    from_noise = squared_influence * of_noise
    if is_private:
        doubt = squared_influence * quadratic.spread_noise
        margin = _SPREAD_MARGIN * doubt / (sampling + from_noise).clip(min=1e-300)
        from_noise += doubt * margin.clip(max=_MOST_SPREAD_MARGIN)
        from_noise += _UNKNOWN_STD**2 * unknown + (_STEP_ERROR * along @ step) ** 2
    errors = np.sqrt(sampling + from_noise)

    most_unknown = _MOST_UNKNOWN if is_private else _MOST_ALIASED
    is_unknown = unknown >= most_unknown * (contrasts**2).sum(axis=1)
    if is_private and family.is_ratio:
        is_unknown |= errors > _MOST_ERROR * np.abs(plain).max(axis=1)
    effects, shifts = contrasts @ quadratic.point + along @ step, np.zeros(len(errors))
    if quadratic.omitted:
        shifts = likely_shifts(quadratic.omitted, design, effects, contrasts, influence)
    numbers = np.array([effects, np.hypot(errors, shifts), np.hypot(np.sqrt(from_noise), shifts)])
    verdicts = np.where(shifts > _MOST_SHIFT * errors, Verdict.SHIFTED, Verdict.ESTIMATED)
    return numbers, np.where(is_unknown, Verdict.UNKNOWN, verdicts)
