"""DP-SGD with the noise that FLamby's DP example gives it (du Terrail et al. 2022).

It calibrates by RDP for one epoch a round, however many steps a round takes. So `epsilon` is
nominal, and `privacy/epsilon` is what those steps really spend.
"""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost, SampledGaussian
from fl_dp.accounting.entry import Entry
from fl_dp.accounting.schedule import Schedule
from fl_dp.federated.mechanism import JobView, PrivacyMechanism


@dataclass(frozen=True)
class DpSgdFlamby(PrivacyMechanism):
    """DP-SGD whose σ is calibrated for fewer steps than it takes."""

    guarantee: ClassVar = "nominal"
    reads: ClassVar = ("epsilon", "delta", "accountant", "clip_norm")
    warning: ClassVar = (
        "mechanism=dpsgd_flamby counts one epoch a round, and so can spend more than its stated "
        "ε: read `ε spent`. mechanism=dpsgd is the sound version."
    )

    def clips(self, epsilon: float) -> bool:
        """At an infinite ε it is plain SGD."""
        return epsilon < math.inf

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """The steps that it takes, with the σ of one epoch a round."""
        batches = math.ceil(schedule.rows / job.training.batch_size)
        taken = SampledGaussian(schedule.sample_rate, schedule.steps)
        return Miscounted(SampledGaussian(1 / batches, batches), taken)


@dataclass(frozen=True)
class Miscounted:
    """The cost of the releases that are `taken`, at the σ that suits those that are `counted`."""

    counted: Cost
    taken: Cost

    def calibrate(self, budget: Privacy, rounds: int) -> Entry:
        """The entry says what is really spent, which can be more than the budget."""
        plain = replace(budget, composition="tight", noise_multiplier=None)
        sigma = self.counted.calibrate(replace(plain, accountant="rdp"), rounds).noise_multiplier
        return self.taken.calibrate(replace(plain, noise_multiplier=sigma or None), rounds)
