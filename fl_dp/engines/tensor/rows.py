"""A split's rows on a device, and how much of each one's gradient a step takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_dp.data.dataset import POSITIVE, Split
from fl_dp.data.encoding.sparse import SparseRows, spans
from fl_dp.engines.lane import StepTable, cells_of

ROW_ALIGNMENT = 16  # floats, so that a GPU reads rows in whole vectors


class DeviceRows(NamedTuple):
    """Rows whose last input is the bias's. If sparse, `places` has each value's column."""

    inputs: Tensor
    places: Tensor | None
    width: int  # without the bias's input
    labels: Tensor
    values: Tensor | None  # as in `Split`
    first_canary: int
    cells: Tensor
    pieces: list[slice]  # of rows, each small enough to be made dense at once

    @classmethod
    def of(cls, split: Split, put: Callable[[np.ndarray], Tensor], dense: bool) -> "DeviceRows":
        """Upload a split. With `dense`, sparse rows are stored in full."""
        features, real = split.features, split.real
        (count, width), labels = features.shape, put(split.labels.astype(np.int64))
        targets = None if split.values is None else put(split.values)
        rest = width, labels, targets, split.first_canary, put(cells_of(split))
        if isinstance(features, SparseRows) and not dense:
            places = np.column_stack([features.places, np.full(count, width)])
            values = np.column_stack([features.values, real])
            return cls(put(values), put(places), *rest, spans(features))
        stride = math.ceil((width + 1) / ROW_ALIGNMENT) * ROW_ALIGNMENT
        inputs = labels.new_zeros((count, stride), dtype=torch.float32)[:, : width + 1]
        for span in spans(features):
            inputs[span] = put(np.column_stack([np.asarray(features[span]), real[span]]))
        return cls(inputs, None, *rest, [slice(None)])

    def take(self, rows: Tensor | slice) -> Tensor:
        """These rows' inputs, dense, as (..., width + 1)."""
        values = self.inputs[rows]
        if self.places is None:
            return values
        dense = values.new_zeros(*values.shape[:-1], self.width + 1)
        return dense.scatter_add_(-1, self.places[rows], values)

    def targets(self, rows: Tensor, labels: Tensor, outputs: Tensor) -> Tensor:
        """What the loss is given for these rows. `outputs` counts the model's, from 0."""
        return labels[..., None] == outputs if self.values is None else self.values[rows]

    def weighted_labels(self, rows: Tensor, table: StepTable) -> tuple[Tensor, Tensor]:
        """For (lanes, batch): each row's label, swapped if its weight is negative, and the size
        of its weight."""
        labels = self.labels[rows]
        weights = torch.where(rows < self.first_canary, table.class_weights.gather(1, labels), 1.0)
        weights *= table.cell_weights.gather(1, self.cells[rows])
        swapped = torch.where(labels == POSITIVE, 0, POSITIVE)
        return torch.where(weights < 0, swapped, labels), weights.abs()


def clip_factors(norms: Tensor, weights: Tensor, batches: Tensor, table: StepTable) -> Tensor:
    """What each row's gradient is multiplied by: 0 in a batch's padding."""
    allowed = table.clip_norm / (norms + table.norm_floor)
    factors = weights * (allowed / weights.clamp(min=1)).minimum(table.max_scale)
    return torch.where(batches < 0, 0.0, factors)
