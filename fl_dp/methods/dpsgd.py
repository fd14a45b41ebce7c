"""DP-SGD at every client (Abadi et al. 2016), and its clipping without its noise.

Each step releases a noisy sum of clipped gradients over a Poisson batch, which one row moves by at
most the clip norm. All that a client sends follows from those sums.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost, SampledGaussian
from fl_dp.accounting.schedule import Schedule
from fl_dp.errors import require
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.statistics import Controller
from fl_dp.methods.adaptive_clipping import AdaptiveClipNorm


@dataclass(frozen=True)
class ClipOnly(PrivacyMechanism):
    reads: ClassVar[tuple[str, ...]] = ("clip_norm", "clipping")

    def clips(self, epsilon: float) -> bool:
        return True

    def controllers(self, privacy: Privacy) -> tuple[Controller, ...]:
        if privacy.clipping == "adaptive" and self.clips(privacy.epsilon):
            return (AdaptiveClipNorm(privacy.clip_norm, privacy.clip_quantile),)
        return ()


@dataclass(frozen=True)
class DpSgd(ClipOnly):
    guarantee: ClassVar = "proved"
    sums_clients: ClassVar = True
    reads: ClassVar = (
        *ClipOnly.reads,
        "epsilon",
        "delta",
        "accountant",
        "composition",
        "noise_multiplier",
    )

    def check(self, job: JobView) -> None:
        for name in ("plan", "prepare", "participants", "solve", "release", "aggregate"):
            advice = "nothing calls a method of that name. Set a part in `protect`, or rename it."
            require(not hasattr(self, name), "mechanism", f"{type(self).__name__}.{name}", advice)

    def clips(self, epsilon: float) -> bool:
        return epsilon < math.inf

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        return SampledGaussian(schedule.sample_rate, schedule.steps)
