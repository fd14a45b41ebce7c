"""The tensor engine for a user's module. A step is split, by lanes and by rows, to bound memory."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import vector_to_parameters

from fl_dp.arrays import beside
from fl_dp.data.dataset import Dataset
from fl_dp.engines.lane import Lane, StepTable, reported_norms, stand_ins_of
from fl_dp.engines.tensor.draws import HostDraws
from fl_dp.engines.tensor.engine import TensorEngine
from fl_dp.engines.tensor.per_example import Gradients, PerExample, slopes_of
from fl_dp.engines.tensor.rows import Clip, plain_clip
from fl_dp.engines.tensor.stepper import ClippedSums, Stepper
from fl_dp.models.custom import Wrapped, seeded, tensor_scores, trainable
from fl_dp.models.frozen import frozen_parameters, thin_copy
from fl_dp.models.rows_apart import rows_at_a_time
from fl_dp.streams import Streams

_CPU_BYTES = 128 * 2**20  # for one part of a step, so that much of it stays in the cache
# Each part passes through all the frozen weights, so a large base needs larger parts to repay that.
_BYTES_FOR_A_FROZEN_BYTE, _MOST_CPU_BYTES = 12, 2 * 2**30


class ModuleEngine(TensorEngine):
    """The `tensor` engine, for any module that `vmap` can follow. It implements `Engine`."""

    def __init__(self, data: Dataset, model: Wrapped, device: str = "cpu") -> None:
        self._model, self._trace, self._host = model, model.trace, HostDraws()
        slopes = slopes_of(model.row_loss) if model.row_loss else model.loss.slope
        self._module = model.thin_module().to(device)  # all lanes share its frozen weights
        self._per_example = PerExample(self._module, model.trace, slopes)
        super().__init__(data, model, device)
        self._draws = self._host  # on any device, since the batches' sizes shape the step
        self._stand_ins = self.put(stand_ins_of(data.train))
        budget = self._memory if self._on_gpu else _cpu_bytes(self._module)
        self._most_rows = max(budget // (4 * self._trace.floats_per_row), 1)

    def _lane_bytes(self, max_batch: int) -> int:
        return 4 * 16 * self._model.size

    def _train_sorted(self, lanes: list[Lane]) -> Tensor:
        if not self._trace.stochastic:
            return super()._train_sorted(lanes)
        trained = []
        for lane in lanes:  # so that what it draws does not depend on the other lanes
            with seeded(lane.streams, "dropout", str(self._device)):
                trained.append(super()._train_sorted([lane]))
        return torch.cat(trained)

    def _stepping(self, stepper: Stepper) -> AbstractContextManager[Callable[[int], None]]:
        return nullcontext(stepper.step)  # its shapes vary with the batches, so it has no graph

    def _sums(self) -> ClippedSums:
        return self._clipped_sum

    def _clipped_sum(
        self, weights: Tensor, batches: Tensor, table: StepTable, clip: Clip = plain_clip
    ) -> Tensor:
        total, sizes = torch.zeros_like(weights), self._host.sizes
        longest = max(*sizes, 1)
        parts = math.ceil(longest / self._most_rows)
        rows_at_once = math.ceil(longest / parts)
        most_lanes = max(self._most_rows // longest, 1)
        lanes_at_once = math.ceil(len(sizes) / math.ceil(len(sizes) / most_lanes))
        # Padding adds zero. It repeats one of the lane's rows, which the module is shown anyway.
        rows = torch.where(batches < 0, beside(batches, self._host.padding_rows), batches)
        for first in range(0, len(sizes), lanes_at_once):
            lanes = slice(first, first + lanes_at_once)
            settings = StepTable(*(column[lanes] for column in table))
            filled = max(sizes[lanes])
            for top in range(0, filled, rows_at_once):
                part = lanes, slice(top, min(top + rows_at_once, filled))
                labels, row_weights = self._train.weighted_labels(rows[part], settings)
                masks = self._host.masks(*part, self._trace.dropouts)
                gradients = self._gradients(weights[lanes], rows[part], labels, masks)
                factors = clip(_norms(gradients), row_weights, batches[part], settings, lanes)
                self._per_example.add(total[lanes], gradients, factors)
        return total

    def _gradients(
        self, weights: Tensor, rows: Tensor, labels: Tensor, masks: Sequence[np.ndarray]
    ) -> dict[str, Gradients]:
        features = self._train.take(self._stand_ins[rows])[..., :-1]
        inputs = features.reshape(*rows.shape, *self._model.shape)
        on_device = [self.put(mask) if self._on_gpu else torch.from_numpy(mask) for mask in masks]
        outputs = torch.arange(self._model.outputs, device=labels.device)
        targets = labels if self._model.row_loss else self._train.targets(rows, labels, outputs)
        return self._per_example.gradients(weights, inputs, targets, on_device)

    def scores(self, models: Tensor, *, held_out: bool) -> Tensor:
        """Score `data.test`, or else the training rows, as (models, rows, outputs)."""
        rows, model = self._test if held_out else self._train, self._model
        score = tensor_scores if held_out else model.rows_apart.scores  # a query counts these rows
        most, count = rows_at_a_time(self._module, model.shape), len(rows.labels)

        def scores_of(weights: Tensor) -> Tensor:
            module = thin_copy(self._module)
            vector_to_parameters(weights.clone(), trainable(module))
            pieces = (rows.take(slice(first, first + most)) for first in range(0, count, most))
            shaped = (piece[:, :-1].reshape(-1, *model.shape).clone() for piece in pieces)
            return torch.cat([score(module, piece) for piece in shaped])

        with self._computing():
            return torch.stack([scores_of(weights) for weights in models])

    def gradient_norms(self, weights: Tensor, rows: np.ndarray) -> Tensor:
        """Return the norm of each of these training rows' gradients, as `Engine` describes."""
        norms, generator = [], Streams(0).generator("dropout")
        with self._computing(), seeded(Streams(0), "dropout", str(self._device)):
            for piece in np.array_split(rows, math.ceil(len(rows) / self._most_rows)):
                places = self.put(piece[None])
                masks = [
                    (generator.random((1, len(piece), *shape)) >= rate) / np.float32(1 - rate)
                    for shape, rate in self._trace.dropouts
                ]
                labels = self._train.labels[places]
                norms.append(_norms(self._gradients(weights[None], places, labels, masks))[0])
        return reported_norms(torch.cat(norms), self._train.blank[self.put(rows)])


def _cpu_bytes(module: nn.Module) -> int:
    """Choose how much memory one part of a step may take on a CPU, as a trace counts it."""
    frozen_bytes = sum(parameter.nbytes for parameter in frozen_parameters(module))
    return max(_CPU_BYTES, min(_BYTES_FOR_A_FROZEN_BYTE * frozen_bytes, _MOST_CPU_BYTES))


def _norms(gradients: dict[str, Gradients]) -> Tensor:
    return torch.stack([part.squared_norms() for part in gradients.values()]).sum(0).sqrt()
