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
from fl_dp.engines.copies import Copier
from fl_dp.engines.lane import Lane, StepTable, reported_norms, stand_ins_of
from fl_dp.engines.tensor.draws import HostDraws
from fl_dp.engines.tensor.engine import TensorEngine
from fl_dp.engines.tensor.gradients import Gradients, norms_of
from fl_dp.engines.tensor.images import QuickPooling, growth_by_padding
from fl_dp.engines.tensor.per_example import PerExample, slopes_of
from fl_dp.engines.tensor.rows import Clip
from fl_dp.engines.tensor.stepper import ClippedSums, Stepper
from fl_dp.models.custom import Wrapped, seeded, tensor_scores, trainable
from fl_dp.models.frozen import frozen_parameters, thin_copy
from fl_dp.models.rows_apart import rows_at_a_time
from fl_dp.streams import Streams

_CPU_BYTES = 128 * 2**20  # for one part of a step, so that much of it stays in the cache
# Each part passes through all the frozen weights, so a large base needs larger parts to repay that.
_BYTES_FOR_A_FROZEN_BYTE, _MOST_CPU_BYTES = 12, 2 * 2**30
# A trace counts the patches of all the convolutions, which a CPU mostly does without. Its parts
# may as well be large, since each costs the same time in Python for every layer.
_ROOM_WITHOUT_PATCHES = 8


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
        # What a stochastic module draws depends on the sizes of the parts, so those are not tuned.
        if self._trace.convolves and not (self._on_gpu or self._trace.stochastic):
            room = _ROOM_WITHOUT_PATCHES / growth_by_padding(self._trace)
            budget = min(int(room * budget), _MOST_CPU_BYTES)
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
        self, weights: Tensor, batches: Tensor, table: StepTable, clip: Clip, copier: Copier | None
    ) -> Tensor:
        total, sizes = torch.zeros_like(weights), self._host.sizes
        longest = max(*sizes, 1)
        copies = copier.copies if copier else 1
        most_rows = max(self._most_rows // copies, 1)
        parts = math.ceil(longest / most_rows)
        rows_at_once = math.ceil(longest / parts)
        most_lanes = max(most_rows // longest, 1)
        lanes_at_once = math.ceil(len(sizes) / math.ceil(len(sizes) / most_lanes))
        # Padding adds zero. It repeats one of the lane's rows, which the module is shown anyway.
        rows = torch.where(batches < 0, beside(batches, self._host.padding_rows), batches)
        for first in range(0, len(sizes), lanes_at_once):
            lanes = slice(first, first + lanes_at_once)
            settings = StepTable(*(column[lanes] for column in table))
            filled = max(sizes[lanes])
            for top in range(0, filled, rows_at_once):
                end = min(top + rows_at_once, filled)
                part = lanes, slice(top, end)
                labels, row_weights = self._train.weighted_labels(rows[part], settings)
                of_copies = slice(top * copies, end * copies)
                masks = self._host.masks(lanes, of_copies, self._trace.dropouts)
                features = self._features(rows[part])
                if copier:
                    features = copier(features, rows[part], lanes)
                gradients = self._gradients(weights[lanes], features, rows[part], labels, masks)
                norms = norms_of(gradients.values())
                factors = clip(norms, row_weights, batches[part], settings, lanes)
                self._per_example.add(total[lanes], gradients, factors)
        return total

    def _features(self, rows: Tensor) -> Tensor:
        """Return what the module is shown of these training rows, flat."""
        return self._train.take(self._stand_ins[rows])[..., :-1]

    def _gradients(
        self,
        weights: Tensor,
        features: Tensor,
        rows: Tensor,
        labels: Tensor,
        masks: Sequence[np.ndarray],
    ) -> dict[str, Gradients]:
        """Return the gradients of (lanes, batch) rows, whose `features` may have several copies."""
        inputs = features.unflatten(-1, self._model.shape)
        copies = inputs.shape[1] // rows.shape[1]
        on_device = [self.put(mask) if self._on_gpu else torch.from_numpy(mask) for mask in masks]
        outputs = torch.arange(self._model.outputs, device=labels.device)
        targets = labels if self._model.row_loss else self._train.targets(rows, labels, outputs)
        targets = targets.repeat_interleave(copies, 1)
        return self._per_example.gradients(weights, inputs, targets, on_device, copies)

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

        with self._computing(), QuickPooling() if self._trace.pools else nullcontext():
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
                features, labels = self._features(places), self._train.labels[places]
                gradients = self._gradients(weights[None], features, places, labels, masks)
                norms.append(norms_of(gradients.values())[0])
        return reported_norms(torch.cat(norms), self._train.blank[self.put(rows)])


def _cpu_bytes(module: nn.Module) -> int:
    """Choose how much memory one part of a step may take on a CPU, as a trace counts it."""
    frozen_bytes = sum(parameter.nbytes for parameter in frozen_parameters(module))
    return max(_CPU_BYTES, min(_BYTES_FOR_A_FROZEN_BYTE * frozen_bytes, _MOST_CPU_BYTES))
