"""The clipped sum of a stack of dense layers, for many lanes.

A dense layer's per-example gradient is input ⊗ delta, so its norm is ‖input‖·‖delta‖ (Goodfellow
2015), and the clipped sum is one product. Inputs and deltas are (lanes, batch, units).
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from fl_dp.engines.copies import Copier
from fl_dp.engines.lane import CANARY_GRADIENT, StepTable
from fl_dp.engines.tensor.gradients import Gradients, joined_copies, norms_of, of_layer
from fl_dp.engines.tensor.rows import Clip, DeviceRows, nan_where_scores_overflow
from fl_dp.models.dense import Network


def forward(network: Network, weights: Tensor, inputs: Tensor) -> tuple[list[Tensor], Tensor]:
    """Return each layer's inputs, with a 1 appended for its bias, and the scores."""
    *hidden, head = network.layers(weights)
    activations = [inputs]
    for layer in hidden:
        activations.append(pad(network.activate(activations[-1] @ layer.mT), (0, 1), value=1.0))
    return activations, activations[-1] @ head.mT


class DenseSums:
    """The `ClippedSums` of a stack of dense layers on these rows."""

    def __init__(self, network: Network, rows: DeviceRows) -> None:
        self._network, self._rows = network, rows
        self._units = torch.arange(max(network.sizes[1:]), device=rows.inputs.device)

    def __call__(
        self, weights: Tensor, batches: Tensor, table: StepTable, clip: Clip, copier: Copier | None
    ) -> Tensor:
        """Return each lane's sum of its batch's clipped gradients, as (lanes, weights)."""
        rows = batches.clamp(min=0)
        labels, row_weights = self._rows.weighted_labels(rows, table)
        features = self._rows.take(rows)
        if copier:
            features = copier(features, rows)
            rows, labels = (x.repeat_interleave(copier.copies, 1) for x in (rows, labels))
        inputs, scores = forward(self._network, weights, features)
        layers = zip(inputs, self._deltas(weights, inputs, scores, rows, labels), strict=True)
        gradients = [_of_copies(x, delta, copier.copies if copier else 1) for x, delta in layers]
        factors = clip(norms_of(gradients), row_weights, batches, table, slice(None))

        total = torch.empty_like(weights)
        for block, of_block in zip(self._network.layers(total), gradients, strict=True):
            block.copy_(of_block.sum(factors).view(block.shape))
        return total

    def _deltas(
        self, weights: Tensor, inputs: list[Tensor], scores: Tensor, rows: Tensor, labels: Tensor
    ) -> list[Tensor]:
        """Return, for each layer, the gradient of every row's loss in that layer's output."""
        targets = self._rows.targets(rows, labels, self._units[: scores.shape[-1]])
        deltas = [nan_where_scores_overflow(self._network.loss.slope(scores, targets), scores)]
        for layer, x in zip(self._network.layers(weights)[:0:-1], inputs[:0:-1], strict=True):
            deltas.insert(0, (deltas[0] @ layer[..., :-1]) * self._network.slope(x[..., :-1]))
        if self._rows.first_canary < len(self._rows.labels):
            canaries, units = (rows - self._rows.first_canary)[..., None], deltas[0].shape[-1]
            deltas = [torch.where(canaries < 0, delta, 0.0) for delta in deltas]
            planted = (canaries >= 0) & (canaries % units == self._units[:units])
            deltas[0] = torch.where(planted, CANARY_GRADIENT, deltas[0])
        return deltas


def _of_copies(inputs: Tensor, deltas: Tensor, copies: int) -> Gradients:
    """Return a layer's gradient for each row, as the mean over that row's copies."""
    if copies > 1:
        deltas = deltas / copies
    return of_layer(joined_copies(inputs, copies), joined_copies(deltas, copies))
