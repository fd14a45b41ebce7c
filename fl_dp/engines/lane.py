"""What an engine is asked to do. A lane is one client of one job, for one round.

Every engine takes the same step, for a Poisson batch of the lane's rows:

    scale = clip_norm / ‖row_gradient‖
    clipped_sum = Σ row_gradient · min(|row_weight| · min(1, scale), scale)
    noisy_sum = clipped_sum + noise_multiplier · clip_norm · noise
    gradient = noisy_sum / batch_size + l2 · weights + proximal · (weights − start) + drift
    weights -= lr · optimiser(gradient)

So no row adds more than the clip norm, whatever its weight. A negative weight swaps the row's
label. Automatic clipping (Bu et al. 2023) leaves out the min with 1. Three rules keep a row from
showing in any other way:

- The noise goes on the clipped sum before anything else touches it. If it were added to the
  weights first, float32 could round it away and keep the sum.
- A row of weight zero adds exactly zero, whatever it holds, and is worked through like any other.
  A blank row has weight zero.
- In a clipped step, a row adds exactly zero if the squared norm of its scores or of its gradient
  is not finite in float32. An engine that multiplies the squared norms of a layer's input and
  delta also counts an overflow in either. A step without clipping has no such guard, so that
  training which diverges is seen to.

The optimiser starts afresh in every round. Adam (Kingma and Ba 2015) takes the noise's variance Φ
off its second moment v (Tang et al. 2024), and divides by the root of
max(v − Φ, ADAM_FLOOR_OF_NOISE · Φ, ADAM_FLOOR).

With an augmentation, a row's gradient is the mean of those of its copies, as `copies` makes them.

A lane with `parts` takes the step that `step_parts` describes, and keeps memory between rounds.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array, beside, namespace
from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.engines.augmentation import Augmentation
from fl_dp.engines.step_parts import Memories, StepParts
from fl_dp.errors import FlDpError
from fl_dp.models.interface import Architecture
from fl_dp.models.losses import CROSS_ENTROPY, HAZARD, HINGE, SQUARED_ERROR
from fl_dp.streams import Streams

# Added to a gradient's norm before dividing by it, as in Opacus.
NORM_FLOOR = 1e-6
AUTOMATIC_FLOOR = 0.01  # takes the place of NORM_FLOOR under automatic clipping

# Added to the squared norm of a layer's delta before that multiplies its input's. The square of a
# tiny delta underflows to zero, which would hide a huge input from the clipping.
SQUARE_FLOOR = 1e-30

ADAM_BETAS = 0.9, 0.999
ADAM_FLOOR = 1e-10
ADAM_FLOOR_OF_NOISE = 0.25  # a round's few steps cannot tell a smaller v − Φ from zero

# An audit's canary has no bias input, and a weight of 1. The gradient of the i-th is
# CANARY_GRADIENT times its features at unit i (modulo the units) of the first layer, and zero
# elsewhere.
CANARY_GRADIENT = 1e6

# The fused kernels know a loss by its index here.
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
    augmentation: Augmentation | None = None  # which the fused kernels lack

    @property
    def has_memory(self) -> bool:
        """Whether the optimiser carries moments from one step to the next."""
        return self.adam or self.momentum > 0

    def weight_by_cell(self, groups: int) -> np.ndarray:
        """Return the weight of each of the cells that `cells_of` sorts the rows into."""
        of_blanks, of_no_group = (0.0, 0.0), (1.0, 1.0)
        of_groups = self.group_weights or ((1.0, 1.0),) * max(groups, 1)
        return np.array([of_blanks, of_no_group, *of_groups]).ravel()

    def weight_by_class(self, classes: int) -> np.ndarray:
        """Return the class weights, scaled to at most 1 so that they cannot lengthen a gradient."""
        weights = np.array(self.class_weights or (1.0,) * classes)
        return weights / max(abs(weights).max(), 1.0)


def blanks_of(rows: Split) -> np.ndarray:
    """Return whether each row is blank."""
    return np.zeros(len(rows), bool) if rows.blank is None else rows.blank


def cells_of(rows: Split) -> np.ndarray:
    """Return each row's cell. A row's weight is that of its class times that of its cell.

    Cells come in pairs, for rows outside the positive class and inside it. The first pair is for
    blank rows, the second for rows of no group, and the others for the groups in turn.
    """
    pairs = np.where(blanks_of(rows), 0, rows.groups + 2)
    return (2 * pairs + (rows.labels == POSITIVE)).astype(np.int64)


def swapped_labels_of(rows: Split) -> np.ndarray:
    """Return the label that each row is trained towards if its weight is negative.

    That is the first class for a row of the positive class, and the positive class for any other.
    """
    return np.where(rows.labels == POSITIVE, 0, POSITIVE).astype(np.int64)


def stand_ins_of(rows: Split) -> np.ndarray:
    """Return, for each row, the row whose features a PyTorch module is shown in its place.

    A module may raise an error on what a blank row holds, so it is shown the first row that is
    not blank. Every other row stands for itself.
    """
    blank = blanks_of(rows)
    return np.where(blank, blank.argmin() if len(rows) else 0, np.arange(len(rows)))


def reported_norms(norms: Array, blank: Array) -> Array:
    """Return gradients' norms as engines report them: 0 for a blank row, and infinity for NaN."""
    xp = namespace(norms)
    return xp.where(blank, 0.0, xp.where(xp.isnan(norms), xp.inf, norms))


@dataclass(frozen=True, eq=False)
class Lane:
    """One client's local steps in one round of one job."""

    start: Array  # the round's global weights, on the engine's device
    rows: np.ndarray  # the client's rows, blank ones too, as indices into the training rows
    schedule: Schedule
    streams: Streams
    step: ClientStep
    drift: Array = None  # (weights,), on the engine's device; computed from released values
    parts: StepParts = field(default_factory=StepParts)
    memory: Memories = field(default_factory=dict)  # of those parts, on the engine's device
    steps_before: int = 0  # the steps that the client was scheduled to take in earlier rounds

    @property
    def noise_std(self) -> float:
        """The standard deviation of the noise on a clipped sum, after any counts' share."""
        return self.schedule.noise_std / math.sqrt(1 - self.parts.count_share)

    @property
    def secret(self) -> bool:
        """Whether the lane's batches and noise come from ChaCha20, and not from Philox."""
        return self.streams.secret and bool(self.schedule.noise_multiplier > 0)

    def key(self, purpose: str) -> np.ndarray:
        """Return the key of the lane's generator for "batches" or "noise", as 32-bit words."""
        return self.streams.cipher_key(purpose) if self.secret else self.streams.key(purpose)

    @property
    def draws(self) -> Hashable:
        """A key that is equal for lanes that see the same batches and the same unit noise."""
        cycle = self.schedule.cycle
        first_group = self.steps_before % cycle.groups if cycle else 0
        return self.streams, self.secret, self.schedule.sampling, first_group, self.rows.tobytes()

    @property
    def clips_automatically(self) -> bool:
        """Whether the lane is clipped, and scales short gradients up as well as long ones down."""
        return self.step.automatic_clipping and self.schedule.clip_norm < np.inf


class StepTable(NamedTuple):
    """The numbers in the step above, as float32 arrays with an entry for each lane."""

    clip_norm: Array
    noise_std: Array  # as `Lane.noise_std`
    batch_size: Array
    lr: Array
    l2: Array
    proximal: Array
    momentum: Array
    adam: Array  # 1 or 0
    norm_floor: Array
    max_scale: Array  # the most that clipping multiplies by: 1, or infinity if it is automatic
    class_weights: Array  # (lanes, classes)
    cell_weights: Array  # (lanes, cells)

    @classmethod
    def of(cls, lanes: Sequence[Lane], classes: int, groups: int) -> "StepTable":
        """Build the lanes' table, for a dataset with so many classes and groups."""
        steps = {lane.step for lane in lanes}
        by_class = {step: step.weight_by_class(classes) for step in steps}
        by_cell = {step: step.weight_by_cell(groups) for step in steps}
        automatic = [lane.clips_automatically for lane in lanes]
        columns: dict[str, Array] = {
            "clip_norm": [lane.schedule.clip_norm for lane in lanes],
            "noise_std": [lane.noise_std for lane in lanes],
            "batch_size": [lane.schedule.batch_size for lane in lanes],
            "lr": [lane.step.lr for lane in lanes],
            "l2": [lane.step.l2 for lane in lanes],
            "proximal": [lane.step.proximal for lane in lanes],
            "momentum": [lane.step.momentum for lane in lanes],
            "adam": [lane.step.adam for lane in lanes],
            "norm_floor": np.where(automatic, AUTOMATIC_FLOOR, NORM_FLOOR),
            "max_scale": np.where(automatic, np.inf, 1),
            "class_weights": [by_class[lane.step] for lane in lanes],
            "cell_weights": [by_cell[lane.step] for lane in lanes],
        }
        return cls(**{name: np.array(values, np.float32) for name, values in columns.items()})


def require_unaugmented(lanes: Sequence[Lane]) -> None:
    """Refuse augmented lanes on behalf of the fused kernels, which would train on plain rows."""
    if any(lane.step.augmentation for lane in lanes):
        raise FlDpError("the fused kernels cannot run training.augment; use engine=auto")


def starts_of(lanes: Sequence[Lane]) -> Array:
    """Stack the lanes' first weights into a new array of (lanes, weights).

    The lanes of one job share one start, so only the distinct ones are stacked, and then indexed.
    """
    distinct = {id(lane.start): lane.start for lane in lanes}
    places = {key: place for place, key in enumerate(distinct)}
    stacked = namespace(lanes[0].start).stack(list(distinct.values()))
    return stacked[beside(stacked, np.array([places[id(lane.start)] for lane in lanes]))]


def drifts_of(lanes: Sequence[Lane]) -> Array:
    """Stack the lanes' drifts as (lanes, weights), or return None if no lane has a drift."""
    if all(lane.drift is None for lane in lanes):
        return None
    xp = namespace(lanes[0].start)
    no_drift = xp.zeros_like(lanes[0].start)
    return xp.stack([no_drift if lane.drift is None else lane.drift for lane in lanes])


class Engine(Protocol):
    """An engine trains and scores. Its arrays stay on its device, and no method waits for that."""

    def on(self, data: Dataset, architecture: Architecture) -> "Engine":
        """Return the same kind of engine on the same device, for other rows."""

    def put(self, array: np.ndarray) -> Array:
        """Return the array on the engine's device."""

    def train(self, lanes: Sequence[Lane]) -> Array:
        """Take each lane's steps, and return the weights as (lanes, weights)."""

    def scores(self, models: Array, *, held_out: bool) -> Array:
        """Score `data.test`, or else the training rows, as (models, rows, outputs)."""

    def gradient_norms(self, weights: Array, rows: np.ndarray) -> Array:
        """Return the norm of each of these training rows' gradients, before clipping.

        It is 0 for a blank row, and infinity for a row whose gradient is not finite.
        """


class Trained(NamedTuple):
    """What lanes end their steps with."""

    models: Array  # (lanes, weights)
    memories: Sequence[Memories] = ()  # of each lane; there may be none if no lane has parts


def train_with_memory(engine: Engine, lanes: Sequence[Lane]) -> Trained:
    """Take the steps of lanes that may have parts, which only some engines can run."""
    if not any(lane.parts.are_set for lane in lanes):
        return Trained(engine.train(lanes))
    if not hasattr(engine, "train_with_memory"):
        raise FlDpError("the fused kernels cannot run a step's own parts; use engine=auto")
    return engine.train_with_memory(lanes)
