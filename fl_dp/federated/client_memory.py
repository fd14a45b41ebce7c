"""What simulated clients remember between rounds, for their steps and their postprocessors.

Each array is (clients, ...), and is checkpointed with the server's memory.
"""

from collections.abc import Sequence

import numpy as np

from fl_dp.arrays import beside, cast, namespace
from fl_dp.engines.step_parts import Memories, Memory
from fl_dp.errors import FlDpError


def stacked(by_client: Sequence[Memories]) -> dict[str, Memory]:
    """Join the memories of one or more clients into arrays of (clients, ...)."""
    return {
        part: {
            name: namespace(first).stack([memories[part][name] for memories in by_client])
            for name, first in arrays.items()
        }
        for part, arrays in by_client[0].items()
    }


def as_arrays(memories: Memories) -> dict[str, Memory]:
    """Make NumPy's arrays of what the parts' `init` returned, with every number in float32.

    Only an array of integers or booleans keeps its type, so a plain 0 can later hold a fraction.
    """

    def as_array(value: object) -> np.ndarray:
        is_whole = isinstance(value, np.ndarray) and value.dtype.kind in "biu"
        return np.asarray(value, None if is_whole else np.float32)

    for part, memory in memories.items():
        if not isinstance(memory, dict):
            raise FlDpError(f"The {part}'s `init` must return a dict of numbers or arrays.")
    return {
        part: {name: as_array(value) for name, value in memory.items()}
        for part, memory in memories.items()
    }


def of_clients(memory: Memory, clients: Sequence[int]) -> Memory:
    """Copy these clients' rows of one part's memory."""
    indices = np.array(clients, np.int64)
    return {name: array[beside(array, indices)] for name, array in memory.items()}


def with_clients(memory: Memory, clients: Sequence[int], rows: Memory) -> Memory:
    """Return a copy of one part's memory in which these clients have new rows."""
    changed = {}
    for name, array in memory.items():
        changed[name] = array.copy() if namespace(array) is np else array.clone()
        dtype = str(array.dtype).removeprefix("torch.")
        changed[name][beside(array, np.array(clients, np.int64))] = cast(rows[name], dtype)
    return changed
