"""`privacy.clipping=adaptive` (Andrew et al. 2021): the clip norm follows a quantile of the norms.

What is released is the sum of b − ½, where b says whether a norm is within the clip norm. Zeroing
one out moves that by ½. The clip norm is then multiplied by exp(−rate·(share within − quantile)).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from fl_dp.arrays import Array, namespace
from fl_dp.federated.round import Memory
from fl_dp.federated.statistics import Controller
from fl_dp.gate.client import Steering
from fl_dp.gate.query import Answers, Arrays
from fl_dp.gate.rows import ScoredRows

SHARE = 0.05  # of the budget, for the quantile
_RATE = 0.2  # the paper's, for the median
_MOST_CHANGE = 0.7  # in the logarithm, in one round


def adapted(clip_norm: Array, within: Array, quantile: float, rate: float = _RATE) -> Array:
    """The next clip norm, given the share of the norms that were `within` this one."""
    change = (rate * (quantile - within)).clip(-_MOST_CHANGE, _MOST_CHANGE)
    return clip_norm * namespace(change).exp(change)


@dataclass(frozen=True)
class AdaptiveClipNorm(Controller):
    """Adapts the clip norm of rows' gradients.

    A run has far fewer rounds than the paper's, so its rate is higher.
    """

    first: float  # the clip norm of the first round
    quantile: float

    setting: ClassVar = "privacy.clipping", "adaptive"
    budget_share = SHARE
    most_rows = 2000

    def sensitivity(self, neighbours: str) -> float:
        """Each row adds ½ or −½."""
        return 1.0 if neighbours == "replace" else 0.5

    def init(self, clients: int, groups: int) -> Memory:
        """It remembers the clip norm."""
        return {"clip norm": np.array(self.first)}

    def public(self, memory: Memory) -> Memory:
        """The clients need only the clip norm."""
        return {"clip norm": memory["clip norm"]}

    def contributions(self, rows: ScoredRows, public: Arrays) -> Array:
        """Each row's b − ½."""
        return 1.0 * (rows.gradient_norms()[:, None] <= float(public["clip norm"])) - 0.5

    def update(self, answers: Answers, memory: Memory) -> Memory:
        """The step is Newton's for the quantile, and shorter where the share is noisy."""
        rows = sum(len(range(0, c.size, c.stride(self.most_rows))) for c in answers.clients)
        within, error = 0.5 + answers.values.sum() / rows, answers.pooled_noise / rows
        variance = self.quantile * (1 - self.quantile)
        rate = 0.5 / variance / (1 + (error / variance) ** 2)
        clip_norm = adapted(memory["clip norm"], within, self.quantile, rate)
        return {"clip norm": clip_norm, "used": memory["clip norm"], "error": np.minimum(error, 1)}

    def steer(self, steering: Steering, memory: Memory) -> Steering:
        """The next round clips at the adapted norm."""
        return replace(steering, clip_norm=float(memory["clip norm"]))

    def metrics(self, memory: Memory, groups: Sequence[str]) -> dict[str, float]:
        """The clip norm that the round used, and the standard error of the share within it."""
        return {"training/clip_norm": memory["used"], "noise/privacy.clipping": memory["error"]}
