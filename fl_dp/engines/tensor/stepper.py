"""One DP-SGD step (Abadi et al. 2016) of many lanes. The fused kernels repeat this, faster.

A dense layer's per-example gradient is input ⊗ delta, so its norm is ‖input‖·‖delta‖ (Goodfellow
2015), and the clipped sum is one product. Inputs and deltas are (lanes, batch, units). The buffers
never move and nothing waits for the device, so that CUDA can replay a step as a graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from fl_dp.data.dataset import POSITIVE
from fl_dp.engines.lane import (
    ADAM_BETAS,
    ADAM_FLOOR,
    ADAM_FLOOR_OF_NOISE,
    CANARY_GRADIENT,
    StepTable,
)
from fl_dp.models.dense import Network
from fl_dp.models.losses import loss_of


class DeviceRows(NamedTuple):
    inputs: Tensor  # (rows, features + 1), the last being the bias's input
    labels: Tensor
    has_canaries: bool
    cells: Tensor
    groups: int


def forward(network: Network, weights: Tensor, inputs: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each layer's inputs, and the scores."""
    *hidden, head = network.layers(weights)
    activations = [inputs]
    for layer in hidden:
        activations.append(pad(network.activate(activations[-1] @ layer.mT), (0, 1), value=1.0))
    return activations, activations[-1] @ head.mT


class Stepper:
    """Buffers for `capacity` lanes, whose batches have fewer than `room` rows. Only one that
    `remembers` can take steps with momentum or Adam."""

    def __init__(
        self, network: Network, rows: DeviceRows, capacity: int, room: int, remembers: bool
    ) -> None:
        self._network, self._rows, self.capacity, self.room = network, rows, capacity, room
        floats, integers = rows.inputs.new_ones, rows.labels.new_zeros
        self.weights, self.starts, self.drifts, self.noise = floats(4, capacity, network.size)
        self.remembers, self.moments = remembers, floats(2, capacity * remembers, network.size)
        self.masses = floats(2, capacity, 1)  # Adam's sums of β to the power of each step so far
        columns = {name: floats(capacity) for name in StepTable._fields}
        columns["class_weights"] = floats(capacity, network.sizes[-1])
        columns["cell_weights"] = floats(capacity, 2 * (max(rows.groups, 1) + 1))
        self.table = StepTable(**columns)
        self.steps_left = integers(capacity)  # a lane with none is left as it is
        self.batches = integers(capacity, room)  # indices of rows, padded with -1
        self._units = torch.arange(max(network.sizes[1:]), device=rows.inputs.device)

    def step(self, width: int) -> None:
        """Take one step in each of the first `width` lanes."""
        table = StepTable(*(column[:width].reshape(width, -1) for column in self.table))
        weights, batches = self.weights[:width], self.batches[:width]

        clipped_sum = self._clipped_sum(weights, batches, table)
        gradient = (clipped_sum + table.noise_std * self.noise[:width]) / table.batch_size
        gradient += table.l2 * weights + table.proximal * (weights - self.starts[:width])
        gradient += self.drifts[:width]
        if self.remembers:
            gradient = self._optimised(gradient, table)
        # A batch that fills its room may have been cut, which nothing accounts for.
        gradient = torch.where(batches[:, -1:] < 0, gradient, torch.nan)
        weights -= torch.where(self.steps_left[:width, None] > 0, table.lr * gradient, 0.0)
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

    def _clipped_sum(self, weights: Tensor, batches: Tensor, table: StepTable) -> Tensor:
        rows = batches.clamp(min=0)
        labels = self._rows.labels[rows]
        by_row = torch.where(labels < 0, 1.0, table.class_weights.gather(1, labels.clamp(min=0)))
        by_row *= table.cell_weights.gather(1, self._rows.cells[rows])
        labels, by_row = (
            torch.where(by_row < 0, POSITIVE * (labels != POSITIVE), labels),
            by_row.abs(),
        )
        inputs, scores = forward(self._network, weights, self._rows.inputs[rows])
        layers = list(zip(inputs, self._deltas(weights, inputs, scores, labels), strict=True))

        squares = [x.square().sum(-1) * delta.square().sum(-1) for x, delta in layers]
        norms = torch.stack(squares).sum(0).sqrt()
        room = table.clip_norm / (norms + table.norm_floor)
        factors = by_row * (room / by_row.clamp(min=1)).minimum(table.most_stretch)
        factors = torch.where(batches < 0, 0.0, factors)[..., None]

        total = torch.empty_like(weights)
        for block, (x, delta) in zip(self._network.layers(total), layers, strict=True):
            block.copy_((delta * factors).mT @ x)
        return total

    def _deltas(
        self, weights: Tensor, inputs: list[Tensor], scores: Tensor, labels: Tensor
    ) -> list[Tensor]:
        """For each layer, the gradient of every row's loss in that layer's output."""
        own = labels[..., None] == self._units[: scores.shape[-1]]
        deltas = [loss_of(self._network.hinge).slope(scores, own)]
        for layer, x in zip(self._network.layers(weights)[:0:-1], inputs[:0:-1], strict=True):
            deltas.insert(0, (deltas[0] @ layer[..., :-1]) * self._network.slope(x[..., :-1]))
        if self._rows.has_canaries:
            deltas = [delta * (labels >= 0)[..., None] for delta in deltas]
            planted = (-1 - labels)[..., None] == self._units[: deltas[0].shape[-1]]
            deltas[0] = deltas[0] + CANARY_GRADIENT * planted
        return deltas
