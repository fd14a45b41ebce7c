"""One DP-SGD step of many lanes, on buffers that never move, so that CUDA can replay it as a graph.

Activations and deltas are (lanes, batch, units). Nothing here waits for the device.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from fl_dp.engines.lane import CANARY_GRADIENT, NORM_FLOOR, Rule
from torch import Tensor
from torch.nn.functional import pad

from fl_dp.models.dense import Network
from fl_dp.models.losses import HINGE_WIDTH


class Shape(NamedTuple):
    lanes: int
    streams: int  # distinct draws among the lanes
    batch: int  # places in a batch, padding included
    chunk: int  # steps drawn at a time
    noisy: bool


class Table(NamedTuple):
    inputs: Tensor  # (rows, features + 1)
    labels: Tensor
    has_canaries: bool = False


def forward(network: Network, weights: Tensor, inputs: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each layer's inputs, and the scores."""
    *hidden, head = network.layers(weights)
    activations = [inputs]
    for layer in hidden:
        activations.append(pad((activations[-1] @ layer.mT).relu(), (0, 1), value=1.0))
    return activations, activations[-1] @ head.mT


def hinge_gaps(scores: Tensor, own: Tensor) -> Tensor:
    return (1 + HINGE_WIDTH - torch.where(own, scores, -scores)).relu()


class Stepper:
    def __init__(self, network: Network, table: Table, shape: Shape) -> None:
        self._network, self._table, self._noisy = network, table, shape.noisy
        device, classes = table.inputs.device, network.sizes[-1]

        def zeros(*size: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=device)

        self.weights, self.anchors = zeros(2, shape.lanes, network.size)
        self.rules = zeros(shape.lanes, len(Rule._fields))
        self.class_weights = zeros(shape.lanes, classes)
        self.stream, self.steps_left = zeros(2, shape.lanes, dtype=torch.long)
        self.batches = zeros(shape.chunk, shape.streams, shape.batch, dtype=torch.long)  # -1 pads
        self.noise = zeros(shape.chunk, shape.streams, network.size if shape.noisy else 0)
        self.cursor = zeros(1, dtype=torch.long)  # the next step's place in the chunk
        self._units = torch.arange(max(network.sizes[1:]), device=device)
        self.step: Callable[[], None] = self._capture() if device.type == "cuda" else self._step

    def _capture(self) -> Callable[[], None]:
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):  # cuBLAS must have set itself up before the capture
                self._step()
                self.cursor.zero_()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=side):  # its own default stays on the first GPU used
            self._step()
        return graph.replay

    def _step(self) -> None:
        network, weights = self._network, self.weights
        clip_norm, rate, decay, pull, spread = self.rules.T[:, :, None]
        rows = self.batches[self.cursor, self.stream]
        real = rows.clamp(min=0)
        labels = self._table.labels[real]
        activations, scores = forward(network, weights, self._table.inputs[real])
        deltas = self._deltas(activations, scores, labels)

        pairs = list(zip(activations, deltas, strict=True))
        squares = torch.stack([x.square().sum(-1) * delta.square().sum(-1) for x, delta in pairs])
        clipped = (clip_norm / (squares.sum(0).sqrt() + NORM_FLOOR)).clamp(max=1)
        weighted = torch.where(labels < 0, 1.0, self.class_weights.gather(1, labels.clamp(min=0)))
        factors = torch.where(rows < 0, 0.0, rate * clipped * weighted)[..., None]

        descent = decay * weights + pull * (weights - self.anchors)
        if self._noisy:
            descent.addcmul_(spread, self.noise[self.cursor, self.stream])
        for part, (x, delta) in zip(network.layers(descent), pairs, strict=True):
            part += (delta * factors).mT @ x
        weights -= torch.where(self.steps_left[:, None] > 0, descent, 0.0)
        self.steps_left -= 1
        self.cursor += 1

    def _deltas(self, activations: list[Tensor], scores: Tensor, labels: Tensor) -> list[Tensor]:
        own = labels[..., None] == self._units[: scores.shape[-1]]
        if self._network.hinge:
            slopes = (hinge_gaps(scores, own) / (2 * HINGE_WIDTH)).clamp(max=1)
            deltas = [torch.where(own, -slopes, slopes)]
        else:
            deltas = [scores.softmax(-1) - own.float()]
        layers = self._network.layers(self.weights)
        for layer, inputs in zip(layers[:0:-1], activations[:0:-1], strict=True):
            deltas.insert(0, (deltas[0] @ layer[..., :-1]) * (inputs[..., :-1] > 0))
        if self._table.has_canaries:
            deltas = [delta * (labels >= 0)[..., None] for delta in deltas]
            planted = (-1 - labels)[..., None] == self._units[: deltas[0].shape[-1]]
            deltas[0] = deltas[0] + CANARY_GRADIENT * planted
        return deltas
