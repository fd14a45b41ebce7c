"""A split's rows on a device, and how much of each one's gradient a step takes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fl_dp.data.dataset import Split
from fl_dp.data.encoding.sparse import RaggedRows, SparseRows, spans
from fl_dp.engines.lane import StepTable, blanks_of, cells_of, swapped_labels_of

ROW_ALIGNMENT = 16  # floats, so that a GPU reads rows in whole vectors


class DeviceRagged(NamedTuple):
    """`RaggedRows` on a device."""

    starts: Tensor  # (rows,), where each row's terms begin
    lengths: Tensor
    steps: Tensor  # from 0 up to the greatest length, so that a batch's shapes are fixed
    places: Tensor
    terms: Tensor  # the last is a zero, which pads the shorter rows
    weights: Tensor
    offsets: Tensor

    @classmethod
    def of(cls, rows: RaggedRows, put: Callable[[np.ndarray], Tensor]) -> "DeviceRagged":
        """Upload the rows."""
        ends = rows.terms.indptr.astype(np.int64)
        return cls(
            starts=put(ends[:-1]),
            lengths=put(np.diff(ends)),
            steps=put(np.arange(np.diff(ends).max(initial=0))),
            places=put(np.append(rows.terms.indices, 0).astype(np.int64)),
            terms=put(np.append(rows.terms.data, np.float32(0))),
            weights=put(rows.weights),
            offsets=put(rows.offsets),
        )

    def take(self, rows: Tensor | slice) -> Tensor:
        """Return these rows, dense, as (..., width)."""
        within = self.steps < self.lengths[rows][..., None]
        entries = torch.where(within, self.starts[rows][..., None] + self.steps, -1)
        dense = (self.weights[rows][..., None] * self.offsets).sum(-2)
        return dense.scatter_add_(-1, self.places[entries], self.terms[entries])


class DeviceRows(NamedTuple):
    """A split on a device. Each row's last input is the bias's."""

    inputs: Tensor
    places: Tensor | None  # the column of each of the inputs, if the rows are sparse
    ragged: DeviceRagged | None  # if the rows are ragged; `inputs` then has only the bias's
    pieces: list[slice]  # runs of rows, each small enough to be made dense at once
    width: int  # without the bias's input
    labels: Tensor
    swapped_labels: Tensor
    cells: Tensor
    blank: Tensor
    values: Tensor | None  # as in `Split`
    first_canary: int

    @classmethod
    def of(cls, split: Split, put: Callable[[np.ndarray], Tensor], dense: bool) -> "DeviceRows":
        """Upload a split. With `dense`, sparse and ragged rows are stored in full."""
        features, biases = split.features, split.real
        count, width = features.shape
        labels = put(split.labels.astype(np.int64))
        ragged = None
        if isinstance(features, RaggedRows) and not dense:
            inputs, ragged = put(biases[:, None].astype(np.float32)), DeviceRagged.of(features, put)
            places, pieces = None, spans(features)
        elif isinstance(features, SparseRows) and not dense:
            inputs = put(np.column_stack([features.values, biases]))
            places = put(np.column_stack([features.places, np.full(count, width)]))
            pieces = spans(features)
        else:
            stride = math.ceil((width + 1) / ROW_ALIGNMENT) * ROW_ALIGNMENT
            inputs = labels.new_zeros((count, stride), dtype=torch.float32)[:, : width + 1]
            for span in spans(features):
                inputs[span] = put(np.column_stack([np.asarray(features[span]), biases[span]]))
            places, pieces = None, [slice(None)]
        return cls(
            inputs=inputs,
            places=places,
            ragged=ragged,
            pieces=pieces,
            width=width,
            labels=labels,
            swapped_labels=put(swapped_labels_of(split)),
            cells=put(cells_of(split)),
            blank=put(blanks_of(split)),
            values=None if split.values is None else put(split.values.astype(np.float32)),
            first_canary=split.first_canary,
        )

    def take(self, rows: Tensor | slice) -> Tensor:
        """Return these rows' inputs, dense, as (..., width + 1)."""
        if isinstance(rows, slice):
            values = self.inputs[rows]
        else:  # which copies whole rows, where indexing would copy one number at a time
            values = self.inputs.index_select(0, rows.flatten()).unflatten(0, rows.shape)
        if self.ragged is not None:
            return torch.cat([self.ragged.take(rows), values], -1)
        if self.places is None:
            return values
        dense = values.new_zeros(*values.shape[:-1], self.width + 1)
        return dense.scatter_add_(-1, self.places[rows], values)

    def targets(self, rows: Tensor, labels: Tensor, outputs: Tensor) -> Tensor:
        """Return what the loss is given for these rows. `outputs` is the range of the scores."""
        return labels[..., None] == outputs if self.values is None else self.values[rows]

    def weighted_labels(self, rows: Tensor, table: StepTable) -> tuple[Tensor, Tensor]:
        """Return the labels of (lanes, batch) rows, and the sizes of their weights.

        A row whose weight is negative gets its swapped label.
        """
        labels = self.labels[rows]
        weights = torch.where(rows < self.first_canary, table.class_weights.gather(1, labels), 1.0)
        weights *= table.cell_weights.gather(1, self.cells[rows])
        return torch.where(weights < 0, self.swapped_labels[rows], labels), weights.abs()


def nan_where_scores_overflow(slopes: Tensor, scores: Tensor) -> Tensor:
    """Spoil the slopes of each row whose scores overflow, so that its gradient's norm shows it."""
    return torch.where(scores.square().sum(-1, keepdim=True).isfinite(), slopes, torch.nan)


def clip_factors(norms: Tensor, weights: Tensor, batches: Tensor, table: StepTable) -> Tensor:
    """Return what each row's gradient is multiplied by, as (lanes, batch).

    It is 0 in a batch's padding and for a row of weight zero. For any other row whose norm is not
    finite, it is 0 in a clipped lane and NaN in an unclipped one. Since 0 · ∞ is NaN, the caller
    must make the gradients finite before it multiplies them.
    """
    allowed = table.clip_norm / (norms + table.norm_floor)
    factors = weights * (allowed / weights.clamp(min=1)).minimum(table.max_scale)
    overflows = ~norms.isfinite() & table.clip_norm.isfinite()
    return torch.where((batches < 0) | (weights == 0) | overflows, 0.0, factors)


# Like `clip_factors`, and told which of the step's lanes the rows belong to. A clipped sum calls it
# once for each row of a batch.
Clip = Callable[[Tensor, Tensor, Tensor, StepTable, slice], Tensor]


def plain_clip(
    norms: Tensor, weights: Tensor, batches: Tensor, table: StepTable, lanes: slice
) -> Tensor:
    """Return the factors of a step that has no clip rule. This is the usual `Clip`."""
    return clip_factors(norms, weights, batches, table)
