"""`privacy.clipping=adaptive` (Andrew et al. 2021): the clip norm follows a quantile of the norms.

What is released is the sum of b − ½, where b says whether a norm is within the clip norm. Zeroing
one out moves that by ½. The clip norm is then multiplied by exp(−rate·(share within − quantile)).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.federated.round import ClientPlan, Memory
from fl_dp.federated.statistics import Answers, Controller, ScoredRows, Steering

SHARE = 0.05  # of the budget, for the quantile
_RATE = 0.2  # the paper's, for the median
_MOST_CHANGE = 0.7  # in the logarithm, in one round
_MOST_ROWS = 2000  # of a client, evenly spaced, whose gradients are measured


def adapted(clip_norm: Array, within: Array, quantile: float, rate: float = _RATE) -> Array:
    change = (rate * (quantile - within)).clip(-_MOST_CHANGE, _MOST_CHANGE)
    return clip_norm * namespace(change).exp(change)


def _stride(client: ScoredRows | ClientPlan) -> int:
    return math.ceil(client.size / client.members / _MOST_ROWS)


@dataclass(frozen=True)
class AdaptiveClipNorm(Controller):
    """For rows' gradients. A run has far fewer rounds than the paper's, so its rate is higher."""

    first: float
    quantile: float

    setting: ClassVar = "privacy.clipping", "adaptive"
    budget_share = SHARE

    def sensitivity(self, neighbours: str) -> float:
        return 1.0 if neighbours == "replace" else 0.5

    def init(self, clients: int, groups: int) -> Memory:
        return {"clip norm": np.array(self.first)}

    def answer(self, rows: ScoredRows, memory: Memory) -> Array:
        norms = rows.gradient_norms(_stride(rows))
        return (norms <= float(memory["clip norm"])).sum()[None] - len(norms) / 2

    def update(self, answers: Answers, memory: Memory) -> Memory:
        rows = sum(math.ceil(client.size / _stride(client)) for client in answers.clients)
        within, error = 0.5 + answers.values.sum() / rows, answers.pooled_noise / rows
        spread = self.quantile * (1 - self.quantile)
        rate = 0.5 / spread / (1 + (error / spread) ** 2)
        clip_norm = adapted(memory["clip norm"], within, self.quantile, rate)
        return {"clip norm": clip_norm, "used": memory["clip norm"], "error": np.minimum(error, 1)}

    def steer(self, steering: Steering, memory: Memory) -> Steering:
        return replace(steering, clip_norm=float(memory["clip norm"]))

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        return {"training/clip_norm": memory["used"], "noise/privacy.clipping": memory["error"]}
