"""Noise that is correlated across steps, and the sensitivity that follows from its correlation.

Step t draws one vector zₜ of independent Gaussians, and adds nₜ = Σ B[t, j]·zⱼ + Σ F[t, j]·nⱼ to
its clipped sum xₜ. B is lower triangular, and F strictly so. With the strategy C = B⁻¹(I − F), the
noisy sums x + σn tell just as much as Cx + σz, whose noise is independent.

Each row's own coin puts it in one of g groups for the whole run, and step t reads only group
t mod g. So no row's steps depend on another row. Two bounds follow, and both hold although each
step's gradients depend on the earlier noisy sums:

- A row in the steps π moves release t by at most Σ |C[t, i]| over i in π. All the releases are then
  one Gaussian release whose sensitivity is the L2 norm of those sums, for the worst group. The
  bound is exact if C has no negative entry.
- If C has at most g bands, no release reads a row twice. If each step also takes a Poisson sample
  of its group, the run costs as much as ⌈steps/g⌉ steps of DP-SGD at that rate, with the longest
  column of C as their sensitivity (Choquette-Choo et al. 2023).
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from fl_dp.accounting.events import Releases
from fl_dp.errors import FlDpError
from fl_dp.streams import Streams

_MOST_STEPS = 10**6
_MOST_WORK = 5 * 10**9  # in entries of the strategy that are worked out
_ROUNDING = 1e-9  # in a sampling rate
_STRETCHES = 10  # of a run, within each of which its noise is taken to cancel


class Correlation:
    """How Gaussians are combined into each step's noise, and how rows are batched.

    A subclass must be a frozen dataclass. Steps count from 0, through all of a client's rounds.
    """

    def gaussians(self, step: int) -> Mapping[int, float]:
        """Return the weights, by step, of this and earlier steps' Gaussians in its noise."""
        return {step: 1.0}

    def earlier_noise(self, step: int) -> Mapping[int, float]:
        """Return the weights, by step, of earlier steps' whole noise in this step's noise."""
        return {}

    def batching(self, sample_rate: float) -> tuple[int, float]:
        """Return the number of groups that take turns, and the rate at which a group is sampled.

        `sample_rate` is the share of all rows that the settings ask for in a batch. By default
        there is a group for each step of an epoch, and a step takes all of its group.
        """
        return math.ceil(1 / sample_rate - _ROUNDING), 1.0

    def fitted(self, sample_rate: float, steps: int) -> "Correlation":
        """Return the correlation for a client that takes so many steps in the whole run."""
        return self


class Matrices(NamedTuple):
    """B and F of the module's docstring, as SciPy's sparse arrays of (steps, steps)."""

    of_gaussians: Any
    of_noise: Any


@dataclass(frozen=True)
class Cycle:
    """One client's correlated steps in a whole run. The engine and the accountant both read it."""

    correlation: Correlation
    steps: int
    groups: int
    rate_in_group: float

    @classmethod
    def of(cls, correlation: Correlation, sample_rate: float, steps: int) -> "Cycle":
        """Plan so many steps, whose batches should have about `sample_rate` of all the rows."""
        if steps > _MOST_STEPS:
            raise _too_long(steps)
        correlation = correlation.fitted(sample_rate, steps)
        groups, rate = correlation.batching(sample_rate)
        if not (isinstance(groups, int | np.integer) and groups >= 1 and 0 < rate <= 1):
            raise FlDpError(
                f"{type(correlation).__name__}.batching returned ({groups}, {rate}). Return a "
                "whole number of groups, and a rate above 0 and at most 1."
            )
        return cls(correlation, steps, int(groups), float(rate))

    @property
    def sample_rate(self) -> float:
        """The chance that a row is in any one batch."""
        return self.rate_in_group / self.groups

    @property
    def matrices(self) -> Matrices:
        """The weights with which the Gaussians and the earlier noise make each step's noise."""
        return matrices_of(self.correlation, self.steps)

    def groups_of(self, count: int, streams: Streams) -> np.ndarray:
        """Toss the coins that put each of so many rows in a group. They are alike in all rounds."""
        return replace(streams, round=0).generator("groups").integers(self.groups, size=count)

    def sensitivity(self, steps: int) -> float:
        """Return how far a row can move the first `steps` releases, in units of the clip norm.

        Where groups are sampled, it is how far each one of the row's turns can.
        """
        if self.rate_in_group < 1:
            return _longest_column(self)
        return math.sqrt(_squared_sensitivities(self)[steps - 1])

    def releases(self, noise_multiplier: float, steps: int) -> Releases:
        """Return independent releases that cost at least as much as the first `steps` steps."""
        turns = math.ceil(steps / self.groups) if self.rate_in_group < 1 else 1
        return Releases(noise_multiplier / self.sensitivity(steps), self.rate_in_group, turns)

    def covariance(self, weights: np.ndarray) -> np.ndarray:
        """Return the covariance of sums of the steps' unit noise, given as (sums, steps)."""
        of_gaussians, of_noise = self.matrices
        through_feedback = _solver(_identity(self.steps) - of_noise)(weights.T, "T")
        loadings = of_gaussians.T @ through_feedback
        return loadings.T @ loadings

    @cached_property
    def accumulation(self) -> float:
        """How much unit noise adds up in a weight during the run, beside independent noise's.

        Noise that is taken back only much later has steered many steps by then. So it is added up
        within each stretch of the run, and the stretches count as independent.
        """
        stretches = np.arange(self.steps) * _STRETCHES // self.steps
        sums = (stretches == np.arange(_STRETCHES)[:, None]).astype(float)
        return math.sqrt(np.trace(self.covariance(sums)) / self.steps)


def _too_long(steps: int) -> FlDpError:
    return FlDpError(
        f"training.batch_size: correlated noise cannot be accounted for a client's {steps:,} "
        "steps. Use larger batches, or fewer rounds."
    )


def _identity(steps: int) -> Any:
    from scipy import sparse

    return sparse.csc_array(sparse.identity(steps))


def _solver(lower_triangular: Any) -> Callable[..., np.ndarray]:
    """Return the function that solves by this matrix or, with "T", by its transpose."""
    from scipy.sparse.linalg import splu

    return splu(lower_triangular.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0).solve


@lru_cache(64)
def matrices_of(correlation: Correlation, steps: int) -> Matrices:
    """Ask a correlation for the weights of so many steps, and refuse unsound ones."""
    of_gaussians = _lower_triangle(correlation, "gaussians", steps, least_lag=0)
    if (without_own := np.flatnonzero(of_gaussians.diagonal() <= 0)).size:
        raise FlDpError(
            f"{type(correlation).__name__}.gaussians({without_own[0]}) must give that step's own "
            "Gaussian a positive weight, or its sum would have no fresh noise."
        )
    return Matrices(of_gaussians, _lower_triangle(correlation, "earlier_noise", steps, least_lag=1))


def _lower_triangle(correlation: Correlation, method: str, steps: int, least_lag: int) -> Any:
    """Collect a method's weights for each step, rounded to the engines' float32."""
    from scipy import sparse

    by_step = [getattr(correlation, method)(step) for step in range(steps)]

    def refusal(step: int) -> FlDpError:
        return FlDpError(
            f"{type(correlation).__name__}.{method}({step}) returned {by_step[step]}. Return a "
            f"dict of finite weights, for steps from 0 that are below {step + 1 - least_lag}."
        )

    for step, weights in enumerate(by_step):
        if not isinstance(weights, Mapping):
            raise refusal(step)
    rows = np.repeat(np.arange(steps), [len(weights) for weights in by_step])
    columns = np.array([source for weights in by_step for source in weights], float)
    values = np.array([value for weights in by_step for value in weights.values()], np.float32)
    sound = (columns >= 0) & (columns <= rows - least_lag) & (columns % 1 == 0)
    if (faulty := rows[~(sound & np.isfinite(values))]).size:
        raise refusal(int(faulty[0]))
    places = rows.astype(np.int32), columns.astype(np.int32)
    matrix = sparse.csc_array((values.astype(float), places), shape=(steps, steps))
    matrix.eliminate_zeros()
    return matrix


@lru_cache(256)
def _longest_column(cycle: Cycle) -> float:
    """Return the largest norm of a column of the strategy, which must be banded."""
    of_gaussians, of_noise = cycle.matrices
    rows, columns = of_noise.nonzero()
    if of_gaussians.nnz > cycle.steps or (rows - columns >= cycle.groups).any():
        raise FlDpError(
            f"{type(cycle.correlation).__name__} samples its {cycle.groups} groups, and sampling "
            "can be accounted only if a step's noise is made of its own Gaussian and the noise of "
            f"the last {cycle.groups - 1} steps. Let `batching` return a rate of 1."
        )
    squares = (_identity(cycle.steps) - of_noise).power(2)
    return math.sqrt((squares.T @ of_gaussians.diagonal() ** -2.0).max())


@lru_cache(256)
def _squared_sensitivities(cycle: Cycle) -> np.ndarray:
    """Return the squared sensitivity of the releases up to each step, where no group is sampled."""
    of_gaussians, of_noise = cycle.matrices
    # With these signs the strategy has no negative entry, so a row's columns can be added first.
    is_positive = (of_gaussians.data > 0).sum() == cycle.steps and (of_noise.data < 0).all()
    groups = min(cycle.groups, cycle.steps)
    if cycle.steps * (groups if is_positive else cycle.steps) > _MOST_WORK:
        raise _too_long(cycle.steps)
    solve, feedback = _solver(of_gaussians), _identity(cycle.steps) - of_noise
    worst = np.zeros(cycle.steps)
    for group in range(groups):
        turns = np.arange(group, cycle.steps, cycle.groups)
        moved = np.zeros(cycle.steps)
        for together in [turns] if is_positive else turns:
            taken = np.zeros(cycle.steps)
            taken[together] = 1
            moved += np.abs(solve(feedback @ taken))
        with np.errstate(over="ignore"):
            worst = np.maximum(worst, np.cumsum(moved**2))
    if not worst[-1] < 1e24:
        raise FlDpError(
            f"{type(cycle.correlation).__name__} cancels so much noise that no σ can hide a row. "
            "Give the earlier Gaussians smaller weights."
        )
    return worst
