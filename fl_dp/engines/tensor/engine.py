"""Steps as many lanes together as fit the device, the longest first."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import upload
from fl_dp.data.dataset import Dataset
from fl_dp.engines.copies import Copier
from fl_dp.engines.lane import Lane, StepTable, Trained, drifts_of, reported_norms, starts_of
from fl_dp.engines.precision import full_precision
from fl_dp.engines.running_parts import RunningParts
from fl_dp.engines.step_parts import Memories
from fl_dp.engines.tensor import graphs
from fl_dp.engines.tensor.dense import DenseSums, forward
from fl_dp.engines.tensor.draws import Draws, HostDraws
from fl_dp.engines.tensor.rows import DeviceRows
from fl_dp.engines.tensor.stepper import ClippedSums, Stepper
from fl_dp.errors import FallbackWarning, first_line
from fl_dp.identity import value_key

_LOG_ODDS = 60 * math.log(2)  # the log-odds against a batch filling its buffer


def batch_capacity(schedule: Schedule) -> int:
    """Return a size that a batch reaches less than once in 2⁶⁰ steps, by Bernstein's inequality."""
    mean, third = schedule.batch_size, _LOG_ODDS / 3
    most = math.ceil(mean + third + math.sqrt(third**2 + 2 * _LOG_ODDS * mean))
    return 1 + (1 if schedule.in_order else min(most, schedule.rows))


class TensorEngine:
    """The `tensor` engine, for a stack of dense layers. It implements `Engine`."""

    _dense_training_rows = False  # whether sparse training rows are stored dense

    def __init__(self, data: Dataset, network: Any, device: str = "cpu") -> None:
        self._network, self._device = network, torch.device(device)
        self._data = data
        self._train = DeviceRows.of(data.train, self.put, self._dense_training_rows)
        self._test = DeviceRows.of(data.test, self.put, dense=False)
        self._on_gpu = self._device.type != "cpu"
        self._memory = free_memory(self._device) // 8  # the bytes that one call may use
        self._stepper: Stepper | None = None
        self._draws: Draws | None = None if self._on_gpu else HostDraws()
        self._memories: dict[Lane, Memories] = {}  # of the lanes with parts, during one call

    def on(self, data: Dataset, architecture: Any) -> "TensorEngine":
        """Return the same kind of engine on the same device, for other rows."""
        return type(self)(data, architecture, str(self._device))

    def put(self, array: np.ndarray) -> Tensor:
        """Return the array on the engine's device."""
        return upload(array, self._device)

    def _lane_bytes(self, max_batch: int) -> int:
        return 4 * (16 * self._network.size + 4 * max_batch * sum(self._network.sizes))

    def _sums(self) -> ClippedSums:
        return DenseSums(self._network, self._train)

    def _stepping(self, stepper: Stepper) -> AbstractContextManager[Callable[[int], None]]:
        return graphs.graphed_step(stepper) if self._on_gpu else nullcontext(stepper.step)

    @contextmanager
    def _computing(self) -> Iterator[None]:
        on_cuda = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_cuda else nullcontext(), full_precision():
            yield

    def train(self, lanes: Sequence[Lane]) -> Tensor:
        """Take each lane's steps, and return the weights as (lanes, weights)."""
        return self.train_with_memory(lanes).models

    def train_with_memory(self, lanes: Sequence[Lane]) -> Trained:
        """Take each lane's steps. Lanes step together if their parts and augmentation are equal."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index in np.argsort([-lane.schedule.steps for lane in lanes], kind="stable").tolist():
            parts = lanes[index].parts
            parts_key = value_key(parts) if parts.are_set else None
            groups[parts_key, lanes[index].step.augmentation].append(index)
        with self._computing():
            models = [self._train_sorted([lanes[i] for i in group]) for group in groups.values()]
            places = np.argsort(np.concatenate(list(groups.values())))
            trained = torch.cat(models)[self.put(places)]
        memories, self._memories = self._memories, {}
        return Trained(trained, [memories.get(lane, {}) for lane in lanes])

    def _train_sorted(self, lanes: list[Lane]) -> Tensor:
        """Train lanes that come longest first, and fewer at a time if memory runs out."""
        max_batch = max(batch_capacity(lane.schedule) for lane in lanes)
        augmentation = lanes[0].step.augmentation
        lane_bytes = self._lane_bytes(max_batch * (augmentation.copies if augmentation else 1))
        trained: list[Tensor] = []
        while lanes:
            most = 2 ** int(math.log2(max(self._memory // lane_bytes, 1)))
            together = lanes[:most]
            try:
                trained.append(self._step_together(together, max_batch))
                lanes = lanes[most:]
            except torch.OutOfMemoryError:
                if len(together) == 1:
                    raise
                self._stepper, self._memory = None, lane_bytes * (len(together) - 1)
        return torch.cat(trained)

    def _step_table(self, lanes: list[Lane]) -> StepTable:
        counts = len(self._data.classes), len(self._data.groups)
        return StepTable(*map(self.put, StepTable.of(lanes, *counts)))

    def _step_together(self, lanes: list[Lane], max_batch: int) -> Tensor:
        count, steps = len(lanes), np.array([lane.schedule.steps for lane in lanes])
        table = self._step_table(lanes)
        has_moments = any(lane.step.has_memory for lane in lanes)
        stepper = self._stepper_for(table, max_batch, has_moments)
        parts = RunningParts(lanes) if lanes[0].parts.are_set else None
        # A user's code may do what a CUDA graph cannot replay.
        is_eager = parts or lanes[0].step.augmentation
        with nullcontext(stepper.step) if is_eager else self._stepping(stepper) as step:
            draws = self._draws_for(lanes, stepper)
            stepper.starts[:count] = stepper.weights[:count] = starts_of(lanes)
            for buffer in (stepper.drifts, stepper.moments, stepper.beta_sums):
                buffer.zero_()
            if (drifts := drifts_of(lanes)) is not None:
                stepper.drifts[:count] = drifts
            for buffer, values in zip(stepper.table, table, strict=True):
                buffer[:count] = values
            stepper.steps_left.copy_(self.put(np.pad(steps, (0, stepper.capacity - count))))
            for number in range(steps[0]):
                active = int(np.count_nonzero(steps > number))
                draws.fill(number, stepper.batches[:active], stepper.noise[:active])
                if parts:
                    parts.begin(number, active)
                if is_eager:
                    stepper.step(active, parts, Copier.of(lanes[:active], number, self._data))
                else:
                    step(active)
        if parts:
            self._memories |= zip(lanes, parts.memories, strict=True)
        return stepper.weights[:count].clone()

    def _stepper_for(self, table: StepTable, max_batch: int, has_moments: bool) -> Stepper:
        """Return the last stepper, or a larger one. It grows in strides, so captures are few."""
        count, max_batch = len(table.lr), 16 * math.ceil(max_batch / 16)
        if old := self._stepper:
            max_batch = max(max_batch, old.max_batch)
            has_moments = has_moments or old.has_moments
            has_buffers = old.max_batch == max_batch and old.has_moments == has_moments
            if has_buffers and old.capacity >= count:
                return old
        sizes = self._network.size, 2 ** math.ceil(math.log2(count)), max_batch
        self._stepper = Stepper(self._sums(), table, *sizes, has_moments)
        return self._stepper

    def _draws_for(self, lanes: list[Lane], stepper: Stepper) -> Draws:
        draws: Draws
        if lanes[0].parts.noise and not isinstance(self._draws, HostDraws):
            draws = HostDraws()  # since such a part chooses its batches on the host
        else:
            draws = self._draws = self._draws or self._device_draws(lanes, stepper)
        draws.load(lanes)
        return draws

    def _device_draws(self, lanes: list[Lane], stepper: Stepper) -> Draws:
        """Return draws on the GPU if Triton runs there, and otherwise warn and use the host's."""
        try:
            from fl_dp.engines.gpu.draws import DeviceDraws

            draws = DeviceDraws(self.put)
            draws.load(lanes)
            draws.fill(0, stepper.batches[:1], stepper.noise[:1])
            return draws
        except Exception as error:  # Triton, its compilers and the driver each have their own
            message = f"Triton cannot run here ({first_line(error)}), so the CPU draws the noise."
            warnings.warn(message, FallbackWarning, stacklevel=1)
            return HostDraws()

    def scores(self, models: Tensor, *, held_out: bool) -> Tensor:
        """Score `data.test`, or else the training rows, as (models, rows, outputs)."""
        rows = self._test if held_out else self._train
        with self._computing():
            return torch.cat([self._scores(models, rows.take(span)) for span in rows.pieces], 1)

    def _scores(self, models: Tensor, inputs: Tensor) -> Tensor:
        model_bytes = 4 * 3 * len(inputs) * sum(self._network.sizes)
        groups = models.split(max(self._memory // model_bytes, 1))
        return torch.cat([forward(self._network, group, inputs)[1] for group in groups])

    def gradient_norms(self, weights: Tensor, rows: np.ndarray) -> Tensor:
        """Return the norm of each of these training rows' gradients, as `Engine` describes."""
        places, outputs = self.put(rows), self.put(np.arange(self._network.sizes[-1]))
        targets = self._train.targets(places, self._train.labels[places], outputs)
        with self._computing():
            norms = self._network.gradient_norms(weights, self._train.take(places)[:, :-1], targets)
        return reported_norms(norms, self._train.blank[places])


def free_memory(device: torch.device) -> int:
    """Return the bytes that are free on a GPU, or a fixed 2 GB for any other device."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**31
