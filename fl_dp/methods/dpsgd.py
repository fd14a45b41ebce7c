"""DP-SGD at every client (Abadi et al. 2016), and its clipping without its noise.

Each step releases a noisy sum of clipped gradients over a Poisson batch, which one row moves by at
most the clip norm. All that a client sends follows from those sums.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from fl_dp.accounting.costs import Cost, SampledGaussian
from fl_dp.engines.schedule import Schedule
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import PrivacyMechanism


@dataclass(frozen=True)
class DpSgd(PrivacyMechanism):
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def clips(self, epsilon: float) -> bool:
        return epsilon < math.inf

    def cost(self, job: Job, schedule: Schedule, classes: int) -> Cost:
        return SampledGaussian(schedule.sample_rate, schedule.steps)


@dataclass(frozen=True)
class ClipOnly(PrivacyMechanism):
    reads: ClassVar = ("clip_norm",)

    def clips(self, epsilon: float) -> bool:
        return True
