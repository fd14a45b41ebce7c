"""What an engine is asked to do. A lane is one client of one job, for one round.

Every engine takes the same step, for a Poisson batch of the lane's rows:

    scale = clip_norm / ‖gradient‖
    clipped_sum = Σ gradient · min(|row_weight| · min(1, scale), scale)
    gradient = (clipped_sum + noise_multiplier · clip_norm · noise) / batch_size
    gradient += l2 · weights + proximal · (weights − start) + drift
    weights -= lr · optimiser(gradient)

So no row adds more than the clip norm, whatever its weight. A negative weight swaps its label: for
the positive class, or from that for the first. Automatic clipping (Bu et al. 2023) leaves out the
min with 1. The optimiser starts afresh in every round.

Adam (Kingma and Ba 2015) takes the noise's variance Φ off its second moment v (Tang et al. 2024),
and divides by the root of max(v − Φ, ADAM_FLOOR_OF_NOISE · Φ, ADAM_FLOOR).
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, beside, namespace
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.models.interface import Architecture
from fl_dp.models.losses import CROSS_ENTROPY, HAZARD, HINGE, SQUARED_ERROR
from fl_dp.streams import Streams

# Added to a gradient's norm before dividing by it, as in Opacus.
NORM_FLOOR = 1e-6
AUTOMATIC_FLOOR = 0.01  # in its place, under automatic clipping

ADAM_BETAS = 0.9, 0.999
ADAM_FLOOR = 1e-10
ADAM_FLOOR_OF_NOISE = 0.25  # a round's few steps cannot tell a smaller v − Φ from zero

# An audit's canary has no bias input, and a weight of 1. The gradient of the i-th is
# CANARY_GRADIENT times its features at unit i (modulo the units) of the first layer, and zero
# elsewhere.
CANARY_GRADIENT = 1e6

# The fused kernels know a loss by its place here. The GPU's has the first two.
FUSED_LOSSES = CROSS_ENTROPY, HINGE, SQUARED_ERROR, HAZARD


@dataclass(frozen=True)
class ClientStep:
    """The optimiser's part of a local step. None of it changes what the step costs in privacy."""

    lr: float
    l2: float
    class_weights: tuple[float, ...] | None = None  # public, and applied after clipping
    proximal: float = 0.0  # ρ in ρ/2·‖weights − start‖²
    momentum: float = 0.0
    adam: bool = False
    automatic_clipping: bool = False
    # For each group, the weights of its rows outside the positive class and inside it.
    group_weights: tuple[tuple[float, float], ...] = ()

    @property
    def has_memory(self) -> bool:
        return self.adam or self.momentum > 0

    def weight_by_cell(self, groups: int) -> np.ndarray:
        """The weight of each (group, is positive) cell, in the order of `cells_of`."""
        own = self.group_weights or ((1.0, 1.0),) * max(groups, 1)
        return np.array([(1.0, 1.0), *own]).ravel()

    def weight_by_class(self, classes: int) -> np.ndarray:
        """The class weights, scaled to at most 1 so that they cannot lengthen a gradient."""
        weights = np.array(self.class_weights or (1.0,) * classes)
        return weights / max(abs(weights).max(), 1.0)


def cells_of(rows: Split) -> np.ndarray:
    """Each row's (group, is positive) cell. Cells 0 and 1 are for rows of no group."""
    return (2 * (rows.groups + 1) + (rows.labels == POSITIVE)).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Lane:
    start: Array  # the round's global weights, on the engine's device
    rows: np.ndarray  # the client's, as indices into the training rows
    schedule: Schedule
    streams: Streams
    step: ClientStep
    drift: Array = None  # (weights,), on the engine's device; computed from released values

    @property
    def secret(self) -> bool:
        """Whether its batches and noise come from ChaCha20, and not from Philox."""
        return self.streams.secret and bool(self.schedule.noise_multiplier > 0)

    def key(self, purpose: str) -> np.ndarray:
        """Its generator's key for "batches" or for "noise", as 32-bit words."""
        return self.streams.cipher_key(purpose) if self.secret else self.streams.key(purpose)

    @property
    def draws(self) -> Hashable:
        """A key that is equal for lanes that see the same batches and the same unit noise."""
        return self.streams, self.secret, self.schedule.sampling, self.rows.tobytes()

    @property
    def settings(self) -> Hashable:
        """A key that is equal for lanes that have the same entries in a `StepTable`."""
        return self.step, self.schedule.clip_norm, self.schedule.noise_std, self.schedule.batch_size


class StepTable(NamedTuple):
    """The numbers in the step above, as float32 arrays with an entry for each lane."""

    clip_norm: Array
    noise_std: Array  # noise_multiplier · clip_norm
    batch_size: Array
    lr: Array
    l2: Array
    proximal: Array
    momentum: Array
    adam: Array  # 1 or 0
    norm_floor: Array
    max_scale: (
        Array  # the most that clipping multiplies by: 1, or infinity under automatic clipping
    )
    class_weights: Array  # (lanes, classes)
    cell_weights: Array  # (lanes, cells)

    @classmethod
    def of(cls, lanes: Sequence[Lane], classes: int, groups: int) -> "StepTable":
        steps = {lane.step for lane in lanes}
        by_class = {step: step.weight_by_class(classes) for step in steps}
        by_cell = {step: step.weight_by_cell(groups) for step in steps}
        automatic = [x.step.automatic_clipping and x.schedule.clip_norm < np.inf for x in lanes]
        columns: dict[str, Array] = {
            "clip_norm": [lane.schedule.clip_norm for lane in lanes],
            "noise_std": [lane.schedule.noise_std for lane in lanes],
            "batch_size": [lane.schedule.batch_size for lane in lanes],
            "lr": [lane.step.lr for lane in lanes],
            "l2": [lane.step.l2 for lane in lanes],
            "proximal": [lane.step.proximal for lane in lanes],
            "momentum": [lane.step.momentum for lane in lanes],
            "adam": [lane.step.adam for lane in lanes],
            "norm_floor": [AUTOMATIC_FLOOR if each else NORM_FLOOR for each in automatic],
            "max_scale": [np.inf if each else 1 for each in automatic],
            "class_weights": [by_class[lane.step] for lane in lanes],
            "cell_weights": [by_cell[lane.step] for lane in lanes],
        }
        return cls(**{name: np.array(values, np.float32) for name, values in columns.items()})


def starts_of(lanes: Sequence[Lane]) -> Array:
    """The starts as a new array of (lanes, weights). One job's lanes share theirs."""
    distinct = {id(lane.start): lane.start for lane in lanes}
    places = {key: place for place, key in enumerate(distinct)}
    stacked = namespace(lanes[0].start).stack(list(distinct.values()))
    return stacked[beside(stacked, np.array([places[id(lane.start)] for lane in lanes]))]


def drifts_of(lanes: Sequence[Lane]) -> Array:
    """The drifts as (lanes, weights), or None if no lane has a drift."""
    if all(lane.drift is None for lane in lanes):
        return None
    xp = namespace(lanes[0].start)
    none = xp.zeros_like(lanes[0].start)
    return xp.stack([none if lane.drift is None else lane.drift for lane in lanes])


class Engine(Protocol):
    """Trains and scores. Its arrays stay on its device, and no method waits for the device."""

    def on(self, data: Dataset, architecture: Architecture) -> "Engine":
        """The same kind of engine on the same device, for other rows."""

    def put(self, array: np.ndarray) -> Array:
        """The array on the engine's device."""

    def train(self, lanes: Sequence[Lane]) -> Array:
        """Take each lane's steps, and return the weights as (lanes, weights)."""

    def scores(self, models: Array, *, held_out: bool) -> Array:
        """Scores as (models, rows, classes), of `data.test` or else of the training rows."""

    def gradient_norms(self, weights: Array, rows: np.ndarray) -> Array:
        """The norm of each of these training rows' gradient, before clipping."""
