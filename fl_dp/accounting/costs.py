"""Descriptions of what a part releases in each round, from which its noise is calibrated.

Calibration is imported on first use, since it loads SciPy and Numba, which a dry run does not need.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.entry import Entry


class Cost(Protocol):
    """A kind of release that can be calibrated to a budget."""

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return the entry with the least noise that keeps `rounds` rounds within the budget."""


@dataclass(frozen=True)
class SampledGaussian:
    """Each round releases `steps` sums with Gaussian noise, each over a Poisson sample of rows."""

    sample_rate: float
    steps: int

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return the ledger entry for all the steps of `rounds` rounds."""
        from fl_dp.accounting.calibration import sampled_entry

        return sampled_entry(budget, self.sample_rate, self.steps, rounds)


@dataclass(frozen=True)
class Gaussian:
    """Each round releases one value with Gaussian noise, computed from all of a client's rows.

    `details` are copied into the ledger entry, and so into privacy.json.
    """

    details: Mapping[str, float] = field(default_factory=dict)

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return the ledger entry for `rounds` such releases."""
        from fl_dp.accounting.calibration import gaussian_entry

        return replace(gaussian_entry(budget, rounds), details=self.details)


@dataclass(frozen=True)
class Unprotected:
    """Each round releases `steps` values without any noise."""

    sample_rate: float
    steps: int

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return a ledger entry with an infinite ε, whatever the budget."""
        return Entry.unprotected(self.sample_rate, self.steps * rounds, rounds)
