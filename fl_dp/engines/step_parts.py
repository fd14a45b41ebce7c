"""The parts of a local step that a method can replace. Each is pure, over explicit memory.

    weight = clipping.weight(‖row_gradient‖, step, memory)
    clipped_sum = Σ row_gradient · min(weight, clip_norm / ‖row_gradient‖)
    counts = Σ clip(clipping.count(‖row_gradient‖, step, memory)), each to a norm of at most 1
    unit_noise, memory = noise.apply(fresh normals, lanes, step, memory)
    direction, memory = optimizer.apply((clipped_sum + its noise) / batch_size, step, memory)
    memory = clipping.update(counts + their noise, step, memory)

No clip rule or optimiser changes what a step costs. The sum and the counts read one batch. With σ
from the ledger and s as the counts' share, the sum gets noise of σ · clip_norm / √(1 − s), and the
counts of σ / √s. In units of that noise, one row moves the pair by at most √((1 − s) + s) / σ, so
together they are the one sampled Gaussian that was charged for (as in Andrew et al. 2021).
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import Array
from fl_dp.errors import FlDpError

# The names under which the parts' memory is kept, in a lane and in a checkpoint.
CLIP_RULE, CLIENT_OPTIMIZER, STEP_NOISE = "clip rule", "client optimizer", "step noise"

# What a part keeps between steps or rounds. It is checkpointed, and lives on the engine's device. A
# part returns a new one, and never changes the one that it was given.
Memory = dict[str, Array]
Memories = Mapping[str, Memory]  # by the part that keeps each


class Step(NamedTuple):
    """The public numbers of one client's step, each a tensor of shape ()."""

    number: Array  # how many steps the client was scheduled to take before this one
    lr: Array
    clip_norm: Array
    batch_size: Array  # the expected number of rows
    noise_std: Array  # of the noise in each entry of the gradient that the optimiser gets


class ClipRule:
    """A rule from the norm of a row's gradient to its weight. This one is DP-SGD's.

    `weight` and `count` are written for one row, and `update` for one client. They get PyTorch's
    tensors, and run under `vmap`, which keeps the rows and the clients apart.
    """

    count_share: float  # of each step's precision, 1/σ²; a rule that defines `count` must set it

    def init(self, clip_norm: float) -> Memory:
        """Return one client's memory before its first step, as numbers or NumPy's arrays."""
        return {}

    def weight(self, norm: Array, step: Step, memory: Memory) -> Array:
        """Return what a row's gradient is multiplied by. The product is then clipped."""
        return 1.0

    def count(self, norm: Array, step: Step, memory: Memory) -> Array:
        """Return what a row adds to the batch's counts. It is clipped to an L2 norm of 1."""
        raise NotImplementedError

    def update(self, counts: Array, step: Step, memory: Memory) -> Memory:
        """Return the client's next memory, from the batch's noisy counts."""
        return memory

    def metrics(self, memory: Memory) -> Mapping[str, Array]:
        """Return the numbers to log with a round, from memory of (participants, ...)."""
        return {}


class ClientOptimizer:
    """Turns each step's noisy gradient into the direction of the step. This one is plain SGD.

    `apply` is written for one client. It gets PyTorch's tensors, and runs under `vmap`.
    """

    def init(self, weights: int) -> Memory:
        """Return one client's memory before its first step, for a model of so many weights."""
        return {}

    def apply(self, gradient: Array, step: Step, memory: Memory) -> tuple[Array, Memory]:
        """Return the direction, of (weights,) like the gradient, and the next memory."""
        return gradient, memory

    def metrics(self, memory: Memory) -> Mapping[str, Array]:
        """Return the numbers to log with a round, from memory of (participants, ...)."""
        return {}


class StepNoise(Protocol):
    """A mechanism's own batches and noise. Its memory is secret, and no other part is shown it.

    Its lanes are `Lane`s, whose module imports this one.
    """

    def init(self, weights: int, schedule: Schedule) -> Memory:
        """Return one client's memory before its first step. All clients' have the same shapes."""

    def batch(self, lane: Any, step: int) -> np.ndarray | None:
        """Return the positions in `lane.rows` of a step's batch, or None for a Poisson batch.

        `step` counts within the round, and `lane.steps_before + step` within the run.
        """

    def apply(
        self, fresh: Array, lanes: Sequence[Any], step: int, memory: Memory
    ) -> tuple[Array, Memory]:
        """Return a step's unit noise and the next memory, for many lanes at once.

        `fresh` has independent standard normals, as (lanes, weights). `step` counts within the
        round. The memory is (lanes, ...), and may be changed in place.
        """


class StepParts(NamedTuple):
    """The parts that take the place of the usual step's. The fused kernels run none of them."""

    clipping: ClipRule | None = None
    optimizer: ClientOptimizer | None = None
    noise: StepNoise | None = None

    @property
    def are_set(self) -> bool:
        """Whether the step differs from the usual one."""
        return any(part is not None for part in self)

    @property
    def has_counts(self) -> bool:
        """Whether the clip rule asks for noisy counts."""
        return self.clipping is not None and type(self.clipping).count is not ClipRule.count

    @property
    def count_share(self) -> float:
        """The share of a step's precision that goes to the counts, and not to the gradient."""
        return self.clipping.count_share if self.clipping and self.has_counts else 0.0

    def first_memory(self, weights: int, schedule: Schedule) -> dict[str, Memory]:
        """Return one client's memory for each of the parts, before its first step."""
        memory = {}
        if self.clipping:
            memory[CLIP_RULE] = self.clipping.init(schedule.clip_norm)
        if self.optimizer:
            memory[CLIENT_OPTIMIZER] = self.optimizer.init(weights)
        if self.noise:
            memory[STEP_NOISE] = self.noise.init(weights, schedule)
        return memory


def require_like(memory: Memory, before: Memory, method: object) -> None:
    """Refuse the memory that a part's method returned, unless it has the shapes that it had."""

    def shapes(arrays: Memory) -> object:
        if not isinstance(arrays, Mapping):
            return type(arrays).__name__
        return {name: tuple(np.shape(array)) for name, array in arrays.items()}

    if shapes(memory) != shapes(before):
        raise FlDpError(
            f"{getattr(method, '__qualname__', method)} must return memory with the names and "
            f"shapes that it was given, {shapes(before)}, and returned {shapes(memory)}"
        )
