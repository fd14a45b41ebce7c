"""Steps as many lanes together as fit the device, the longest first."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fl_dp.arrays import upload
from fl_dp.data.dataset import Dataset, Split
from fl_dp.engines.lane import Lane, StepTable, cells_of, drifts_of, starts_of
from fl_dp.engines.precision import full_precision
from fl_dp.engines.schedule import Schedule
from fl_dp.engines.tensor import graphs
from fl_dp.engines.tensor.draws import Draws, HostDraws
from fl_dp.engines.tensor.stepper import DeviceRows, Stepper, forward
from fl_dp.errors import FallbackWarning, first_line
from fl_dp.models.dense import Network

ROW_ALIGNMENT = 16  # floats, so that a GPU reads rows in whole vectors
_LOG_ODDS = 60 * math.log(2)  # against a batch filling its room


def batch_room(schedule: Schedule) -> int:
    """More places than a batch fills once in 2⁶⁰ steps, by Bernstein's inequality."""
    mean, third = schedule.batch_size, _LOG_ODDS / 3
    most = math.ceil(mean + third + math.sqrt(third**2 + 2 * _LOG_ODDS * mean))
    return 1 + (1 if schedule.in_order else min(most, schedule.rows))


class TensorEngine:
    def __init__(self, data: Dataset, network: Network, device: str = "cpu") -> None:
        self._network, self._device = network, torch.device(device)
        self._groups = len(data.groups)
        self._train, self._test = self._rows(data.train), self._rows(data.test)
        self._on_gpu = self._device.type != "cpu"
        self._memory = free_memory(self._device) // 8  # in bytes, for one call
        self._stepper: Stepper | None = None
        self._draws: Draws | None = None

    def on(self, data: Dataset, architecture: Any) -> "TensorEngine":
        return type(self)(data, architecture, str(self._device))

    def put(self, array: np.ndarray) -> Tensor:
        return upload(array, self._device)

    def _rows(self, split: Split) -> DeviceRows:
        count, width = split.features.shape
        inputs = np.zeros((count, math.ceil((width + 1) / ROW_ALIGNMENT) * ROW_ALIGNMENT), "f4")
        inputs[:, :width], inputs[:, width] = split.features, split.labels >= 0
        labels, canaries = self.put(split.labels.astype(np.int64)), bool((split.labels < 0).any())
        cells = self.put(cells_of(split))
        return DeviceRows(self.put(inputs)[:, : width + 1], labels, canaries, cells, self._groups)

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
        lane_bytes = 4 * (16 * self._network.size + 4 * room * sum(self._network.sizes))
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
        step = graphs.graphed_step(stepper) if self._on_gpu else stepper.step
        draws = self._draws_for(lanes, stepper)

        stepper.starts[:count] = stepper.weights[:count] = starts_of(lanes)
        for buffer in (stepper.drifts, stepper.moments, stepper.masses):
            buffer.zero_()
        if (drifts := drifts_of(lanes)) is not None:
            stepper.drifts[:count] = drifts
        table = StepTable.of(lanes, self._network.sizes[-1], self._groups)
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
        self._stepper = Stepper(self._network, self._train, capacity, room, remembers)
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
        inputs = (self._test if held_out else self._train).inputs
        model_bytes = 4 * 3 * len(inputs) * sum(self._network.sizes)
        with self._computing():
            groups = models.split(max(self._memory // model_bytes, 1))
            return torch.cat([forward(self._network, group, inputs)[1] for group in groups])

    def gradient_norms(self, weights: Tensor, rows: np.ndarray) -> Tensor:
        places, classes = self.put(rows), self.put(np.arange(self._network.sizes[-1]))
        own = self._train.labels[places][:, None] == classes
        with self._computing():
            return self._network.gradient_norms(weights, self._train.inputs[places][:, :-1], own)


def free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 2**31
