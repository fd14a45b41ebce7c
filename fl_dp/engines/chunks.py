"""Trains a round's lanes a chunk at a time, so that memory does not grow with the clients."""

from collections.abc import Iterator, Sequence

from fl_dp.arrays import Array
from fl_dp.engines.lane import Engine, Lane

_MOST_WEIGHTS = 2**25  # of all the models in a chunk, which are then 128 MB


def chunk_size(weights: int) -> int:
    """Return how many lanes make a chunk, for a model with so many weights."""
    return max(_MOST_WEIGHTS // weights, 1)


def train_in_chunks(engine: Engine, lanes: Sequence[Lane]) -> Iterator[Array]:
    """Yield the lanes' models in order, as (lanes, weights). A chunk is trained when asked for."""
    size = chunk_size(len(lanes[0].start))
    return (engine.train(lanes[first : first + size]) for first in range(0, len(lanes), size))
