"""Privacy loss distributions, by Google's `dp_accounting` (Doroshenko et al. 2022).

Its rounding is pessimistic, so any grid gives an upper bound. An answer takes milliseconds and the
library a second to import, so answers are kept on disk, by their exact arguments.
"""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fl_dp.accounting import gaussian
from fl_dp.accounting.budget import Privacy
from fl_dp.cache import remembered
from fl_dp.identity import digest

_LARGEST_BUDGET = 200.0  # its exponentials overflow not far beyond
_MOST_STEPS = 2_000_000
_ROUNDING_IN_A_STEP = 1e-14  # a hundred times what each step's transform can add to δ
_DELTA_IN_TAILS = 1e-3  # the share of δ that pays for the tails which are cut off
_MOST_POINTS = 50_000  # in one step's distribution
_RATES_PER_DOUBLING = 60


def reaches(budget: Privacy, steps: int) -> bool:
    """Whether this accountant can handle the budget and this many steps in floating point."""
    precise = budget.delta >= _ROUNDING_IN_A_STEP * steps
    return precise and budget.epsilon <= _LARGEST_BUDGET and steps <= _MOST_STEPS


def rounded_up(rate: float) -> float:
    """Round a sampling rate up to a geometric ladder of rates, by at most 1.2%.

    A lower rate never costs more, so clients of nearly one size can share one calibration.
    """
    exponent = math.ceil(math.log2(rate) * _RATES_PER_DOUBLING) / _RATES_PER_DOUBLING
    return max(2**exponent, rate)


@dataclass(frozen=True)
class Composition:
    """A run's Gaussian releases, composed by their privacy loss distributions.

    Each round has `steps` sums over Poisson samples at `rate`, with the noise multiplier `sigma`.
    If `statistics_sigma` is set, it also has one sum over all the rows, with that multiplier.
    """

    sigma: float
    rate: float
    steps: int
    rounds: int
    statistics_sigma: float | None
    delta: float
    scale: float  # roughly the ε that the releases spend, which sets the spacing of the grid

    def epsilon(self) -> float:
        """Return an upper bound on the ε of the whole run."""
        return self._cached(Composition._final_epsilon)

    def by_round(self) -> list[float]:
        """Return an upper bound on the ε that has been spent after each round."""
        return self._cached(Composition._epsilon_by_round)

    def _cached(self, compute: Callable[["Composition"], Any]) -> Any:
        """Read the result of `compute` from the disk cache, or compute and store it."""
        key = digest(astuple(self), compute.__name__, _versions())
        return remembered(f"pld/{key}", lambda: compute(self))

    def _final_epsilon(self) -> float:
        return float(self._distribution(self.rounds).get_epsilon_for_delta(self.delta))

    def _epsilon_by_round(self) -> list[float]:
        one_round = so_far = self._distribution(1)
        spent = []
        for _ in range(self.rounds):
            spent.append(float(so_far.get_epsilon_for_delta(self.delta)))
            so_far = so_far.compose(one_round)
        return spent

    def _distribution(self, rounds: int) -> Any:
        """Build the privacy loss distribution of the first `rounds` rounds."""
        from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

        log_tail = math.log(_DELTA_IN_TAILS * self.delta / (self.steps * self.rounds))
        grid = {
            "value_discretization_interval": self._grid_spacing(),
            "log_mass_truncation_bound": log_tail,
        }
        losses = from_gaussian_mechanism(self.sigma, sampling_prob=self.rate, **grid)
        losses = losses.self_compose(self.steps * rounds, math.exp(log_tail))
        if self.statistics_sigma:
            combined_sigma = self.statistics_sigma / math.sqrt(rounds)
            losses = losses.compose(from_gaussian_mechanism(combined_sigma, **grid))
        return losses

    def _grid_spacing(self) -> float:
        """Choose the spacing of the grid on which the privacy loss is discretised.

        A small fraction of the standard deviation of one step's loss overstates ε by about 0.3%.
        The grid is coarser only where it would otherwise have more than `_MOST_POINTS` points.
        """
        run_loss_std = 1 / gaussian.multiplier(self.scale, self.delta)
        fine = min(0.15 * run_loss_std / math.sqrt(self.steps * self.rounds), self.scale / 100)
        largest_loss = math.log1p(
            self.rate * math.exp(min((10 + 0.5 / self.sigma) / self.sigma, 700))
        )
        return max(fine, largest_loss / _MOST_POINTS)


@cache
def _versions() -> list[str]:
    """Return the library's version and this file's source, on which a cached answer depends."""
    return [version("dp-accounting"), Path(__file__).read_text("utf-8")]
