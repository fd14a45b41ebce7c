"""Where the kernels keep weights, rows and activations in memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fl_dp.data.dataset import Split
from fl_dp.data.encoding.sparse import SparseRows
from fl_dp.engines.cpu.simd import aligned, padded
from fl_dp.models.dense import Network

# A layer's matrix has `rows` rows of `columns` weights, `stride` apart, from `weights` on. In a
# row of the workspace, its output starts at `output` and the gradient of that at `delta`.
_NUMBERS = "inputs", "units", "rows", "columns", "stride", "weights", "output", "delta", "tanh"
LAYER = np.dtype([(name, np.int64) for name in _NUMBERS])


class Layout:
    """A network's flat weights, with every row of every matrix padded to whole vectors."""

    def __init__(self, network: Network) -> None:
        self.layers = np.zeros(len(network.blocks), LAYER)
        self.size = self.workspace_width = 0
        for index, (rows, columns) in enumerate(network.blocks):
            inputs, units = network.sizes[index] + 1, network.sizes[index + 1]
            stride, span = padded(columns), padded(units + 1)
            output, delta = self.workspace_width, self.workspace_width + span
            shape = inputs, units, rows, columns, stride
            self.layers[index] = (*shape, self.size, output, delta, network.tanh)
            self.size += rows * stride
            self.workspace_width += 2 * span
        self.transposed_size = int(self.layers["stride"].max() * self.layers["units"].max())
        self._flat_size = network.size
        self._blocks = self.layers[["weights", "rows", "columns", "stride"]].tolist()

    def _matrices(self, wide: np.ndarray, flat: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Views of each layer's weights in the padded array and in the flat one."""
        first = 0
        for start, rows, columns, stride in self._blocks:
            own = wide[:, start : start + rows * stride].reshape(len(wide), rows, stride)
            plain = flat[:, first : first + rows * columns].reshape(len(flat), rows, columns)
            yield own[..., :columns], plain
            first += rows * columns

    def pad(self, weights: np.ndarray) -> np.ndarray:
        """Flat weights, (lanes, weights), in the padded layout."""
        wide = aligned(len(weights), self.size)
        for target, source in self._matrices(wide, weights):
            target[:] = source
        return wide

    def unpad(self, wide: np.ndarray) -> np.ndarray:
        weights = np.empty((len(wide), self._flat_size), np.float32)
        for source, target in self._matrices(wide, weights):
            target[:] = source
        return weights


class Rows(NamedTuple):
    """Feature rows, each with a 1 appended for the bias.

    Dense rows have no `places`. Sparse ones keep their non-zero values, and the columns of those.
    """

    values: np.ndarray
    places: np.ndarray
    labels: np.ndarray

    def like(self, count: int) -> "Rows":
        """A buffer for `count` rows of the same form."""
        places = np.zeros((count, self.places.shape[1]), np.uint16)
        return Rows(aligned(count, self.values.shape[1]), places, np.zeros(count, np.int64))


def pack_rows(split: Split, network: Network) -> Rows:
    features, labels, biases = split.features, split.labels.astype(np.int64), split.real
    count, width = features.shape
    if isinstance(features, SparseRows):
        depth = features.values.shape[1] + 1
        values, places = aligned(count, padded(depth)), np.full((count, depth), width, np.uint16)
        values[:, : depth - 1], values[:, depth - 1] = features.values, biases
        places[:, :-1] = features.places
        return Rows(values, places, labels)
    present = features != 0
    lengths = present.sum(axis=1)
    depth = int(lengths.max(initial=0)) + 1
    # A sparse term costs about as much as two or three dense ones.
    if len(network.blocks) == 1 or 3 * depth > width or width >= 2**16:
        values = aligned(count, padded(width + 1))
        values[:, :width], values[:, width] = features, biases
        return Rows(values, np.zeros((count, 0), np.uint16), labels)
    values, places = aligned(count, padded(depth)), np.full((count, depth), width, np.uint16)
    filled = np.arange(depth) < lengths[:, None]
    values[:, :depth][filled], places[filled] = features[present], np.flatnonzero(present) % width
    values[:, depth - 1] = biases
    return Rows(values, places, labels)
