"""One DP-SGD step (Abadi et al. 2016) of many lanes. The fused kernels repeat this, faster.

The buffers never move and nothing waits for the device, so that CUDA can replay a step as a graph.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from fl_dp.engines.copies import Copier
from fl_dp.engines.lane import ADAM_BETAS, ADAM_FLOOR, ADAM_FLOOR_OF_NOISE, StepTable
from fl_dp.engines.running_parts import RunningParts
from fl_dp.engines.tensor.rows import Clip, clip_factors, plain_clip

# From the lanes' weights, batches and `StepTable` to the sums of their rows' clipped gradients.
ClippedSums = Callable[[Tensor, Tensor, StepTable, Clip, Copier | None], Tensor]


class Stepper:
    """Buffers for `capacity` lanes of `size` weights, and the step that works on them.

    A batch must have fewer than `max_batch` rows. The buffers for momentum and Adam are there only
    with `has_moments`.
    """

    def __init__(
        self,
        clipped_sum: ClippedSums,
        table: StepTable,  # of any lanes, for its columns' shapes and device
        size: int,
        capacity: int,
        max_batch: int,
        has_moments: bool,
    ) -> None:
        self._clipped_sum, self.has_moments = clipped_sum, has_moments
        self.capacity, self.max_batch = capacity, max_batch
        floats = table.lr.new_ones
        integers = table.lr.long().new_zeros
        self.weights, self.starts, self.drifts, self.noise = floats(4, capacity, size)
        self.moments = floats(2, capacity if has_moments else 0, size)
        self.beta_sums = floats(2, capacity, 1)  # Adam's 1 + β + β² + ..., a term for each step
        self.table = StepTable(*(floats(capacity, *column.shape[1:]) for column in table))
        self.steps_left = integers(capacity)  # a lane with none is left as it is
        self.batches = integers(capacity, max_batch)  # indices of rows, padded with -1

    def step(
        self, width: int, parts: RunningParts | None = None, copier: Copier | None = None
    ) -> None:
        """Take one step in each of the first `width` lanes, with their `parts` if they have any."""
        table = StepTable(*(column[:width].reshape(width, -1) for column in self.table))
        weights, batches = self.weights[:width], self.batches[:width]
        if batches.is_cpu:  # where no graph fixes the shapes, so most of the padding can go
            batches = batches[:, : int((batches >= 0).sum(1).max()) + 1]

        clip = partial(_by_rule, parts) if parts and parts.parts.clipping else plain_clip
        clipped_sum = self._clipped_sum(weights, batches, table, clip, copier)
        noise = parts.noise(self.noise[:width]) if parts else self.noise[:width]
        gradient = clipped_sum.addcmul(table.noise_std, noise).div_(table.batch_size)
        if parts:
            gradient = parts.direction(gradient)
        gradient.addcmul_(table.l2, weights).addcmul_(table.proximal, weights - self.starts[:width])
        gradient += self.drifts[:width]
        if self.has_moments:
            gradient = self._direction(gradient, table)
        # A batch that fills its buffer may have been cut, which nothing accounts for.
        gradient *= torch.where(batches[:, -1:] < 0, table.lr, torch.nan)
        weights -= gradient.masked_fill_(self.steps_left[:width, None] <= 0, 0.0)
        self.steps_left -= 1

    def _direction(self, gradient: Tensor, table: StepTable) -> Tensor:
        """Return momentum's or Adam's direction. Adam's moments are stored with bias corrected."""
        first, second = self.moments[:, : len(gradient)]
        beta_sums = self.beta_sums[:, : len(gradient)]
        for beta_sum, beta in zip(beta_sums, ADAM_BETAS, strict=True):
            beta_sum.mul_(beta).add_(1)
        mean = first + (gradient - first) / beta_sums[0]
        first.copy_(torch.where(table.adam > 0, mean, table.momentum * first + gradient))
        second += (gradient.square() - second) / beta_sums[1]
        variance = (table.noise_std / table.batch_size).square()
        floor = (ADAM_FLOOR_OF_NOISE * variance).clamp(min=ADAM_FLOOR)
        return torch.where(table.adam > 0, first / (second - variance).maximum(floor).sqrt(), first)


def _by_rule(
    parts: RunningParts,
    norms: Tensor,
    weights: Tensor,
    batches: Tensor,
    table: StepTable,
    lanes: slice,
) -> Tensor:
    """Return the rows' factors under a clip rule, whose weights can only lower the usual limit."""
    scales = parts.row_scales(norms, (batches >= 0) & (weights != 0), lanes)
    return clip_factors(norms, weights, batches, table._replace(max_scale=scales))
