"""What an engine is asked to do. A lane is one client of one job, for one round."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fl_dp.engines.schedule import Schedule
from fl_dp.evaluation.tally import Tally
from fl_dp.streams import Streams

# Added to a gradient's norm before dividing by it, as in Opacus.
NORM_FLOOR = 1e-6

# A row labelled -1 - u is an audit canary. It has no bias input, and its gradient is
# CANARY_GRADIENT times its features at unit u of the first layer, and zero elsewhere.
CANARY_GRADIENT = 1e6


class Rule(NamedTuple):
    """A step: w -= rate·Σ clip(gradient) + decay·w + pull·(w - start) + spread·unit noise."""

    clip_norm: float
    rate: float
    decay: float
    pull: float
    spread: float


@dataclass(frozen=True, eq=False)
class Lane:
    start: np.ndarray  # the round's global weights
    rows: np.ndarray  # the client's, as indices into the training rows
    schedule: Schedule
    streams: Streams
    lr: float
    l2: float
    proximal: float
    class_weights: np.ndarray  # at most 1, and applied after clipping

    @property
    def rule(self) -> Rule:
        plan = self.schedule
        rate = self.lr / plan.batch_size
        spread = rate * plan.noise_multiplier * plan.clip_norm if plan.noise_multiplier else 0.0
        return Rule(plan.clip_norm, rate, self.lr * self.l2, self.lr * self.proximal, spread)

    @property
    def draws(self) -> Hashable:
        """Equal for lanes that see the same batches and the same unit noise."""
        plan = self.schedule
        return self.streams, plan.sample_rate, plan.steps, plan.in_order, self.rows.tobytes()


class Engine(Protocol):
    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        """Run each lane's steps, and return the weights as (lanes, weights)."""

    def evaluate(self, models: np.ndarray) -> list[Tally]:
        """Score each of (models, weights) on the held-out rows."""

    def predict(self, weights: np.ndarray, *, held_out: bool) -> np.ndarray:
        """The predicted class of each held-out row, or else of each training row."""
