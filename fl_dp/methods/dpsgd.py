"""DP-SGD at every client (Abadi et al. 2016), and its clipping without its noise."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

from fl_dp.accounting.calibration import sampled_ledger
from fl_dp.engines.schedule import ClientPlan
from fl_dp.federated.job import Job
from fl_dp.federated.mechanism import Mechanism


@dataclass(frozen=True)
class DpSgd(Mechanism):
    guarantee: ClassVar = "proved"
    reads: ClassVar = ("epsilon", "delta", "clip_norm", "accountant", "composition")

    def clips(self, epsilon: float) -> bool:
        return epsilon < math.inf

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        if job.budget.noiseless:
            return super().plan(job, rows, classes)
        schedule = job.training.schedule(rows, job.budget.clip_norm)
        ledger = sampled_ledger(job.budget, schedule.sample_rate, schedule.steps, job.rounds)
        return ClientPlan(replace(schedule, noise_multiplier=ledger.noise_multiplier), ledger)


@dataclass(frozen=True)
class ClipOnly(Mechanism):
    reads: ClassVar = ("clip_norm",)

    def clips(self, epsilon: float) -> bool:
        return True

    def plan(self, job: Job, rows: int, classes: int) -> ClientPlan:
        schedule = job.training.schedule(rows, job.budget.clip_norm)
        return replace(super().plan(job, rows, classes), schedule=schedule)
