"""Sorts lanes into buckets that fit the device, and steps each bucket together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial

import numpy as np
import torch
from fl_dp.engines.lane import Lane
from fl_dp.engines.tensor.draws import poisson_positions, unit_noise
from fl_dp.engines.tensor.stepper import Shape, Stepper, Table, forward, hinge_gaps
from torch import Tensor

from fl_dp.data.dataset import POSITIVE, Dataset, Split
from fl_dp.evaluation.tally import Tally
from fl_dp.models.dense import Network
from fl_dp.models.losses import HINGE_WIDTH

SPARE_DEVIATIONS = 6.0  # room in a batch beyond its expected size
_BYTES_PER_DRAW = 40  # of Philox's int64 temporaries, for each number that it yields


class TensorLanes:
    def __init__(self, data: Dataset, network: Network, device: str) -> None:
        self._data, self._network, self._device = data, network, torch.device(device)
        self._train, self._test = self._table(data.train), self._table(data.test)
        self._test_groups = self._upload(data.test.groups)
        # A round has the shapes of the last, so each graph is captured once.
        self._stepper = lru_cache(maxsize=32)(partial(Stepper, network, self._train))
        on_gpu = self._device.type == "cuda"
        self._memory = (torch.cuda.mem_get_info(self._device)[0] if on_gpu else 2**32) // 8

    def _upload(self, values: Iterable | np.ndarray, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.array(values, dtype)).to(self._device)

    def _table(self, split: Split) -> Table:
        inputs = self._upload(np.column_stack([split.features, split.labels >= 0]), np.float32)
        return Table(inputs, self._upload(split.labels), bool((split.labels < 0).any()))

    def _current(self) -> AbstractContextManager:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()

    def train(self, lanes: Sequence[Lane]) -> np.ndarray:
        buckets = defaultdict(list)  # lanes of like length, so that few steps are masked
        for index, lane in enumerate(lanes):
            plan = lane.schedule
            buckets[plan.steps.bit_length(), plan.in_order].append(index)
        trained = np.empty((len(lanes), self._network.size), np.float32)
        with self._current():
            for indices in buckets.values():
                trained[indices] = self._fit([lanes[index] for index in indices])
        return trained

    def _fit(self, lanes: list[Lane]) -> np.ndarray:
        """Train the lanes together if they fit in memory, and otherwise in halves."""
        expected = max(lane.schedule.batch_size for lane in lanes)
        batch = 2 * math.ceil((expected + SPARE_DEVIATIONS * math.sqrt(expected) + 1) / 2)
        floats = 6 * self._network.size + 4 * batch * sum(self._network.sizes)
        if len(lanes) == 1 or 4 * floats * len(lanes) <= self._memory:
            try:
                while (weights := self._run(lanes, batch)) is None:
                    batch *= 2
                return weights
            except torch.OutOfMemoryError:
                if len(lanes) == 1:
                    raise
            self._stepper.cache_clear()
            self._memory = 2 * floats * len(lanes)
        half = len(lanes) // 2
        return np.concatenate([self._fit(lanes[:half]), self._fit(lanes[half:])])

    def _run(self, lanes: list[Lane], batch: int) -> np.ndarray | None:
        """None if some batch had more rows than `batch`; a batch is never cut."""
        draws = [lane.draws for lane in lanes]
        sources = dict(zip(draws, lanes, strict=True))
        places = {key: place for place, key in enumerate(sources)}
        streams, size = list(sources.values()), self._network.size
        steps = max(lane.schedule.steps for lane in lanes)
        noisy = any(lane.schedule.noise_multiplier for lane in lanes)
        per_step = _BYTES_PER_DRAW * len(streams) * (4 * batch + size * noisy)
        chunk = max(1, min(steps, 1024, self._memory // per_step))
        stepper = self._stepper(Shape(len(lanes), len(streams), batch, chunk, noisy))

        stepper.anchors.copy_(self._upload([lane.start for lane in lanes], np.float32))
        stepper.weights.copy_(stepper.anchors)
        stepper.rules.copy_(self._upload([lane.rule for lane in lanes], np.float32))
        stepper.class_weights.copy_(self._upload([lane.class_weights for lane in lanes], float))
        stepper.stream.copy_(self._upload([places[key] for key in draws]))
        stepper.steps_left.copy_(self._upload([lane.schedule.steps for lane in lanes]))
        rows = self._upload(np.concatenate([lane.rows for lane in streams]))
        counts = self._upload([[len(lane.rows)] for lane in streams])
        firsts = counts.cumsum(0) - counts
        rates = self._upload([lane.schedule.sample_rate for lane in streams], float)
        batch_keys = self._upload([lane.streams.key("batches") for lane in streams])
        noise_keys = self._upload([lane.streams.key("noise") for lane in streams])

        overflowed = torch.zeros((), dtype=torch.bool, device=self._device)
        slots = torch.arange(batch, device=self._device)
        for first in range(0, steps, chunk):
            numbers = torch.arange(first, first + chunk, device=self._device)
            if lanes[0].schedule.in_order:
                positions = numbers[:, None, None] % counts + slots * counts
            else:
                positions = poisson_positions(batch, rates, numbers, batch_keys)
            taken = positions < counts
            overflowed |= taken[..., -1].any()
            stepper.batches.copy_(torch.where(taken, rows[firsts + positions * taken], -1))
            if noisy:
                stepper.noise.copy_(unit_noise(size, numbers, noise_keys))
            stepper.cursor.zero_()
            for _ in range(min(chunk, steps - first)):
                stepper.step()
        return None if overflowed.item() else stepper.weights.cpu().numpy().copy()

    def _scores(self, weights: np.ndarray, table: Table) -> Tensor:
        return forward(self._network, self._upload(weights, np.float32), table.inputs)[1]

    def predict(self, weights: np.ndarray, *, held_out: bool) -> np.ndarray:
        scores = self._scores(weights, self._test if held_out else self._train)
        return scores.argmax(-1).cpu().numpy()

    def evaluate(self, models: np.ndarray) -> list[Tally]:
        return [self._tally(self._scores(weights, self._test)) for weights in models]

    def _tally(self, scores: Tensor) -> Tally:
        labels, predictions, classes = self._test.labels, scores.argmax(-1), scores.shape[-1]
        own = labels[:, None] == torch.arange(classes, device=self._device)
        if self._network.hinge:
            gaps = hinge_gaps(scores, own)
            bent = gaps.clamp(max=2 * HINGE_WIDTH)
            losses = bent.square() / (4 * HINGE_WIDTH) + gaps - bent
        else:
            losses = -scores.log_softmax(-1).gather(1, labels[:, None])
        confusion = torch.bincount(labels * classes + predictions, minlength=classes**2)
        cells = 4 * self._test_groups + 2 * (labels == POSITIVE) + (predictions == POSITIVE)
        outcomes = torch.bincount(cells, minlength=4 * max(len(self._data.groups), 1))
        return Tally(
            confusion.reshape(classes, classes).cpu().numpy(),
            outcomes.reshape(-1, 2, 2).cpu().numpy(),
            losses.double().sum().item(),
        )
