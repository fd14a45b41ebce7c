"""Descriptions of what a part releases in each round, from which its noise is calibrated.

Calibration is imported on first use, since it loads SciPy and Numba, which a dry run does not need.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.correlation import Correlation, Cycle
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
class Correlated:
    """Each round releases `steps` sums, whose Gaussian noise is correlated across the whole run.

    Their batches have about `sample_rate` of the rows. The sensitivity is worked out from the
    correlation.
    """

    correlation: Correlation
    sample_rate: float = 1.0
    steps: int = 1

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return the ledger entry for all the steps of `rounds` rounds."""
        from fl_dp.accounting.whole_run import correlated_entry

        cycle = Cycle.of(self.correlation, self.sample_rate, self.steps * rounds)
        return correlated_entry(budget, cycle, rounds)


@dataclass(frozen=True)
class WholeRun:
    """A whole run costs `event(σ)`, which is any event of `dp_accounting` and is taken on trust.

    `each_round` says which releases the gate allows in a round. Its own cost does not count.
    """

    event: Callable[[float], Any]
    each_round: SampledGaussian | Gaussian | Correlated = field(default_factory=Gaussian)

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return the ledger entry of the rounds' releases, with the σ that the event needs."""
        from fl_dp.accounting.whole_run import stated_entry

        releases = self.each_round.calibrate(replace(budget, epsilon=math.inf), rounds)
        return releases if budget.noiseless else stated_entry(budget, self.event, releases)


def jointly(cost: Cost, alone: Entry, budget: Privacy, share: float) -> tuple[Entry, Entry] | None:
    """Calibrate a cost again, together with a statistic a round that has `share` of the budget.

    `alone` is the cost's entry without them. The result is its new entry and the statistics', or
    None if no accountant can compose the two.
    """
    from fl_dp.accounting import calibration, whole_run

    rounds = len(alone.spent)
    if alone.is_gaussian:
        rate, steps = alone.sample_rate, alone.steps_in_a_round
        return calibration.joint_entries(budget, share, rate, steps, rounds)
    statistics = calibration.statistics_entry(budget, share, rounds)
    training = None
    if isinstance(cost, WholeRun):
        training = whole_run.stated_entry(budget, cost.event, alone, statistics)
    elif alone.cycle and alone.releases:
        training = whole_run.correlated_with_statistics(budget, alone.cycle, share, statistics)
    return (training, statistics) if training else None


@dataclass(frozen=True)
class Unprotected:
    """Each round releases `steps` values without any noise."""

    sample_rate: float
    steps: int

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """Return a ledger entry with an infinite ε, whatever the budget."""
        return Entry.unprotected(self.sample_rate, self.steps * rounds, rounds)
