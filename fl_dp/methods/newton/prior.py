"""The prior that shrinks the predicting model as far as its noise calls for.

It is learnt from the noisy estimate, which costs no privacy. Each level, line and curve is normal
with a variance of its own, as in sparse Bayesian learning (Tipping 2001), so the few that stand out
of the noise are kept nearly whole, and the rest are drawn to zero. A curve is drawn to its line,
and its fine detail the most. The effects are not shrunk.
"""

import numpy as np

from fl_dp.methods.newton.design import Design
from fl_dp.methods.newton.whitening import Whitening

# The first guess at the standard deviation of a level, of a line over one standard deviation of its
# number, of a curve's broadest wave, and of a level that is set apart.
_FIRST_STDS = np.array([0.2, 0.3, 0.2, 0.6])
# As how many coefficients the guess at a kind's variance counts, and that variance for each part.
_TRUST_IN_GUESS, _TRUST_IN_KIND = 2.0, 1.0


class Prior:
    """A normal prior on the change from the fit without inputs, in the whitened coordinates.

    That change is a sum of independent sources. A part is a level, a line or a curve, whose sources
    share one variance. The intercepts have the variance 1.
    """

    def __init__(self, design: Design, whitening: Whitening, intercepts: int) -> None:
        apart = whitening.to_plain[:, len(whitening.moment) :].any(axis=1)
        kinds = np.select([apart, design.flags, design.numbers], [3, 0, 1], 2)
        sources, parts = np.eye(len(kinds)), np.arange(len(kinds))  # sources are the columns
        for places in design.categories:  # whose levels are fitted against the commonest
            sources[places, places[whitening.commonest[places]]] = -1
        for places in design.curves:
            sources[np.ix_(places, places)] = _waves(len(places))
            parts[places] = places[0]
        fitted = whitening.to_plain.any(axis=1)
        whitened = np.linalg.solve(whitening.to_plain[fitted], sources[fitted] * _FIRST_STDS[kinds])
        self._sources = np.pad(whitened, [(intercepts, 0), (0, 0)])
        self._of_intercepts = np.diag(1.0 * (np.arange(len(self._sources)) < intercepts))
        firsts, self._parts = np.unique(parts, return_inverse=True)
        self._kinds = kinds[firsts]
        # A source's variance is the product of its kind's and its part's.
        self._of_kinds, self._of_parts = np.ones(len(_FIRST_STDS)), np.ones(len(firsts))
        self._covariance = self._current_covariance()

    def learn(self, estimate: np.ndarray, error: np.ndarray) -> None:
        """Update the variances once (MacKay 1992), from an estimate and its error's covariance."""
        solved = np.linalg.solve(self._covariance + error, self._sources)
        variances = self._of_kinds[self._kinds] * self._of_parts
        # For each part, its posterior mean's square over its variance, and how many of its sources
        # the estimate determines. The two are about equal where the variance is right.
        squares = variances * np.bincount(self._parts, (estimate @ solved) ** 2)
        determined = variances * np.bincount(self._parts, (self._sources * solved).sum(axis=0))
        self._of_parts = _updated(self._of_parts, squares, determined, _TRUST_IN_KIND)
        squares = np.bincount(self._kinds, squares, len(_FIRST_STDS))
        determined = np.bincount(self._kinds, determined, len(_FIRST_STDS))
        self._of_kinds = _updated(self._of_kinds, squares, determined, _TRUST_IN_GUESS)
        self._covariance = self._current_covariance()

    def shrunk(self, estimate: np.ndarray, error: np.ndarray) -> np.ndarray:
        """The posterior mean, given an estimate and its error's covariance."""
        return self._covariance @ np.linalg.solve(self._covariance + error, estimate)

    def _current_covariance(self) -> np.ndarray:
        variances = (self._of_kinds[self._kinds] * self._of_parts)[self._parts]
        return (self._sources * variances) @ self._sources.T + self._of_intercepts


def _updated(
    variances: np.ndarray, squares: np.ndarray, determined: np.ndarray, trust: float
) -> np.ndarray:
    """New variances, which are drawn to 1 as if `trust` more coefficients had shown that."""
    return (trust + squares * variances) / (trust + determined)


def _waves(knots: int) -> np.ndarray:
    """Sine waves that are zero at a curve's ends, as (knots, knots). The finer ones are smaller."""
    places = np.arange(knots)
    return np.sin(np.pi * np.outer(places, places) / (knots - 1)) / places.clip(min=1)
