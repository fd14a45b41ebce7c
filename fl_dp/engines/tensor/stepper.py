"""One DP-SGD step (Abadi et al. 2016) of many lanes. The fused kernels repeat this, faster.

The buffers never move and nothing waits for the device, so that CUDA can replay a step as a graph.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fl_dp.engines.lane import ADAM_BETAS, ADAM_FLOOR, ADAM_FLOOR_OF_NOISE, StepTable

# From the lanes' weights and batches to the sums of their rows' clipped gradients.
ClippedSums = Callable[[Tensor, Tensor, StepTable], Tensor]


class Sizes(NamedTuple):
    weights: int
    classes: int
    groups: int


class Stepper:
    """Buffers for `capacity` lanes, whose batches have fewer than `room` rows. Only one that
    `remembers` can take steps with momentum or Adam."""

    def __init__(
        self,
        clipped_sum: ClippedSums,
        sizes: Sizes,
        device: torch.device,
        capacity: int,
        room: int,
        remembers: bool,
    ) -> None:
        self._clipped_sum, self.capacity, self.room = clipped_sum, capacity, room
        floats = torch.ones(1, device=device).new_ones
        integers = torch.ones(1, dtype=torch.int64, device=device).new_zeros
        self.weights, self.starts, self.drifts, self.noise = floats(4, capacity, sizes.weights)
        self.remembers, self.moments = remembers, floats(2, capacity * remembers, sizes.weights)
        self.masses = floats(2, capacity, 1)  # Adam's sums of β to the power of each step so far
        columns = {name: floats(capacity) for name in StepTable._fields}
        columns["class_weights"] = floats(capacity, sizes.classes)
        columns["cell_weights"] = floats(capacity, 2 * (max(sizes.groups, 1) + 1))
        self.table = StepTable(**columns)
        self.steps_left = integers(capacity)  # a lane with none is left as it is
        self.batches = integers(capacity, room)  # indices of rows, padded with -1

    def step(self, width: int) -> None:
        """Take one step in each of the first `width` lanes."""
        table = StepTable(*(column[:width].reshape(width, -1) for column in self.table))
        weights, batches = self.weights[:width], self.batches[:width]

        clipped_sum = self._clipped_sum(weights, batches, table)
        gradient = clipped_sum.addcmul(table.noise_std, self.noise[:width]).div_(table.batch_size)
        gradient.addcmul_(table.l2, weights).addcmul_(table.proximal, weights - self.starts[:width])
        gradient += self.drifts[:width]
        if self.remembers:
            gradient = self._optimised(gradient, table)
        # A batch that fills its room may have been cut, which nothing accounts for.
        gradient *= torch.where(batches[:, -1:] < 0, table.lr, torch.nan)
        weights -= gradient.masked_fill_(self.steps_left[:width, None] <= 0, 0.0)
        self.steps_left -= 1

    def _optimised(self, gradient: Tensor, table: StepTable) -> Tensor:
        """Adam's moments are kept as they are after the correction for their start at zero."""
        (first, second), masses = self.moments[:, : len(gradient)], self.masses[:, : len(gradient)]
        for mass, beta in zip(masses, ADAM_BETAS, strict=True):
            mass.mul_(beta).add_(1)
        mean, velocity = first + (gradient - first) / masses[0], table.momentum * first + gradient
        first.copy_(torch.where(table.adam > 0, mean, velocity))
        second += (gradient.square() - second) / masses[1]
        variance = (table.noise_std / table.batch_size).square()
        floor = (ADAM_FLOOR_OF_NOISE * variance).clamp(min=ADAM_FLOOR)
        return torch.where(table.adam > 0, first / (second - variance).maximum(floor).sqrt(), first)
