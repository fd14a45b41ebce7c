from dataclasses import dataclass, replace

from fl_dp.methods.dpsgd import DpSgd


@dataclass(frozen=True)
class HalfTheNoise(DpSgd):
    def plan(self, job, rows, classes):
        schedule, entry = super().plan(job, rows, classes)
        return replace(schedule, noise_multiplier=schedule.noise_multiplier / 2), charge
