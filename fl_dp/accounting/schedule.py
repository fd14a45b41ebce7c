"""A client's SGD steps in one round. The sampler and the accountant both read this."""

import math
from dataclasses import dataclass

from fl_dp.accounting.correlation import Cycle


@dataclass(frozen=True)
class Schedule:
    """How many steps a client takes, and how each is sampled, clipped and noised."""

    rows: int
    sample_rate: float
    steps: int
    clip_norm: float = math.inf
    noise_multiplier: float = 0.0
    cycle: Cycle | None = None  # the batches and the noise of the whole run, if that is correlated

    @classmethod
    def of(cls, rows: int, batch_size: int, epochs: int, clip_norm: float = math.inf) -> "Schedule":
        """Plan `epochs` passes over the rows, in batches of this expected size, without noise."""
        rate = min(1.0, batch_size / rows) if rows else 0.0
        return cls(rows, rate, epochs * math.ceil(rows / batch_size), clip_norm)

    @property
    def batch_size(self) -> float:
        """The expected size of a batch, by which its sum is divided."""
        return self.rows * self.sample_rate

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on a batch's clipped sum."""
        return self.noise_multiplier * self.clip_norm if self.noise_multiplier else 0.0

    @property
    def accumulation(self) -> float:
        """How much its noise adds up in a weight over the run, beside independent noise's 1."""
        return self.cycle.accumulation if self.cycle else 1.0

    @property
    def in_order(self) -> bool:
        """Whether an epoch visits each row once, as plain SGD with batches of one row does."""
        return self.clip_norm == math.inf and round(self.batch_size) == 1

    @property
    def sampling(self) -> tuple[int, float, int, bool, Cycle | None]:
        """The settings that, with the random stream, decide which rows each step takes."""
        return self.rows, self.sample_rate, self.steps, self.in_order, self.cycle
