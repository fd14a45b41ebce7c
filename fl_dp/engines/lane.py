"""What an engine is asked to do. A lane is one client of one job, for one round.

Every engine takes the same step, for a Poisson batch of the lane's rows:

    clipped_sum = Σ class_weight · gradient · min(1, clip_norm / ‖gradient‖)
    gradient = (clipped_sum + noise_multiplier · clip_norm · noise) / batch_size
    weights -= lr · (gradient + l2 · weights + proximal · (weights − start))
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fl_dp.arrays import Array, beside, namespace
from fl_dp.data.dataset import Dataset
from fl_dp.engines.schedule import Schedule
from fl_dp.models.interface import Architecture
from fl_dp.streams import Streams

# Added to a gradient's norm before dividing by it, as in Opacus.
NORM_FLOOR = 1e-6

# A row labelled -1 - u is an audit canary. It has no bias input, and its gradient is
# CANARY_GRADIENT times its features at unit u of the first layer, and zero elsewhere.
CANARY_GRADIENT = 1e6


@dataclass(frozen=True)
class ClientStep:
    """The optimiser's part of a local step. None of it changes what the step costs in privacy."""

    lr: float
    l2: float
    class_weights: tuple[float, ...] | None = None  # public, and applied after clipping
    proximal: float = 0.0  # ρ in ρ/2·‖weights − start‖²

    def weight_by_class(self, classes: int) -> np.ndarray:
        """At most 1, so that weighting a clipped gradient cannot lengthen it."""
        weights = np.array(self.class_weights or (1.0,) * classes)
        return weights / max(weights.max(), 1.0)


@dataclass(frozen=True, eq=False)
class Lane:
    start: Array  # the round's global weights, on the engine's device
    rows: np.ndarray  # the client's, as indices into the training rows
    schedule: Schedule
    streams: Streams
    step: ClientStep

    @property
    def secret(self) -> bool:
        """Whether its batches and noise must come from the host's cryptographic generator."""
        return self.streams.secret and self.schedule.noise_multiplier > 0

    @property
    def draws(self) -> Hashable:
        """Equal for lanes that see the same batches and the same unit noise."""
        return self.streams, self.schedule.sampling, self.rows.tobytes()


class StepTable(NamedTuple):
    """The numbers in the step above, as float32 arrays with an entry for each lane."""

    clip_norm: Array
    noise_std: Array  # noise_multiplier · clip_norm
    batch_size: Array
    lr: Array
    l2: Array
    proximal: Array
    class_weights: Array  # (lanes, classes)

    @classmethod
    def of(cls, lanes: Sequence[Lane], classes: int) -> "StepTable":
        by_class = {step: step.weight_by_class(classes) for step in {lane.step for lane in lanes}}
        columns = {
            "clip_norm": [lane.schedule.clip_norm for lane in lanes],
            "noise_std": [lane.schedule.noise_std for lane in lanes],
            "batch_size": [lane.schedule.batch_size for lane in lanes],
            "lr": [lane.step.lr for lane in lanes],
            "l2": [lane.step.l2 for lane in lanes],
            "proximal": [lane.step.proximal for lane in lanes],
            "class_weights": [by_class[lane.step] for lane in lanes],
        }
        return cls(**{name: np.array(values, np.float32) for name, values in columns.items()})


def starts_of(lanes: Sequence[Lane]) -> Array:
    """A new array of (lanes, weights). The lanes of one job share their start."""
    distinct = {id(lane.start): lane.start for lane in lanes}
    places = {key: place for place, key in enumerate(distinct)}
    stacked = namespace(lanes[0].start).stack(list(distinct.values()))
    return stacked[beside(stacked, np.array([places[id(lane.start)] for lane in lanes]))]


class Engine(Protocol):
    """Its arrays stay on its device, and none of its methods waits for that."""

    def on(self, data: Dataset, architecture: Architecture) -> "Engine":
        """The same kind of engine on the same device, for other rows."""

    def put(self, array: np.ndarray) -> Array:
        """The array on the engine's device."""

    def train(self, lanes: Sequence[Lane]) -> Array:
        """Take each lane's steps, and return the weights as (lanes, weights)."""

    def scores(self, models: Array, *, held_out: bool) -> Array:
        """(models, rows, classes), for the rows of `data.test`, or else for the training rows."""
