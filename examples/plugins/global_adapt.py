"""DPSGD-Global-Adapt (Esipova et al. 2023), which scales all gradients alike instead of clipping.

Gradients up to a bound are scaled by one factor, so they keep their relative sizes. The bound
follows a noisy count of the gradients that exceed it.
"""

from dataclasses import dataclass, replace

from fl_dp.extend import ClipRule, DpSgd


@dataclass(frozen=True)
class GlobalAdapt(DpSgd, ClipRule):
    bound: float  # the first one
    tolerance: float  # a gradient is counted if its norm is above this share of the bound
    bound_lr: float  # also the share of a batch that is counted, once the bound has settled
    count_share: float

    def protect(self, parts, job):
        return replace(parts, clip_rule=self)

    def init(self, clip_norm):
        return {"bound": self.bound}

    def weight(self, norm, step, memory):
        return step.clip_norm / memory["bound"]  # fl_dp clips a gradient that is longer

    def count(self, norm, step, memory):
        return norm > self.tolerance * memory["bound"]

    def update(self, counts, step, memory):
        return {"bound": memory["bound"] * (counts / step.batch_size - self.bound_lr).exp()}

    def metrics(self, memory):
        return {"training/bound": memory["bound"].mean()}
