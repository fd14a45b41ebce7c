"""Steps as many lanes together as fit the device, the longest first."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.accounting.schedule import Schedule
from fl_dp.arrays import upload
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane, StepTable, drifts_of, starts_of
from fl_dp.engines.precision import full_precision
from fl_dp.engines.tensor import graphs
from fl_dp.engines.tensor.dense import DenseSums, forward
from fl_dp.engines.tensor.draws import Draws, HostDraws
from fl_dp.engines.tensor.rows import DeviceRows
from fl_dp.engines.tensor.stepper import ClippedSums, Sizes, Stepper
from fl_dp.errors import FallbackWarning, first_line

_LOG_ODDS = 60 * math.log(2)  # against a batch filling its room


def batch_room(schedule: Schedule) -> int:
    """More places than a batch fills once in 2⁶⁰ steps, by Bernstein's inequality."""
    mean, third = schedule.batch_size, _LOG_ODDS / 3
    most = math.ceil(mean + third + math.sqrt(third**2 + 2 * _LOG_ODDS * mean))
    return 1 + (1 if schedule.in_order else min(most, schedule.rows))


class TensorEngine:
    """For a stack of dense layers."""

    _dense_training_rows = False  # whether sparse ones are written out

    def __init__(self, data: Dataset, network: Any, device: str = "cpu") -> None:
        self._network, self._device = network, torch.device(device)
        self._sizes = Sizes(network.size, len(data.classes), len(data.groups))
        self._train = DeviceRows.of(data.train, self.put, self._dense_training_rows)
        self._test = DeviceRows.of(data.test, self.put, dense=False)
        self._on_gpu = self._device.type != "cpu"
        self._memory = free_memory(self._device) // 8  # in bytes, for one call
        self._stepper: Stepper | None = None
        self._draws: Draws | None = None

    def on(self, data: Dataset, architecture: Any) -> "TensorEngine":
        return type(self)(data, architecture, str(self._device))

    def put(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)

    def _lane_bytes(self, room: int) -> int:
        return 4 * (16 * self._sizes.weights + 4 * room * sum(self._network.sizes))

    def _sums(self) -> ClippedSums:
        return DenseSums(self._network, self._train)

    def _stepping(self, stepper: Stepper) -> Callable[[int], None]:
        return graphs.graphed_step(stepper) if self._on_gpu else stepper.step

    @contextmanager
    def _computing(self) -> Iterator[None]:
        on_cuda = self._device.type == "cuda"
        with torch.cuda.device(self._device) if on_cuda else nullcontext(), full_precision():
            yield

    def train(self, lanes: Sequence[Lane]) -> Tensor:
        order = np.argsort([-lane.schedule.steps for lane in lanes], kind="stable")
        with self._computing():
            return self._train_sorted([lanes[i] for i in order])[self.put(np.argsort(order))]

    def _train_sorted(self, lanes: list[Lane]) -> Tensor:
        room = max(batch_room(lane.schedule) for lane in lanes)
        lane_bytes = self._lane_bytes(room)
        trained: list[Tensor] = []
        while lanes:
            most = 2 ** int(math.log2(max(self._memory // lane_bytes, 1)))
            some = lanes[:most]
            try:
                trained.append(self._step_together(some, room))
                lanes = lanes[most:]
            except torch.OutOfMemoryError:
                if len(some) == 1:
                    raise
                self._stepper, self._memory = None, lane_bytes * (len(some) - 1)
                graphs.free_graphs()
        return torch.cat(trained)

    def _step_together(self, lanes: list[Lane], room: int) -> Tensor:
        count, steps = len(lanes), np.array([lane.schedule.steps for lane in lanes])
        stepper = self._stepper_for(count, room, any(x.step.has_memory for x in lanes))
        step = self._stepping(stepper)
        draws = self._draws_for(lanes, stepper)

        stepper.starts[:count] = stepper.weights[:count] = starts_of(lanes)
        for buffer in (stepper.drifts, stepper.moments, stepper.masses):
            buffer.zero_()
        if (drifts := drifts_of(lanes)) is not None:
            stepper.drifts[:count] = drifts
        table = StepTable.of(lanes, self._sizes.classes, self._sizes.groups)
        for buffer, values in zip(stepper.table, table, strict=True):
            buffer[:count] = self.put(values)
        stepper.steps_left.copy_(self.put(np.pad(steps, (0, stepper.capacity - count))))
        for number in range(steps[0]):
            active = int(np.count_nonzero(steps > number))
            draws.fill(number, stepper.batches[:active], stepper.noise[:active])
            step(active)
        return stepper.weights[:count].clone()

    def _stepper_for(self, count: int, room: int, remembers: bool) -> Stepper:
        """It only grows, and by large strides, so that few graphs are ever captured."""
        old = self._stepper
        if old and old.capacity >= count and old.room >= room and old.remembers >= remembers:
            return old
        capacity = 2 ** math.ceil(math.log2(count))
        room = max(16 * math.ceil(room / 16), old.room if old else 0)
        remembers = remembers or bool(old and old.remembers)
        self._stepper = Stepper(self._sums(), self._sizes, self._device, capacity, room, remembers)
        return self._stepper

    def _draws_for(self, lanes: list[Lane], stepper: Stepper) -> Draws:
        draws: Draws = HostDraws()
        if self._on_gpu and not any(lane.secret for lane in lanes):
            draws = self._draws = self._draws or self._device_draws(lanes, stepper)
        draws.load(lanes)
        return draws

    def _device_draws(self, lanes: list[Lane], stepper: Stepper) -> Draws:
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
        rows = self._test if held_out else self._train
        with self._computing():
            return torch.cat([self._scores(models, rows.take(each)) for each in rows.pieces], 1)

    def _scores(self, models: Tensor, inputs: Tensor) -> Tensor:
        model_bytes = 4 * 3 * len(inputs) * sum(self._network.sizes)
        groups = models.split(max(self._memory // model_bytes, 1))
        return torch.cat([forward(self._network, group, inputs)[1] for group in groups])

    def gradient_norms(self, weights: Tensor, rows: np.ndarray) -> Tensor:
        places, outputs = self.put(rows), self.put(np.arange(self._network.sizes[-1]))
        own = self._train.targets(places, self._train.labels[places], outputs)
        with self._computing():
            return self._network.gradient_norms(weights, self._train.take(places)[:, :-1], own)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**31
