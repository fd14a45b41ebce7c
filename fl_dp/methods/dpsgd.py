"""DP-SGD at every client (Abadi et al. 2016), and its clipping without its noise.

Each step releases a noisy sum of clipped gradients over a Poisson batch, which one row moves by at
most the clip norm. All that a client sends follows from those sums. With a `correlation`, the
batches and the noise are those of `accounting/correlation.py`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from fl_dp.accounting.budget import Privacy
from fl_dp.accounting.costs import Cost
from fl_dp.accounting.schedule import Schedule
from fl_dp.federated.mechanism import JobView, PrivacyMechanism
from fl_dp.federated.statistics import Controller
from fl_dp.methods.adaptive_clipping import AdaptiveClipNorm
from fl_dp.methods.bands import WithBands


@dataclass(frozen=True)
class ClipOnly(PrivacyMechanism):
    """Clips each row's gradient and adds no noise, which shows what clipping alone costs."""

    reads: ClassVar[tuple[str, ...]] = ("clip_norm", "clipping")

    def clips(self, epsilon: float) -> bool:
        """It clips whatever the budget."""
        return True

    def controllers(self, privacy: Privacy) -> tuple[Controller, ...]:
        """With `privacy.clipping=adaptive`, the controller of the clip norm."""
        if privacy.clipping == "adaptive" and self.clips(privacy.epsilon):
            return (AdaptiveClipNorm(privacy.clip_norm, privacy.clip_quantile),)
        return ()


@dataclass(frozen=True)
class DpSgd(ClipOnly, WithBands):
    """Clips each row's gradient, and adds noise to each batch's sum."""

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

    def clips(self, epsilon: float) -> bool:
        """At an infinite ε it is plain SGD."""
        return epsilon < math.inf

    def cost(self, job: JobView, schedule: Schedule, classes: int) -> Cost:
        """One noisy sum for each of the client's steps."""
        return self.cost_of_sums(job, schedule.sample_rate, schedule.steps)
