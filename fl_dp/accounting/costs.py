"""What a part releases in each round. It declares this, and is told the noise that it must add.

Calibration is imported on first use, since it loads SciPy and Numba, which a dry run does not need.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.entry import Entry


class Cost(Protocol):
    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """The least noise with which `rounds` rounds stay within the budget."""


@dataclass(frozen=True)
class SampledGaussian:
    """`steps` noisy sums a round, each over a Poisson sample."""

    sample_rate: float
    steps: int

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        from fl_dp.accounting.calibration import sampled_entry

        return sampled_entry(budget, self.sample_rate, self.steps, rounds)


@dataclass(frozen=True)
class Gaussian:
    """One noisy value a round, from all of a client's rows. `details` go into privacy.json."""

    details: Mapping[str, float] = field(default_factory=dict)

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        from fl_dp.accounting.calibration import gaussian_entry

        return replace(gaussian_entry(budget, rounds), details=self.details)


@dataclass(frozen=True)
class Unprotected:
    """`steps` releases a round without noise."""

    sample_rate: float
    steps: int

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        return Entry.unprotected(self.sample_rate, self.steps * rounds, rounds)
