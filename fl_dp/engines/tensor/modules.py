"""The tensor engine for a user's module. A step is split, by lanes and by rows, to bound memory."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from fl_dp.arrays import beside
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane, StepTable
from fl_dp.engines.tensor.by_row import ByRow, Gradients
from fl_dp.engines.tensor.draws import Draws, HostDraws
from fl_dp.engines.tensor.engine import TensorEngine
from fl_dp.engines.tensor.rows import clip_factors
from fl_dp.engines.tensor.stepper import ClippedSums, Stepper
from fl_dp.models.custom import Wrapped, rows_at_a_time, seeded, tensor_scores
from fl_dp.streams import Streams

_CPU_BYTES = 128 * 2**20  # for one part of a step, so that much of it stays in the cache


class ModuleEngine(TensorEngine):
    def __init__(self, data: Dataset, model: Wrapped, device: str = "cpu") -> None:
        self._model, self._anatomy, self._host = model, model.anatomy, HostDraws()
        self._by_row = ByRow(model.module().to(device), model.anatomy, model.row_loss)
        super().__init__(data, model, device)
        budget = self._memory if self._on_gpu else _CPU_BYTES
        self._most_rows = max(budget // (4 * self._anatomy.floats), 1)

    def _lane_bytes(self, room: int) -> int:
        return 4 * 16 * self._sizes.weights

    def _train_sorted(self, lanes: list[Lane]) -> Tensor:
        if not self._anatomy.draws:
            return super()._train_sorted(lanes)
        trained = []
        for lane in lanes:  # so that what it draws does not depend on the other lanes
            with seeded(lane.streams, "dropout", str(self._device)):
                trained.append(super()._train_sorted([lane]))
        return torch.cat(trained)

    def _stepping(self, stepper: Stepper) -> Callable[[int], None]:
        return stepper.step  # its shapes follow the batches, which a graph cannot

    def _draws_for(self, lanes: list[Lane], stepper: Stepper) -> Draws:
        self._host.load(lanes)
        return self._host

    def _sums(self) -> ClippedSums:
        return self._clipped_sum

    def _clipped_sum(self, weights: Tensor, batches: Tensor, table: StepTable) -> Tensor:
        total, sizes = torch.zeros_like(weights), self._host.sizes
        longest = max(*sizes, 1)
        parts = math.ceil(longest / self._most_rows)
        height, width = math.ceil(longest / parts), max(self._most_rows // longest, 1)
        width = math.ceil(len(sizes) / math.ceil(len(sizes) / width))
        # Padding repeats a row of the lane's own, so that no other client's row is ever read.
        rows = torch.where(batches < 0, beside(batches, self._host.fillers), batches)
        for first in range(0, len(sizes), width):
            lanes = slice(first, first + width)
            own, filled = StepTable(*(column[lanes] for column in table)), max(sizes[lanes])
            for top in range(0, filled, height):
                part = lanes, slice(top, min(top + height, filled))
                labels, by_row = self._train.weighted_labels(rows[part], own)
                masks = self._host.masks(*part, self._anatomy.dropouts)
                gradients = self._gradients(weights[lanes], rows[part], labels, masks)
                factors = clip_factors(_norms(gradients), by_row, batches[part], own)
                self._by_row.add(total[lanes], gradients, factors)
        return total

    def _gradients(
        self, weights: Tensor, rows: Tensor, labels: Tensor, masks: Sequence[np.ndarray]
    ) -> dict[str, Gradients]:
        inputs = self._train.take(rows)[..., :-1].reshape(*rows.shape, *self._model.shape)
        on_device = [self.put(mask) if self._on_gpu else torch.from_numpy(mask) for mask in masks]
        return self._by_row.gradients(weights, inputs, labels, on_device)

    def scores(self, models: Tensor, *, held_out: bool) -> Tensor:
        rows, model = self._test if held_out else self._train, self._model
        score = tensor_scores if held_out else model.rows_apart.scores  # a query counts these rows
        most, count = rows_at_a_time(rows.width), len(rows.labels)

        def of(weights: Tensor) -> Tensor:
            module = model.holding(weights)
            pieces = (rows.take(slice(first, first + most)) for first in range(0, count, most))
            shaped = (piece[:, :-1].reshape(-1, *model.shape).clone() for piece in pieces)
            return torch.cat([score(module, piece) for piece in shaped])

        with self._computing():
            return torch.stack([of(weights) for weights in models])

    def gradient_norms(self, weights: Tensor, rows: np.ndarray) -> Tensor:
        norms, generator = [], Streams(0).generator("dropout")
        with self._computing(), seeded(Streams(0), "dropout", str(self._device)):
            for some in np.array_split(rows, math.ceil(len(rows) / self._most_rows)):
                places = self.put(some[None])
                masks = [
                    (generator.random((1, len(some), *shape)) >= rate) / np.float32(1 - rate)
                    for shape, rate in self._anatomy.dropouts
                ]
                labels = self._train.labels[places]
                norms.append(_norms(self._gradients(weights[None], places, labels, masks))[0])
        return torch.cat(norms)


def _norms(gradients: dict[str, Gradients]) -> Tensor:
    return torch.stack([each.squared_norms() for each in gradients.values()]).sum(0).sqrt()
