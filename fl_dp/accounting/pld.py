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
_RATES_IN_A_DOUBLING = 60


def reaches(budget: Privacy, steps: int) -> bool:
    precise = budget.delta >= _ROUNDING_IN_A_STEP * steps
    return precise and budget.epsilon <= _LARGEST_BUDGET and steps <= _MOST_STEPS


def rounded_up(rate: float) -> float:
    """A lower sampling rate never costs more, so clients of nearly one size can share an answer."""
    ladder = math.ceil(math.log2(rate) * _RATES_IN_A_DOUBLING) / _RATES_IN_A_DOUBLING
    return max(2**ladder, rate)


@dataclass(frozen=True)
class Composition:
    """In each round, `steps` Gaussian sums over Poisson samples, and perhaps one over all rows."""

    sigma: float
    rate: float
    steps: int
    rounds: int
    statistics_sigma: float | None
    delta: float
    scale: float  # about the ε that they spend, which the grid is made to suit

    def epsilon(self) -> float:
        return self._kept(Composition._final)

    def by_round(self) -> list[float]:
        return self._kept(Composition._curve)

    def _kept(self, compute: Callable[["Composition"], Any]) -> Any:
        key = digest(astuple(self), compute.__name__, _versions())
        return remembered(f"pld/{key}", lambda: compute(self))

    def _final(self) -> float:
        return float(self._distribution(self.rounds).get_epsilon_for_delta(self.delta))

    def _curve(self) -> list[float]:
        one = so_far = self._distribution(1)
        found = []
        for _ in range(self.rounds):
            found.append(float(so_far.get_epsilon_for_delta(self.delta)))
            so_far = so_far.compose(one)
        return found

    def _distribution(self, rounds: int) -> Any:
        from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

        tail = math.log(_DELTA_IN_TAILS * self.delta / (self.steps * self.rounds))
        grid = {"value_discretization_interval": self._spacing(), "log_mass_truncation_bound": tail}
        found = from_gaussian_mechanism(self.sigma, sampling_prob=self.rate, **grid)
        found = found.self_compose(self.steps * rounds, math.exp(tail))
        if self.statistics_sigma:
            together = self.statistics_sigma / math.sqrt(rounds)
            found = found.compose(from_gaussian_mechanism(together, **grid))
        return found

    def _spacing(self) -> float:
        """A small part of the spread of one step's loss, which overstates ε by about 0.3%."""
        spread = 1 / gaussian.multiplier(self.scale, self.delta)
        fine = min(0.15 * spread / math.sqrt(self.steps * self.rounds), self.scale / 100)
        largest_loss = math.log1p(
            self.rate * math.exp(min((10 + 0.5 / self.sigma) / self.sigma, 700))
        )
        return max(fine, largest_loss / _MOST_POINTS)


@cache
def _versions() -> list[str]:
    return [version("dp-accounting"), Path(__file__).read_text("utf-8")]
