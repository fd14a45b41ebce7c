"""`training.lr=auto` and `privacy.clip_norm=auto`: a rate and a clip norm that suit a run's noise.

They follow from the clients' sizes and schedules, which are public, so they cost no privacy. The
constants were chosen on the validation rows of Adult and Census, at 1,000 rows and up.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fl_dp.federated.context import Client
from fl_dp.federated.parts import Aggregator, WeightedMean

RATE, CLIP_NORM = "training.lr", "privacy.clip_norm"
PROVISIONAL = {RATE: 0.5, CLIP_NORM: 4.0}  # what a job holds until its clients are known

_MOST_RATE = 0.5
_NOISE_IN_A_WEIGHT = 0.1
_ROWS_FOR_A_UNIT_STEP = 20  # a longer path than this allows overfits a small table
_CLIP_NORMS = 1.0, 8.0
_SIGNAL_TO_NOISE_AT_CLIP_ONE = 200


@dataclass(frozen=True)
class Descent:
    """A whole run's local steps, as they reach the global model at a rate and clip norm of 1."""

    rows: float
    steps: float
    noise: float  # the standard deviation that they add to one weight

    @classmethod
    def of(cls, clients: Sequence[Client], aggregator: Aggregator, rounds: int) -> "Descent":
        """For clients that have rows. Without a weighted mean, nothing is taken to average out."""
        sizes, schedules = np.array([c.size for c in clients]), [c.schedule for c in clients]
        steps = rounds * np.array([schedule.steps for schedule in schedules])
        variances = steps * np.array([s.noise_multiplier / s.batch_size for s in schedules]) ** 2
        if not isinstance(aggregator, WeightedMean):
            return cls(sizes.mean(), steps.mean(), math.sqrt(variances.mean()))
        shares = aggregator.base_shares(sizes) / aggregator.base_shares(sizes).sum()
        return cls(sizes.sum(), shares @ steps, math.sqrt(shares**2 @ variances))

    def clip_norm(self) -> float:
        """Clipping biases the gradient and noise grows with the clip norm, so the norm rises as
        the noise falls."""
        signal_to_noise = self.steps / self.noise if self.noise else math.inf
        wanted = math.sqrt(signal_to_noise / _SIGNAL_TO_NOISE_AT_CLIP_ONE)
        return float(np.clip(wanted, *_CLIP_NORMS))

    def rate(self, clip_norm: float) -> float:
        """The largest that keeps the noise in a weight small. With no noise it is the same as with
        very little."""
        for_noise = _NOISE_IN_A_WEIGHT / (self.noise * clip_norm) if self.noise else math.inf
        return float(min(_MOST_RATE, for_noise, self.rows / _ROWS_FOR_A_UNIT_STEP / self.steps))
