"""Where the kernels keep weights, rows and activations in memory."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fl_dp.data.dataset import Split
from fl_dp.data.encoding.features import Encoding, Number
from fl_dp.data.encoding.sparse import RaggedRows, SparseRows
from fl_dp.engines.cpu.simd import aligned, padded
from fl_dp.models.dense import Network

# A layer's matrix has `rows` rows of `columns` weights, `stride` apart, from `weights` on. In a
# row of the workspace, its output starts at `output` and the gradient of that at `delta`.
_NUMBERS = "inputs", "units", "rows", "columns", "stride", "weights", "output", "delta", "tanh"
LAYER = np.dtype([(name, np.int64) for name in _NUMBERS])


class Layout:
    """Where each of a network's weights lies, once every matrix row is padded to whole vectors."""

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
        """Yield views of each layer's weights, in the padded array and in the flat one."""
        first = 0
        for start, rows, columns, stride in self._blocks:
            in_wide = wide[:, start : start + rows * stride].reshape(len(wide), rows, stride)
            in_flat = flat[:, first : first + rows * columns].reshape(len(flat), rows, columns)
            yield in_wide[..., :columns], in_flat
            first += rows * columns

    def pad(self, weights: np.ndarray) -> np.ndarray:
        """Copy flat weights, of (lanes, weights), into the padded layout."""
        wide = aligned(len(weights), self.size)
        for target, source in self._matrices(wide, weights):
            target[:] = source
        return wide

    def unpad(self, wide: np.ndarray) -> np.ndarray:
        """Copy weights from the padded layout into a flat array of (lanes, weights)."""
        weights = np.empty((len(wide), self._flat_size), np.float32)
        for source, target in self._matrices(wide, weights):
            target[:] = source
        return weights


class Ragged(NamedTuple):
    """The arrays of `RaggedRows`. Row i's terms are those from starts[i] up to starts[i + 1]."""

    starts: np.ndarray
    places: np.ndarray
    terms: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray  # (offsets, width)
    biases: np.ndarray

    @classmethod
    def of(cls, rows: RaggedRows, biases: np.ndarray) -> "Ragged":
        """Give the arrays the types for which the kernels are compiled."""
        matrix = rows.terms
        floats = matrix.data, rows.weights, rows.offsets, biases
        return cls(
            matrix.indptr.astype(np.int64),
            np.ascontiguousarray(matrix.indices, np.int32),
            *(np.ascontiguousarray(array, np.float32) for array in floats),
        )


_NOT_RAGGED = Ragged.of(RaggedRows.of(np.zeros((0, 1))), np.zeros(0))


class Rows(NamedTuple):
    """Feature rows, each with a 1 appended for the bias.

    Dense rows have no `places`. Sparse ones keep their non-zero values, and the columns of those.
    All sparse rows are padded to one depth, so that each takes as many operations as any other.
    Ragged rows leave `values` with no row, and a kernel makes them dense a tile at a time.
    """

    values: np.ndarray
    places: np.ndarray
    ragged: Ragged = _NOT_RAGGED

    def like(self, count: int) -> "Rows":
        """Return a buffer for `count` rows of the same form, which is dense for ragged ones."""
        places = np.zeros((count, self.places.shape[1]), np.uint16)
        return Rows(aligned(count, self.values.shape[1]), places)


def _most_nonzero(encoding: Encoding) -> int:
    """Return how many of a row's inputs the encoding of a table's columns can make non-zero."""
    most = sum(embedding.width for embedding in encoding.embeddings)
    for feature in encoding.features:
        if isinstance(feature, Number):  # its value or its flag for a gap, and two hat functions
            most += 3 if feature.knots else 1
        else:
            most += feature.width if feature.shares else 1
    return most


def pack_rows(split: Split, network: Network, encoding: Encoding) -> Rows:
    """Lay out a split's features for the kernels, as sparse rows where those are faster.

    For a table, the form and the depth follow from the encoding, so that no row's cells change the
    work. They follow from the fullest row only where the encoding does not describe the rows: for
    arrays, and for rows that a mechanism has noised. Only hashed text takes as much work as it has
    words.
    """
    features, biases = split.features, split.real
    count, width = features.shape
    if isinstance(features, RaggedRows):
        no_values, no_places = aligned(0, padded(width + 1)), np.zeros((0, 0), np.uint16)
        return Rows(no_values, no_places, Ragged.of(features, biases))
    if isinstance(features, SparseRows):
        depth = features.values.shape[1] + 1
        values, places = aligned(count, padded(depth)), np.full((count, depth), width, np.uint16)
        values[:, : depth - 1] = features.values
        values[:, depth - 1] = biases
        places[:, :-1] = features.places
        return Rows(values, places)
    present = features != 0
    lengths = present.sum(axis=1)
    depth = int(lengths.max(initial=_most_nonzero(encoding))) + 1
    # A sparse term costs about as much as two or three dense ones.
    if len(network.blocks) == 1 or 3 * depth > width or width >= 2**16:
        values = aligned(count, padded(width + 1))
        values[:, :width] = features
        values[:, width] = biases
        return Rows(values, np.zeros((count, 0), np.uint16))
    values, places = aligned(count, padded(depth)), np.full((count, depth), width, np.uint16)
    filled = np.arange(depth) < lengths[:, None]
    values[:, :depth][filled] = features[present]
    values[:, depth - 1] = biases
    places[filled] = np.flatnonzero(present) % width
    return Rows(values, places)
